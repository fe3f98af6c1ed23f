#include "model/mla.h"

#include "model/linear.h"

typedef struct {
    int64_t heads, query_rank, rank, nope, rope, value;
} Sizes;

static Sizes sizes_of(const ModelConfig *c) {
    return (Sizes){c->num_attention_heads, c->q_lora_rank,      c->kv_lora_rank,
                   c->qk_nope_head_dim,    c->qk_rope_head_dim, c->v_head_dim};
}

Mla mla_declare(Scope scope, const Recipe *recipe, bool has_indexer) {
    const ModelConfig *config = &recipe->model;
    const Sizes n = sizes_of(config);
    const int64_t hidden = config->hidden_size, query_width = n.heads * (n.nope + n.rope);
    Mla mla = {.has_indexer = has_indexer};
    if (n.query_rank) {
        mla.down =
            param_add(scope, (ParamSpec){.parts = {{"q_a_proj.weight", n.query_rank},
                                                   {"kv_a_proj_with_mqa.weight", n.rank + n.rope}},
                                         .cols = hidden});
        mla.query_norm =
            norm_declare(scope, "q_a_layernorm.weight", n.query_rank, config->latent_norm_eps);
        mla.query_up =
            linear_declare(scope, "q_b_proj.weight", query_width, n.query_rank, SHARD_ROWS);
    } else {
        mla.down =
            linear_declare(scope, "kv_a_proj_with_mqa.weight", n.rank + n.rope, hidden, SHARD_NONE);
        mla.query_up = linear_declare(scope, "q_proj.weight", query_width, hidden, SHARD_ROWS);
    }
    mla.latent_norm = norm_declare(scope, "kv_a_layernorm.weight", n.rank, config->latent_norm_eps);
    mla.latent_up =
        linear_declare(scope, "kv_b_proj.weight", n.heads * (n.nope + n.value), n.rank, SHARD_ROWS);
    mla.output = linear_declare(scope, "o_proj.weight", hidden, n.heads * n.value, SHARD_COLS);
    mla.query_up->spec.head_rows[0] = n.nope + n.rope;
    mla.latent_up->spec.head_rows[0] = n.nope;
    mla.latent_up->spec.head_rows[1] = n.value;
    if (recipe->optimizer.name == OPTIMIZER_MUON && recipe->optimizer.qk_clip > 0)
        mla.largest_logits = device_tensor(scope.table->device, MEMORY_BUFFERS, "largest logits",
                                           DTYPE_F32, 1, n.heads);
    if (has_indexer)
        mla.indexer =
            indexer_declare(scope_within(scope, "indexer"), config, recipe->loss.indexer == 0);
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

// These two are what selective recomputation does again: large results from small products.

// Returns the query latent, or the input if there is none.
static Tensor expand_queries(const Pass *pass, const Mla *mla, MlaSaved *s, Tensor x) {
    const Sizes n = sizes_of(pass->config);
    const Tensor source =
        n.query_rank ? linear_input_rows(pass, mla->query_up, "mla query latent") : x;
    if (n.query_rank) {
        norm_forward(pass, &mla->query_norm, source, tensor_cols(s->down, 0, n.query_rank));
        s->query_latent = linear_keep(pass, mla->query_up, source);
    }
    s->queries = cheap_rows(pass, "mla queries", n.heads * (n.nope + n.rope));
    linear_forward(pass, mla->query_up, s->queries, plain(source), (Tensor){0});
    s->attention.queries = cheap_rows(pass, "mla absorbed queries", n.heads * (n.rank + n.rope));
    multiply_heads(pass, A_B, leading_cols(n, s->attention.queries, n.rank),
                   leading_cols(n, s->queries, n.nope), key_rows(n, mla->latent_up->value));
    rotate(pass, s->attention.queries, s->queries, n.heads, false);
    return source;
}

static Tensor expand_values(const Pass *pass, const Mla *mla, MlaSaved *s) {
    const Sizes n = sizes_of(pass->config);
    const Tensor values = linear_input_rows(pass, mla->output, "mla values");
    multiply_heads(pass, A_BT, leading_cols(n, values, n.value),
                   leading_cols(n, s->attention.out, n.rank), value_rows(n, mla->latent_up->value));
    s->values = linear_keep(pass, mla->output, values);
    return values;
}

static void attend(const Pass *pass, const Mla *mla, const MlaSaved *s, Tensor x,
                   Tensor query_latent, bool selection_known) {
    const ArenaMark mark = scratch_mark(pass->device);
    const bool selects = mla->has_indexer && pass->sparse && !selection_known;
    const bool learns = mla->has_indexer && pass->indexer_loss.scale > 0;
    const Projected projected =
        selects || learns ? indexer_project(pass, &mla->indexer, x, query_latent) : (Projected){0};
    if (selects)
        indexer_select(pass, &projected, s->attention.selection);
    AttentionArgs args = s->attention;
    if (tensor_present(mla->largest_logits))
        args.largest = scratch_like(pass->device, "mla largest logits", args.logsumexp);
    op_attention(pass->device, &args);
    if (tensor_present(args.largest))
        op_column_max(pass->device,
                      &(ColumnMaxArgs){mla->largest_logits, args.largest, pass->real});
    if (learns)
        indexer_learn(pass, &mla->indexer, &projected, &s->attention);
    device_release(pass->device, mark);
}

MlaSaved mla_forward(const Pass *pass, const Mla *mla, Tensor out, Tensor x, Tensor residual,
                     Selection selection) {
    const Sizes n = sizes_of(pass->config);
    const ArenaMark mark = scratch_mark(pass->device);
    MlaSaved s = {.attention = {.selection = selection.keys,
                                .starts = pass->starts,
                                .seq_len = pass->seq_len,
                                .scale = pass->attention_scale}};
    AttentionArgs *attention = &s.attention;
    s.down = saved_rows(pass, "mla latents", n.query_rank + n.rank + n.rope);
    linear_forward(pass, mla->down, s.down, plain(x), (Tensor){0});
    const Tensor query_latent = expand_queries(pass, mla, &s, x);

    attention->keys = saved_rows(pass, "mla keys", n.rank + n.rope);
    norm_forward(pass, &mla->latent_norm, tensor_cols(attention->keys, 0, n.rank),
                 tensor_cols(s.down, n.query_rank, n.rank));
    rotate(pass, attention->keys, s.down, 1, false);

    attention->out = saved_rows(pass, "mla mixed latents", n.heads * n.rank);
    attention->logsumexp =
        saved_tensor(pass->device, "mla logsumexp", DTYPE_F32, pass->tokens, n.heads);
    attend(pass, mla, &s, x, query_latent, selection.known);
    device_release(pass->device, mark);

    linear_forward(pass, mla->output, out, plain(expand_values(pass, mla, &s)), residual);
    device_release(pass->device, mark);
    return s;
}

// From the layer's output back to the attention's.
static void values_backward(const Pass *pass, const Mla *mla, MlaSaved *s,
                            HeadProduct weight_product, Tensor dmixed, Tensor dy) {
    const Sizes n = sizes_of(pass->config);
    const ArenaMark mark = scratch_mark(pass->device);
    if (pass->selective)
        expand_values(pass, mla, s);
    const Tensor dvalues = scratch_rows(pass, "mla value gradients", n.heads * n.value);
    linear_backward(pass, mla->output, dvalues, dy, s->values, (Tensor){0});
    multiply_heads(pass, weight_product, value_rows(n, mla->latent_up->grad),
                   leading_cols(n, dvalues, n.value), leading_cols(n, s->attention.out, n.rank));
    multiply_heads(pass, A_B, leading_cols(n, dmixed, n.rank), leading_cols(n, dvalues, n.value),
                   value_rows(n, mla->latent_up->value));
    device_release(pass->device, mark);
}

// Leaves the gradient of the query latent, or of the input if there is none, in `dsource`.
static void queries_backward(const Pass *pass, const Mla *mla, const MlaSaved *s,
                             HeadProduct weight_product, Tensor dsource, Tensor dabsorbed) {
    const Sizes n = sizes_of(pass->config);
    multiply_heads(pass, weight_product, key_rows(n, mla->latent_up->grad),
                   leading_cols(n, s->queries, n.nope), leading_cols(n, dabsorbed, n.rank));
    const Tensor dqueries = s->queries; // that was their last use
    multiply_heads(pass, A_BT, leading_cols(n, dqueries, n.nope),
                   leading_cols(n, dabsorbed, n.rank), key_rows(n, mla->latent_up->value));
    rotate(pass, dqueries, dabsorbed, n.heads, true);
    linear_backward(pass, mla->query_up, dsource, dqueries, s->query_latent, (Tensor){0});
}

void mla_backward(const Pass *pass, const Mla *mla, const MlaSaved *saved, Tensor dx, Tensor dy,
                  LinearInput x) {
    Device *device = pass->device;
    const Sizes n = sizes_of(pass->config);
    const Tensor none = {0};
    const GradHold hold = grad_hold(mla->latent_up);
    const HeadProduct weight_product = param_grad_accumulates(mla->latent_up) ? ADD_AT_B : AT_B;
    MlaSaved s = *saved;

    const Tensor dmixed = scratch_like(device, "mla mixed latent gradients", s.attention.out);
    values_backward(pass, mla, &s, weight_product, dmixed, dy);
    if (pass->selective)
        expand_queries(pass, mla, &s, x.values);
    if (!n.query_rank)
        s.query_latent = x;
    const Tensor dabsorbed =
        scratch_like(device, "mla absorbed query gradients", s.attention.queries);
    const Tensor dkeys =
        scratch_tensor(device, "mla key gradients", DTYPE_F32, pass->tokens, n.rank + n.rope);
    op_attention_backward(
        device, &(AttentionBackwardArgs){
                    .dqueries = dabsorbed, .dkeys = dkeys, .dout = dmixed, .forward = s.attention});

    const Tensor ddown = scratch_like(device, "mla latent gradients", s.down);
    rotate(pass, ddown, dkeys, 1, true);
    norm_backward(pass, &mla->latent_norm, tensor_cols(ddown, n.query_rank, n.rank),
                  tensor_cols(dkeys, 0, n.rank), tensor_cols(s.down, n.query_rank, n.rank), none);

    const Tensor dsource = n.query_rank ? tensor_cols(ddown, 0, n.query_rank) : dx;
    queries_backward(pass, mla, &s, weight_product, dsource, dabsorbed);
    if (n.query_rank)
        norm_backward(pass, &mla->query_norm, dsource, dsource,
                      tensor_cols(s.down, 0, n.query_rank), none);
    linear_backward(pass, mla->down, dx, ddown, x, n.query_rank ? none : dx);
    grad_release(hold); // and the scratch memory with it
}
