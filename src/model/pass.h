// What every module needs to know about the micro-batch that is passing through.
//
// Conventions of the modules:
// - A forward function fills the `out` that it is given, and returns what backward needs. That
//   lives on the arena's saved stack until the caller releases it.
// - A backward function overwrites its `dx` and adds to its parameters' gradients. It may destroy
//   what was saved.
// - Both give back all the scratch memory that they take.
#pragma once

#include "backend/device.h"
#include "config/model_config.h"

typedef struct {
    Device *device;
    const ModelConfig *config;
    Dtype dtype; // of activations
    int64_t tokens, seq_len;
    Tensor starts;     // I32 [T, 1]: where each token's document starts
    Tensor rope_table; // F32 [T, qk_rope_head_dim]

    bool force_balance;
    uint64_t random_key; // of this step
    int64_t first_token; // within the global batch
} Pass;

// [T, width] activations.
static inline Tensor saved_rows(const Pass *pass, const char *name, int64_t width) {
    return saved_tensor(pass->device, name, pass->dtype, pass->tokens, width);
}

static inline Tensor scratch_rows(const Pass *pass, const char *name, int64_t width) {
    return scratch_tensor(pass->device, name, pass->dtype, pass->tokens, width);
}

// The residual stream is F32 at any precision: its rounding errors would add up from layer to
// layer, and flip choices of experts and keys.
static inline Tensor saved_residual(const Pass *pass, const char *name) {
    return saved_tensor(pass->device, name, DTYPE_F32, pass->tokens, pass->config->hidden_size);
}

// Columns [first, first + count) of every head of x [T, H * head_width], as [T * H, count].
static inline Tensor head_cols(Tensor x, int64_t head_width, int64_t first, int64_t count) {
    return tensor_cols(tensor_reshape(x, head_width), first, count);
}
