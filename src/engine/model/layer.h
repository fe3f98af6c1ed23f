// h += attention(norm(h)), then h += MLP or MoE(norm(h)).
#pragma once

#include "engine/model/attention/attention.h"
#include "engine/model/moe/moe.h"
#include "engine/model/norm.h"

typedef struct {
    Norm attention_norm, mlp_norm;
    Attention attention;
    bool has_experts;
    Mlp mlp;
    Moe moe;
} Layer;

// What the backward pass needs of one run of a layer.
typedef struct {
    Tensor input, output, selection;
    ArenaMark before;
    bool kept; // else the rest is gone, and backward runs the layer again

    Tensor middle;
    LinearInput attention_input, mlp_input;
    AttentionSaved attention;
    MlpSaved mlp;
    MoeSaved moe;
} LayerRecord;

Layer layer_declare(Scope scope, const EngineSettings *settings, bool has_indexer,
                    bool has_experts);

static inline int64_t selection_width(const ModelConfig *config, int64_t seq_len) {
    return min_i64(config->index_topk, seq_len);
}

// A layer without an indexer uses `earlier_selection`.
LayerRecord layer_forward(const Pass *pass, const Layer *layer, Tensor input,
                          Tensor earlier_selection, bool keep);

// `dhidden` comes in as the output's gradient and leaves as the input's. Releases all that has been
// saved since the layer's forward pass began.
void layer_backward(const Pass *pass, const Layer *layer, LayerRecord *record, Tensor dhidden);
