#include "cuda/support/remote.h"

#include <sanitizer/asan_interface.h>

typedef struct {
    Trial *trial;
    Device *gpu;
    Tensor copies[MOST_TENSORS];
    ArenaMark mark;
    bool mxfp8;
} Remote;

// Arguments are plain data, so any word of them that points into a tensor is a view of it.
static void relocate(const Remote *remote, char *args, size_t size) {
    for (size_t at = 0; at < size; at += sizeof(uintptr_t)) {
        uintptr_t word;
        memcpy(&word, args + at, sizeof word);
        for (int i = 0; i < remote->trial->tensor_count; i++) {
            const Tensor tensor = remote->trial->tensors[i];
            const uintptr_t offset = word - (uintptr_t)tensor.data;
            if (offset < (uintptr_t)tensor_bytes(tensor))
                memcpy(args + at, &(char *){remote->copies[i].data + offset}, sizeof word);
        }
    }
}

static void send_tensors(Remote *remote) {
    Device *gpu = remote->gpu;
    remote->mark = saved_mark(gpu);
    gpu->poison = false;
    for (int i = 0; i < remote->trial->tensor_count; i++) {
        const Tensor tensor = remote->trial->tensors[i];
        const Tensor gap = saved_tensor(gpu, "gap", DTYPE_U8, 1, 4096);
        ASAN_POISON_MEMORY_REGION(gap.data, (size_t)tensor_bytes(gap));
        remote->copies[i] = saved_tensor(gpu, "copy", tensor.dtype, tensor.rows, tensor.cols);
        device_write(gpu, remote->copies[i], tensor.data);
    }
    gpu->poison = true; // for the workspace
}

static void fetch_tensors(Remote *remote) {
    for (int i = 0; i < remote->trial->tensor_count; i++)
        device_read(remote->gpu, remote->trial->tensors[i].data, remote->copies[i]);
    device_release(remote->gpu, remote->mark);
}

#define X(op, Args)                                                                           \
    static void remote_##op(const Backend *backend, const Args *args, Workspace *workspace) { \
        Remote *remote = backend->state;                                                      \
        Args moved = *args;                                                                   \
        remote->mxfp8 |= op##_cost(args).mxfp8;                                               \
        send_tensors(remote);                                                                 \
        relocate(remote, (char *)&moved, sizeof moved);                                       \
        op_##op(remote->gpu, &moved);                                                         \
        fetch_tensors(remote);                                                                \
    }
FOR_EACH_OP(X)
#undef X

bool trial_run_remotely(Trial *trial, const Case *c, Device *gpu) {
#define RUN(op, Args) .op.run = remote_##op,
    static const OpTable OPS = {FOR_EACH_OP(RUN)};
    Remote remote = {trial, gpu};
    trial_run(trial, c, (Backend){.ops = &OPS, .memory = &HOST_MEMORY, .state = &remote});
    trial->device.backend.state = NULL;
    return remote.mxfp8;
}
