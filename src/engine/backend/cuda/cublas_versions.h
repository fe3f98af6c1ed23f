// Which releases of cuBLASLt may be used. It needs no CUDA, so that every build can test it.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// On Blackwell, these can silently give a wrong product while another kernel uses tensor memory.
// NVIDIA's patch releases are 13.1.1 for CUDA 13.0, and 13.2.2 for CUDA 13.1. `version` is as from
// cublasLtGetVersion(): 130101 for 13.1.1.
static inline bool cublas_is_faulty_on_blackwell(size_t version) {
    return version < 130101 || (version >= 130200 && version < 130202);
}
