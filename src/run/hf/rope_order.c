#include "run/hf/rope_order.h"

#include <string.h>

// LoRA's B has the rows of its weight, and A does not.
static bool makes_outputs_of(const char *name, const char *module) {
    return strstr(name, module) && !strstr(name, ".lora_A.");
}

RopeOrder rope_order_of(const ModelConfig *model, const char *name) {
    const ModelConfig read = model_as_transformers_reads(model);
    const int64_t width = model->qk_rope_head_dim;
    if (read.rope_interleave != model->rope_interleave) {
        const int64_t before =
            makes_outputs_of(name, ".kv_a_proj_with_mqa.") ? model->kv_lora_rank
            : makes_outputs_of(name, ".q_b_proj.") || makes_outputs_of(name, ".q_proj.")
                ? model->qk_nope_head_dim
                : 0;
        if (before)
            return (RopeOrder){before + width, {before, width}, read.rope_interleave};
    }
    if (read.indexer_rope_interleave != model->indexer_rope_interleave &&
        (makes_outputs_of(name, ".indexer.wq_b.") || makes_outputs_of(name, ".indexer.wk.") ||
         makes_outputs_of(name, ".indexer.k_norm.")))
        return (RopeOrder){model->index_head_dim, {0, width}, read.indexer_rope_interleave};
    return (RopeOrder){0};
}

int64_t rope_order_source(RopeOrder order, int64_t place) {
    if (!order.head || !range_has(order.rotary, place % order.head))
        return place;
    const int64_t i = place % order.head - order.rotary.first, half = order.rotary.count / 2;
    return place - i + (order.interleaves ? i % 2 * half + i / 2 : i % half * 2 + i / half);
}
