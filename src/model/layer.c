#include "model/layer.h"

Layer layer_declare(Scope scope, const ModelConfig *config, bool has_indexer, bool has_experts) {
    const int64_t hidden = config->hidden_size;
    Layer layer = {.has_experts = has_experts};
    layer.attention_norm =
        norm_declare(scope, "input_layernorm.weight", hidden, config->rms_norm_eps);
    layer.mla = mla_declare(scope_within(scope, "self_attn"), config, has_indexer);
    layer.mlp_norm =
        norm_declare(scope, "post_attention_layernorm.weight", hidden, config->rms_norm_eps);
    if (has_experts)
        layer.moe = moe_declare(scope_within(scope, "mlp"), config);
    else
        layer.mlp = mlp_declare(scope_within(scope, "mlp"), hidden, config->intermediate_size, 0);
    return layer;
}

LayerSaved layer_forward(const Pass *pass, const Layer *layer, Tensor out, Tensor input,
                         Selection selection) {
    LayerSaved s = {0};
    s.attention_input = saved_rows(pass, "attention input", input.cols);
    s.middle = saved_residual(pass, "attention output");
    s.mlp_input = saved_rows(pass, "mlp input", input.cols);

    norm_forward(pass, &layer->attention_norm, s.attention_input, input);
    s.mla = mla_forward(pass, &layer->mla, s.middle, s.attention_input, input, selection);
    norm_forward(pass, &layer->mlp_norm, s.mlp_input, s.middle);
    if (layer->has_experts)
        s.moe = moe_forward(pass, &layer->moe, out, s.mlp_input, s.middle);
    else
        s.mlp = mlp_forward(pass, &layer->mlp, out, s.mlp_input, s.middle);
    return s;
}

void layer_backward(const Pass *pass, const Layer *layer, const LayerSaved *s, Tensor dhidden,
                    Tensor input) {
    const ArenaMark mark = scratch_mark(pass->device);
    const Tensor dnormed =
        scratch_tensor(pass->device, "branch gradient", DTYPE_F32, input.rows, input.cols);
    if (layer->has_experts)
        moe_backward(pass, &layer->moe, &s->moe, dnormed, dhidden, s->mlp_input);
    else
        mlp_backward(pass, &layer->mlp, &s->mlp, dnormed, dhidden, s->mlp_input);
    norm_backward(pass, &layer->mlp_norm, dhidden, dnormed, s->middle, dhidden);
    mla_backward(pass, &layer->mla, &s->mla, dnormed, dhidden, s->attention_input);
    norm_backward(pass, &layer->attention_norm, dhidden, dnormed, input, dhidden);
    device_release(pass->device, mark);
}
