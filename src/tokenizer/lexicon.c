#include "tokenizer/lexicon.h"

#define UNKNOWN_PENALTY 10.0  // below the least score, as in SentencePiece

Error lexicon_add(Lexicon *lexicon, Span spelling, int32_t id, double score) {
  if (spelling.length > MAX_PIECE_LENGTH || utf8_valid_length(spelling) < spelling.length) {
    return fail("a token must be up to %d bytes of UTF-8", MAX_PIECE_LENGTH);
  }
  if (lexicon->nodes.count == 0 || score < lexicon->least_score) lexicon->least_score = score;
  if (lexicon->nodes.count == 0) PUSH(&lexicon->nodes, (Prefix){ABSENT});
  int32_t node = 0;
  for (size_t at = 0; at < spelling.length;) {
    int32_t code = next_code(spelling, &at), *child = NULL;
    TRY(dictionary_place(&lexicon->children, PAIR_KEY(node, code), &child));
    if (*child == ABSENT) {
      PUSH(&lexicon->nodes, (Prefix){ABSENT});
      *child = (int32_t)lexicon->nodes.count - 1;
    }
    node = *child;
  }
  lexicon->nodes.at[node] = (Prefix){id, score};
  return NULL;
}

// Follows the character at `*at`, and moves past it.
static int32_t descend(const Lexicon *lexicon, int32_t node, Span word, size_t *at) {
  int32_t code = next_code(word, at);
  return dictionary_get(&lexicon->children, PAIR_KEY(node, code));
}

int32_t lexicon_find(const Lexicon *lexicon, Span spelling) {
  int32_t node = lexicon->nodes.count ? 0 : ABSENT;
  for (size_t at = 0; at < spelling.length && node != ABSENT;) {
    node = descend(lexicon, node, spelling, &at);
  }
  return node;
}

static bool is_too_long(const Lexicon *lexicon, Span word) {
  size_t count = 0;
  for (size_t at = 0; word.length > lexicon->longest_word && at < word.length; at++) {
    count += (word.data[at] & 0xc0) != 0x80;
  }
  return count > lexicon->longest_word;
}

Error lexicon_cut_greedily(const Lexicon *lexicon, Span word, Parts *parts) {
  bool is_known = !is_too_long(lexicon, word);
  for (size_t done = 0; is_known && done < word.length;) {
    Part longest = {ABSENT};
    int32_t node = done ? lexicon->inner_root : 0;
    for (size_t at = done; at < word.length && node != ABSENT;) {
      node = descend(lexicon, node, word, &at);
      if (node == ABSENT || lexicon->nodes.at[node].id == ABSENT) continue;
      longest = (Part){lexicon->nodes.at[node].id, (uint32_t)at};
    }
    PUSH(parts, longest);
    is_known = longest.id != ABSENT;
    done = longest.end;
  }
  if (is_known) return NULL;
  parts->count = 0;
  PUSH(parts, (Part){ABSENT, (uint32_t)word.length});
  return NULL;
}

// Of equal ways, the first stays: that with the longest last token.
static void offer(Path *paths, size_t begin, size_t end, int32_t id, double score) {
  score += paths[begin].score;
  if (paths[end].length && score <= paths[end].score) return;
  paths[end] = (Path){score, id, (uint32_t)(end - begin)};
}

static void find_paths(const Lexicon *lexicon, Span word, Path *paths) {
  for (size_t begin = 0, next = 0; begin < word.length; begin = next) {
    next = begin + character_length(word, begin);
    bool is_known = false;
    int32_t node = 0;
    for (size_t at = begin; at < word.length && node != ABSENT;) {
      node = descend(lexicon, node, word, &at);
      if (node == ABSENT || lexicon->nodes.at[node].id == ABSENT) continue;
      offer(paths, begin, at, lexicon->nodes.at[node].id, lexicon->nodes.at[node].score);
      is_known |= at == next;
    }
    if (!is_known) offer(paths, begin, next, ABSENT, lexicon->least_score - UNKNOWN_PENALTY);
  }
}

Error lexicon_cut_by_score(const Lexicon *lexicon, Span word, int32_t unknown, Paths *paths,
                           Parts *parts) {
  TRY(RESERVE(paths, word.length + 1));
  memset(paths->at, 0, (word.length + 1) * sizeof(Path));
  find_paths(lexicon, word, paths->at);
  for (size_t end = word.length, begin = 0; end > 0; end = begin) {
    int32_t id = paths->at[end].id;
    begin = end - paths->at[end].length;
    if (id == ABSENT || id == unknown) {
      while (begin > 0 && (paths->at[begin].id == ABSENT || paths->at[begin].id == unknown)) {
        begin -= paths->at[begin].length;
      }
      int32_t node = lexicon_find(lexicon, span_part(word, begin, end));
      id = node == ABSENT ? ABSENT : lexicon->nodes.at[node].id;
    }
    PUSH(parts, (Part){id, (uint32_t)end});
  }
  for (size_t left = 0, right = parts->count - 1; left < right; left++, right--) {
    Part held = parts->at[left];
    parts->at[left] = parts->at[right];
    parts->at[right] = held;
  }
  return NULL;
}

void lexicon_free(Lexicon *lexicon) {
  dictionary_free(&lexicon->children);
  free(lexicon->nodes.at);
}
