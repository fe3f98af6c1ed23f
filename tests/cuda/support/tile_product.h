// A 16 x 16 x 16 product through each function of tiles.cuh.
#pragma once

#include "engine/backend/cuda/gpu.h"

#ifdef __cplusplus
extern "C" {
#endif

// `rounded` gets the product by way of a BF16 tile.
void gpu_tile_matmul(const MatmulArgs *a, Tensor rounded);

#ifdef __cplusplus
}
#endif
