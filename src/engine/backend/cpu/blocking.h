// Shares products among threads. Each task is one block of an output, summed over the whole depth
// by one thread, so threads share nothing and wait only at the end.
#pragma once

#include "engine/backend/cpu/gemm.h"
#include "engine/backend/cpu/internal.h"

// No smaller block is worth a task.
enum { MIN_TASK_SIDE = 48, MIN_TASK_MULTIPLY_ADDS = 1 << 19 };

typedef struct {
    const Backend *backend;
    const GemmKernels *kernels;
    GemmBounds task; // the largest block
    int64_t row_blocks, col_blocks, tasks;
    ThreadWorkspaces workspaces;
} Blocking;

// Cuts each of `count` products into the fewest cache-sized blocks that keep all threads busy.
// The caller sets `tasks`.
Blocking plan_blocks(const Backend *backend, const GemmKernels *kernels, GemmBounds whole,
                     int64_t count, Workspace *workspace);

// Blocks are numbered row by row.
Gemm block_of(const Blocking *plan, const Gemm *gemm, int64_t block);

// `find` gives a task's block.
void run_block(const Blocking *plan, Gemm (*find)(const void *job, int64_t task), const void *job,
               int64_t task, Workspace *scratch);
