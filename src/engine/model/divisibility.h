// Creates a parallel layout, and checks that its sizes divide the model, batch and rank count.
#pragma once

#include "engine/parallel/layout.h"

// Tensor, context, pipeline and expert parallelism, and the number of virtual pipeline stages.
typedef enum { TP, CP, PP, EP, VP, AXES } ParallelAxis;

typedef struct {
    int64_t n[AXES];
} ParallelSizes;

// The name of each axis's setting, such as "parallel.tp".
extern const char *const AXIS_KEYS[AXES];

int64_t data_parallel_size(ParallelSizes sizes, int64_t ranks);

// Returns the smallest divisor of `number` above `after`, or 0 if there is none.
int64_t next_divisor(int64_t number, int64_t after);

// `given_chunks` is the number of model chunks in parallel.layout, or 0 if that setting is unset.
bool check_divisible(const EngineSettings *settings, ParallelSizes sizes, int64_t ranks,
                     int64_t given_chunks, Error *error);

// Checks the settings, sets this rank's groups, and resolves the batch sizes. If the layout is
// invalid, the error message suggests similar valid ones. `host_ranks` is the number of ranks on a
// host, which is the default of parallel.domain.
bool layout_create(Layout *layout, EngineSettings *settings, int rank, int ranks, int host_ranks,
                   Error *error);

// Like layout_create(), but skips the slow search for similar layouts unless `suggests` is true.
bool layout_try(Layout *layout, EngineSettings *settings, int rank, int ranks, int host_ranks,
                bool suggests, Error *error);
