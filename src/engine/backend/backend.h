// What a back end provides: a function for each op, and its memory.
#pragma once

#include <stddef.h>

#include "base/util.h"
#include "engine/backend/op_list.h"

typedef struct Backend Backend;

// Temporary memory for one op, handed out by workspace_take().
typedef struct {
    char *base; // NULL while only the size is being found
    int64_t used;
    bool sizing; // this call is a size query, and must compute nothing
} Workspace;

enum { MEMORY_ALIGNMENT = 256 }; // what NVIDIA's libraries are fastest with

// What a tensor takes of a buffer that holds several.
static inline int64_t tensor_room(Tensor tensor) {
    return round_up(tensor_bytes(tensor), MEMORY_ALIGNMENT);
}

// Calling the same sequence of these with and without a base gives first the size, then the parts.
void *workspace_take(Workspace *workspace, int64_t bytes);

// `size` says how much workspace `run` needs, from shapes alone, and is NULL if it needs none.
typedef struct {
#define X(op, Args)                                               \
    struct {                                                      \
        void (*run)(const Backend *, const Args *, Workspace *);  \
        void (*size)(const Backend *, const Args *, Workspace *); \
    } op;
    FOR_EACH_OP(X)
#undef X
} OpTable;

typedef struct {
    int64_t (*available)(void);
    void *(*reserve)(int64_t bytes); // NULL on failure
    void (*release)(void *memory, int64_t bytes);

    // The host's memory is free again, or filled, on return.
    void (*upload)(const Backend *, void *device, const void *host, int64_t bytes);
    void (*download)(const Backend *, void *host, const void *device, int64_t bytes);

    // Only for a device that works apart from the host, and has a `state` while it is open.
    bool (*open)(Backend *, Error *);
    void (*close)(Backend *);
    void (*finish)(const Backend *); // waits until the ops so far have run
} MemoryTable;

// The most that a device can do in a second, as measured.
typedef struct {
    double f32_flops, bf16_flops; // in products of such factors
    double bytes;                 // read from or written to main memory; 0 if none could be had
} Roofline;

// A twentieth of a second and little memory, or a second or two.
typedef enum { EFFORT_GLANCE, EFFORT_FULL } Effort;

struct Backend {
    const char *name;
    const OpTable *ops;
    const MemoryTable *memory;
    Roofline (*measure)(const Backend *, Effort); // NULL for the oracle
    const void *kernels;                          // the back end's own
    void *state;
    int threads;
    int64_t cache_bytes;   // of L2, for each thread
    bool adaptive_threads; // it uses fewer of its threads while other programs want their cores
    bool any_order;        // sums need not repeat bit for bit, where that is faster
    bool fuses_swiglu;     // a product with Gating is faster than the ops that it stands for
};

// For back ends whose tensors live in the process's own memory.
extern const MemoryTable HOST_MEMORY;

static inline Tensor workspace_tensor(Workspace *workspace, Dtype dtype, int64_t rows,
                                      int64_t cols) {
    char *data = (char *)workspace_take(workspace, rows * cols * dtype_size(dtype));
    return (Tensor){data, dtype, rows, cols, cols};
}

// GATING
static inline void gate_before(const Backend *backend, const Gating *gating) {
    if (tensor_present(gating->before.out))
        backend->ops->swiglu.run(backend, &gating->before, NULL);
}

static inline void gate_after(const Backend *backend, const Gating *gating) {
    if (tensor_present(gating->after.out))
        backend->ops->swiglu.run(backend, &gating->after, NULL);
    if (tensor_present(gating->backward.dy))
        backend->ops->swiglu_backward.run(backend, &gating->backward, NULL);
}
