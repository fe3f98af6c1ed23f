// Headers that GPU kernels include are read as C and as CUDA C++.
#pragma once

// Marks an inline function that kernels may call too.
#ifdef __CUDACC__
#define ANYWHERE static inline __host__ __device__
#else
#define ANYWHERE static inline
#endif
