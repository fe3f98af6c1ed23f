// What an instruction set supplies to the drivers. Kernels are single-threaded.
#pragma once

#include "backend/cpu/cpu.h"

// Row i starts at data + (index ? index[i] : i) * stride, so a gather or scatter needs no copy.
typedef struct {
    char *data;
    Dtype dtype;
    int64_t stride; // bytes
    const int32_t *index;
} Rows;

static inline Rows rows_of(Tensor t) {
    return (Rows){t.data, t.dtype, t.stride * dtype_size(t.dtype), NULL};
}

static inline char *row_start(const Rows *rows, int64_t i) {
    return rows->data + (rows->index ? rows->index[i] : i) * rows->stride;
}

static inline Rows rows_from(Rows rows, int64_t row, int64_t col) {
    if (!rows.data)
        return rows;
    rows.data += col * dtype_size(rows.dtype);
    if (rows.index)
        rows.index += row;
    else
        rows.data += row * rows.stride;
    return rows;
}

// Packed operands are 32-bit words: one float, or two BF16 values adjacent along the summed axis.
// A panel holds `width` lanes (rows of A, or columns of B) as [words][width]. Packing stores whole
// vectors, so each panel is followed by slack for the last one to spill into.
typedef uint32_t Word;
enum { PANEL_SLACK = 16 };

typedef struct {
    Word *data;
    int64_t width, words;
} Panels;

static inline Word *panel_at(const Panels *panels, int64_t index) {
    return panels->data + index * (panels->width * panels->words + PANEL_SLACK);
}

typedef struct {
    Rows out, addend; // addend.data may be NULL
    int64_t rows, cols;
} GemmTarget;

typedef struct {
    int64_t tile_rows, tile_row_step, tile_cols; // a tile may be shorter, by multiples of the step
    int64_t word_elements, word_step;
    // In the source each lane is a row, or each lane is a column.
    void (*pack_rows)(const Panels *to, const Rows *from, int64_t lanes, int64_t depth);
    void (*pack_cols)(const Panels *to, const Rows *from, int64_t lanes, int64_t depth);
    // target = addend + a * b
    void (*multiply)(const Panels *a, const Panels *b, const GemmTarget *target);
    // The same sums for one panel of A, reading B's columns from where they are.
    void (*multiply_unpacked)(const Panels *a, const Rows *b, int64_t depth,
                              const GemmTarget *target);
// Does `rounds` steps of one tile's product in registers alone, to find the peak.
    void (*spin)(int64_t rounds);
} GemmKernels;

// Does rows [first, end) of the op whose arguments `args` points to.
typedef void RangeKernel(const void *args, int64_t first, int64_t end);

typedef struct {
    RangeKernel *convert, *embed, *norm, *rope, *swiglu, *swiglu_backward, *cross_entropy, *combine;
    // `next` links each token to the next with its id, or is -1. Adds the chain from `token`.
    void (*embed_backward)(const EmbedBackwardArgs *args, const int32_t *next, int64_t token);
    RangeKernel *norm_backward; // adds to dgain and dbias, which each range must have to itself
} RowKernels;

// Over elements [first, end) of contiguous tensors.
typedef struct {
    RangeKernel *blend, *set_weights, *adamw;
    double (*reduce)(const ReduceArgs *args, int64_t first, int64_t end);
} UpdateKernels;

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
    // The places of the k < count largest scores, plus `first`, ascending. Destroys the scores.
    void (*top_k)(int32_t *places, int64_t k, float *scores, int64_t count, int64_t first);
} AttentionKernels;

// Up to MX_BLOCK rows, which are one block if blocks run down the columns.
typedef struct {
    Rows x;        // from the band's first row
    int64_t first; // that row in the outputs
    int64_t rows, cols;
    double *statistics; // optional; overwritten
} MxBand;

typedef struct {
    void (*quantize)(const QuantizeArgs *args, const MxBand *band);
    RangeKernel *dequantize;
} MxKernels;

struct CpuKernels {
    const char *name;
    const GemmKernels *gemm_f32, *gemm_bf16; // the second is for two BF16 operands
    const RowKernels *rows;
    const UpdateKernels *updates;
    const AttentionKernels *attention;
    const MxKernels *mx;
};

#define DECLARE_KERNELS(isa)                         \
    extern const GemmKernels GEMM_F32_##isa;         \
    extern const RowKernels ROW_KERNELS_##isa;       \
    extern const MxKernels MX_KERNELS_##isa;         \
    extern const UpdateKernels UPDATE_KERNELS_##isa; \
    extern const AttentionKernels ATTENTION_KERNELS_##isa

DECLARE_KERNELS(PORTABLE);
DECLARE_KERNELS(AVX2);
DECLARE_KERNELS(AVX512);
extern const GemmKernels GEMM_BF16_PAIRS;

#define KERNEL_SET(name, isa, gemm_bf16)                                                \
    {                                                                                   \
        name, &GEMM_F32_##isa, &(gemm_bf16), &ROW_KERNELS_##isa, &UPDATE_KERNELS_##isa, \
            &ATTENTION_KERNELS_##isa, &MX_KERNELS_##isa                                 \
    }

// Makes this thread treat subnormal numbers as zero, where they would cost a hundred cycles each:
// Adam's moments for unused rows decay into them and stay. Returns the mode to restore.
uint32_t subnormals_flush(void);
uint32_t subnormals_keep(void); // for results that must be exact
void subnormals_restore(uint32_t mode);
