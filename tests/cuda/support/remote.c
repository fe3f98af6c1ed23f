#include "cuda/support/remote.h"

#include "engine/backend/poison.h"

enum { GAP_BYTES = 4096, CANARY = 0xFF };

// Each copy is followed by a gap, which AddressSanitizer guards, and which must keep its bytes.
typedef struct {
    Trial *trial;
    Device gpu;
    Tensor copies[MAX_TENSORS], gaps[MAX_TENSORS];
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
        saved_tensor(gpu, "gap", DTYPE_U8, 1, GAP_BYTES);
        const Tensor gap = remote->gaps[i] = (Tensor){remote->copies[i].data + tensor_bytes(tensor),
                                                      DTYPE_U8, 1, GAP_BYTES, GAP_BYTES};
        if (!gpu->arena.dry) {
            char canaries[GAP_BYTES];
            ASAN_UNPOISON_MEMORY_REGION(gap.data, GAP_BYTES);
            device_write(gpu, gap, memset(canaries, CANARY, GAP_BYTES));
            ASAN_POISON_MEMORY_REGION(
                gap.data, (size_t)(tensor_room(tensor) - tensor_bytes(tensor)) + GAP_BYTES);
        }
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
    for (int i = 0; i < remote->trial->tensor_count; i++) {
        uint8_t canaries[GAP_BYTES];
        device_read(&remote->gpu, remote->trial->tensors[i].data, remote->copies[i]);
        ASAN_UNPOISON_MEMORY_REGION(remote->gaps[i].data, GAP_BYTES);
        device_read(&remote->gpu, canaries, remote->gaps[i]);
        CHECK(canaries[0] == CANARY && memcmp(canaries, canaries + 1, GAP_BYTES - 1) == 0,
              "an op wrote past the end of its case's tensor %d", i);
    }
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
