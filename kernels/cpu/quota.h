// A container or a service may see every core of the machine, and be allowed the time of a few.
#pragma once

// The cores' worth of time that this process's cgroup and those above it allow, rounded up, or
// LONG_MAX. The arguments are where Linux keeps /proc/self/cgroup and /sys/fs/cgroup.
long cpu_quota(const char *membership, const char *hierarchy);
