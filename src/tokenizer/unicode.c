#include "tokenizer/unicode.h"

#include <dlfcn.h>
#include <pthread.h>

// How many bytes from `at` can begin a character, and whether they are all of it.
static size_t scan_character(Span text, size_t at, bool *is_whole) {
  const uint8_t *bytes = (const uint8_t *)text.data + at;
  uint8_t lead = bytes[0];
  *is_whole = lead < 0x80;
  if (lead < 0xc2 || lead > 0xf4) return 1;
  size_t needed = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4, length = 1;
  // The second byte rules out overlong forms, surrogates and codes past U+10FFFF.
  uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
  for (; length < needed && at + length < text.length; length++, low = 0x80, high = 0xbf) {
    if (bytes[length] < low || bytes[length] > high) break;
  }
  *is_whole = length == needed;
  return length;
}

size_t character_length(Span text, size_t at) { return scan_character(text, at, &(bool){false}); }

size_t ascii_length(Span text) {
  size_t at = 0;
  for (uint64_t word = 0; at + sizeof word <= text.length; at += sizeof word) {
    memcpy(&word, text.data + at, sizeof word);
    if (word & 0x8080808080808080u) break;
  }
  while (at < text.length && (uint8_t)text.data[at] < 0x80) at++;
  return at;
}

size_t utf8_valid_length(Span text) {
  size_t at = 0;
  for (bool is_whole = true; at < text.length;) {
    size_t length = (uint8_t)text.data[at] < 0x80 ? ascii_length(span_part(text, at, text.length))
                                                  : scan_character(text, at, &is_whole);
    if (!is_whole) break;
    at += length;
  }
  return at;
}

Error utf8_repair(Span text, bool is_final, bool marks_bytes, Bytes *out, size_t *held) {
  for (*held = 0;;) {
    size_t valid = utf8_valid_length(text);
    TRY(bytes_append(out, span_part(text, 0, valid)));
    if (valid == text.length) return NULL;
    bool is_whole = false;
    size_t flawed = scan_character(text, valid, &is_whole);
    text = span_part(text, valid + flawed, text.length);
    if (!is_final && text.length == 0) {
      *held = flawed;
      return NULL;
    }
    for (size_t i = marks_bytes ? flawed : 1; i > 0; i--) TRY(bytes_append(out, REPLACEMENT));
  }
}

Span spell_code(int32_t code, char room[4]) {
  size_t length = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
  for (size_t i = length - 1; i > 0; i--, code >>= 6) room[i] = (char)(0x80 | (code & 0x3f));
  room[0] = (char)(length == 1 ? code : 0xff00 >> length | code);
  return (Span){room, length};
}

bool is_space(int32_t c) {
  return (c >= '\t' && c <= '\r') || c == ' ' || c == 0x85 || c == 0xa0 || c == 0x1680 ||
         (c >= 0x2000 && c <= 0x200a) || c == 0x2028 || c == 0x2029 || c == 0x202f || c == 0x205f ||
         c == 0x3000;
}

size_t leading_space(Span text) {
  size_t length = 0;
  for (size_t at = 0; at < text.length && is_space(next_code(text, &at));) length = at;
  return length;
}

size_t trailing_space(Span text) {
  size_t end = text.length;
  while (end > 0) {
    size_t start = end - 1;
    while (start > 0 && (text.data[start] & 0xc0) == 0x80) start--;
    if (leading_space(span_part(text, start, end)) == 0) break;
    end = start;
  }
  return text.length - end;
}

enum { STABLE = 2, COMPATIBLE = 4, COMPOSE = 8, DECOMPOSE = 16, LONGEST_DECOMPOSITION = 18 };

typedef struct Property {  // how utf8proc's own begins
  int16_t category, combining_class;
} Property;

static struct {
  ptrdiff_t (*decompose)(int32_t code, int32_t *out, ptrdiff_t capacity, int options, int *state);
  ptrdiff_t (*compose)(int32_t *codes, ptrdiff_t count, int options);
  int32_t (*lower)(int32_t code);
  bool (*breaks)(int32_t before, int32_t after, int32_t *state);
  const Property *(*property)(int32_t code);
  bool is_open;
} utf8proc;

static void open_utf8proc(void) {
  void *library = dlopen("libutf8proc.so.3", RTLD_NOW | RTLD_NODELETE);
  if (!library) library = dlopen("libutf8proc.so.2", RTLD_NOW | RTLD_NODELETE);
  if (!library) return;
#define FIND(field, name) (*(void **)&utf8proc.field = dlsym(library, "utf8proc_" name))
  utf8proc.is_open = FIND(decompose, "decompose_char") && FIND(compose, "normalize_utf32") &&
                     FIND(lower, "tolower") && FIND(breaks, "grapheme_break_stateful") &&
                     FIND(property, "get_property");
}

Error open_tables_for(Span text) {
  if (ascii_length(text) == text.length) return NULL;
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_utf8proc);
  if (utf8proc.is_open) return NULL;
  return "this tokenizer needs utf8proc; on Debian or Ubuntu, install libutf8proc-dev";
}

enum { MN = 6, MC, ME, PC = 12, PO = 18, CC = 26, CF, CO = 29 };  // utf8proc's categories

Class class_of(int32_t code) {
  if (code < 0x80) {
    if (code < ' ' || code == 0x7f) return CONTROL;
    bool is_letter = (code | 0x20) >= 'a' && (code | 0x20) <= 'z';
    return is_letter || code == ' ' || (code >= '0' && code <= '9') ? ORDINARY : PUNCTUATION;
  }
  int category = utf8proc.property(code)->category;
  if (category == CC || category == CF || category == CO) return CONTROL;
  if (category >= PC && category <= PO) return PUNCTUATION;
  return category == MN ? NONSPACING : category == MC || category == ME ? MARK : ORDINARY;
}

int lower_case(int32_t code, int32_t lower[2]) {
  lower[0] = code >= 0x80 ? utf8proc.lower(code) : code >= 'A' && code <= 'Z' ? code | 0x20 : code;
  lower[1] = 0x307;
  return code == 0x130 ? 2 : 1;  // the capital I with a dot keeps it
}

size_t end_of_cluster(Span text, size_t at) {
  int32_t before = next_code(text, &at), state = 0;
  for (size_t end = at; at < text.length; at = end) {
    int32_t code = next_code(text, &end);
    if (before < 0x80 && code < 0x80) return before == '\r' && code == '\n' ? end : at;
    if (utf8proc.breaks(before, code, &state)) break;
    before = code;
  }
  return at;
}

// A character of a normal form. As in the tokenizers library, offsets come from counting: it stems
// from the next character of the text if it takes any, and else from the last one taken.
typedef struct Letter {
  int32_t code, takes;
} Letter;

typedef LIST(Letter) Letters;

static int combining_class(int32_t code) { return utf8proc.property(code)->combining_class; }

static void flush_marks(Queue *marks, Letters *letters) {
  for (size_t at = letters->count - marks->count; marks->count > 0; at++) {
    int32_t packed = (int32_t)(queue_take(marks).tie & INT32_MAX);
    letters->at[at] = (Letter){packed >> 1, packed & 1};
  }
}

// Sorts each run of combining marks here, since utf8proc takes quadratic time over a long one.
static Error decompose(Span text, int options, Letters *letters, Queue *marks) {
  for (size_t at = 0; at < text.length;) {
    int32_t parts[LONGEST_DECOMPOSITION];
    ptrdiff_t count =
        utf8proc.decompose(next_code(text, &at), parts, LONGEST_DECOMPOSITION, options, &(int){0});
    if (count < 0 || count > LONGEST_DECOMPOSITION) return "utf8proc cannot decompose the text";
    for (ptrdiff_t i = 0; i < count; i++) {
      Ranked mark = {combining_class(parts[i]),
                     (int64_t)letters->count << 32 | parts[i] << 1 | (i == 0)};
      if (mark.order == 0) flush_marks(marks, letters);
      if (mark.order != 0) TRY(queue_add(marks, mark));
      PUSH(letters, (Letter){parts[i], i == 0});
    }
  }
  flush_marks(marks, letters);
  return NULL;
}

// A letter joins the last starter, unless one of its class or a higher lies between them.
static void compose(Letters *letters) {
  Letter *starter = NULL;
  size_t kept = 0;
  int last_class = -1;  // of the letters since the starter
  for (size_t i = 0; i < letters->count; i++) {
    Letter letter = letters->at[i];
    int class = combining_class(letter.code);
    int32_t pair[2] = {starter ? starter->code : 0, letter.code};
    if (starter && last_class < class && utf8proc.compose(pair, 2, STABLE | COMPOSE) == 1) {
      *starter = (Letter){pair[0], starter->takes + letter.takes};
      continue;
    }
    if (class == 0) starter = &letters->at[kept];
    last_class = class == 0 ? -1 : class;
    letters->at[kept++] = letter;
  }
  letters->count = kept;
}

static Error write_letters(Rewriter *writer, const Letters *letters) {
  for (size_t i = 0; i < letters->count; i++) {
    Letter letter = letters->at[i];
    size_t source = letter.takes || writer->done == 0 ? writer->done : writer->done - 1;
    TRY(rewrite_put(writer, spell_code(letter.code, (char[4]){0}), source));
    while (letter.takes--) next_code(writer->from.span, &writer->done);
  }
  return NULL;
}

// ASCII stays as it is, but for a character that marks follow.
static Error normalise_runs(Rewriter *writer, int options, bool composes, Letters *letters,
                            Queue *marks) {
  Span text = writer->from.span;
  for (size_t end = 0;;) {
    size_t ascii = ascii_length(span_part(text, end, text.length));
    if (end + ascii == text.length) return NULL;
    size_t begin = ascii ? end + ascii - 1 : end;
    for (end += ascii; end < text.length && (uint8_t)text.data[end] >= 0x80;) end++;
    letters->count = 0;
    TRY(decompose(span_part(text, begin, end), options, letters, marks));
    if (composes) compose(letters);
    TRY(rewrite_keep(writer, begin));
    TRY(write_letters(writer, letters));
  }
}

Error normalise(Rewriter *writer, bool is_compatible, bool composes) {
  Letters letters = {0};
  Queue marks = {0};
  int options = STABLE | DECOMPOSE | (is_compatible ? COMPATIBLE : 0);
  Error error = normalise_runs(writer, options, composes, &letters, &marks);
  free(letters.at);
  free(marks.at);
  return error;
}
