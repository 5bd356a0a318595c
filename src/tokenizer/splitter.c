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

Error splitter_add_token(Splitter *splitter, Span text, Added token) {
  if (text.length == 0 || text.length > MAX_ADDED_LENGTH || utf8_valid_length(text) < text.length) {
    return fail("an added token must be 1 to %d bytes of UTF-8", MAX_ADDED_LENGTH);
  }
  if (token.is_normalised) TRY(normalise(splitter->form, &text, &splitter->normal));
  Matcher *matcher = token.is_normalised ? &splitter->normalised : &splitter->raw;
  PUSH(&splitter->added, token);
  TRY(dictionary_set(&matcher->places, text, (int32_t)splitter->added.count - 1));
  return add_length(&matcher->lengths[(uint8_t)text.data[0]], (int32_t)text.length);
}

Error splitter_add_stage(Splitter *splitter, Span pattern, bool drops_gaps) {
  if (splitter->stage_count == MAX_STAGES) return fail("over %d pre-tokenizers", MAX_STAGES);
  Stage *stage = &splitter->stages[splitter->stage_count++];
  *stage = (Stage){.drops_gaps = drops_gaps, .adds_space = !pattern.data};
  return pattern.data ? pattern_compile(&stage->pattern, pattern) : NULL;
}

static Error split_words(Splitter *splitter, int level, Span text, const Sink *sink) {
  if (text.length == 0) return NULL;
  if (level == splitter->stage_count) return sink->word(sink->context, text);
  Stage *stage = &splitter->stages[level];
  if (stage->adds_space) {
    stage->spaced.count = 0;
    if (text.data[0] != ' ') PUSH(&stage->spaced, ' ');
    TRY(bytes_append(&stage->spaced, text));
    return split_words(splitter, level + 1, (Span){stage->spaced.at, stage->spaced.count}, sink);
  }
  for (size_t at = 0, begin = 0, end = 0; at < text.length; at = end) {
    TRY(pattern_find(&stage->pattern, text, at, &begin, &end));
    if (!stage->drops_gaps) TRY(split_words(splitter, level + 1, span_part(text, at, begin), sink));
    TRY(split_words(splitter, level + 1, span_part(text, begin, end), sink));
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

static Error split_added(Splitter *splitter, const Matcher *matcher, Span text, const Sink *sink);

// Takes text in which `matcher` found nothing to the next step.
static Error split_rest(Splitter *splitter, const Matcher *matcher, Span text, const Sink *sink) {
  if (matcher == &splitter->normalised) return split_words(splitter, 0, text, sink);
  TRY(normalise(splitter->form, &text, &splitter->normal));
  return split_added(splitter, &splitter->normalised, text, sink);
}

static Error split_added(Splitter *splitter, const Matcher *matcher, Span text, const Sink *sink) {
  size_t done = 0;
  for (size_t at = 0, end = 0; at < text.length; at = end) {
    end = at + 1;
    int32_t place = match_at(matcher, text, at, &end);
    if (place == ABSENT) continue;
    const Added *token = &splitter->added.at[place];
    if (token->is_special && sink->splits_special) continue;
    Span before = span_part(text, done, at);
    if (token->strips_left) before.length -= trailing_space(before);
    if (token->strips_right) end += leading_space(span_part(text, end, text.length));
    TRY(split_rest(splitter, matcher, before, sink));
    TRY(sink->added(sink->context, token->id));
    done = end;
  }
  return split_rest(splitter, matcher, span_part(text, done, text.length), sink);
}

Error splitter_run(Splitter *splitter, Span text, const Sink *sink) {
  if (text.length > MAX_TEXT) return "the text is over 1 GiB; give it in parts";
  size_t valid = utf8_valid_length(text);
  if (valid < text.length) return fail("the text is not UTF-8 at byte %zu", valid + 1);
  return split_added(splitter, &splitter->raw, text, sink);
}

static void free_matcher(Matcher *matcher) {
  dictionary_free(&matcher->places);
  for (int byte = 0; byte < 256; byte++) free(matcher->lengths[byte].at);
}

void splitter_free(Splitter *splitter) {
  for (int i = 0; i < splitter->stage_count; i++) {
    pattern_free(&splitter->stages[i].pattern);
    free(splitter->stages[i].spaced.at);
  }
  free_matcher(&splitter->raw);
  free_matcher(&splitter->normalised);
  free(splitter->added.at);
  free(splitter->normal.at);
  *splitter = (Splitter){0};
}
