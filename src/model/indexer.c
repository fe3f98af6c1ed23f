#include "model/indexer.h"

#include "model/linear.h"

static const float KEY_NORM_EPSILON = 1e-6F;

Indexer indexer_declare(Scope scope, const ModelConfig *config) {
    const int64_t heads = config->index_n_heads, width = config->index_head_dim,
                  hidden = config->hidden_size;
    Indexer indexer;
    indexer.query = param_add(scope, (ParamSpec){.parts = {{"wq_b.weight", heads * width}},
                                                 .cols = config->q_lora_rank,
                                                 .frozen = true});
    indexer.key = param_add(
        scope, (ParamSpec){.parts = {{"wk.weight", width}}, .cols = hidden, .frozen = true});
    indexer.key_gain = param_add(scope, (ParamSpec){.parts = {{"k_norm.weight", 0}},
                                                    .cols = width,
                                                    .init = INIT_ONES,
                                                    .frozen = true});
    indexer.key_bias = param_add(scope, (ParamSpec){.parts = {{"k_norm.bias", 0}},
                                                    .cols = width,
                                                    .init = INIT_ZEROS,
                                                    .frozen = true});
    indexer.head_weights = param_add(scope, (ParamSpec){.parts = {{"weights_proj.weight", heads}},
                                                        .cols = hidden,
                                                        .fp32 = true,
                                                        .frozen = true});
    return indexer;
}

// Unlike MLA, the indexer turns the first columns of each head.
static void rotate(const Pass *pass, Tensor heads) {
    const Tensor turned =
        head_cols(heads, pass->config->index_head_dim, 0, pass->config->qk_rope_head_dim);
    op_rope(pass->device, &(RopeArgs){.out = turned,
                                      .x = turned,
                                      .table = pass->rope_table,
                                      .interleaved = pass->config->indexer_rope_interleave});
}

void indexer_forward(const Pass *pass, const Indexer *indexer, Tensor selection, Tensor x,
                     Tensor query_latent) {
    Device *device = pass->device;
    const ArenaMark mark = scratch_mark(device);
    const int64_t heads = pass->config->index_n_heads, width = pass->config->index_head_dim;

    const Tensor queries = scratch_rows(pass, "indexer queries", heads * width);
    linear_forward(pass, indexer->query, queries, query_latent, (Tensor){0});
    rotate(pass, queries);

    const Tensor raw_keys =
        scratch_tensor(device, "indexer raw keys", DTYPE_F32, pass->tokens, width);
    const Tensor keys = scratch_rows(pass, "indexer keys", width);
    linear_forward(pass, indexer->key, raw_keys, x, (Tensor){0});
    op_norm(device, &(NormArgs){.out = keys,
                                .x = raw_keys,
                                .gain = indexer->key_gain->value,
                                .bias = indexer->key_bias->value,
                                .epsilon = KEY_NORM_EPSILON});
    rotate(pass, keys);

    // The scores' positive factor, 1 / sqrt(heads * width), cannot change their order.
    const Tensor weights =
        scratch_tensor(device, "indexer head weights", DTYPE_F32, pass->tokens, heads);
    linear_forward(pass, indexer->head_weights, weights, x, (Tensor){0});
    op_index_select(device, &(IndexSelectArgs){.selection = selection,
                                               .queries = queries,
                                               .keys = keys,
                                               .weights = weights,
                                               .starts = pass->starts,
                                               .seq_len = pass->seq_len});
    device_release(device, mark);
}
