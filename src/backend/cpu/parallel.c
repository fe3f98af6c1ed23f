#include "backend/cpu/parallel.h"

#include <omp.h>
#include <stdatomic.h>

#include "base/host.h"
#include "base/util.h"

enum { LEAST_RANGE_ELEMENTS = 8192, RANGES_PER_THREAD = 8 };

ThreadWorkspaces take_thread_workspaces(const Backend *backend, Workspace *workspace,
                                        Workspace one) {
    return (ThreadWorkspaces){workspace_take(workspace, one.used * backend->threads), one.used};
}

// Thread t's queue holds the tasks t, t + threads, and so on.
typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic int64_t next;
} Queue;

void parallel_tasks(const Backend *backend, Task *task, const void *job, int64_t count,
                    ThreadWorkspaces workspaces) {
    const int threads = backend->threads, busy = (int)min_i64(threads, count);
    const GemmKernels *products = ((const CpuKernels *)backend->kernels)->gemm_bf16;
    Queue queues[MOST_THREADS];
    REQUIRE(threads <= MOST_THREADS);
    for (int t = 0; t < busy; t++)
        atomic_init(&queues[t].next, t);
#pragma omp parallel num_threads(threads) if (count > 1)
    {
        const uint32_t mode = subnormals_flush();
        if (products->enter)
            products->enter();
        const int self = omp_get_thread_num();
        char *base = workspaces.base ? workspaces.base + self * workspaces.bytes_each : NULL;
        for (int turn = 0; self < busy && turn < busy; turn++) { // its own, then the others'
            _Atomic int64_t *next = &queues[(self + turn) % busy].next;
            for (int64_t index; atomic_load_explicit(next, memory_order_relaxed) < count &&
                                (index = atomic_fetch_add(next, threads)) < count;) {
                Workspace own = {.base = base};
                task(job, index, &own);
                REQUIRE(own.used <= workspaces.bytes_each);
            }
        }
        if (products->leave)
            products->leave();
        subnormals_restore(mode);
    }
}

typedef struct {
    RangeKernel *kernel;
    const void *args;
    int64_t count, step;
} RangeJob;

static void run_range(const void *job, int64_t index, Workspace *own) {
    const RangeJob *ranges = job;
    const int64_t first = index * ranges->step;
    ranges->kernel(ranges->args, first, min_i64(first + ranges->step, ranges->count));
}

void parallel_ranges(const Backend *backend, RangeKernel *kernel, const void *args, int64_t count,
                     int64_t elements_each) {
    int64_t step = max_i64(ceil_div(LEAST_RANGE_ELEMENTS, elements_each),
                           ceil_div(count, (int64_t)backend->threads * RANGES_PER_THREAD));
    if (elements_each == 1 || step > CACHE_LINE) // keep threads off each other's lines
        step = round_up(step, CACHE_LINE);
    const RangeJob job = {kernel, args, count, step};
    parallel_tasks(backend, run_range, &job, ceil_div(count, step), (ThreadWorkspaces){0});
}
