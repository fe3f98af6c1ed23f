// Spreads tasks over threads. No result may depend on which thread ran a task, or when.
#pragma once

#include "engine/backend/cpu/kernels.h"

// The same amount of workspace for each thread.
typedef struct {
    char *base;
    int64_t bytes_each;
} ThreadWorkspaces;

// `per_thread` has measured what one thread needs.
ThreadWorkspaces take_thread_workspaces(const Backend *backend, Workspace *workspace,
                                        Workspace per_thread);

// `own` is the running thread's workspace, with nothing taken yet.
typedef void Task(const void *job, int64_t index, Workspace *scratch);

// Tasks start in about the order of their numbers. A thread usually goes on from task i to task
// i + backend->threads, so it can prefetch for that one, and like ops give it like parts.
void parallel_tasks(const Backend *backend, Task *task, const void *job, int64_t count,
                    ThreadWorkspaces workspaces);

// Cuts [0, count) into ranges worth a thread's while, given the elements of work in each item.
void parallel_ranges(const Backend *backend, RangeKernel *kernel, const void *args, int64_t count,
                     int64_t elements_each);

// All zeros is a team that has not begun.
typedef struct {
    int size;
    double reviewed;     // when its threads' waiting was last read, in seconds
    double pause, retry; // how long it stays small, and when that ends
} ThreadTeam;

// Sets the size for the next window. In the last one its threads waited `waited` seconds in all.
void thread_team_review(ThreadTeam *team, int threads, double now, double waited);
