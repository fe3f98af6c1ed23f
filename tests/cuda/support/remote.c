#include "cuda/support/remote.h"

#include <sanitizer/asan_interface.h>

typedef struct {
    Trial *trial;
    Device gpu;
    Tensor copies[MOST_TENSORS];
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
    Device *gpu = &remote->gpu;
    for (int i = 0; i < remote->trial->tensor_count; i++) {
        const Tensor tensor = remote->trial->tensors[i];
        remote->copies[i] = saved_tensor(gpu, "copy", tensor.dtype, tensor.rows, tensor.cols);
        device_write(gpu, remote->copies[i], tensor.data);
        const Tensor gap = saved_tensor(gpu, "gap", DTYPE_U8, 1, 4096);
        if (!gpu->arena.dry)
            ASAN_POISON_MEMORY_REGION(gap.data, (size_t)tensor_bytes(gap));
    }
}

// With just the memory that the dry pass took.
static void open_and_send(Remote *remote) {
    Device *gpu = &remote->gpu;
    assert_ok(device_open(gpu, gpu->backend, gpu->arena.peak.bytes, &error));
    send_tensors(remote);
    gpu->poison = true; // for the workspace
}

static void fetch_and_close(Remote *remote) {
    const Backend backend = remote->gpu.backend;
    for (int i = 0; i < remote->trial->tensor_count; i++)
        device_read(&remote->gpu, remote->trial->tensors[i].data, remote->copies[i]);
    device_close(&remote->gpu);
    remote->gpu = device_dry(backend);
}

#define X(op, Args)                                                                           \
    static void remote_##op(const Backend *backend, const Args *args, Workspace *workspace) { \
        Remote *remote = backend->state;                                                      \
        Args moved = *args;                                                                   \
        remote->mxfp8 |= op##_cost(args).mxfp8;                                               \
        send_tensors(remote);                                                                 \
        op_##op(&remote->gpu, args);                                                          \
        open_and_send(remote);                                                                \
        relocate(remote, (char *)&moved, sizeof moved);                                       \
        op_##op(&remote->gpu, &moved);                                                        \
        fetch_and_close(remote);                                                              \
    }
FOR_EACH_OP(X)
#undef X

bool trial_run_remotely(Trial *trial, const Case *c, Backend gpu) {
#define RUN(op, Args) .op.run = remote_##op,
    static const OpTable OPS = {FOR_EACH_OP(RUN)};
    Remote remote = {trial, device_dry(gpu)};
    trial_run(trial, c, (Backend){.ops = &OPS, .memory = &HOST_MEMORY, .state = &remote});
    trial->device.backend.state = NULL;
    return remote.mxfp8;
}
