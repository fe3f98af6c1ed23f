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

// Returns the bytes of L2 cache per hardware thread: the size of one core's L2 cache, halved if the
// core runs several hardware threads (SMT). An unknown cache size is assumed to be 512 KiB.
int64_t host_cache_bytes(void);

// The page faults of this process so far.
int64_t host_page_faults(void);

// Returns the total time that the calling thread has spent ready to run but waiting for a CPU, or 0
// if Linux does not report that time.
double thread_waited_seconds(void);

double monotonic_seconds(void);

// These initialize and wait on a condition variable. `deadline` is a time on the
// monotonic_seconds() clock.
void condition_init(pthread_cond_t *condition);
void condition_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, double deadline);

// The time in UTC, in ISO 8601 format.
ShortText date_now(void);
