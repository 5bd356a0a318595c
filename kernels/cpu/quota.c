#include "cpu/quota.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/array.h"

// Reads up to two numbers. What is absent, or the word "max", gives 0.
static void read_numbers(const char *folder, const char *name, long numbers[2]) {
  char path[PATH_MAX + 32], line[64] = "", *rest = NULL;
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  if (file && !fgets(line, sizeof line, file)) line[0] = '\0';
  if (file) fclose(file);
  numbers[0] = strtol(line, &rest, 10);
  numbers[1] = strtol(rest, NULL, 10);
}

// Version 2 has a group's time and its period in one file, and version 1 in two.
static long quota_of(const char *folder) {
  long limit[3];
  read_numbers(folder, "cpu.max", limit);
  if (limit[0] <= 0) {
    read_numbers(folder, "cpu.cfs_quota_us", limit);
    read_numbers(folder, "cpu.cfs_period_us", limit + 1);
  }
  return limit[0] > 0 && limit[1] > 0 ? ceil_div(limit[0], limit[1]) : LONG_MAX;
}

static long least_above(const char *hierarchy, const char *controller, const char *group) {
  char folder[PATH_MAX];
  // A container may have its own group mounted as the top, and still be told the whole path.
  for (;; group = strchrnul(group + 1, '/')) {
    snprintf(folder, sizeof folder, "%s%s%s", hierarchy, controller, group);
    if (!*group || access(folder, F_OK) == 0) break;
  }
  long least = quota_of(folder);
  for (char *slash; (slash = strrchr(folder + strlen(hierarchy) + strlen(controller), '/'));) {
    *slash = '\0';
    least = smaller(least, quota_of(folder));
  }
  return least;
}

// Each line is "number:controllers:group", and version 2's names no controller.
long cpu_quota(const char *membership, const char *hierarchy) {
  long least = quota_of(hierarchy);
  FILE *file = fopen(membership, "re");
  if (!file) return least;
  for (char line[PATH_MAX]; fgets(line, sizeof line, file);) {
    char *rest = line;
    strsep(&rest, ":");
    char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
    if (!group) continue;
    if (!*controllers) least = smaller(least, least_above(hierarchy, "", group));
    for (char *name; (name = strsep(&controllers, ","));) {
      if (strcmp(name, "cpu") != 0) continue;
      least = smaller(least, least_above(hierarchy, "/cpu", group));
      least = smaller(least, least_above(hierarchy, "/cpu,cpuacct", group));
    }
  }
  fclose(file);
  return least;
}
