#include "core/device.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const Backend *cuda;
static bool is_forked;  // from a process that had started CUDA
static char why_no_cuda[512];
static char folder[PATH_MAX];

static struct {
  atomic_bool open;
  char name[16];
  DeviceInfo info;
} devices[MAX_DEVICES];

// The folder is fixed at load: the host may move to another.
__attribute__((constructor)) static void locate_plugins(void) {
  Dl_info self;
  if (dladdr(folder, &self) && realpath(self.dli_fname, folder)) *strrchr(folder, '/') = '\0';
}

Error plugin_symbol(const char *file, const char *subject, int flags, const char *name,
                    void **out) {
  char path[PATH_MAX + 16];
  snprintf(path, sizeof path, "%s/%s", folder, file);
  if (access(path, F_OK) != 0) return fail("this copy of neap was built without %s", subject);
  void *library = dlopen(path, RTLD_NOW | RTLD_NODELETE | flags);
  *out = library ? dlsym(library, name) : NULL;
  return *out ? NULL : fail("%s", dlerror());
}

static Error load_cuda(void) {
  void *start = NULL;
  const Backend *backend = NULL;
  Error error = plugin_symbol("cuda.so", "CUDA", RTLD_LOCAL, "neap_backend", &start);
  if (!start) return error;
  TRY(((Error(*)(const Backend **))start)(&backend));
  if (backend->version != BACKEND_VERSION) {
    return fail("%s/cuda.so is from another version of neap; build it again", folder);
  }
  cuda = backend;
  return NULL;
}

Error cuda_precompile(int capability, int count, const char *const *sources) {
  void *work = NULL;
  Error error = plugin_symbol("cuda.so", "CUDA", RTLD_LOCAL, "neap_precompile", &work);
  return work ? ((Error(*)(int, int, const char *const *))work)(capability, count, sources) : error;
}

static void note_fork(void) { is_forked = true; }

static void load_cuda_once(void) {
  Error error = load_cuda();
  if (!error) pthread_atfork(NULL, NULL, note_fork);
  if (error) snprintf(why_no_cuda, sizeof why_no_cuda, "%s", error);
}

Error cuda_count(int *count) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_cuda_once);
  *count = 0;
  if (is_forked) return "this process was forked after CUDA had started; fork first";
  *count = cuda ? (int)smaller(cuda->devices, MAX_DEVICES - 1) : 0;
  return cuda ? NULL : why_no_cuda;
}

static Error parse(const char *name, Device *device) {
  *device = CPU;
  if (strcmp(name, "cpu") == 0) return NULL;
  long number = 1;
  char *end = NULL;
  if (strncmp(name, "cuda:", 5) == 0 && name[5] >= '0' && name[5] <= '9') {
    number = strtol(name + 5, &end, 10);
  }
  if (end ? *end != '\0' : strcmp(name, "cuda") != 0) {
    return fail("unknown device '%.40s'; the devices are cpu, cuda and cuda:N", name);
  }
  if (number == 0) return fail("there is no cuda:0 (neap counts from 1: add 1 to 0-based ids)");
  int count = 0;
  Error error = cuda_count(&count);
  if (error) return fail("cannot use %.40s: %s", name, error);
  if (number > count) return fail("there is no %.40s; this machine has %d GPU(s)", name, count);
  *device = (Device)number;
  return NULL;
}

Error device_open(const char *name, Device *device) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  TRY(parse(name, device));
  Device d = *device;
  if (devices[d].open) return NULL;
  pthread_mutex_lock(&lock);
  Error error = NULL;
  if (!devices[d].open) {
    snprintf(devices[d].name, sizeof devices[d].name, "cuda:%d", d);
    error = device_backend(d)->open(d, &devices[d].info);
    devices[d].open = !error;
  }
  pthread_mutex_unlock(&lock);
  return error;
}

bool device_is_open(Device device) { return devices[device].open; }

const char *device_name(Device device) {
  if (device > 1) return devices[device].name;
  return device == CPU ? "cpu" : "cuda";
}

const Backend *device_backend(Device device) { return device == CPU ? cpu_backend() : cuda; }

int device_backend_number(Device device) { return device != CPU; }

const DeviceInfo *device_info(Device device) { return &devices[device].info; }
