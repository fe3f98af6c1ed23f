// MLA's absorbed form, in which all heads attend to the shared latent. mla.h compares the forms.
#include "engine/model/attention/mla.h"

// An operand of a GEMM batched over heads: head 0's matrix, and the batch stride in elements.
typedef struct {
    Tensor first;
    int64_t step;
} HeadMatrices;

// The first `count` columns of each head of x [tokens, heads * head width].
static HeadMatrices leading_cols(MlaSizes n, Tensor x, int64_t count) {
    return (HeadMatrices){tensor_cols(x, 0, count), x.cols / n.heads};
}

// These two return each head's key rows and value rows of `latent_up`, which is kv_b_proj's weight
// or its gradient.
static HeadMatrices key_rows(MlaSizes n, Tensor latent_up) {
    return (HeadMatrices){tensor_rows(latent_up, 0, n.nope), (n.nope + n.value) * n.rank};
}

static HeadMatrices value_rows(MlaSizes n, Tensor latent_up) {
    return (HeadMatrices){tensor_rows(latent_up, n.nope, n.value), (n.nope + n.value) * n.rank};
}

// Which product to compute: a b, a b^T, a^T b, or a^T b added to `out`.
typedef enum { A_B, A_BT, AT_B, ADD_AT_B } HeadMatmul;

static void multiply_heads(const Pass *pass, HeadMatmul kind, HeadMatrices out, HeadMatrices a,
                           HeadMatrices b) {
    if (!tensor_present(out.first)) // a frozen weight has no gradient
        return;
    op_matmul(pass->device, &(MatmulArgs){.out = out.first,
                                          .a = a.first,
                                          .b = b.first,
                                          .addend = kind == ADD_AT_B ? out.first : (Tensor){0},
                                          .transpose_a = kind == AT_B || kind == ADD_AT_B,
                                          .transpose_b = kind == A_BT,
                                          .batch = mla_sizes(pass).heads,
                                          .out_step = out.step,
                                          .a_step = a.step,
                                          .b_step = b.step});
}

static void prepare(const Pass *pass, const Mla *mla, MlaSaved *s) {
    const MlaSizes n = mla_sizes(pass);
    s->absorbed.queries =
        recomputable_rows(pass, "mla absorbed queries", n.heads * (n.rank + n.rope));
    const ArenaMark mark = scratch_mark(pass->device);
    multiply_heads(pass, A_B, leading_cols(n, s->absorbed.queries, n.rank),
                   leading_cols(n, s->queries, n.nope),
                   key_rows(n, adapter_merged(pass, mla->latent_up)));
    device_release(pass->device, mark);
    mla_rotate(pass, s->absorbed.queries, s->queries, n.heads, false);
}

static void attend(const Pass *pass, MlaSaved *s, Tensor largest) {
    const MlaSizes n = mla_sizes(pass);
    s->absorbed = (AttentionArgs){.queries = s->absorbed.queries,
                                  .keys = s->keys,
                                  .selection = s->selection,
                                  .causal_mask = pass->local.causal_mask,
                                  .scale = pass->attention_scale};
    s->absorbed.out = saved_rows(pass, "mla mixed latents", n.heads * n.rank);
    s->absorbed.logsumexp =
        saved_tensor(pass->device, "mla logsumexp", DTYPE_F32, pass->tokens, n.heads);
    AttentionArgs args = s->absorbed;
    args.largest = largest;
    op_attention(pass->device, &args);
}

static Tensor output_projection_input(const Pass *pass, const Mla *mla, MlaSaved *s) {
    const MlaSizes n = mla_sizes(pass);
    const Tensor values = linear_input_rows(pass, mla->output, "mla values");
    const ArenaMark mark = scratch_mark(pass->device);
    multiply_heads(pass, A_BT, leading_cols(n, values, n.value),
                   leading_cols(n, s->absorbed.out, n.rank),
                   value_rows(n, adapter_merged(pass, mla->latent_up)));
    device_release(pass->device, mark);
    s->values = linear_save_input(pass, mla->output, values);
    return values;
}

static Tensor backward(const Pass *pass, const Mla *mla, const MlaSaved *s, Tensor dkeys,
                       Tensor dvalues) {
    const MlaSizes n = mla_sizes(pass);
    Param *up = mla->latent_up;
    const GradScope grad_scope = grad_scope_begin(up);
    const Tensor weights = adapter_merged(pass, up),
                 grad = up->adapter_count
                            ? scratch_like(pass->device, "merged weights' gradient", weights)
                            : up->grad;
    const HeadMatmul wgrad = !up->spec.frozen && param_grad_accumulates(up) ? ADD_AT_B : AT_B;

    const Tensor dmixed = s->absorbed.out; // reusable: op_attention_backward does not read `out`
    multiply_heads(pass, wgrad, value_rows(n, grad), leading_cols(n, dvalues, n.value),
                   leading_cols(n, s->absorbed.out, n.rank));
    multiply_heads(pass, A_B, leading_cols(n, dmixed, n.rank), leading_cols(n, dvalues, n.value),
                   value_rows(n, weights));

    const Tensor dabsorbed =
        scratch_like(pass->device, "mla absorbed query gradients", s->absorbed.queries);
    op_attention_backward(pass->device, &(AttentionBackwardArgs){.dqueries = dabsorbed,
                                                                 .dkeys = dkeys,
                                                                 .dout = dmixed,
                                                                 .forward = s->absorbed});

    multiply_heads(pass, wgrad, key_rows(n, grad), leading_cols(n, s->queries, n.nope),
                   leading_cols(n, dabsorbed, n.rank));
    const Tensor dqueries = s->queries; // the queries are not needed again
    multiply_heads(pass, A_BT, leading_cols(n, dqueries, n.nope),
                   leading_cols(n, dabsorbed, n.rank), key_rows(n, weights));
    mla_rotate(pass, dqueries, dabsorbed, n.heads, true);
    if (up->adapter_count)
        adapter_add_merged_grad(pass, up, grad);
    grad_scope_end(grad_scope); // also frees the scratch memory
    return dqueries;
}

const MlaForm MLA_ABSORBED = {prepare, attend, output_projection_input, backward};
