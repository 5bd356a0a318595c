// Text that remembers where it came from, as normalizers and stages rewrite it.
#pragma once

#include "tokenizer/list.h"

#define LITERAL(text) ((Span){text, sizeof(text) - 1})

typedef struct Range {
  uint32_t begin, end;
} Range;

typedef LIST(Range) Ranges;

typedef struct Text {
  Span span;
  const Range *sources;  // for each byte, a character of the original; NULL if not needed
} Text;

static inline Text text_part(Text text, size_t begin, size_t end) {
  return (Text){span_part(text.span, begin, end), text.sources ? text.sources + begin : NULL};
}

// Where a text is written. All zeros is an empty one.
typedef struct Draft {
  Bytes bytes;
  Ranges sources;
} Draft;

static inline void draft_free(Draft *draft) {
  free(draft->bytes.at);
  free(draft->sources.at);
}

// Writes a changed copy of a text, which is not empty, from left to right.
typedef struct Rewriter {
  Text from;
  Draft *out;
  size_t done;  // bytes of `from` that are dealt with; raise it to drop some
} Rewriter;

static inline Rewriter rewriter_of(Text from, Draft *out) {
  out->bytes.count = out->sources.count = 0;
  return (Rewriter){from, out};
}

// Copies what is left before `end`.
static inline Error rewrite_keep(Rewriter *writer, size_t end) {
  if (end <= writer->done) return NULL;
  Text part = text_part(writer->from, writer->done, end);
  Draft *out = writer->out;
  writer->done = end;
  TRY(bytes_append(&out->bytes, part.span));
  if (!part.sources) return NULL;
  TRY(RESERVE(&out->sources, part.span.length));
  memcpy(out->sources.at + out->sources.count, part.sources, part.span.length * sizeof(Range));
  out->sources.count += part.span.length;
  return NULL;
}

// Writes new bytes, which stem from the byte at `source`.
static inline Error rewrite_put(Rewriter *writer, Span bytes, size_t source) {
  Draft *out = writer->out;
  TRY(bytes_append(&out->bytes, bytes));
  for (size_t i = 0; writer->from.sources && i < bytes.length; i++) {
    PUSH(&out->sources, writer->from.sources[source]);
  }
  return NULL;
}

// Writes new bytes, which stem from the last byte that is dealt with.
static inline Error rewrite_insert(Rewriter *writer, Span bytes) {
  return rewrite_put(writer, bytes, writer->done ? writer->done - 1 : 0);
}

// Copies the rest, and gives the copy. A text that nothing has changed is not copied.
static inline Error rewrite_finish(Rewriter *writer, Text *text) {
  const Draft *out = writer->out;
  *text = writer->from;
  if (writer->done == 0 && out->bytes.count == 0) return NULL;
  TRY(rewrite_keep(writer, writer->from.span.length));
  text->span = (Span){out->bytes.count ? out->bytes.at : "", out->bytes.count};
  text->sources = text->sources && out->bytes.count ? out->sources.at : NULL;
  return NULL;
}
