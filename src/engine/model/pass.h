// What every module needs to know about the micro-batch that is passing through.
//
// Conventions of the modules:
// - A forward function fills the `out` that it is given, and returns what backward needs. That
//   lives on the arena's saved stack until the caller releases it.
// - A backward function overwrites its `dx` and adds to its parameters' gradients. It may destroy
//   what was saved.
// - Both give back all the scratch memory that they take.
// - T is this rank's share of the micro-batch's tokens. Tensor-parallel modules work on the tokens
//   of their whole tensor group, which are called wide.
#pragma once

#include "engine/parallel/expert_dispatch.h"
#include "engine/parallel/sequence_parallel.h"

// A loss that a module adds on the way.
typedef struct {
    Tensor total; // F64 [1, 1]: gains the unweighted sum
    float scale;  // its weight over its count in the global batch; 0 turns it off
} AuxLoss;

typedef struct {
    CausalMask causal_mask;
    Tensor real;       // I32, a row for each token: 0 for padding
    Tensor rope_table; // F32, of width rotary_dim
} TokenInfo;

// What one layer remembers of a sequence that is being decoded, a row for each token.
typedef struct {
    Tensor keys;       // the normalised latent, and the turned rotary key
    Tensor index_keys; // if it has an indexer
} KvCache;

typedef struct {
    Device *device;
    const ModelConfig *config;
    Dtype dtype; // of activations
    int64_t tokens;
    TokenInfo local, gathered;
    Tensor all_starts; // of the documents of all the micro-batch's tokens
    TokenSplit tensor, sequence;
    Dispatcher *dispatcher; // NULL if this rank has every expert
    bool dispatches_mxfp8;
    KvCache cache; // absent unless decoding, when T is one run of tokens in one sequence

    float attention_scale;
    DsaPhase phase;
    bool selective; // cheap activations are made again in the backward pass
    bool measures;  // quantisation adds to each parameter's numerics
    AuxLoss indexer_loss, balance_loss;

    bool force_balance;
    uint64_t random_key; // of this step
    int64_t first_token; // of the micro-batch, within the global batch
} Pass;

// The same pass with the wide tokens as its T.
static inline Pass gathered_pass(const Pass *pass) {
    Pass gathered = *pass;
    gathered.local = pass->gathered;
    gathered.tokens = pass->gathered.real.rows;
    return gathered;
}

// Of row t, within the global batch.
static inline int64_t global_token(const Pass *pass, int64_t t) {
    return pass->first_token + causal_mask_token(&pass->local.causal_mask, t);
}

// The rows of a cache that this pass writes.
static inline Tensor local_cache_rows(const Pass *pass, Tensor cached) {
    return tensor_rows(cached, pass->local.causal_mask.run_starts[0], pass->tokens);
}

// [T, width] activations.
static inline Tensor saved_rows(const Pass *pass, const char *name, int64_t width) {
    return saved_tensor(pass->device, name, pass->dtype, pass->tokens, width);
}

static inline Tensor scratch_rows(const Pass *pass, const char *name, int64_t width) {
    return scratch_tensor(pass->device, name, pass->dtype, pass->tokens, width);
}

// Kept for the backward pass, unless that is to make them again.
static inline Tensor recomputable_rows(const Pass *pass, const char *name, int64_t width) {
    return pass->selective ? scratch_rows(pass, name, width) : saved_rows(pass, name, width);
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
