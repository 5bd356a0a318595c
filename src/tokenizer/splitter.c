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

#define SPACE_MARK LITERAL("\xe2\x96\x81")

Error splitter_add_token(Splitter *splitter, Span text, Added token) {
  if (text.length == 0 || text.length > MAX_ADDED_LENGTH || utf8_valid_length(text) < text.length) {
    return fail("an added token must be 1 to %d bytes of UTF-8", MAX_ADDED_LENGTH);
  }
  if (token.is_single_word && !splitter->after_word.code) {
    TRY(pattern_compile(&splitter->after_word, LITERAL("(?<=" WORD_CHARACTER ")")));
    TRY(pattern_compile(&splitter->before_word, LITERAL(WORD_CHARACTER)));
  }
  if (token.is_normalised) {
    Text normal = {text};
    TRY(normalizer_run(&splitter->normalizer, true, &normal, &splitter->scratch));
    text = normal.span;
  }
  if (text.length == 0) return "the normalizer leaves nothing of an added token";
  Matcher *matcher = token.is_normalised ? &splitter->normalised : &splitter->raw;
  PUSH(&splitter->added, token);
  if (text.length > splitter->longest_added) splitter->longest_added = text.length;
  TRY(dictionary_set(&matcher->places, text, (int32_t)splitter->added.count - 1));
  return add_length(&matcher->lengths[(uint8_t)text.data[0]], (int32_t)text.length);
}

Error splitter_add_stage(Splitter *splitter, Stage stage, Span pattern) {
  if (splitter->stage_count == MAX_STAGES) return fail("over %d pre-tokenizers", MAX_STAGES);
  Stage *added = &splitter->stages[splitter->stage_count++];
  *added = stage;
  return stage.kind == AT_PATTERN ? pattern_compile(&added->pattern, pattern) : NULL;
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
  Start start;  // of what is left of the text
  Scratch scratch;
  Draft spaced[MAX_STAGES];
} Pass;

static Error give_word(Pass *pass, Text text) {
  const Dictionary *joints = &pass->splitter->joints;
  Span word = text.span;
  size_t done = 0, at = joints->entries.count ? character_length(word, 0) : word.length;
  pass->start = AFTER_TOKEN;
  for (size_t before = 0, end = 0; at < word.length; before = at, at = end) {
    end = at + character_length(word, at);
    if (dictionary_get(joints, span_part(word, before, end)) != ABSENT) continue;
    if (dictionary_get(joints, span_part(word, at, end)) == ABSENT) continue;
    TRY(pass->sink->word(pass->sink->context, text_part(text, done, at)));
    done = at;
  }
  return pass->sink->word(pass->sink->context, text_part(text, done, word.length));
}

// With a normalizer, a piece is first if it stems from the first character: none may, or several.
static bool needs_sources(const Splitter *splitter) {
  for (int i = 0; splitter->normalizer.edits.count && i < splitter->stage_count; i++) {
    if (splitter->stages[i].kind == MARKS_AND_FIRST) return true;
  }
  return false;
}

static bool is_first(const Pass *pass, Text piece) {
  if (!piece.sources) return pass->start == AT_START;
  return pass->sink->start == AT_START && piece.sources[0].begin == 0;
}

static Error respell(const Pass *pass, StageKind kind, Rewriter *writer) {
  Span text = writer->from.span;
  bool has_space = text.data[0] == ' ';
  if (kind == LEADING_SPACE) return has_space ? NULL : rewrite_put(writer, LITERAL(" "), 0);
  bool leads = kind == MARKS_AND_EACH ? pass->start != AFTER_TEXT
                                      : kind != MARKS && is_first(pass, writer->from);
  if (leads && !has_space && !starts_with(text, SPACE_MARK)) {
    TRY(rewrite_put(writer, SPACE_MARK, 0));
  }
  return replace_all(writer, LITERAL(" "), SPACE_MARK);
}

static Error find_match(Pass *pass, const Stage *stage, Span text, size_t from, Match *match) {
  StageKind kind = stage->kind;
  if (kind == AT_PATTERN) {
    return pattern_find(&stage->pattern, &pass->scratch.region, text, from, match);
  }
  for (size_t at = from, end = from; at < text.length; at = end) {
    int32_t code = next_code(text, &end);
    if (kind == AT_SPACE  ? is_space(code)
        : kind == AT_MARK ? code == 0x2581
                          : class_of(code) == PUNCTUATION) {
      *match = (Match){at, end, true};
      return NULL;
    }
  }
  *match = (Match){text.length, text.length};
  return NULL;
}

static Error split_words(Pass *pass, int level, Text text);

// The piece that a stage is gathering from matches and gaps.
typedef struct Gathering {
  int level;
  Text text;
  size_t begin, end;
  bool ends_in_match;
} Gathering;

// Takes the match or gap that follows the piece, up to `end`.
static inline Error gather(Pass *pass, Gathering *piece, size_t end, bool is_match) {
  const Stage *stage = &pass->splitter->stages[piece->level];
  Behaviour behaviour = stage->behaviour;
  is_match ^= stage->is_inverted;
  bool joins = is_match == piece->ends_in_match
                   ? behaviour == CONTIGUOUS
                   : behaviour == (is_match ? JOINS_PREVIOUS : JOINS_NEXT);
  if (!joins && piece->begin < piece->end) {
    TRY(split_words(pass, piece->level + 1, text_part(piece->text, piece->begin, piece->end)));
    piece->begin = piece->end;
  }
  if (is_match && behaviour == REMOVED && piece->begin < end) {
    piece->begin = end;
    pass->start = AFTER_TOKEN;
  }
  piece->end = end;
  piece->ends_in_match = is_match;
  return NULL;
}

static Error split_words(Pass *pass, int level, Text text) {
  size_t length = text.span.length;
  if (length == 0) return NULL;
  if (level == pass->splitter->stage_count) return give_word(pass, text);
  const Stage *stage = &pass->splitter->stages[level];
  if (stage->kind >= LEADING_SPACE) {
    Rewriter writer = rewriter_of(text, &pass->spaced[level]);
    TRY(respell(pass, stage->kind, &writer));
    TRY(rewrite_finish(&writer, &text));
    return split_words(pass, level + 1, text);
  }
  if (stage->kind == AT_PUNCTUATION) TRY(open_tables_for(text.span));
  Gathering piece = {level, text};
  for (size_t from = 0; piece.end < length;) {
    Match match;
    TRY(find_match(pass, stage, text.span, from, &match));
    bool is_idle = match.end == piece.end && from > 0;  // empty, where another match has ended
    if (match.begin > piece.end) TRY(gather(pass, &piece, match.begin, false));
    if (match.is_found && !is_idle) TRY(gather(pass, &piece, match.end, true));
    from = match.end;
    // An empty match cuts the text too, and the next search starts a character later.
    if (match.begin == match.end && from < length) from += character_length(text.span, from);
  }
  return split_words(pass, level + 1, text_part(text, piece.begin, piece.end));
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

static Error split_added(Pass *pass, const Matcher *matcher, Text text);

// Takes text in which `matcher` found nothing to the next step.
static Error split_rest(Pass *pass, const Matcher *matcher, Text text) {
  const Splitter *splitter = pass->splitter;
  if (matcher == &splitter->normalised) return split_words(pass, 0, text);
  TRY(normalizer_run(&splitter->normalizer, pass->start != AFTER_TEXT, &text, &pass->scratch));
  if (text.span.length > UINT32_MAX) return "the normalised text is over 4 GiB; give it in parts";
  return split_added(pass, &splitter->normalised, text);
}

static Error touches_word(const Splitter *splitter, Span text, size_t begin, size_t end,
                          bool *touches) {
  TRY(pattern_holds(&splitter->after_word, text, begin, touches));
  return *touches ? NULL : pattern_holds(&splitter->before_word, text, end, touches);
}

// As in the tokenizers library, the search goes on from a token's own end, so it also finds a token
// within the white space that another has swallowed.
static Error split_added(Pass *pass, const Matcher *matcher, Text whole) {
  Span text = whole.span;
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
    size_t begin = done < at ? at : done;
    if (token->strips_left) begin -= trailing_space(span_part(text, done, begin));
    TRY(split_rest(pass, matcher, text_part(whole, done, begin)));
    if (!token->strips_left) begin = at;
    TRY(pass->sink->added(pass->sink->context, token->id, text_part(whole, begin, stop)));
    pass->start = AFTER_TOKEN;
    done = stop;
  }
  return split_rest(pass, matcher, text_part(whole, done, text.length));
}

static Error find_characters(Span text, Ranges *sources) {
  TRY(RESERVE(sources, text.length));
  for (size_t at = 0, end = 0; at < text.length;) {
    next_code(text, &end);
    for (Range range = {(uint32_t)at, (uint32_t)end}; at < end; at++) sources->at[at] = range;
  }
  return NULL;
}

Error splitter_run(const Splitter *splitter, Span text, const Sink *sink) {
  if (text.length > MAX_TEXT) return "the text is over 1 GiB; give it in parts";
  size_t valid = utf8_valid_length(text);
  if (valid < text.length) return fail("the text is not UTF-8 at byte %zu", valid + 1);
  Pass pass = {splitter, sink, .start = sink->start};
  Ranges sources = {0};
  Error error =
      sink->wants_sources || needs_sources(splitter) ? find_characters(text, &sources) : NULL;
  if (!error) error = split_added(&pass, &splitter->raw, (Text){text, sources.at});
  free(sources.at);
  scratch_free(&pass.scratch);
  for (int i = 0; i < splitter->stage_count; i++) draft_free(&pass.spaced[i]);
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
  normalizer_free(&splitter->normalizer);
  dictionary_free(&splitter->joints);
  scratch_free(&splitter->scratch);
  *splitter = (Splitter){0};
}
