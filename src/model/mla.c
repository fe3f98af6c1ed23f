#include "model/mla.h"

#include <math.h>

#include "model/linear.h"

typedef struct {
    int64_t heads, query_rank, rank, nope, rope, value;
} Sizes;

static Sizes sizes_of(const ModelConfig *c) {
    return (Sizes){c->num_attention_heads, c->q_lora_rank,      c->kv_lora_rank,
                   c->qk_nope_head_dim,    c->qk_rope_head_dim, c->v_head_dim};
}

Mla mla_declare(Scope scope, const ModelConfig *config, bool has_indexer) {
    const Sizes n = sizes_of(config);
    Mla mla = {.has_indexer = has_indexer};
    mla.down =
        param_add(scope, (ParamSpec){.parts = {{"q_a_proj.weight", n.query_rank},
                                               {"kv_a_proj_with_mqa.weight", n.rank + n.rope}},
                                     .cols = config->hidden_size});
    mla.query_norm =
        norm_declare(scope, "q_a_layernorm.weight", n.query_rank, config->latent_norm_eps);
    mla.latent_norm = norm_declare(scope, "kv_a_layernorm.weight", n.rank, config->latent_norm_eps);
    mla.query_up = linear_declare(scope, "q_b_proj.weight", n.heads * (n.nope + n.rope),
                                  n.query_rank, SHARD_ROWS);
    mla.latent_up =
        linear_declare(scope, "kv_b_proj.weight", n.heads * (n.nope + n.value), n.rank, SHARD_ROWS);
    mla.output =
        linear_declare(scope, "o_proj.weight", config->hidden_size, n.heads * n.value, SHARD_COLS);
    if (has_indexer)
        mla.indexer = indexer_declare(scope_within(scope, "indexer"), config);
    return mla;
}

// One matrix for each head: the first, and the elements from each to the next.
typedef struct {
    Tensor first;
    int64_t step;
} PerHead;

// The first `count` columns of each head of x [T, H * w].
static PerHead leading_cols(Sizes n, Tensor x, int64_t count) {
    return (PerHead){tensor_cols(x, 0, count), x.cols / n.heads};
}

// `latent_up` is that weight or its gradient.
static PerHead key_rows(Sizes n, Tensor latent_up) {
    return (PerHead){tensor_rows(latent_up, 0, n.nope), (n.nope + n.value) * n.rank};
}

static PerHead value_rows(Sizes n, Tensor latent_up) {
    return (PerHead){tensor_rows(latent_up, n.nope, n.value), (n.nope + n.value) * n.rank};
}

typedef enum { A_B, A_BT, AT_B, ADD_AT_B } HeadProduct;

static void multiply_heads(const Pass *pass, HeadProduct product, PerHead out, PerHead a,
                           PerHead b) {
    op_matmul(pass->device, &(MatmulArgs){.out = out.first,
                                          .a = a.first,
                                          .b = b.first,
                                          .addend = product == ADD_AT_B ? out.first : (Tensor){0},
                                          .transpose_a = product == AT_B || product == ADD_AT_B,
                                          .transpose_b = product == A_BT,
                                          .batch = pass->config->num_attention_heads,
                                          .out_step = out.step,
                                          .a_step = a.step,
                                          .b_step = b.step});
}

// The last d_rope columns of each of `heads` heads.
static Tensor rotary_cols(Sizes n, Tensor x, int64_t heads) {
    return head_cols(x, x.cols / heads, x.cols / heads - n.rope, n.rope);
}

static void rotate(const Pass *pass, Tensor out, Tensor x, int64_t heads, bool inverse) {
    const Sizes n = sizes_of(pass->config);
    op_rope(pass->device, &(RopeArgs){.out = rotary_cols(n, out, heads),
                                      .x = rotary_cols(n, x, heads),
                                      .table = pass->rope_table,
                                      .interleaved = pass->config->rope_interleave,
                                      .inverse = inverse});
}

MlaSaved mla_forward(const Pass *pass, const Mla *mla, Tensor out, Tensor x, Tensor residual,
                     Selection selection) {
    const Sizes n = sizes_of(pass->config);
    const Tensor none = {0}, latent_up = mla->latent_up->value;
    MlaSaved s;
    s.down = saved_rows(pass, "mla latents", n.query_rank + n.rank + n.rope);
    linear_forward(pass, mla->down, s.down, x, none);

    s.query_latent = saved_rows(pass, "mla query latent", n.query_rank);
    norm_forward(pass, &mla->query_norm, s.query_latent, tensor_cols(s.down, 0, n.query_rank));
    if (!selection.known)
        indexer_forward(pass, &mla->indexer, selection.keys, x, s.query_latent);
    s.queries = saved_rows(pass, "mla queries", n.heads * (n.nope + n.rope));
    linear_forward(pass, mla->query_up, s.queries, s.query_latent, none);

    SparseAttentionArgs *attention = &s.attention;
    *attention = (SparseAttentionArgs){
        .selection = selection.keys,
        .seq_len = pass->seq_len,
        .scale = (float)(1 / sqrt((double)(n.nope + n.rope))), // of the heads, not of the latent
    };
    attention->queries = saved_rows(pass, "mla absorbed queries", n.heads * (n.rank + n.rope));
    multiply_heads(pass, A_B, leading_cols(n, attention->queries, n.rank),
                   leading_cols(n, s.queries, n.nope), key_rows(n, latent_up));
    rotate(pass, attention->queries, s.queries, n.heads, false);

    attention->keys = saved_rows(pass, "mla keys", n.rank + n.rope);
    norm_forward(pass, &mla->latent_norm, tensor_cols(attention->keys, 0, n.rank),
                 tensor_cols(s.down, n.query_rank, n.rank));
    rotate(pass, attention->keys, s.down, 1, false);

    attention->out = saved_rows(pass, "mla mixed latents", n.heads * n.rank);
    attention->logsumexp =
        saved_tensor(pass->device, "mla logsumexp", DTYPE_F32, pass->tokens, n.heads);
    op_sparse_attention(pass->device, attention);

    s.values = saved_rows(pass, "mla values", n.heads * n.value);
    multiply_heads(pass, A_BT, leading_cols(n, s.values, n.value),
                   leading_cols(n, attention->out, n.rank), value_rows(n, latent_up));
    linear_forward(pass, mla->output, out, s.values, residual);
    return s;
}

// From the layer's output back to the attention's queries and keys.
static void attention_backward(const Pass *pass, const Mla *mla, const MlaSaved *s,
                               HeadProduct weight_product, SparseAttentionBackwardArgs args,
                               Tensor dy) {
    Device *device = pass->device;
    const Sizes n = sizes_of(pass->config);
    const ArenaMark mark = scratch_mark(device);
    args.dout = scratch_like(device, "mla mixed latent gradients", s->attention.out);

    const ArenaMark before_values = scratch_mark(device);
    const Tensor dvalues = scratch_like(device, "mla value gradients", s->values);
    linear_backward(pass, mla->output, dvalues, dy, s->values, (Tensor){0});
    multiply_heads(pass, weight_product, value_rows(n, mla->latent_up->grad),
                   leading_cols(n, dvalues, n.value), leading_cols(n, s->attention.out, n.rank));
    multiply_heads(pass, A_B, leading_cols(n, args.dout, n.rank), leading_cols(n, dvalues, n.value),
                   value_rows(n, mla->latent_up->value));
    device_release(device, before_values);

    op_sparse_attention_backward(device, &args);
    device_release(device, mark);
}

void mla_backward(const Pass *pass, const Mla *mla, const MlaSaved *s, Tensor dx, Tensor dy,
                  Tensor x) {
    Device *device = pass->device;
    const Sizes n = sizes_of(pass->config);
    const Tensor none = {0};
    const ArenaMark mark = scratch_mark(device);
    const HeadProduct weight_product = param_grad_accumulates(mla->latent_up) ? ADD_AT_B : AT_B;

    const Tensor dabsorbed =
        scratch_like(device, "mla absorbed query gradients", s->attention.queries);
    const Tensor dkeys =
        scratch_tensor(device, "mla key gradients", DTYPE_F32, pass->tokens, n.rank + n.rope);
    attention_backward(pass, mla, s, weight_product,
                       (SparseAttentionBackwardArgs){
                           .dqueries = dabsorbed, .dkeys = dkeys, .forward = s->attention},
                       dy);

    const Tensor ddown = scratch_like(device, "mla latent gradients", s->down);
    rotate(pass, ddown, dkeys, 1, true);
    norm_backward(pass, &mla->latent_norm, tensor_cols(ddown, n.query_rank, n.rank),
                  tensor_cols(dkeys, 0, n.rank), tensor_cols(s->down, n.query_rank, n.rank), none);

    multiply_heads(pass, weight_product, key_rows(n, mla->latent_up->grad),
                   leading_cols(n, s->queries, n.nope), leading_cols(n, dabsorbed, n.rank));
    const Tensor dqueries = s->queries; // that was their last use
    multiply_heads(pass, A_BT, leading_cols(n, dqueries, n.nope),
                   leading_cols(n, dabsorbed, n.rank), key_rows(n, mla->latent_up->value));
    rotate(pass, dqueries, dabsorbed, n.heads, true);

    const Tensor dquery_latent = tensor_cols(ddown, 0, n.query_rank);
    linear_backward(pass, mla->query_up, dquery_latent, dqueries, s->query_latent, none);
    norm_backward(pass, &mla->query_norm, dquery_latent, dquery_latent,
                  tensor_cols(s->down, 0, n.query_rank), none);
    linear_backward(pass, mla->down, dx, ddown, x, none);
    device_release(device, mark);
}
