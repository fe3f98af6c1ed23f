#pragma once

#include <stdbool.h>
#include <stddef.h>

// On Blackwell, these cuBLASLt releases can silently give a wrong result while another kernel uses
// tensor memory. NVIDIA fixed that in 13.1.1 for CUDA 13.0, and in 13.2.2 for CUDA 13.1. `version`
// is in the form of cublasLtGetVersion(): 130101 for 13.1.1.
static inline bool cublas_is_faulty_on_blackwell(size_t version) {
    return version < 130101 || (version >= 130200 && version < 130202);
}
