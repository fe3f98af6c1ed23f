// The CUDA back end: one GPU for each process. See docs/cuda.md.
#pragma once

#include "engine/backend/backend.h"

// What the kernels and their workspace depend on.
typedef struct {
    const char *name;
    bool native_mxfp8; // its tensor cores take block-scaled FP8
} GpuFamily;

extern const GpuFamily GPU_HOPPER, GPU_BLACKWELL;

static inline const GpuFamily *gpu_family(const Backend *backend) {
    return (const GpuFamily *)backend->kernels;
}

// For a dry device: it knows each op's workspace, and is part of every build.
Backend cuda_planned(const GpuFamily *family);

// Makes that rank's GPU this thread's. Without this call, it is the first that is visible.
// This and the next fail in a build without CUDA.
bool cuda_select(int local_rank, Error *error);

bool cuda_backend(Backend *backend, Error *error);

// Of that back end's GPU, as its driver says it. The caller frees it.
char *cuda_gpu_name(void);

// Of this thread's GPU, as sysfs spells it. The caller frees it.
char *cuda_pci_address(void);
