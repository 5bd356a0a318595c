#include "tokenizer/pattern.h"

#include <dlfcn.h>
#include <pthread.h>

enum { NO_OPTIONS = 0, MISMATCH = -1 };

struct Region {  // how Oniguruma's own begins
  int allocated, count;
  int *begins, *ends;
};

typedef struct Culprit {  // the part of a pattern that an error is about
  void *encoding;
  char *begin, *end;
} Culprit;

static struct {
  int (*initialize)(void **encodings, int count);
  int (*new)(void **code, const char *begin, const char *end, unsigned options, void *encoding,
             void *syntax, Culprit *);
  int (*search)(void *code, const char *begin, const char *end, const char *from, const char *to,
                Region *, unsigned options);
  int (*match)(void *code, const char *begin, const char *end, const char *at, Region *,
               unsigned options);
  int (*error_code_to_str)(char *message, int code, ...);
  Region *(*region_new)(void);
  void (*region_free)(Region *, int frees_itself);
  void (*free)(void *code);
  void *utf8, *syntax;
  bool is_open;
} onig;

static void open_onig(void) {
  void *library = dlopen("libonig.so.5", RTLD_NOW | RTLD_NODELETE);
  if (!library) return;
  onig.utf8 = dlsym(library, "OnigEncodingUTF8");
  onig.syntax = dlsym(library, "OnigSyntaxOniguruma");
#define FIND(name) (*(void **)&onig.name = dlsym(library, "onig_" #name))
  onig.is_open = onig.utf8 && onig.syntax && FIND(initialize) && FIND(new) && FIND(search) &&
                 FIND(match) && FIND(error_code_to_str) && FIND(region_new) && FIND(region_free) &&
                 FIND(free) && onig.initialize(&onig.utf8, 1) == 0;
}

static Error explain(int code, Culprit *culprit) {
  char message[256] = "";
  onig.error_code_to_str(message, code, culprit);
  return fail("the split pattern fails: %s", message);
}

Error pattern_compile(Pattern *pattern, Span source) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_onig);
  if (!onig.is_open) return "needs Oniguruma; on Debian or Ubuntu, install libonig5";
  Culprit culprit = {onig.utf8};
  int code = onig.new(&pattern->code, source.data, source.data + source.length, NO_OPTIONS,
                      onig.utf8, onig.syntax, &culprit);
  return code == 0 ? NULL : explain(code, &culprit);
}

Error pattern_find(const Pattern *pattern, Region **region, Span text, size_t from, Match *match) {
  *match = (Match){text.length, text.length};
  if (text.length > INT32_MAX) return "the normalised text is over 2 GiB; give it in parts";
  if (!*region) *region = onig.region_new();
  if (!*region) return OUT_OF_HOST_MEMORY;
  const char *end = text.data + text.length;
  int code = onig.search(pattern->code, text.data, end, text.data + from, end, *region, NO_OPTIONS);
  if (code < MISMATCH) return explain(code, &(Culprit){onig.utf8});
  if (code == MISMATCH) return NULL;
  *match = (Match){(size_t)(*region)->begins[0], (size_t)(*region)->ends[0], true};
  return match->begin < from ? "the split pattern fails: \\K moves a match backwards" : NULL;
}

Error pattern_holds(const Pattern *pattern, Span text, size_t at, bool *holds) {
  int code = onig.match(pattern->code, text.data, text.data + text.length, text.data + at, NULL,
                        NO_OPTIONS);
  *holds = code >= 0;
  return code < MISMATCH ? explain(code, &(Culprit){onig.utf8}) : NULL;
}

void pattern_free(Pattern *pattern) {
  if (pattern->code) onig.free(pattern->code);
  *pattern = (Pattern){0};
}

void region_free(Region *region) {
  if (region) onig.region_free(region, true);
}
