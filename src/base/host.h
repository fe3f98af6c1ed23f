// The cores, memory and clocks that this process can use on its host.
#pragma once

#include <pthread.h>
#include <stdint.h>

#include "base/text.h"

enum { MAX_THREADS = 1024 };

typedef struct {
    char text[72];
} HostName;

HostName host_name(void);

// Returns a hash of the calling thread's CPU affinity mask.
uint64_t host_affinity(void);

// Returns the number of cores that the affinity mask and cgroup quotas allow.
int host_cores(void);

// The bytes that can be allocated now without swapping, or the cgroup's limit if that is less.
int64_t host_available_memory(void);

// The size of the L2 cache, divided by the number of hardware threads that share it.
int64_t host_cache_bytes(void);

// The page faults of this process so far.
int64_t host_page_faults(void);

// The time that the calling thread has spent in the run queue, or 0 if the kernel does not report
// it.
double thread_waited_seconds(void);

double monotonic_seconds(void);

// A condition variable whose deadlines are in monotonic_seconds().
void condition_init(pthread_cond_t *condition);
void condition_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, double deadline);

// The time in UTC, in ISO 8601 format.
ShortText date_now(void);
