// A GPU on the host, for tests: it runs the shipped kernels and stands in for NVIDIA's libraries.
//
// Kernels and copies run at once, on the calling thread. At other times the GPU's memory cannot be
// touched. A broken rule ends the process with a message that starts "emulator:".
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// They start from the words of MOXIE_EMULATE, such as "capability=103 reversed=1".
typedef struct {
    int capability; // 90 for Hopper, and 100 or 103 for Blackwell
    int gpus, multiprocessors, memory_mib;
    int driver;   // its CUDA version, as 13000; 0 for none
    int cublas;   // its version, as 130101
    int reversed; // blocks, warps and lanes run from the last to the first

    // A planted fault: every thread skips its barrier of this number, counted from 1.
    int dropped_barrier;
} EmulatorSettings;

EmulatorSettings *emulator_settings(void);

__attribute__((noreturn, format(printf, 1, 2))) void emulator_fail(const char *format, ...);
#define RULE(condition, ...) ((condition) ? (void)0 : emulator_fail(__VA_ARGS__))

// ---- For the stand-ins

// Whether those bytes lie within one allocation of that kind.
bool emulator_on_device(const void *pointer, size_t bytes);
bool emulator_pinned(const void *pointer, size_t bytes);

// Work on a stream goes between these, which open the GPU's memory and shut it again.
struct CUstream_st;
void emulator_begin_work(struct CUstream_st *stream);
void emulator_end_work(struct CUstream_st *stream);

// That opening and shutting alone. They nest.
void emulator_open_memory(void);
void emulator_close_memory(void);

#ifdef __cplusplus
}
#endif
