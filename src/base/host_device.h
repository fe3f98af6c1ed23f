// Headers that GPU kernels include are compiled both as C and as CUDA C++.
#pragma once

// Marks an inline function that kernels may call too.
#ifdef __CUDACC__
#define HOST_DEVICE static inline __host__ __device__
#else
#define HOST_DEVICE static inline
#endif
