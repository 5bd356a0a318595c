#include "tokenizer/normalizer.h"

#include "tokenizer/charsmap.h"

// No published normalizer comes near this, and a list of edits could otherwise grow a text by a
// power of its length.
enum { MOST_TIMES_LONGER = 32, MOST_BYTES_MORE = MAX_EDITS * MAX_EDIT_LENGTH };
#define OVERGROWN "the normalizers grow the text over 32 times"

static Span span_of(Bytes bytes) { return (Span){bytes.at, bytes.count}; }

static bool is_short_text(Span text) {
  return text.length <= MAX_EDIT_LENGTH && utf8_valid_length(text) == text.length;
}

Error normalizer_add(Normalizer *normalizer, EditKind kind, Span from, Span to) {
  if (normalizer->edits.count == MAX_EDITS) return fail("over %d normalizers", MAX_EDITS);
  if (!is_short_text(to) || (kind == REPLACE && (from.length == 0 || !is_short_text(from)))) {
    return fail("a normalizer's text must be up to %d bytes of UTF-8", MAX_EDIT_LENGTH);
  }
  if (kind == REPLACE && to.length > from.length) normalizer->growth += to.length / from.length;
  if (normalizer->growth > MAX_GROWTH) return "its normalizers grow a text too much";
  if (kind == CHARSMAP) TRY(charsmap_check(from));
  PUSH(&normalizer->edits, (Edit){kind});
  Edit *edit = &normalizer->edits.at[normalizer->edits.count - 1];
  TRY(bytes_append(&edit->from, from));
  TRY(bytes_append(&edit->to, to));
  return kind == REPLACE_MATCHES ? pattern_compile(&edit->pattern, from) : NULL;
}

static Error replace_part(Rewriter *writer, size_t begin, size_t end, Span to) {
  TRY(rewrite_keep(writer, begin));
  writer->done = end;
  return rewrite_insert(writer, to);
}

Error replace_all(Rewriter *writer, Span from, Span to) {
  Span text = writer->from.span;
  for (size_t at = 0; at < text.length; at++) {
    if (text.data[at] != from.data[0] || !starts_with(span_part(text, at, text.length), from)) {
      continue;
    }
    TRY(replace_part(writer, at, at + from.length, to));
    at += from.length - 1;
  }
  return NULL;
}

// An empty match counts, unless another has just ended there.
static Error replace_matches(Rewriter *writer, const Edit *edit, Region **region, size_t most) {
  Span text = writer->from.span;
  for (size_t from = 0, last_end = SIZE_MAX; from <= text.length;) {
    Match match;
    TRY(pattern_find(&edit->pattern, region, text, from, &match));
    if (!match.is_found) break;
    if (match.end != last_end) TRY(replace_part(writer, match.begin, match.end, span_of(edit->to)));
    if (writer->out->bytes.count > most) return OVERGROWN;
    from = last_end = match.end;
    if (match.begin == match.end) from += from < text.length ? character_length(text, from) : 1;
  }
  return NULL;
}

static bool is_ideograph(int32_t c) {
  return (c >= 0x3400 && c <= 0x4dbf) || (c >= 0x4e00 && c <= 0x9fff) ||
         (c >= 0xf900 && c <= 0xfaff) || (c >= 0x20000 && c <= 0x2a6df) ||
         (c >= 0x2a700 && c <= 0x2b81f) || (c >= 0x2b920 && c <= 0x2ceaf) ||
         (c >= 0x2f800 && c <= 0x2fa1f);
}

enum { DROPPED = -1 };

static int32_t clean_as_bert(int32_t c) {
  if (c == '\t' || c == '\n' || c == '\r') return ' ';
  if (c == 0xfffd || class_of(c) == CONTROL) return DROPPED;
  return is_space(c) ? ' ' : c;
}

static int32_t clean_as_nmt(int32_t c) {
  if (c == '\t' || c == '\n' || c == '\f' || c == '\r' || c == 0x1680 ||
      (c >= 0x200b && c <= 0x200f) || c == 0x2028 || c == 0x2029 || c == 0x2581 || c == 0xfeff ||
      c == 0xfffd) {
    return ' ';
  }
  return (c > 0 && c < ' ') || c == 0x7f || c == 0x8f || c == 0x9f ? DROPPED : c;
}

// Gives how many characters take the place of one.
static int map_character(EditKind kind, int32_t c, int32_t out[3]) {
  switch (kind) {
    case LOWERCASE: return lower_case(c, out);
    case DROP_MARKS: *out = class_of(c) == MARK || class_of(c) == NONSPACING ? DROPPED : c; break;
    case DROP_NONSPACING_MARKS: *out = class_of(c) == NONSPACING ? DROPPED : c; break;
    case CLEAN_AS_BERT: *out = clean_as_bert(c); break;
    case CLEAN_AS_NMT: *out = clean_as_nmt(c); break;
    default: out[0] = out[2] = is_ideograph(c) ? ' ' : c, out[1] = c; return out[0] == c ? 1 : 3;
  }
  return *out != DROPPED;
}

static Error map_characters(Rewriter *writer, EditKind kind) {
  Span text = writer->from.span;
  for (size_t at = 0, end = 0; at < text.length; at = end) {
    int32_t code = next_code(text, &end), codes[3];
    if (code >= ' ' && code < 0x7f && (kind != LOWERCASE || code < 'A' || code > 'Z')) continue;
    int count = map_character(kind, code, codes);
    if (count == 1 && codes[0] == code) continue;
    TRY(rewrite_keep(writer, at));
    writer->done = end;
    for (int i = 0; i < count; i++) TRY(rewrite_insert(writer, spell_code(codes[i], (char[4]){0})));
  }
  return NULL;
}

static Error apply(const Edit *edit, Rewriter *writer, Region **region, size_t most) {
  Span text = writer->from.span;
  switch (edit->kind) {
    case NFC:
    case NFD: return normalise(writer, false, edit->kind == NFC);
    case NFKC:
    case NFKD: return normalise(writer, true, edit->kind == NFKC);
    case PREPEND: return rewrite_put(writer, span_of(edit->to), 0);
    case REPLACE: return replace_all(writer, span_of(edit->from), span_of(edit->to));
    case REPLACE_MATCHES: return replace_matches(writer, edit, region, most);
    case CHARSMAP: return charsmap_apply(span_of(edit->from), writer, most);
    case STRIP_LEFT: return replace_part(writer, 0, leading_space(text), LITERAL(""));
    case STRIP_RIGHT:
      return replace_part(writer, text.length - trailing_space(text), text.length, LITERAL(""));
    default: return map_characters(writer, edit->kind);
  }
}

static bool needs_tables(EditKind kind) {
  return kind <= NFKD || kind == CHARSMAP || (kind >= LOWERCASE && kind <= CLEAN_AS_BERT);
}

Error normalizer_run(const Normalizer *normalizer, bool takes_prefix, Text *text,
                     Scratch *scratch) {
  size_t most = MOST_TIMES_LONGER * text->span.length + MOST_BYTES_MORE, spare = 0;
  for (size_t i = 0; i < normalizer->edits.count && text->span.length > 0; i++) {
    const Edit *edit = &normalizer->edits.at[i];
    if (edit->kind == PREPEND && !takes_prefix) continue;
    if (needs_tables(edit->kind)) TRY(open_tables_for(text->span));
    Rewriter writer = rewriter_of(*text, &scratch->drafts[spare]);
    TRY(apply(edit, &writer, &scratch->region, most));
    TRY(rewrite_finish(&writer, text));
    if (text->span.length > most) return OVERGROWN;
    if (text->span.data != writer.from.span.data) spare = !spare;
  }
  return NULL;
}

void normalizer_free(Normalizer *normalizer) {
  for (size_t i = 0; i < normalizer->edits.count; i++) {
    free(normalizer->edits.at[i].from.at);
    free(normalizer->edits.at[i].to.at);
    pattern_free(&normalizer->edits.at[i].pattern);
  }
  free(normalizer->edits.at);
}

void scratch_free(Scratch *scratch) {
  for (int i = 0; i < 2; i++) draft_free(&scratch->drafts[i]);
  region_free(scratch->region);
}
