#include "tokenizer/pattern.h"

#include <dlfcn.h>
#include <pthread.h>

enum {
  NOT_EMPTY = 0x4,
  MULTILINE = 0x400,
  UNICODE_CLASSES = 0x20000,
  UTF = 0x80000,
  NO_BACKSLASH_C = 0x100000,
  NO_UTF_CHECK = 0x40000000,
  JIT_COMPLETE = 1,
  NO_MATCH = -1,
};

static struct {
  void *(*compile)(const char *, size_t, uint32_t options, int *error, size_t *at, void *context);
  int (*jit_compile)(void *code, uint32_t options);
  void *(*match_data_create)(uint32_t pairs, void *context);
  int (*match)(const void *code, const char *, size_t, size_t from, uint32_t options, void *match,
               void *context);
  size_t *(*get_ovector_pointer)(void *match);
  int (*get_error_message)(int error, char *message, size_t capacity);
  void (*match_data_free)(void *match);
  void (*code_free)(void *code);
  bool is_open;
} pcre;

static void open_pcre(void) {
  void *library = dlopen("libpcre2-8.so.0", RTLD_NOW | RTLD_NODELETE);
#define FIND(name) (*(void **)&pcre.name = dlsym(library, "pcre2_" #name "_8"))
  pcre.is_open = library && FIND(compile) && FIND(jit_compile) && FIND(match_data_create) &&
                 FIND(match) && FIND(get_ovector_pointer) && FIND(get_error_message) &&
                 FIND(match_data_free) && FIND(code_free);
}

static Error explain(int code) {
  char message[256] = "";
  pcre.get_error_message(code, message, sizeof message);
  return fail("the split pattern fails: %s", message);
}

Error pattern_compile(Pattern *pattern, Span source) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_pcre);
  if (!pcre.is_open) return "needs PCRE2; on Debian or Ubuntu, install libpcre2-8-0";
  int code = 0;
  uint32_t options = UTF | UNICODE_CLASSES | MULTILINE | NO_BACKSLASH_C;
  pattern->code = pcre.compile(source.data, source.length, options, &code, &(size_t){0}, NULL);
  if (!pattern->code) return explain(code);
  pcre.jit_compile(pattern->code, JIT_COMPLETE);  // without it, matching is only slower
  pattern->match = pcre.match_data_create(1, NULL);
  return pattern->match ? NULL : OUT_OF_HOST_MEMORY;
}

Error pattern_find(const Pattern *pattern, Span text, size_t from, size_t *begin, size_t *end) {
  int code = pcre.match(pattern->code, text.data, text.length, from, NO_UTF_CHECK | NOT_EMPTY,
                        pattern->match, NULL);
  if (code < NO_MATCH) return explain(code);
  const size_t *found = pcre.get_ovector_pointer(pattern->match);
  *begin = code == NO_MATCH ? text.length : found[0];
  *end = code == NO_MATCH ? text.length : found[1];
  return NULL;
}

void pattern_free(Pattern *pattern) {
  if (pattern->match) pcre.match_data_free(pattern->match);
  if (pattern->code) pcre.code_free(pattern->code);
  *pattern = (Pattern){0};
}
