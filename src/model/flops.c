#include "model/flops.h"

#include <math.h>

#include "model/params.h"

// All of these count multiply-adds for one token, forward.

static double projections(const ModelConfig *c) {
    const int64_t hidden = c->hidden_size, heads = c->num_attention_heads;
    const int64_t query_width = heads * (c->qk_nope_head_dim + c->qk_rope_head_dim);
    const int64_t queries =
        c->q_lora_rank ? c->q_lora_rank * (hidden + query_width + 1) : hidden * query_width;
    return (double)(queries +
                    c->kv_lora_rank * (hidden + heads * (c->qk_nope_head_dim + c->v_head_dim) + 1) +
                    hidden * (c->qk_rope_head_dim + heads * c->v_head_dim));
}

double mean_keys(const Recipe *recipe, int64_t limit) {
    const double length = (double)recipe->train.seq_len, k = fmin((double)limit, length);
    return k - k * (k - 1) / (2 * length);
}

static double attention(const Recipe *recipe, Stage stage) {
    const ModelConfig *c = &recipe->model;
    const double heads = (double)c->num_attention_heads;
    if (stage == STAGE_SPARSE)
        return mean_keys(recipe, c->index_topk) * heads *
               (double)(2 * c->kv_lora_rank + c->qk_rope_head_dim);
    return (double)recipe->train.seq_len / 2 * heads *
           (double)(c->qk_nope_head_dim + c->qk_rope_head_dim + c->v_head_dim);
}

// With what its loss adds, since that is not twice the forward pass.
static double indexer(const Recipe *recipe, Stage stage) {
    const ModelConfig *c = &recipe->model;
    const int64_t heads = c->index_n_heads, width = c->index_head_dim;
    const double weights =
        (double)(c->q_lora_rank * heads * width + c->hidden_size * (width + heads));
    const double per_key = (double)(heads * (width + 1)),
                 visible = mean_keys(recipe, recipe->train.seq_len);
    const double taught = stage == STAGE_SPARSE ? mean_keys(recipe, c->index_topk) : visible;
    const double attention_again =
        (double)(c->num_attention_heads * (c->kv_lora_rank + c->qk_rope_head_dim));
    const double loss =
        recipe->loss.indexer > 0 ? weights + taught * (2 * per_key + attention_again) : 0;
    return stage == STAGE_DENSE ? 0 : weights + visible * per_key + loss;
}

// An adapter has a row for each of its matrix's inputs and outputs.
static double adapters(const Recipe *recipe, bool dense) {
    const ModelConfig *c = &recipe->model;
    const LoraSettings *lora = &recipe->lora;
    const int64_t hidden = c->hidden_size, heads = c->num_attention_heads,
                  width = c->moe_intermediate_size, shared = c->n_shared_experts;
    const int64_t attention_rows =
        3 * hidden + 2 * (c->q_lora_rank + c->kv_lora_rank) + c->qk_rope_head_dim +
        heads * (2 * (c->qk_nope_head_dim + c->v_head_dim) + c->qk_rope_head_dim);
    const int64_t mlp_rows = dense    ? 3 * (hidden + c->intermediate_size)
                             : shared ? 3 * (hidden + shared * width)
                                      : 0;
    const int64_t expert_rows = dense ? 0 : c->num_experts_per_tok * 3 * (hidden + width);
    return (double)(lora->rank * (lora_adapts(lora, LORA_ATTENTION) * attention_rows +
                                  lora_adapts(lora, LORA_MLP) * mlp_rows +
                                  lora_adapts(lora, LORA_EXPERTS) * expert_rows));
}

// Of a matrix's three products, a frozen one lacks that of its own gradient.
static double each_weight(const Recipe *recipe, double each) {
    return recipe->lora.rank ? 4 : each;
}

// `layer` may be one of multi-token prediction.
static double layer_flops(const Recipe *recipe, Stage stage, int64_t layer, double each) {
    const ModelConfig *c = &recipe->model;
    const bool is_mtp = layer >= c->num_hidden_layers,
               dense = !is_mtp && c->mlp_layer_types.items[layer] == MLP_DENSE;
    const int64_t width =
        dense ? c->intermediate_size
              : (c->num_experts_per_tok + c->n_shared_experts) * c->moe_intermediate_size;
    return each_weight(recipe, each) * (projections(c) + 3 * (double)(c->hidden_size * width)) +
           each * (attention(recipe, stage) + adapters(recipe, dense)) +
           (is_mtp || layer_has_indexer(c, layer) ? 2 * indexer(recipe, stage) : 0);
}

double block_flops_per_token(const Recipe *recipe, Stage stage, int64_t block) {
    const ModelConfig *c = &recipe->model;
    const double hidden = (double)c->hidden_size, depth = (double)recipe->mtp.depth;
    const double each =
        stage == STAGE_INDEXER_WARMUP ? 2 : 6; // for a multiply-add of the forward pass
    switch (block_kind(c, block)) {
    case BLOCK_LAYER:
        return layer_flops(recipe, stage, block - 1, each);
    case BLOCK_ENDING:
        return depth * (each * hidden * (2 * hidden + 3) +
                        layer_flops(recipe, stage, c->num_hidden_layers, each));
    case BLOCK_HEAD:
        return each_weight(recipe, each) * (1 + depth) * hidden * (double)c->vocab_size;
    default:
        return 0;
    }
}

double model_flops_per_token(const Recipe *recipe, Stage stage) {
    double flops = 0;
    for (int64_t block = 0; block < block_count(&recipe->model); block++)
        flops += block_flops_per_token(recipe, stage, block);
    return flops;
}

static Stage final_stage(const Recipe *recipe) {
    return model_has_indexer(&recipe->model) ? STAGE_SPARSE : STAGE_DENSE;
}

double final_flops_per_token(const Recipe *recipe) {
    return model_flops_per_token(recipe, final_stage(recipe));
}

Chunks chunks_by_flops(const Recipe *recipe, int count) {
    double costs[MOST_BLOCKS];
    for (int64_t block = 0; block < block_count(&recipe->model); block++)
        costs[block] = block_flops_per_token(recipe, final_stage(recipe), block);
    return chunks_balanced(recipe, count, costs);
}
