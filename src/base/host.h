// What this process may use of the machine.
#pragma once

#include <stdint.h>

#include "base/text.h"

enum { MAX_THREADS = 1024 };

typedef struct {
    char text[72];
} HostName;

HostName host_name(void);

// A hash of the affinity mask.
uint64_t host_affinity(void);

// Cores allowed by the affinity mask and by cgroup quotas.
int host_cores(void);

// Bytes that can be taken now without swapping, or a cgroup's whole limit if that is less.
int64_t host_available_memory(void);

// A hardware thread's share of its L2 cache.
int64_t host_cache_bytes(void);

// Of this process so far.
int64_t host_page_faults(void);

// How long the calling thread has been ready to run and had no core, or 0 if the kernel does not
// say.
double thread_waited_seconds(void);

double monotonic_seconds(void);

// In UTC, as ISO 8601 has it.
ShortText date_now(void);
