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

// Reads the character at `*at`, and moves past it.
static int32_t next_code(Span text, size_t *at) {
  bool is_whole = false;
  size_t length = scan_character(text, *at, &is_whole);
  int32_t code = (uint8_t)text.data[(*at)++] & (length == 1 ? 0xff : 0x7f >> length);
  while (--length) code = code << 6 | (text.data[(*at)++] & 0x3f);
  return code;
}

static bool is_space(int32_t c) {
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
  ptrdiff_t (*reencode)(int32_t *codes, ptrdiff_t count, int options);
  const Property *(*property)(int32_t code);
} utf8proc;

static void open_utf8proc(void) {
  void *library = dlopen("libutf8proc.so.3", RTLD_NOW | RTLD_NODELETE);
  if (!library) library = dlopen("libutf8proc.so.2", RTLD_NOW | RTLD_NODELETE);
  if (!library) return;
  *(void **)&utf8proc.decompose = dlsym(library, "utf8proc_decompose_char");
  *(void **)&utf8proc.reencode = dlsym(library, "utf8proc_reencode");
  *(void **)&utf8proc.property = dlsym(library, "utf8proc_get_property");
}

static void flush_marks(Queue *marks, Ids *codes) {
  for (size_t at = codes->count - marks->count; marks->count > 0; at++) {
    codes->at[at] = (int32_t)(queue_take(marks).tie & INT32_MAX);
  }
}

// Sorts each run of combining marks here, since utf8proc takes quadratic time over a long one.
static Error decompose(Span text, int options, Ids *codes, Queue *marks) {
  for (size_t at = 0; at < text.length;) {
    int32_t parts[LONGEST_DECOMPOSITION];
    ptrdiff_t count =
        utf8proc.decompose(next_code(text, &at), parts, LONGEST_DECOMPOSITION, options, &(int){0});
    if (count < 0 || count > LONGEST_DECOMPOSITION) return "utf8proc cannot decompose the text";
    for (ptrdiff_t i = 0; i < count; i++) {
      int class = utf8proc.property(parts[i])->combining_class;
      if (class == 0) flush_marks(marks, codes);
      if (class != 0)
        TRY(queue_add(marks, (Ranked){class, (int64_t)codes->count << 32 | parts[i]}));
      PUSH(codes, parts[i]);
    }
  }
  flush_marks(marks, codes);
  return RESERVE(codes, 1);  // for the zero that `reencode` ends with
}

Error normalise(NormalForm form, Span *text, Bytes *buffer) {
  if (form == AS_WRITTEN || ascii_length(*text) == text->length) return NULL;

  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_utf8proc);
  if (!utf8proc.decompose || !utf8proc.reencode || !utf8proc.property) {
    return "this tokenizer needs utf8proc; on Debian or Ubuntu, install libutf8proc-dev";
  }
  int options = STABLE | (form == NFC || form == NFKC ? COMPOSE : DECOMPOSE) |
                (form == NFKC || form == NFKD ? COMPATIBLE : 0);
  Ids codes = {0};
  Queue marks = {0};
  buffer->count = 0;
  Error error = decompose(*text, options, &codes, &marks);
  if (!error) {
    ptrdiff_t length = utf8proc.reencode(codes.at, (ptrdiff_t)codes.count, options);
    error = length < 0 ? "utf8proc cannot compose the text"
                       : bytes_append(buffer, (Span){(const char *)codes.at, (size_t)length});
  }
  free(codes.at);
  free(marks.at);
  *text = (Span){buffer->at, buffer->count};
  return error;
}
