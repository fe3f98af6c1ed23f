// What an instruction set supplies to the drivers. Kernels are single-threaded.
#pragma once

#include "engine/backend/cpu/cpu.h"
#include "engine/backend/cpu/panels.h"

// Does rows [first, end) of the op whose arguments `args` points to.
typedef void RangeKernel(const void *args, int64_t first, int64_t end);

typedef struct {
    RangeKernel *convert, *embed, *norm, *rope, *swiglu, *swiglu_backward, *cross_entropy, *combine;
    RangeKernel *add_parts, *part_softmax, *part_cross_entropy;
    // `next` links each token to the next with its id, or is -1. Adds the chain from `token`.
    void (*embed_backward)(const EmbedBackwardArgs *args, const int32_t *next, int64_t token);
    RangeKernel *norm_backward; // adds to dgain and dbias, which each range must have to itself
} RowKernels;

// Over elements [first, end) of contiguous tensors.
typedef struct {
    RangeKernel *blend, *set_weights, *adamw;
    double (*reduce)(const ReduceArgs *args, int64_t first, int64_t end);
} UpdateKernels;

// The weights so far are exp(scale * (logit - largest)). `mixed` is the values' sum by them.
typedef struct {
    float largest, sum;
    float *output;
    int64_t width;
} OnlineSoftmax;

typedef struct {
    // Writes softmax(scale * logits), using the logits as scratch. Returns the logsumexp.
    float (*softmax)(void *probabilities, Dtype dtype, float *logits, int64_t count, float scale,
                     float *largest_logit);
    // Recomputes the probabilities, and gives the gradient of the unscaled logits.
    void (*softmax_backward)(void *dlogits, void *probabilities, Dtype dtype, float *logits,
                             const float *dprobabilities, int64_t count, float scale,
                             float logsumexp);
    // scores[s] = sum_j weights[j] * max(0, dots[j * stride + s])
    void (*index_scores)(float *scores, const float *dots, int64_t stride, const float *weights,
                         int64_t heads, int64_t count);
    // target += weight * exp(scale * logits - logsumexp)
    void (*add_probabilities)(float *target, const float *logits, int64_t count, float scale,
                              float logsumexp, float weight);
    // Returns KL(target || softmax(scale * scores)). The scores become its gradient times `factor`.
    float (*divergence)(float *scores, const float *target, int64_t count, float scale,
                        float factor);
    // One head's part of index_scores(), backward. Returns the gradient of its weight.
    float (*index_scores_backward)(void *ddots, Dtype dtype, const float *dots,
                                   const float *dscores, float weight, int64_t count);

    // These take a row of logits a block at a time. Bit i of `seen` says that key i is.
    void (*mask_logits)(float *logits, const uint16_t *visible, int64_t count);
    // Writes the block's weights, which are not yet normalised, using the logits as scratch.
    void (*online_softmax)(void *weights, Dtype dtype, float *logits, int64_t count, float scale,
                           OnlineSoftmax *row);
    // `mean` is that of the whole row's dprobabilities, weighted by its probabilities.
    void (*online_softmax_backward)(void *dlogits, void *probabilities, Dtype dtype,
                                    const float *logits, const float *dprobabilities, int64_t count,
                                    float scale, float logsumexp, float mean);
    float (*dot)(const void *x, const void *y, Dtype dtype, int64_t count);
    void (*scale_row)(void *out, Dtype dtype, const float *x, int64_t count, float factor);
} AttentionKernels;

// The candidates for the k best scores, in the order offered. Ties go to the earlier.
typedef struct {
    int32_t *sort_keys, *positions; // each has room for `capacity`, and PANEL_SLACK more
    int64_t k, capacity, count;
    int32_t limit; // a newcomer must rank above this; at first INT32_MIN
} TopK;

typedef struct {
    // The scores are of places `first` on. There are at most capacity - k - k / 8.
    void (*offer)(TopK *top, const float *scores, int64_t count, int64_t first);
    void (*finish)(TopK *top); // leaves no more than k
} TopKKernels;

// Up to MX_BLOCK rows, which are one block if blocks run down the columns.
typedef struct {
    RowView x;     // from the band's first row
    int64_t first; // that row in the outputs
    int64_t rows, cols;
    double *statistics; // optional; overwritten
} MxBand;

typedef struct {
    void (*quantize)(const QuantizeArgs *args, const MxBand *band);
    RangeKernel *dequantize;
    // Write the BF16 values that quantising would decode to. `to` has no index.
    void (*round_across)(const RowView *to, const RowView *from, int64_t rows, int64_t cols);
    void (*round_down)(const RowView *to, const RowView *from, int64_t rows,
                       int64_t cols); // one block of rows
} MxKernels;

typedef struct {
    RangeKernel *fill_normal;
} RandomKernels;

struct CpuKernels {
    const char *name;
    const GemmKernels *gemm_f32, *gemm_bf16; // the second is for two BF16 operands
    const RowKernels *rows;
    const UpdateKernels *updates;
    const AttentionKernels *attention;
    const TopKKernels *top_k;
    const MxKernels *mx;
    const RandomKernels *random;
};

// Not every instruction set defines the last two.
#define DECLARE_KERNELS(isa)                               \
    extern const RowKernels ROW_KERNELS_##isa;             \
    extern const UpdateKernels UPDATE_KERNELS_##isa;       \
    extern const AttentionKernels ATTENTION_KERNELS_##isa; \
    extern const TopKKernels TOP_K_KERNELS_##isa;          \
    extern const MxKernels MX_KERNELS_##isa;               \
    extern const RandomKernels RANDOM_KERNELS_##isa;       \
    extern const GemmKernels GEMM_F32_##isa, GEMM_BF16_##isa, GEMM_AMX_##isa

// `products` is F32, BF16 or AMX: the kernels for two BF16 operands.
#define KERNEL_SET(name, isa, gemm)                                                             \
    {                                                                                           \
        name, &GEMM_F32_##isa, &GEMM_##gemm##_##isa, &ROW_KERNELS_##isa, &UPDATE_KERNELS_##isa, \
            &ATTENTION_KERNELS_##isa, &TOP_K_KERNELS_##isa, &MX_KERNELS_##isa,                  \
            &RANDOM_KERNELS_##isa                                                               \
    }

DECLARE_KERNELS(PORTABLE);

// Makes this thread treat subnormal numbers as zero, where they would cost a hundred cycles each:
// Adam's moments for unused rows decay into them and stay. Returns the mode to restore.
uint32_t subnormals_flush(bool flush);
void subnormals_restore(uint32_t mode);
