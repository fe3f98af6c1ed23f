#include "engine/backend/cpu/parallel.h"

#include <math.h>
#include <omp.h>
#include <stdatomic.h>

#include "base/host.h"
#include "base/util.h"

// The time that the threads waited for a core is checked once every WINDOW_SECONDS. Adding threads
// while no core is free slows the program until the next check. On a busy machine, such attempts
// end up LONGEST_PAUSE_SECONDS apart, so they affect 1% of the time.
static const double WINDOW_SECONDS = 0.02, LONGEST_PAUSE_SECONDS = 2;

// The team shrinks if its threads' total run-queue wait exceeds this fraction of the elapsed time.
// For comparison, a thread that shares its core with a busy process waits half of the time.
static const double TOLERATED_WAIT = 0.25;

void thread_team_resize(ThreadTeam *team, int threads, double now, double waited) {
    const double missing_cores = ceil(waited / (now - team->reviewed) - TOLERATED_WAIT);
    team->reviewed = now;
    if (team->size > 1 && missing_cores > 0) {
        team->size = (int)fmax(team->size - missing_cores, 1);
        team->pause = fmin(fmax(3 * team->pause, WINDOW_SECONDS), LONGEST_PAUSE_SECONDS);
        team->retry = now + team->pause;
    } else if (team->size == threads) {
        team->pause /= 2;
    } else if (now >= team->retry) {
        team->size += (threads - team->size + 1) / 2;
    }
}

// The total time that the team's threads have waited for a core since the last call.
static double waited_seconds(int size) {
    double total = 0;
#pragma omp parallel num_threads(size) reduction(+ : total)
    {
        static _Thread_local double before;
        const double waited = thread_waited_seconds();
        total += waited - before;
        before = waited;
    }
    return total;
}

// The number of threads for the caller's next parallel region, at most `threads`.
static int thread_team_size(int threads) {
    static _Thread_local ThreadTeam team; // OpenMP keeps a thread pool for each calling thread
    const double now = monotonic_seconds();
    const int before = team.size;
    if (!before || before > threads)
        team = (ThreadTeam){threads};
    else if (now - team.reviewed >= WINDOW_SECONDS)
        thread_team_resize(&team, threads, now, before > 1 ? waited_seconds(before) : 0);
    if (team.size != before && team.size > 1) { // discard the wait times from before the resize
        waited_seconds(team.size);
        team.reviewed = monotonic_seconds();
    }
    return team.size;
}

enum { MIN_RANGE_ELEMENTS = 8192, RANGES_PER_THREAD = 8 };

ThreadWorkspaces take_thread_workspaces(const Backend *backend, Workspace *workspace,
                                        Workspace per_thread) {
    return (ThreadWorkspaces){workspace_take(workspace, per_thread.used * backend->threads),
                              per_thread.used};
}

// Thread t's queue holds the tasks t, t + threads, and so on.
typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic int64_t next;
} TaskQueue;

typedef struct {
    Task *task;
    const void *job;
    int64_t count;
    ThreadWorkspaces workspaces;
    TaskQueue *queues;
    int busy; // threads that have a queue
} TaskSet;

static void run_tasks(const Backend *backend, TaskSet tasks, int self) {
    const GemmKernels *gemm = ((const CpuKernels *)backend->kernels)->gemm_bf16;
    const ThreadWorkspaces workspaces = tasks.workspaces;
    const uint32_t mode = subnormals_flush(true);
    if (gemm->enter)
        gemm->enter();
    char *base = workspaces.base ? workspaces.base + self * workspaces.bytes_each : NULL;
    for (int turn = 0; self < tasks.busy && turn < tasks.busy; turn++) { // own queue, then others'
        _Atomic int64_t *next = &tasks.queues[(self + turn) % tasks.busy].next;
        for (int64_t index; atomic_load_explicit(next, memory_order_relaxed) < tasks.count &&
                            (index = atomic_fetch_add(next, backend->threads)) < tasks.count;) {
            Workspace scratch = {.base = base};
            tasks.task(tasks.job, index, &scratch);
            REQUIRE(scratch.used <= workspaces.bytes_each);
        }
    }
    if (gemm->leave)
        gemm->leave();
    subnormals_restore(mode);
}

void parallel_tasks(const Backend *backend, Task *task, const void *job, int64_t count,
                    ThreadWorkspaces workspaces) {
    TaskQueue queues[MAX_THREADS];
    const TaskSet tasks = {task,       job,    count,
                           workspaces, queues, (int)min_i64(backend->threads, count)};
    REQUIRE(backend->threads <= MAX_THREADS);
    for (int t = 0; t < tasks.busy; t++)
        atomic_init(&queues[t].next, t);
    const int team = tasks.busy <= 1             ? 1
                     : backend->adaptive_threads ? thread_team_size(backend->threads)
                                                 : backend->threads;
    if (team == 1) { // skip OpenMP, which would cost an allocation and a system call
        run_tasks(backend, tasks, 0);
        return;
    }
#pragma omp parallel num_threads(team)
    run_tasks(backend, tasks, omp_get_thread_num());
}

typedef struct {
    RangeKernel *kernel;
    const void *args;
    int64_t count, step;
} RangeJob;

static void run_range(const void *job, int64_t index, Workspace *scratch) {
    const RangeJob *ranges = job;
    const int64_t first = index * ranges->step;
    ranges->kernel(ranges->args, first, min_i64(first + ranges->step, ranges->count));
}

void parallel_ranges(const Backend *backend, RangeKernel *kernel, const void *args, int64_t count,
                     int64_t elements_each) {
    int64_t step = max_i64(ceil_div(MIN_RANGE_ELEMENTS, elements_each),
                           ceil_div(count, (int64_t)backend->threads * RANGES_PER_THREAD));
    if (elements_each == 1 || step > CACHE_LINE) // avoids false sharing
        step = round_up(step, CACHE_LINE);
    const RangeJob job = {kernel, args, count, step};
    parallel_tasks(backend, run_range, &job, ceil_div(count, step), (ThreadWorkspaces){0});
}
