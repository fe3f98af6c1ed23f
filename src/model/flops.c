#include "model/flops.h"

#include <math.h>

// A weight costs 2 FLOPs a token forward, and 4 backward.
double model_flops_per_token(const Recipe *recipe) {
    const ModelConfig *c = &recipe->model;
    const double hidden = (double)c->hidden_size, heads = (double)c->num_attention_heads;
    const double query_rank = (double)c->q_lora_rank, rank = (double)c->kv_lora_rank;
    const double nope = (double)c->qk_nope_head_dim, rope = (double)c->qk_rope_head_dim,
                 value = (double)c->v_head_dim;
    const double length = (double)recipe->train.seq_len,
                 top_k = fmin((double)c->index_topk, length);
    const double visible = (length + 1) / 2, selected = top_k - top_k * (top_k - 1) / (2 * length);

    const double projections = query_rank * (hidden + heads * (nope + rope) + 1) +
                               rank * (hidden + heads * (nope + value) + 1) + hidden * rope +
                               heads * value * hidden;
    const double attention = 6 * (projections + selected * heads * (2 * rank + rope));

    const double index_heads = (double)c->index_n_heads, index_width = (double)c->index_head_dim;
    const double index_weights =
        query_rank * index_heads * index_width + hidden * (index_width + index_heads);
    const double indexer = 2 * (index_weights + visible * index_heads * (index_width + 1));

    const int64_t expert_width =
        (c->num_experts_per_tok + c->n_shared_experts) * c->moe_intermediate_size;
    double flops = 6 * hidden * (double)c->vocab_size;
    for (int64_t i = 0; i < c->num_hidden_layers; i++) {
        const bool dense = c->mlp_layer_types.items[i] == MLP_DENSE;
        flops += attention + 18 * hidden * (double)(dense ? c->intermediate_size : expert_width);
        flops += c->indexer_types.items[i] == INDEXER_FULL ? indexer : 0;
    }
    return flops;
}
