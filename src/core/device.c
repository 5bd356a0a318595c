#include "core/device.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct Plugin {
  const char *name, *subject;
  Device first, past;
  const char *advice;  // for when its library does not open
  const char *nodes;   // a pattern for files, of which a machine with such hardware has one
  const Backend *backend;
  atomic_bool was_tried;
  bool is_forked;  // from a process that had started it
  char why_absent[512];
} Plugin;

static Plugin plugins[MAX_BACKENDS] = {
    [CUDA_BACKEND] = {"cuda", "CUDA", FIRST_CUDA, FIRST_VULKAN, ""},
    [VULKAN_BACKEND] = {"vulkan", "Vulkan", FIRST_VULKAN, MAX_DEVICES,
                        "; install libvulkan-dev and libshaderc-dev, and build neap again",
                        "/dev/{dri/renderD*,nvidiactl,dxg,kgsl*,mali*}"},
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;  // for loading and opening
static char folder[PATH_MAX];

static struct {
  atomic_bool open;
  char name[24];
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

Error cuda_precompile(int capability, int count, const char *const *sources) {
  void *work = NULL;
  Error error = plugin_symbol("cuda.so", "CUDA", RTLD_LOCAL, "neap_precompile", &work);
  return work ? ((Error(*)(int, int, const char *const *))work)(capability, count, sources) : error;
}

static void note_fork(void) {
  for (int i = 0; i < MAX_BACKENDS; i++) plugins[i].is_forked = plugins[i].backend;
}

static Error load(Plugin *plugin) {
  char file[16];
  void *start = NULL;
  const Backend *backend = NULL;
  snprintf(file, sizeof file, "%s.so", plugin->name);
  Error error = plugin_symbol(file, plugin->subject, RTLD_LOCAL, "neap_backend", &start);
  if (!start) return fail("%s%s", error, plugin->advice);
  TRY(((Error(*)(const Backend **))start)(&backend));
  if (backend->version != BACKEND_VERSION) {
    return fail("%s/%s is from another version of neap; build it again", folder, file);
  }
  plugin->backend = backend;
  pthread_atfork(NULL, NULL, note_fork);
  return NULL;
}

static Error count_of(Plugin *plugin, int *count) {
  if (!plugin->was_tried) {
    pthread_mutex_lock(&lock);
    Error error = plugin->was_tried ? NULL : load(plugin);
    if (error) snprintf(plugin->why_absent, sizeof plugin->why_absent, "%s", error);
    plugin->was_tried = true;
    pthread_mutex_unlock(&lock);
  }
  if (plugin->is_forked) {
    return fail("this process was forked after %s had started; fork first", plugin->subject);
  }
  if (!plugin->backend) return plugin->why_absent;
  *count = (int)smaller(plugin->backend->devices, plugin->past - plugin->first);
  return NULL;
}

// The plug-in whose name this is, as far as any colon.
static Plugin *plugin_named(const char *name) {
  size_t length = strcspn(name, ":");
  for (Plugin *plugin = plugins + CUDA_BACKEND; plugin < plugins + MAX_BACKENDS; plugin++) {
    if (strlen(plugin->name) == length && memcmp(name, plugin->name, length) == 0) return plugin;
  }
  return NULL;
}

// Vulkan's loader opens every driver that is installed, which is slow and may print. A machine
// with no GPU is spared that.
static bool may_have_hardware(const Plugin *plugin) {
  if (!plugin->nodes) return true;
  glob_t found = {0};
  int status = glob(plugin->nodes, GLOB_BRACE, NULL, &found);
  globfree(&found);
  return status != GLOB_NOMATCH;
}

Error device_count(const char *backend, bool is_hardware, int *count) {
  Plugin *plugin = plugin_named(backend);
  *count = 0;
  if (!plugin) return fail("there is no backend '%.40s'", backend);
  if (is_hardware && !may_have_hardware(plugin)) return "this machine has no GPU";
  TRY(count_of(plugin, count));
  const Backend *loaded = plugin->backend;
  if (is_hardware) *count = (int)smaller(*count, loaded->devices - loaded->software_devices);
  return NULL;
}

static Error parse(const char *name, Device *device) {
  *device = CPU;
  if (strcmp(name, "cpu") == 0) return NULL;
  Plugin *plugin = plugin_named(name);
  char *end = strchrnul(name, ':');
  long number = *end && end[1] >= '0' && end[1] <= '9' ? strtol(end + 1, &end, 10) : 1;
  if (!plugin || *end) {
    return fail("unknown device '%.40s'; the devices are cpu, cuda, cuda:N, vulkan and vulkan:N",
                name);
  }
  if (number == 0) {
    return fail("there is no %s:0 (neap counts from 1: add 1 to 0-based ids)", plugin->name);
  }
  int count = 0;
  Error error = count_of(plugin, &count);
  if (error) return fail("cannot use %.40s: %s", name, error);
  if (number > count) return fail("there is no %.40s; this machine has %d GPU(s)", name, count);
  *device = plugin->first + (Device)number - 1;
  return NULL;
}

Error device_open(const char *name, Device *device) {
  TRY(parse(name, device));
  Device d = *device;
  if (devices[d].open) return NULL;
  pthread_mutex_lock(&lock);
  Error error = NULL;
  if (!devices[d].open) {
    const Plugin *plugin = &plugins[device_backend_number(d)];
    if (d != CPU) {
      snprintf(devices[d].name, sizeof devices[d].name, d == plugin->first ? "%s" : "%s:%d",
               plugin->name, d - plugin->first + 1);
    }
    devices[d].info = (DeviceInfo){0};
    error = device_backend(d)->open(d, &devices[d].info);
    devices[d].open = !error;
  }
  pthread_mutex_unlock(&lock);
  return error;
}

bool device_is_open(Device device) { return devices[device].open; }

const char *device_name(Device device) { return device == CPU ? "cpu" : devices[device].name; }

const Backend *device_backend(Device device) {
  return device == CPU ? cpu_backend() : plugins[device_backend_number(device)].backend;
}

const DeviceInfo *device_info(Device device) { return &devices[device].info; }
