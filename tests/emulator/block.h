// Runs a kernel's blocks one after another, with a fibre for each thread.
//
// A warp runs as far as it can before the next starts, and so does a lane between the warp's
// collective instructions. So in one of the two orders, a missing barrier reads what is not there
// yet, or no longer. Shared memory starts as NaN.
#pragma once

#include <cuda_runtime_api.h>

#include "emulator/emulator.h"

#ifdef __cplusplus
extern "C" {
#endif

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
extern char *emulator_shared;

void emulator_launch(const cudaLaunchConfig_t *config, const void *kernel, void (*run)(void *),
                     void *context);

// Waits for all 32 lanes, and then calls `combine` once, with each one's operands.
typedef void WarpInstruction(void *const operands[32]);
void emulator_warp(WarpInstruction *combine, void *operands);

// With `threads` 0 it is for all that have not returned. Returns how many voted.
int emulator_barrier(int number, int threads, bool vote);

bool emulator_in_shared(const void *pointer, size_t bytes);

// A copy lands only when its thread waits for it. Until then its place holds NaN.
void emulator_copy_start(void *to, const void *from, int size, int bytes);
void emulator_copy_commit(void);
void emulator_copy_wait(int pending_groups);

#ifdef __cplusplus
}
#endif
