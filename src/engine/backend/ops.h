// The op table: all that the model sees of a device.
//
// Shapes use T tokens in a micro-batch, H heads, E experts and K experts per token. Floating-point
// tensors are F32 or BF16 unless a type is named; arithmetic and sums are FP32 or wider. Outputs
// are overwritten unless the comment says that they accumulate. Unless `any_order` is set, every
// sum has a fixed order, so results depend on neither the thread count nor what the workspace held.
#pragma once

#include "base/random.h"
#include "engine/backend/causal_mask.h"

// ---- Whole tensors

typedef struct {
    Tensor out; // any type, but only F32 and BF16 take a value other than 0
    float value;
} FillArgs;

// out[i, j] = scale * random_normal(key, first + i * (cols + skipped) + j)
typedef struct {
    Tensor out;
    uint64_t key;
    int64_t first;
    float scale;
    int64_t skipped; // columns of a wider matrix that `out` lacks
} FillNormalArgs;

typedef struct {
    Tensor out, x;
} ConvertArgs;

// out[to[i]] = x[from[i]], bit for bit, in any type. An absent index stands for i, and a negative
// one in `from` for a row of zeros.
typedef struct {
    Tensor out, x;
    Tensor from, to; // I32 [n, 1]; at most one is present
} CopyRowsArgs;

// out = addend + the parts, in their order
typedef struct {
    Tensor out;    // [R, C]
    Tensor parts;  // [n * R, C]
    Tensor addend; // optional; may be `out`
} AddPartsArgs;

// out = (a * x + b * y) / (sqrt(squares) + 1e-7). Without y or squares, those parts are left out.
typedef struct {
    Tensor out, x, y; // contiguous; may be the same
    float a, b;
    Tensor squares; // F64 [1, 1]
} BlendArgs;

// out = max(out, the rows of x that are not padding)
typedef struct {
    Tensor out;  // F32 [1, n]
    Tensor x;    // F32 [T, n]
    Tensor real; // I32 [T, 1]
} ColumnMaxArgs;

// total += the sum of x, or of its squares
typedef struct {
    Tensor total; // F64 [1, 1]
    Tensor x;     // contiguous
    bool squares;
} ReduceArgs;

// ---- SwiGLU

// out = scale * silu(gate) * up
typedef struct {
    Tensor out;     // [R, f]
    Tensor gate_up; // [R, 2f], the gate first
    Tensor scale;   // optional F32 [R, 1]
} SwigluArgs;

typedef struct {
    Tensor dgate_up; // may be `gate_up`
    Tensor dscale;   // present with `scale`
    Tensor dy, gate_up, scale;
} SwigluBackwardArgs;

// The SwiGLU around a product, over its rows in use. Each part is optional, and they count as if
// run in this order. But a GPU keeps what is only handed on out of memory, so afterwards the x that
// `before` makes is undefined, as is the `out` that `backward` takes.
typedef struct {
    SwigluArgs before;           // makes x, which is not gathered
    SwigluArgs after;            // of `out`; or with `backward`, of that one's gate_up and scale
    SwigluBackwardArgs backward; // its dy is `out`
} Gating;

// ---- Matrix products

// out = addend + a * b, for each of `batch` sets of matrices that lie `*_step` elements apart.
typedef struct {
    Tensor out;    // [M, N]
    Tensor a;      // [M, depth], or [depth, M] if transposed
    Tensor b;      // [depth, N], or [N, depth] if transposed
    Tensor addend; // optional [M, N]; may be `out`
    bool transpose_a, transpose_b;
    int64_t batch; // 0 means 1
    int64_t out_step, a_step, b_step;
    struct {
        bool a, b;
    } mxfp8;        // that factor is BF16, and counts as if quantised in blocks along the depth
    bool b_decoded; // b came from such blocks, so quantising it would change no value
} MatmulArgs;

// Rows offsets[e] to offsets[e + 1] of out are those rows of x times expert e's matrix.
typedef struct {
    Tensor out;     // [R, N]
    Tensor x;       // [R, depth], or any number of rows with `x_rows`
    Tensor x_rows;  // optional I32 [R, 1]: the row of x that each row of out is made from
    Tensor weights; // [E * depth, N], or [E * N, depth] if transposed
    Tensor offsets; // I32 [1, E + 1], from 0 to R - spare_rows
    bool transpose;
    bool mxfp8;         // for both factors, as above
    int64_t spare_rows; // are neither read nor written, and do not change the workspace
    bool accumulate;
    Gating gating; // in the types of x and `out`
} GroupedMatmulArgs;

// Expert e's matrix in grad is dy^T * x over its rows: zero for an expert that has none.
typedef struct {
    Tensor grad;    // [E * out, in]
    Tensor dy;      // [R, out]
    Tensor dy_rows; // optional I32 [R, 1], as `x_rows` above
    Tensor x;       // [R, in]
    Tensor x_rows;
    Tensor offsets;
    bool accumulate;
    bool mxfp8; // for both factors, whose blocks start afresh with each expert
    int64_t spare_rows;
} GroupedWeightGradArgs;

// ---- Rows

// The table has the ids from `first_id` on. Any other gives zeros, and gets no gradient.
typedef struct {
    Tensor out;   // [T, d]
    Tensor table; // [V, d]
    Tensor ids;   // I32 [T, 1]
    int64_t first_id;
} EmbedArgs;

typedef struct {
    Tensor grad; // [V, d], accumulates
    Tensor dy, ids;
    int64_t skipped_id; // its row gets no gradient; -1 for none
    int64_t first_id;
} EmbedBackwardArgs;

// RMS norm, or with a bias a true LayerNorm, which also subtracts the mean.
typedef struct {
    Tensor out, x; // [T, d]
    Tensor gain;   // [1, d]
    Tensor bias;   // optional [1, d]
    float epsilon;
} NormArgs;

typedef struct {
    Tensor dx;    // = addend + the gradient; may be `dy` or `addend`
    Tensor dgain; // optional F32, accumulates
    Tensor dbias; // F32, accumulates; present for a LayerNorm
    Tensor dy, x, gain;
    Tensor addend; // optional
    float epsilon;
} NormBackwardArgs;

// Row t holds the cosines and then the sines of positions[t] * frequencies, times `scale`.
typedef struct {
    Tensor out;         // F32 [T, width]
    Tensor positions;   // I32 [T, 1]
    Tensor frequencies; // F32 [1, width / 2]
    float scale;
} RopeTableArgs;

// Turns pairs of columns by their token's angles. The inverse is also the backward pass.
typedef struct {
    Tensor out, x;    // [T * H, width]; may be the same
    Tensor table;     // [T, width]
    bool interleaved; // pairs are (2i, 2i + 1), not (i, i + width / 2)
    bool inverse;
} RopeArgs;

// A negative target gives loss 0 and no gradient.
typedef struct {
    Tensor losses;  // F32 [T, 1]
    Tensor dlogits; // optional [T, V]: the gradient of scale * the sum of the losses
    Tensor logits;  // F32 [T, V]; destroyed
    Tensor targets; // I32 [T, 1]
    float scale;
} CrossEntropyArgs;

// The same in two steps, for a vocabulary that is cut into parts. The first turns each logit into
// exp(logit - the largest of its part), and sums the part up for the others.
typedef enum { PART_LARGEST, PART_SUM, PART_TARGET_LOGIT, PART_TOTALS } PartTotal;

typedef struct {
    Tensor totals; // F32 [T, PART_TOTALS]; the last is 0 if the target is in another part
    Tensor logits, targets;
    int64_t first_id; // of this part
} PartSoftmaxArgs;

typedef struct {
    Tensor losses, dlogits;
    Tensor all_totals;    // F32 [parts * T, PART_TOTALS]
    PartSoftmaxArgs part; // as it was run
    float scale;
} PartCrossEntropyArgs;

// ---- MXFP8

// 32 neighbours share a scale, a power of two stored as its biased exponent (E8M0), and each has an
// E4M3 code. A block that the matrix cuts short is as if padded with zeros.
enum { MX_BLOCK = 32 };

typedef struct {
    Tensor codes;  // U8 [R, C]
    Tensor scales; // U8 [R, C / 32], or [R / 32, C] if blocks run down the columns; rounded up
    bool down_columns;
} MxTensor;

typedef enum {
    MX_NONZERO,
    MX_UNDERFLOWED,
    MX_SQUARES,
    MX_ERROR_SQUARES,
    MX_STATISTICS
} MxStatistic;

// The scale is the least that does not clip the block's largest magnitude, NaN aside. Codes round
// to nearest even. Each output is optional.
typedef struct {
    MxTensor mx;       // has no codes if there are groups
    Tensor statistics; // F64 [1, MX_STATISTICS], accumulates
    Tensor x;          // BF16
    Tensor x_rows;     // optional, as in GroupedMatmulArgs

    // No block spans two groups of rows: those of `offsets`, or else each `group_rows` if not 0.
    Tensor offsets;
    int64_t group_rows;
} QuantizeArgs;

typedef struct {
    Tensor out; // BF16
    MxTensor mx;
} DequantizeArgs;

ANYWHERE int64_t quantized_rows(const QuantizeArgs *a) {
    return tensor_present(a->x_rows) ? a->x_rows.rows : a->x.rows;
}

// ---- Attention

// Here T counts the queries, and S the keys; see engine/backend/causal_mask.h.

// Of the keys that it sees, query t selects those with the largest
// sum_j weights[t, j] * max(0, queries[t, j] . keys[s]). Ties go to the earlier token.
typedef struct {
    Tensor selection; // I32 [T, top-k]: ascending, then -1 in the places left over
    Tensor queries;   // [T, J * D]
    Tensor keys;      // [S, D]
    Tensor weights;   // F32 [T, J]
    CausalMask causal_mask;
} IndexerTopkArgs;

// Attention in the latent space: all heads share the keys, whose first r columns are the values.
typedef struct {
    Tensor out;       // [T, H * r]
    Tensor logsumexp; // F32 [T, H], of the scaled logits
    Tensor largest;   // optional F32 [T, H]: the largest of them
    Tensor queries;   // [T, H * W]
    Tensor keys;      // [S, W]
    Tensor selection; // optional; without it a query attends to all that it sees
    CausalMask causal_mask;
    float scale;
} AttentionArgs;

typedef struct {
    Tensor dqueries;
    Tensor dkeys; // F32
    Tensor dout;
    AttentionArgs forward; // as it was run, though its `out` is not read
} AttentionBackwardArgs;

// The same attention with keys and values of each head's own. A head's key is its n columns of
// `keys_values` and then the p shared ones; its value is the v that follow those n. All visible
// keys are multiplied, and a selection only masks them.
typedef struct {
    Tensor out; // [T, H * v]
    Tensor logsumexp, largest;
    Tensor queries;     // [T, H * (n + p)]
    Tensor keys_values; // [S, H * (n + v)]
    Tensor shared_keys; // [S, p]
    Tensor selection;
    CausalMask causal_mask;
    float scale;
} ExpandedAttentionArgs;

typedef struct {
    Tensor dqueries, dkeys_values;
    Tensor dshared_keys; // F32
    Tensor dout;
    ExpandedAttentionArgs forward; // as it was run
} ExpandedBackwardArgs;

// Teaches the indexer to follow attention. Over the keys that token t attends to, with p the heads'
// mean probabilities and q = softmax(score_scale * the indexer's scores), its loss is KL(p || q).
// The gradients are of grad_scale * the sum of the losses.
typedef struct {
    Tensor losses;           // F32 [T, 1]
    Tensor dqueries;         // as index.queries
    Tensor dkeys;            // F32
    Tensor dweights;         // F32
    IndexerTopkArgs index;   // its selection is not used
    AttentionArgs attention; // as it was run, though its `out` is not read
    Tensor real;             // I32 [T, 1]: 0 for padding, which has no loss
    float score_scale, grad_scale;
} IndexLossArgs;

// ---- Experts

typedef struct {
    int64_t groups, kept_groups; // experts are chosen from the best groups only
    bool normalize;              // the chosen scores are divided by their sum
    float scale;
    bool softmax;       // scores are the logits' softmax, not their sigmoid
    bool group_by_best; // a group scores its best expert, not the sum of its best two
} RoutingRule;

// Chooses by score + bias, ties to the lower expert; weights use the score alone.
// Each of the T * K choices gets a slot. Slots are ordered by expert, then by token.
typedef struct {
    Tensor experts;      // I32 [T, K], best first
    Tensor slots;        // I32 [T, K]
    Tensor slot_tokens;  // I32 [T * K, 1]
    Tensor slot_weights; // F32 [T * K, 1]
    Tensor offsets;      // I32 [1, E + 1]: each expert's first slot
    Tensor logits;       // F32 [T, E]
    Tensor bias;         // optional F32 [1, E]
    RoutingRule rule;
} RouteArgs;

// Also counts each expert's tokens: the backward pass runs once, whatever is recomputed.
typedef struct {
    Tensor dlogits; // F32
    Tensor load;    // I64 [1, E], accumulates
    Tensor dslot_weights;
    Tensor real; // I32 [T, 1]: 0 for padding, which is not counted
    RouteArgs forward;
} RouteBackwardArgs;

// Each token's K largest logits, best first. Ties go to the lower expert.
typedef struct {
    Tensor experts; // I32 [T, K]
    Tensor logits;  // F32 [T, E]
} TopkIndicesArgs;

// The sequence-wise balance loss. With p a token's scores over their sum, a document of n tokens
// has the loss sum_e f[e] * mean_t p[t, e], where f[e] is E / (K n) times the number of its tokens
// that have e among their favourites. f counts as a constant. The T tokens that were routed may be
// only some of the S in their sequences, and then the result is their part of the loss.
typedef struct {
    Tensor total;        // F64 [1, 1]: gains the sum over documents
    Tensor dlogits;      // F32; gains the gradient of scale * that sum
    Tensor starts, real; // I32 [T, 1]; a document that starts with padding has no loss
    Tensor all_starts, all_topk_indices; // I32 [S, 1] and [S, K]
    RouteArgs forward;
    float scale;
} BalanceLossArgs;

// Bucket b is of the `experts_each` experts from first_expert + b * experts_each on. A row gets one
// slot in each bucket that it has a choice in. Slots are ordered by bucket, then by row.
typedef struct {
    Tensor offsets;   // I32 [1, buckets + 1]: each bucket's first slot
    Tensor slots;     // optional I32 [T, K]: of a row's first choice in each bucket, and else -1
    Tensor slot_rows; // I32 [n, 1], present with `slots`; those past the last slot are not written
    Tensor slot_choices; // the same, with row * K + k for that choice
    Tensor experts;      // I32 [T, K]
    int64_t first_expert, experts_each;
} SortChoicesArgs;

// out[t] = addend[t] + sum_k rows[slots[t, k]], leaving out negative slots
typedef struct {
    Tensor out;  // [T, d]
    Tensor rows; // any number
    Tensor slots;
    Tensor addend; // optional; may be `out`
} CombineArgs;

// ---- Updates

// bias += rate * sign(mean(load) - load)
typedef struct {
    Tensor bias, load;
    float rate;
} BalanceBiasArgs;

// How a weight is kept between updates, which compute in FP32. All tensors are contiguous.
// - With a master, that is the weight, and the value is its nearest BF16.
// - With a remainder, the FP32 bits are (value << 16) + remainder: exact, in half the memory.
// - With neither, the value is the weight.
typedef struct {
    Tensor value;
    Tensor master;    // optional F32
    Tensor remainder; // optional I16
    bool stochastic;  // BF16 values and moments round up with the chance that makes them unbiased
    uint64_t key;     // for that; see engine/backend/rounding.h
} StoredWeights;

// ROUNDING
typedef enum { ROUNDING_VALUE, ROUNDING_M, ROUNDING_V } RoundingStream;

ANYWHERE uint32_t rounding_seed(uint64_t key, RoundingStream stream) {
    return (uint32_t)random_bits(key, stream);
}

// weights = keep * weights + factor * x. With keep 0 they are not read; x is optional. Here and
// in AdamW a term whose factor is 0 is left out, so that unchanged weights keep the signs of zeros.
typedef struct {
    StoredWeights weights;
    Tensor x;
    float keep, factor;
} SetWeightsArgs;

// With g = grad_scale * grad, the moments move towards g and g^2, and before they are rounded
// weights = shrink * weights - step_size * m / (sqrt(v) * v_correction + epsilon).
typedef struct {
    float grad_scale, m_rate, v_rate; // the rates are 1 - beta
    float shrink, step_size, v_correction, epsilon;
} AdamwRule;

typedef struct {
    StoredWeights weights;
    Tensor m, v, grad;
    AdamwRule rule;
} AdamwArgs;
