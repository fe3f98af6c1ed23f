// A 16 x 16 x 16 matmul that exercises each function of tiles.cuh.
#pragma once

#include "engine/backend/cuda/gpu.h"

#ifdef __cplusplus
extern "C" {
#endif

// `rounded` also receives the result, after a round trip through a BF16 tile.
void gpu_tile_matmul(const MatmulArgs *a, Tensor rounded);

#ifdef __cplusplus
}
#endif
