// Spreads tasks over threads. No result may depend on which thread ran a task, or when.
#pragma once

#include "engine/backend/cpu/kernels.h"

// The same amount of workspace for each thread.
typedef struct {
    char *base;
    int64_t bytes_each;
} ThreadWorkspaces;

// `one` has measured what one thread needs.
ThreadWorkspaces take_thread_workspaces(const Backend *backend, Workspace *workspace,
                                        Workspace one);

// `own` is the running thread's workspace, with nothing taken yet.
typedef void Task(const void *job, int64_t index, Workspace *scratch);

// Tasks start in about the order of their numbers. A thread usually goes on from task i to task
// i + backend->threads, so it can prefetch for that one, and like ops give it like parts.
void parallel_tasks(const Backend *backend, Task *task, const void *job, int64_t count,
                    ThreadWorkspaces workspaces);

// Cuts [0, count) into ranges worth a thread's while, given the elements of work in each item.
void parallel_ranges(const Backend *backend, RangeKernel *kernel, const void *args, int64_t count,
                     int64_t elements_each);
