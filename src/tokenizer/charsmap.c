#include "tokenizer/charsmap.h"

enum { UNIT = 4, LONGEST_CLUSTER = 5 };  // bytes; a longer cluster goes a character at a time

static uint32_t read_unit(const char *at) {
  uint32_t unit;
  memcpy(&unit, at, UNIT);
  return unit;
}

static Span replacements_of(Span map) {
  return span_part(map, UNIT + (size_t)read_unit(map.data), map.length);
}

Error charsmap_check(Span map) {
  size_t size = map.length < UNIT ? 0 : read_unit(map.data);
  if (size > 0 && size % UNIT == 0 && size <= map.length - UNIT) {
    Span texts = replacements_of(map);
    if (utf8_valid_length(texts) == texts.length) return NULL;
  }
  return "its precompiled_charsmap is damaged";
}

// A place outside the trie has a unit that no byte leads to, and that points past any text.
static uint32_t unit_at(Span map, size_t place) {
  return place < read_unit(map.data) / UNIT ? read_unit(map.data + UNIT * (place + 1)) : UINT32_MAX;
}

static size_t offset_of(uint32_t unit) { return (size_t)(unit >> 10) << (unit & 0x200 ? 8 : 0); }

// The replacement of the shortest key that `part` starts with. Its data is NULL if there is none.
static Span look_up(Span map, Span part) {
  size_t place = offset_of(unit_at(map, 0));
  for (size_t i = 0; i < part.length && part.data[i]; i++) {
    place ^= (uint8_t)part.data[i];
    uint32_t unit = unit_at(map, place);
    if ((unit & 0x800000ffu) != (uint8_t)part.data[i]) break;
    place ^= offset_of(unit);
    if (!(unit & 0x100)) continue;
    Span texts = replacements_of(map);
    size_t start = unit_at(map, place) & INT32_MAX;
    if (start >= texts.length || (texts.data[start] & 0xc0) == 0x80) break;
    return (Span){texts.data + start, strnlen(texts.data + start, texts.length - start)};
  }
  return (Span){0};
}

// The new characters stem from the old ones in turn, and any more from the last.
static Error substitute(Rewriter *writer, size_t begin, size_t end, Span to) {
  TRY(rewrite_keep(writer, begin));
  for (size_t at = 0, length = 0; at < to.length; at += length) {
    length = character_length(to, at);
    if (writer->done < end) writer->done += character_length(writer->from.span, writer->done);
    TRY(rewrite_insert(writer, span_part(to, at, at + length)));
  }
  writer->done = end;
  return NULL;
}

Error charsmap_apply(Span map, Rewriter *writer, size_t most) {
  Span text = writer->from.span;
  for (size_t at = 0, cluster_end = 0, end = 0; at < text.length; at = end) {
    Span to = {0};
    if (at == cluster_end) {
      end = cluster_end = end_of_cluster(text, at);
      if (end - at <= LONGEST_CLUSTER) to = look_up(map, span_part(text, at, end));
      if (!to.data && end - at == 1) continue;
    }
    if (!to.data) {
      end = at + character_length(text, at);
      to = look_up(map, span_part(text, at, end));
    }
    if (to.data) TRY(substitute(writer, at, end, to));
    if (writer->out->bytes.count > most) break;
  }
  // In the tokenizers library, what is left of a text still starts it, which Metaspace asks.
  TRY(rewrite_keep(writer, writer->done ? text.length : 0));
  if (writer->out->sources.count) writer->out->sources.at[0].begin = writer->from.sources[0].begin;
  return NULL;
}
