// h += attention(norm(h)), then h += MLP or MoE(norm(h)).
#pragma once

#include "model/mla.h"
#include "model/moe.h"

typedef struct {
    Norm attention_norm, mlp_norm;
    Mla mla;
    bool has_experts;
    Mlp mlp;
    Moe moe;
} Layer;

typedef struct {
    Tensor attention_input, middle, mlp_input; // [T, d] each
    MlaSaved mla;
    MlpSaved mlp;
    MoeSaved moe;
} LayerSaved;

Layer layer_declare(Scope scope, const ModelConfig *config, bool has_indexer, bool has_experts);
LayerSaved layer_forward(const Pass *pass, const Layer *layer, Tensor out, Tensor input,
                         Selection selection);

// `dhidden` comes in as the output's gradient and leaves as the input's.
void layer_backward(const Pass *pass, const Layer *layer, const LayerSaved *saved, Tensor dhidden,
                    Tensor input);
