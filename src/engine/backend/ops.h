// The arguments and the contract of every op. The model reaches a device only through these ops.
//
// In shapes, T counts a micro-batch's tokens, H the heads, E the experts, K the experts per token,
// V the vocabulary and R any rows. Floating-point tensors are F32 or BF16 unless a type is named,
// and arithmetic is FP32 or wider. Outputs are overwritten unless a comment says that they
// accumulate. Unless the back end is `nondeterministic`, every sum has a fixed order, so results
// depend on neither the thread count nor the workspace's old contents. A token mask is I32 [T, 1],
// and is 0 for padding.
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
    int64_t skipped; // if `out` is some columns of a wider matrix, the number of other columns
} FillNormalArgs;

// out = x, converted between F32 and BF16
typedef struct {
    Tensor out, x;
} ConvertArgs;

// Gathers or scatters rows of any type, bit for bit: out[to[i]] = x[from[i]]. If `to` or `from`
// is absent, its entry i is i. A negative entry of `from` gives a row of zeros.
typedef struct {
    Tensor out, x;
    Tensor from, to; // I32 [n, 1]; at most one is present
} CopyRowsArgs;

// out = addend + the sum of n stacked matrices, added in order
typedef struct {
    Tensor out;    // [R, C]
    Tensor parts;  // [n * R, C]
    Tensor addend; // optional; may be `out`, or a tensor_broadcast()
} AddPartsArgs;

// out = (a * x + b * y) / (sqrt(squares) + 1e-7). Both the y term and the divisor are optional.
typedef struct {
    Tensor out, x, y; // contiguous; may alias one another
    float a, b;
    Tensor squares; // F64 [1, 1]
} BlendArgs;

// out[j] = max(out[j], x[t, j]) over all tokens t that are not padding
typedef struct {
    Tensor out; // F32 [1, n]
    Tensor x;   // F32 [T, n]
    Tensor token_mask;
} ColumnMaxArgs;

// out[j] += the sum of x[t, j] over all rows t. This is the gradient of a linear layer's bias.
typedef struct {
    Tensor out; // F32 [1, n]
    Tensor x;   // [T, n]
} ColumnSumArgs;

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
    Tensor dgate_up; // may alias `gate_up`
    Tensor dscale;   // present if `scale` is
    Tensor dy, gate_up, scale;
} SwigluBackwardArgs;

// Optional SwiGLU ops that are fused with a grouped matmul. Like the matmul, they skip the last
// `unused_rows` rows. They behave as if run in this order: `before`, the matmul, `after`,
// `backward`. A GPU need not store the values that pass between them. Therefore the matmul's x is
// undefined afterwards if `before` is present, and its `out` is undefined if `backward` is present.
// If both `after` and `backward` are present, they must have the same scale.
typedef struct {
    SwigluArgs before;           // computes the matmul's x, which must not be gathered
    SwigluArgs after;            // reads backward.gate_up if present, or else the matmul's `out`
    SwigluBackwardArgs backward; // its dy is the matmul's `out`
} FusedSwiglu;

// ---- Matmuls

// out = addend + a * b. A strided batch has `batch` sets of matrices, `*_step` elements apart.
typedef struct {
    Tensor out;    // [M, N]
    Tensor a;      // [M, depth], or [depth, M] if transposed
    Tensor b;      // [depth, N], or [N, depth] if transposed
    Tensor addend; // optional [M, N]; may be `out`, or the tensor_broadcast() of a bias
    bool transpose_a, transpose_b;
    int64_t batch; // 0 means 1
    int64_t out_step, a_step, b_step;
    struct {
        bool a, b;
    } mxfp8;            // which operands are quantized from BF16 to MXFP8 along the depth
    bool b_dequantized; // b was dequantized from MXFP8, so quantizing it again changes no value
} MatmulArgs;

static inline int64_t matmul_depth(const MatmulArgs *a) {
    return a->transpose_a ? a->a.rows : a->a.cols;
}

// The experts' fprop and dgrad: out[i] = x[i] * expert e's matrix, for each row i in the range
// [offsets[e], offsets[e + 1]).
typedef struct {
    Tensor out;     // [R, N]
    Tensor x;       // [R, depth]; any number of rows if `x_rows` is present
    Tensor x_rows;  // optional I32 [R, 1]: gathers x, so row i of out uses row x_rows[i]
    Tensor weights; // [E * depth, N], or [E * N, depth] if transposed
    Tensor offsets; // I32 [1, E + 1], rising from 0 to R - unused_rows
    bool transpose;
    bool mxfp8;          // quantizes both operands, as in MatmulArgs
    int64_t unused_rows; // the number of last rows to skip; does not affect the workspace size
    bool accumulate;
    FusedSwiglu fused_swiglu; // its tensors have the types of x and `out`
} GroupedMatmulArgs;

// The experts' wgrad: each expert's gradient is dy^T * x over its rows, or zero if it has no rows.
typedef struct {
    Tensor grad;    // [E * out, in]
    Tensor dy;      // [R, out]
    Tensor dy_rows; // optional I32 [R, 1], as `x_rows` above
    Tensor x;       // [R, in]
    Tensor x_rows;
    Tensor offsets;
    bool accumulate;
    bool mxfp8; // quantizes both operands; each expert's rows start a new MX block
    int64_t unused_rows;
} GroupedWeightGradArgs;

HOST_DEVICE int64_t weight_grad_rows(const GroupedWeightGradArgs *a) {
    return tensor_present(a->x_rows) ? a->x_rows.rows : a->x.rows;
}

// ---- Row-wise ops

// Embedding lookup in a table that holds the ids from `first_id` on, as a vocabulary-parallel shard
// does. An id outside the table gives zeros, and gets no gradient.
typedef struct {
    Tensor out;   // [T, d]
    Tensor table; // [V, d]
    Tensor ids;   // I32 [T, 1]
    int64_t first_id;
} EmbedArgs;

typedef struct {
    Tensor grad; // [V, d], accumulates
    Tensor dy, ids;
    int64_t skipped_id; // an id whose row gets no gradient, or -1
    int64_t first_id;
} EmbedBackwardArgs;

// RMSNorm, or LayerNorm if there is a bias. LayerNorm also subtracts the mean. If a row is several
// times as wide as the gain (the norm's weight), it holds that many heads, and each head is
// normalized separately, as in QK norm.
typedef struct {
    Tensor out, x; // [T, H * d]; may be the same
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

// RoPE: rotates pairs of columns by their token's angles. The inverse is also the backward pass.
// A head may be wider than the table (partial rotary). Its other columns are then copied.
typedef struct {
    Tensor out, x;    // [T * H / heads, heads * head width]; may be the same tensor
    Tensor table;     // [T, width]
    bool interleaved; // the pairs are columns (2i, 2i + 1); otherwise (i, i + width / 2)
    bool inverse;
    int64_t heads; // the heads in each row; 0 means 1
} RopeArgs;

HOST_DEVICE int64_t rope_row_heads(const RopeArgs *a) {
    return a->heads ? a->heads : 1;
}

// Softmax cross-entropy. A negative target gives loss 0 and no gradient.
typedef struct {
    Tensor losses;  // F32 [T, 1]
    Tensor dlogits; // optional [T, V]: the gradient of scale * the sum of the losses
    Tensor logits;  // F32 [T, V]; overwritten as scratch
    Tensor targets; // I32 [T, 1]
    float scale;
} CrossEntropyArgs;

// Vocabulary-parallel cross-entropy, in two ops. sharded_softmax replaces each logit of one shard
// by exp(logit - the shard's maximum), and writes the totals that the other shards need.
typedef enum {
    SHARD_MAX_LOGIT,
    SHARD_SUM_EXP,
    SHARD_TARGET_LOGIT,
    SHARD_STATISTICS
} ShardStatistic;

typedef struct {
    Tensor totals; // F32 [T, SHARD_STATISTICS]; the target's logit is 0 if another shard has it
    Tensor logits, targets;
    int64_t first_id; // the first token id of this shard
} ShardedSoftmaxArgs;

typedef struct {
    Tensor losses, dlogits;
    Tensor all_totals;       // F32 [shards * T, SHARD_STATISTICS]: the all-gathered totals
    ShardedSoftmaxArgs part; // the arguments that sharded_softmax ran with
    float scale;
} ShardedCrossEntropyArgs;

// ---- MXFP8

// Each block of 32 adjacent elements shares a scale, a power of two stored as its biased exponent
// (E8M0). Each element has an E4M3 code. A partial block at the matrix's edge is padded with zeros.
enum { MX_BLOCK = 32 };

typedef struct {
    Tensor codes;  // U8 [R, C]
    Tensor scales; // U8 [R, C / 32], or [R / 32, C] if blocks run down the columns; rounded up
    bool colwise;
} MxTensor;

typedef enum {
    MX_NONZERO,       // the number of nonzero inputs
    MX_UNDERFLOWED,   // the number of nonzero inputs that quantize to zero
    MX_SQUARES,       // the sum of the squared inputs
    MX_ERROR_SQUARES, // the sum of the squared quantization errors
    MX_STATISTICS
} MxStatistic;

// Quantizes to MXFP8, measures the error, or both. A block's scale is the smallest that does not
// clip its largest magnitude, ignoring NaN. Codes round to nearest even.
typedef struct {
    MxTensor mx;       // optional output; must be absent if the rows are in groups
    Tensor statistics; // optional F64 [1, MX_STATISTICS], accumulates
    Tensor x;          // BF16
    Tensor x_rows;     // optional, as in GroupedMatmulArgs

    // No block spans two groups of rows. Groups are set by `offsets`, or by a nonzero `group_rows`.
    Tensor offsets;
    int64_t group_rows;
} QuantizeArgs;

typedef struct {
    Tensor out; // BF16
    MxTensor mx;
} DequantizeArgs;

HOST_DEVICE int64_t quantized_rows(const QuantizeArgs *a) {
    return tensor_present(a->x_rows) ? a->x_rows.rows : a->x.rows;
}

// ---- Attention

// Here T counts the queries and S the keys. CausalMask says which keys are visible to each query.

// The DSA indexer, with J heads of width D. Query t selects the visible keys s with the largest
// sum_j weights[t, j] * max(0, queries[t, j] . keys[s]). Ties go to the earlier token.
typedef struct {
    Tensor selection; // I32 [T, top-k]: key indices in ascending order, padded with -1
    Tensor queries;   // [T, J * D]
    Tensor keys;      // [S, D]
    Tensor weights;   // F32 [T, J]
    CausalMask causal_mask;
} IndexerTopkArgs;

// MLA in its absorbed form, which is multi-query attention in the latent space: all heads share the
// keys, and the first r columns of the keys are also the values.
typedef struct {
    Tensor out;       // [T, H * r]
    Tensor logsumexp; // F32 [T, H], of the scaled logits
    Tensor largest;   // optional F32 [T, H]: the maximum scaled logit
    Tensor queries;   // [T, H * W]
    Tensor keys;      // [S, W]
    Tensor selection; // optional; without it a query attends to every visible key
    CausalMask causal_mask;
    float scale;
} AttentionArgs;

typedef struct {
    Tensor dqueries;
    Tensor dkeys; // F32
    Tensor dout;
    AttentionArgs forward; // the forward op's arguments; its `out` is not read
} AttentionBackwardArgs;

// Multi-head attention with G key-value (KV) heads, each of which serves H / G consecutive query
// heads. This is grouped-query attention, and with G = H it is MLA in its expanded form. A head's
// full key is its n columns of `keys`, followed by the p columns of `shared_keys` (MLA's RoPE key).
// Logits are computed for all visible keys; a selection only masks them.
typedef struct {
    Tensor out; // [T, H * v]
    Tensor logsumexp, largest;
    Tensor queries;      // [T, H * (n + p)]
    Tensor keys, values; // the first KV head's, [S, n] and [S, v], with any row strides
    int64_t kv_heads;
    int64_t kv_step;    // the distance in elements between KV heads, in both keys and values
    Tensor shared_keys; // optional [S, p]
    Tensor selection;
    CausalMask causal_mask;
    float scale;
} FlashAttentionArgs;

// A KV head's gradients are summed over its query heads in FP32, and are rounded once.
typedef struct {
    Tensor dqueries;
    Tensor dkeys, dvalues; // the first KV head's; the next head is forward.kv_step further on
    Tensor dshared_keys;   // F32; present if `shared_keys` is
    Tensor dout;
    FlashAttentionArgs forward; // the forward op's arguments
} FlashBackwardArgs;

// The indexer's loss and its gradients. Token t's loss is KL(p || q) over the keys that it attends
// to, where p is the attention probabilities averaged over heads, and q = softmax(score_scale * the
// indexer's scores). The gradients are those of grad_scale * the sum of the losses.
typedef struct {
    Tensor losses;           // F32 [T, 1]
    Tensor dqueries;         // shaped like index.queries
    Tensor dkeys;            // F32
    Tensor dweights;         // F32
    IndexerTopkArgs index;   // its selection is not used
    AttentionArgs attention; // the attention op's arguments; its `out` is not read
    Tensor token_mask;       // padding has no loss
    float score_scale, grad_scale;
} IndexLossArgs;

// ---- Experts

typedef struct {
    int64_t groups, kept_groups; // experts are chosen from the best `kept_groups` groups only
    bool normalize;              // the chosen scores are divided by their sum
    float scale;
    bool softmax;       // scores are the logits' softmax; otherwise their sigmoid
    bool group_by_best; // a group's score is its top score; otherwise the sum of its top two
} RoutingConfig;

// Top-k routing. Experts are chosen by score + bias, with ties going to the lower expert, but are
// weighted by the score alone. Each of the T * K choices gets a slot, which is its row in the
// permuted tokens. Slots are sorted by expert, then by token.
typedef struct {
    Tensor experts;      // I32 [T, K], best first
    Tensor slots;        // I32 [T, K]
    Tensor slot_tokens;  // I32 [T * K, 1]
    Tensor slot_weights; // F32 [T * K, 1]
    Tensor offsets;      // I32 [1, E + 1]: each expert's first slot
    Tensor logits;       // F32 [T, E]
    Tensor bias;         // optional F32 [1, E]
    RoutingConfig rule;
} RouteArgs;

// The router's backward pass. It also adds each expert's token count to `load`. The forward op
// cannot do that, because activation recomputation would count the tokens twice.
typedef struct {
    Tensor dlogits; // F32
    Tensor load;    // I64 [1, E], accumulates
    Tensor dslot_weights;
    Tensor token_mask; // padding is not counted
    RouteArgs forward;
} RouteBackwardArgs;

// The indices of each token's K largest logits, best first. Ties go to the lower expert.
typedef struct {
    Tensor experts; // I32 [T, K]
    Tensor logits;  // F32 [T, E]
} TopkIndicesArgs;

// The sequence-wise balance loss. Let p be a token's scores divided by their sum. A document of n
// tokens has the loss sum_e f[e] * mean_t p[t, e], where f[e] is E / (K n) times the number of its
// tokens with e among their top-k indices. No gradient flows through f. The sequences have S
// tokens, of which this rank may have only T. The result is those T tokens' share of the loss.
typedef struct {
    Tensor total;              // F64 [1, 1]: accumulates the sum over documents
    Tensor dlogits;            // F32; accumulates the gradient of scale * that sum
    Tensor starts, token_mask; // I32 [T, 1]; a document that starts with padding has no loss
    Tensor all_starts, all_topk_indices; // I32 [S, 1] and [S, K], for the whole sequences
    RouteArgs forward;
    float scale;
} BalanceLossArgs;

// Sorts rows into buckets of experts, such as the experts of each rank. Bucket b holds
// experts_per_bucket experts, starting at first_expert + b * experts_per_bucket. A row gets one
// slot in each bucket where it chose an expert. Slots are sorted by bucket, then by row.
typedef struct {
    Tensor offsets;   // I32 [1, buckets + 1]: each bucket's first slot
    Tensor slots;     // optional I32 [T, K]: the slot of a row's first choice in a bucket, else -1
    Tensor slot_rows; // I32 [n, 1], if `slots` is present: each used slot's row
    Tensor slot_choices; // like slot_rows, but holds row * K + k for the slot's choice
    Tensor experts;      // I32 [T, K]
    int64_t first_expert, experts_per_bucket;
} SortChoicesArgs;

// Unpermutes expert outputs: out[t] = addend[t] + sum_k rows[slots[t, k]], skipping negative slots.
typedef struct {
    Tensor out;  // [T, d]
    Tensor rows; // [any, d]
    Tensor slots;
    Tensor addend; // optional; may be `out`
} CombineArgs;

// ---- Updates

// Auxiliary-loss-free load balancing: bias += rate * sign(mean(load) - load)
typedef struct {
    Tensor bias, load;
    float rate;
} BalanceBiasArgs;

// How weights are stored between updates, which compute in FP32. All tensors are contiguous.
// - With `master`, the weight is that FP32 copy, and `value` is its nearest BF16.
// - With `remainder`, the weight's FP32 bits are (value << 16) + remainder. This is as exact as a
//   master copy, in half the extra memory.
// - With neither, `value` is the weight.
typedef struct {
    Tensor value;
    Tensor master;    // optional F32
    Tensor remainder; // optional I16
    bool stochastic;  // use stochastic rounding for BF16 values and moments
    uint64_t key;     // the random key of the stochastic rounding
} StoredWeights;

// Stochastic rounding to BF16 is the same on every back end: add 16 random bits below the last kept
// bit, then truncate. Element i's bits are the low half of RANDOM_MIX_32(rounding_seed() + i).
typedef enum { ROUNDING_VALUE, ROUNDING_M, ROUNDING_V } RoundingStream;

HOST_DEVICE uint32_t rounding_seed(uint64_t key, RoundingStream stream) {
    return (uint32_t)random_bits(key, stream);
}

// weights = keep * weights + factor * x. `x` is optional. If keep is 0 the weights are not read.
// Here and in AdamW, a term with a zero coefficient is skipped, which preserves negative zeros.
typedef struct {
    StoredWeights weights;
    Tensor x;
    float keep, factor;
} SetWeightsArgs;

// With g = grad_scale * grad, m += m_rate * (g - m) and v += v_rate * (g^2 - v). Then, before m and
// v are rounded, weights = decay * weights - step_size * m / (sqrt(v) * v_correction + epsilon).
typedef struct {
    float grad_scale, m_rate, v_rate;              // the rates are 1 - beta
    float decay, step_size, v_correction, epsilon; // decay is 1 - lr * weight_decay
} AdamwCoefficients;

typedef struct {
    StoredWeights weights;
    Tensor m, v, grad;
    AdamwCoefficients rule;
} AdamwArgs;
