// Spreads tasks over threads. No result may depend on which thread ran a task, or when.
#pragma once

#include "engine/backend/cpu/kernels.h"

// An equal share of workspace for each thread.
typedef struct {
    char *base;
    int64_t bytes_each;
} ThreadWorkspaces;

// Allocates a workspace for each thread. `per_thread` is the result of a size query for one thread.
ThreadWorkspaces take_thread_workspaces(const Backend *backend, Workspace *workspace,
                                        Workspace per_thread);

// `scratch` is the running thread's workspace, which is empty at the start of each task.
typedef void Task(const void *job, int64_t index, Workspace *scratch);

// Tasks start roughly in order. A thread usually runs task i + backend->threads after task i, so it
// can prefetch for that task, and tends to get the same rows in consecutive ops.
void parallel_tasks(const Backend *backend, Task *task, const void *job, int64_t count,
                    ThreadWorkspaces workspaces);

// Runs `kernel` in parallel on ranges of the indices [0, count). `elements_each` is the number of
// elements that one index stands for, such as a row's width. It is used to make each range large
// enough to be worth a task.
void parallel_ranges(const Backend *backend, RangeKernel *kernel, const void *args, int64_t count,
                     int64_t elements_each);

// Adapts the number of OpenMP threads while other programs compete for the cores. Each op ends at a
// barrier, so one descheduled thread stalls all the others. The team therefore shrinks by the
// average number of threads that were waiting for a core, and periodically tries to grow again.
typedef struct {
    int size;
    double reviewed;     // when the threads' wait times were last read, in seconds
    double pause, retry; // seconds to wait before growing, and the time when that wait ends
} ThreadTeam;

// Updates team->size, given the seconds that its threads `waited` for a core since team->reviewed.
void thread_team_resize(ThreadTeam *team, int threads, double now, double waited);
