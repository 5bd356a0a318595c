#include "tokenizer/splitter.h"

static Error add_length(Ids *lengths, int32_t length) {
  size_t at = 0;
  while (at < lengths->count && lengths->at[at] > length) at++;
  if (at < lengths->count && lengths->at[at] == length) return NULL;
  TRY(RESERVE(lengths, 1));
  memmove(lengths->at + at + 1, lengths->at + at, (lengths->count++ - at) * sizeof length);
  lengths->at[at] = length;
  return NULL;
}

// What \w means in Rust's regex, by which the tokenizers library finds the ends of a word.
#define WORD_CHARACTER "[\\p{Alphabetic}\\p{M}\\p{Nd}\\p{Pc}\\p{Join_Control}]"
#define LITERAL(text) ((Span){text, sizeof(text) - 1})

#define MARK LITERAL("\xe2\x96\x81")

static bool starts_with(Span text, Span start) {
  return text.length >= start.length && memcmp(text.data, start.data, start.length) == 0;
}

// Appends `text` with `to` for each `from`.
static Error replace(Span text, Span from, Span to, Bytes *out) {
  size_t done = 0;
  for (size_t at = 0; at < text.length;) {
    if (text.data[at] != from.data[0] || !starts_with(span_part(text, at, text.length), from)) {
      at++;
      continue;
    }
    TRY(bytes_append(out, span_part(text, done, at)));
    TRY(bytes_append(out, to));
    done = at += from.length;
  }
  return bytes_append(out, span_part(text, done, text.length));
}

// Points `*text` at its normal form with the edits made, which may lie in one of the buffers.
static Error edit_text(const Splitter *splitter, bool takes_prefix, Span *text, Bytes buffers[2]) {
  TRY(normalise(splitter->form, text, &buffers[1]));
  for (size_t i = 0; i < splitter->edits.count && text->length > 0; i++) {
    const Edit *edit = &splitter->edits.at[i];
    Span from = {edit->from.at, edit->from.count}, to = {edit->to.at, edit->to.count};
    Bytes *out = &buffers[i % 2];
    out->count = 0;
    if (from.length == 0 && takes_prefix) TRY(bytes_append(out, to));
    TRY(from.length ? replace(*text, from, to, out) : bytes_append(out, *text));
    *text = (Span){out->at, out->count};
  }
  return NULL;
}

Error splitter_add_edit(Splitter *splitter, Span from, Span to) {
  if (splitter->edits.count == MAX_STAGES) return fail("over %d normalizers", MAX_STAGES);
  if (from.length > MAX_EDIT_LENGTH || to.length > MAX_EDIT_LENGTH ||
      utf8_valid_length(from) < from.length || utf8_valid_length(to) < to.length) {
    return fail("a normalizer's text must be up to %d bytes of UTF-8", MAX_EDIT_LENGTH);
  }
  size_t growth = from.length && to.length > from.length ? to.length / from.length + 1 : 1;
  if ((splitter->growth += growth - 1) > MAX_GROWTH) return "its normalizers grow a text too much";
  PUSH(&splitter->edits, (Edit){0});
  Edit *edit = &splitter->edits.at[splitter->edits.count - 1];
  TRY(bytes_append(&edit->from, from));
  return bytes_append(&edit->to, to);
}

Error splitter_add_token(Splitter *splitter, Span text, Added token) {
  if (text.length == 0 || text.length > MAX_ADDED_LENGTH || utf8_valid_length(text) < text.length) {
    return fail("an added token must be 1 to %d bytes of UTF-8", MAX_ADDED_LENGTH);
  }
  if (token.is_single_word && !splitter->after_word.code) {
    TRY(pattern_compile(&splitter->after_word, LITERAL("(?<=" WORD_CHARACTER ")")));
    TRY(pattern_compile(&splitter->before_word, LITERAL(WORD_CHARACTER)));
  }
  if (token.is_normalised) TRY(edit_text(splitter, true, &text, splitter->normal));
  if (text.length == 0) return "the normalizer leaves nothing of an added token";
  Matcher *matcher = token.is_normalised ? &splitter->normalised : &splitter->raw;
  PUSH(&splitter->added, token);
  if (text.length > splitter->longest_added) splitter->longest_added = text.length;
  TRY(dictionary_set(&matcher->places, text, (int32_t)splitter->added.count - 1));
  return add_length(&matcher->lengths[(uint8_t)text.data[0]], (int32_t)text.length);
}

Error splitter_add_stage(Splitter *splitter, StageKind kind, Span pattern) {
  if (splitter->stage_count == MAX_STAGES) return fail("over %d pre-tokenizers", MAX_STAGES);
  Stage *stage = &splitter->stages[splitter->stage_count++];
  *stage = (Stage){kind};
  return kind <= MATCHES ? pattern_compile(&stage->pattern, pattern) : NULL;
}

Error splitter_add_joints(Splitter *splitter, Span token) {
  if (token.length == 0 || utf8_valid_length(token) < token.length) return NULL;
  size_t at = character_length(token, 0);
  if (at == token.length) return dictionary_set(&splitter->joints, token, 0);
  for (size_t before = 0, end = 0; at < token.length; before = at, at = end) {
    end = at + character_length(token, at);
    TRY(dictionary_set(&splitter->joints, span_part(token, before, end), 0));
  }
  return NULL;
}

// One run over a text.
typedef struct Pass {
  const Splitter *splitter;
  const Sink *sink;
  Region *region;
  Start start;  // of what is left of the text
  Bytes normal[2], spaced[MAX_STAGES];
} Pass;

static Error give_word(Pass *pass, Span word) {
  const Dictionary *joints = &pass->splitter->joints;
  size_t done = 0, at = joints->entries.count ? character_length(word, 0) : word.length;
  pass->start = AFTER_TOKEN;
  for (size_t before = 0, end = 0; at < word.length; before = at, at = end) {
    end = at + character_length(word, at);
    if (dictionary_get(joints, span_part(word, before, end)) != ABSENT) continue;
    if (dictionary_get(joints, span_part(word, at, end)) == ABSENT) continue;
    TRY(pass->sink->word(pass->sink->context, span_part(word, done, at)));
    done = at;
  }
  return pass->sink->word(pass->sink->context, span_part(word, done, word.length));
}

static Error respell(StageKind kind, Start start, Span text, Bytes *out) {
  bool has_space = text.data[0] == ' ';
  out->count = 0;
  if (kind == LEADING_SPACE) {
    if (!has_space) PUSH(out, ' ');
    return bytes_append(out, text);
  }
  bool leads = kind == MARKS_AND_EACH ? start != AFTER_TEXT : kind != MARKS && start == AT_START;
  if (leads && !has_space && !starts_with(text, MARK)) TRY(bytes_append(out, MARK));
  return replace(text, LITERAL(" "), MARK, out);
}

static Error split_words(Pass *pass, int level, Span text) {
  if (text.length == 0) return NULL;
  if (level == pass->splitter->stage_count) return give_word(pass, text);
  const Stage *stage = &pass->splitter->stages[level];
  if (stage->kind > MATCHES) {
    Bytes *spaced = &pass->spaced[level];
    TRY(respell(stage->kind, pass->start, text, spaced));
    return split_words(pass, level + 1, (Span){spaced->at, spaced->count});
  }
  for (size_t done = 0, from = 0; done < text.length;) {
    Match match;
    TRY(pattern_find(&stage->pattern, &pass->region, text, from, &match));
    Span gap = span_part(text, done, match.begin);
    if (stage->kind == MATCHES_AND_GAPS) TRY(split_words(pass, level + 1, gap));
    if (gap.length > 0) pass->start = AFTER_TOKEN;
    TRY(split_words(pass, level + 1, span_part(text, match.begin, match.end)));
    done = from = match.end;
    // An empty match cuts the text too, and the next search starts a character later.
    if (match.begin == match.end && from < text.length) from += character_length(text, from);
  }
  return NULL;
}

// The place of the longest added token that starts at `at`, or ABSENT.
static int32_t match_at(const Matcher *matcher, Span text, size_t at, size_t *end) {
  const Ids *lengths = &matcher->lengths[(uint8_t)text.data[at]];
  for (size_t i = 0; i < lengths->count; i++) {
    size_t stop = at + (size_t)lengths->at[i];
    if (stop > text.length) continue;
    int32_t place = dictionary_get(&matcher->places, span_part(text, at, stop));
    if (place == ABSENT) continue;
    *end = stop;
    return place;
  }
  return ABSENT;
}

static Error split_added(Pass *pass, const Matcher *matcher, Span text);

// Takes text in which `matcher` found nothing to the next step.
static Error split_rest(Pass *pass, const Matcher *matcher, Span text) {
  const Splitter *splitter = pass->splitter;
  if (matcher == &splitter->normalised) return split_words(pass, 0, text);
  TRY(edit_text(splitter, pass->start != AFTER_TEXT, &text, pass->normal));
  return split_added(pass, &splitter->normalised, text);
}

static Error touches_word(const Splitter *splitter, Span text, size_t begin, size_t end,
                          bool *touches) {
  TRY(pattern_holds(&splitter->after_word, text, begin, touches));
  return *touches ? NULL : pattern_holds(&splitter->before_word, text, end, touches);
}

// As in the tokenizers library, the search goes on from a token's own end, so it also finds a token
// within the white space that another has swallowed.
static Error split_added(Pass *pass, const Matcher *matcher, Span text) {
  size_t done = 0, space_end = 0;
  for (size_t at = 0, end = 0; at < text.length; at = end) {
    end = at + 1;
    int32_t place = match_at(matcher, text, at, &end);
    if (place == ABSENT) continue;
    const Added *token = &pass->splitter->added.at[place];
    if (token->is_special && pass->sink->splits_special) continue;
    bool is_in_word = false;
    if (token->is_single_word) TRY(touches_word(pass->splitter, text, at, end, &is_in_word));
    if (is_in_word) continue;
    if (token->strips_right && space_end < end) {
      space_end = end + leading_space(span_part(text, end, text.length));
    }
    size_t stop = token->strips_right ? space_end : end;
    if (token->strips_left && stop <= done) continue;
    Span before = span_part(text, done, done < at ? at : done);
    if (token->strips_left) before.length -= trailing_space(before);
    TRY(split_rest(pass, matcher, before));
    TRY(pass->sink->added(pass->sink->context, token->id));
    pass->start = AFTER_TOKEN;
    done = stop;
  }
  return split_rest(pass, matcher, span_part(text, done, text.length));
}

Error splitter_run(const Splitter *splitter, Span text, const Sink *sink) {
  if (text.length > MAX_TEXT) return "the text is over 1 GiB; give it in parts";
  size_t valid = utf8_valid_length(text);
  if (valid < text.length) return fail("the text is not UTF-8 at byte %zu", valid + 1);
  Pass pass = {splitter, sink, .start = sink->start};
  Error error = split_added(&pass, &splitter->raw, text);
  region_free(pass.region);
  for (int i = 0; i < 2; i++) free(pass.normal[i].at);
  for (int i = 0; i < splitter->stage_count; i++) free(pass.spaced[i].at);
  return error;
}

static void free_matcher(Matcher *matcher) {
  dictionary_free(&matcher->places);
  for (int byte = 0; byte < 256; byte++) free(matcher->lengths[byte].at);
}

void splitter_free(Splitter *splitter) {
  for (int i = 0; i < splitter->stage_count; i++) pattern_free(&splitter->stages[i].pattern);
  pattern_free(&splitter->after_word);
  pattern_free(&splitter->before_word);
  free_matcher(&splitter->raw);
  free_matcher(&splitter->normalised);
  free(splitter->added.at);
  for (size_t i = 0; i < splitter->edits.count; i++) {
    free(splitter->edits.at[i].from.at);
    free(splitter->edits.at[i].to.at);
  }
  free(splitter->edits.at);
  dictionary_free(&splitter->joints);
  for (int i = 0; i < 2; i++) free(splitter->normal[i].at);
  *splitter = (Splitter){0};
}
