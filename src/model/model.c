#include "model/model.h"

#include <math.h>
#include <stdlib.h>

#include "model/linear.h"

static Tensor rope_frequencies(Device *device, const ModelConfig *config) {
    const int64_t pairs = config->qk_rope_head_dim / 2;
    float *values = allocate((size_t)pairs, sizeof *values);
    for (int64_t i = 0; i < pairs;
         i++) // in FP32 like the reference, as far positions magnify any difference
        values[i] = 1 / powf((float)config->rope_theta, (float)i / (float)pairs);
    const Tensor frequencies =
        device_tensor(device, MEMORY_BUFFERS, "rope frequencies", DTYPE_F32, 1, pairs);
    device_write(device, frequencies, values);
    free(values);
    return frequencies;
}

void model_create(Model *model, Device *device, const Recipe *recipe) {
    const ModelConfig *config = &recipe->model;
    const size_t layers = (size_t)config->num_hidden_layers;
    *model = (Model){
        .recipe = recipe,
        .device = device,
        .params = {.device = device,
                   .dtype = recipe->precision == PRECISION_FP32 ? DTYPE_F32 : DTYPE_BF16},
        .layers = allocate(layers, sizeof(Layer)),
        .records = allocate(layers, sizeof(LayerRecord)),
    };
    const Scope top = {.table = &model->params}, trunk = scope_within(top, "model");
    model->embedding = linear_declare(trunk, "embed_tokens.weight", config->vocab_size,
                                      config->hidden_size, SHARD_ROWS);
    for (size_t i = 0; i < layers; i++)
        model->layers[i] = layer_declare(scope_numbered(trunk, "layers", (int64_t)i), config,
                                         config->indexer_types.items[i] == INDEXER_FULL,
                                         config->mlp_layer_types.items[i] == MLP_SPARSE);
    model->final_norm =
        norm_declare(trunk, "norm.weight", config->hidden_size, config->rms_norm_eps);
    model->head =
        linear_declare(top, "lm_head.weight", config->vocab_size, config->hidden_size, SHARD_ROWS);
    model->rope_frequencies = rope_frequencies(device, config);
    model->loss_sum = device_tensor(device, MEMORY_BUFFERS, "loss sum", DTYPE_F64, 1, 1);
}

void model_free(Model *model) {
    params_free(&model->params);
    free(model->layers);
    free(model->records);
    *model = (Model){0};
}

void model_start_step(Model *model) {
    params_start_step(&model->params);
    device_zero(model->device, model->loss_sum);
    for (int64_t i = 0; i < model->recipe->model.num_hidden_layers; i++) {
        if (model->layers[i].has_experts)
            device_zero(model->device, model->layers[i].moe.load);
    }
}

static Tensor upload(const Pass *pass, const char *name, const int32_t *values) {
    const Tensor tensor = saved_tensor(pass->device, name, DTYPE_I32, pass->tokens, 1);
    device_write(pass->device, tensor, values);
    return tensor;
}

static Pass start_pass(Model *model, const MicroBatch *micro) {
    const Batch *batch = micro->batch;
    Pass pass = {
        .device = model->device,
        .config = &model->recipe->model,
        .dtype = model->params.dtype,
        .tokens = batch->sequences * batch->seq_len,
        .seq_len = batch->seq_len,
        .force_balance = model->recipe->train.force_balance,
        .random_key = micro->random_key,
        .first_token = micro->first_sequence * batch->seq_len,
    };
    pass.starts = upload(&pass, "document starts", batch->starts);
    pass.rope_table = saved_tensor(pass.device, "rope table", DTYPE_F32, pass.tokens,
                                   pass.config->qk_rope_head_dim);
    op_rope_table(pass.device,
                  &(RopeTableArgs){pass.rope_table, upload(&pass, "positions", batch->positions),
                                   model->rope_frequencies});
    return pass;
}

// Returns the last layer's output.
static Tensor layers_forward(Model *model, const Pass *pass, Tensor hidden, bool keep) {
    Tensor selection = {0}; // a layer without an indexer shares the one before
    for (int64_t i = 0; i < pass->config->num_hidden_layers; i++) {
        const Layer *layer = &model->layers[i];
        LayerRecord *record = &model->records[i];
        record->before = saved_mark(pass->device);
        if (layer->mla.has_indexer)
            selection = saved_tensor(pass->device, "selected keys", DTYPE_I32, pass->tokens,
                                     min_i64(pass->config->index_topk, pass->seq_len));
        record->selection = selection;
        record->input = hidden;
        hidden = saved_residual(pass, "layer output");
        record->inside = saved_mark(pass->device);
        record->saved = layer_forward(pass, layer, hidden, record->input,
                                      (Selection){selection, !layer->mla.has_indexer});
        if (!keep)
            device_release(pass->device, record->inside);
    }
    return hidden;
}

static void layers_backward(Model *model, const Pass *pass, Tensor dhidden, Tensor output,
                            bool kept) {
    for (int64_t i = pass->config->num_hidden_layers - 1; i >= 0; i--) {
        LayerRecord *record = &model->records[i];
        if (!kept)
            record->saved = layer_forward(pass, &model->layers[i], output, record->input,
                                          (Selection){record->selection, true});
        layer_backward(pass, &model->layers[i], &record->saved, dhidden, record->input);
        device_release(pass->device, record->before);
        output = record->input;
    }
}

static void final_loss(Model *model, const Pass *pass, const MicroBatch *micro, Tensor dhidden,
                       Tensor hidden, Tensor targets) {
    const ArenaMark mark = scratch_mark(pass->device);
    const Tensor normed = scratch_rows(pass, "head input", hidden.cols);
    norm_forward(pass, &model->final_norm, normed, hidden);
    head_loss(pass, model->head,
              &(HeadLoss){.total = model->loss_sum,
                          .dx = dhidden,
                          .x = normed,
                          .targets = targets,
                          .scale = micro->loss_scale,
                          .chunk = model->recipe->loss.chunk,
                          .sink = micro->sink});
    if (micro->backward)
        norm_backward(pass, &model->final_norm, dhidden, dhidden, hidden, (Tensor){0});
    device_release(pass->device, mark);
}

void model_run(Model *model, const MicroBatch *micro) {
    Device *device = model->device;
    const ArenaMark saved = saved_mark(device), scratch = scratch_mark(device);
    const Pass pass = start_pass(model, micro);
    const Tensor ids = upload(&pass, "token ids", micro->batch->ids);
    const Tensor targets = upload(&pass, "targets", micro->batch->targets);
    const bool keep = micro->backward && model->recipe->train.recompute == RECOMPUTE_NONE;

    const Tensor embedded = saved_residual(&pass, "embedded tokens");
    op_embed(device, &(EmbedArgs){.out = embedded, .table = model->embedding->value, .ids = ids});
    const Tensor hidden = layers_forward(model, &pass, embedded, keep);
    const Tensor dhidden =
        micro->backward ? scratch_rows(&pass, "hidden gradient", hidden.cols) : (Tensor){0};
    final_loss(model, &pass, micro, dhidden, hidden, targets);
    if (micro->backward) {
        layers_backward(model, &pass, dhidden, hidden, keep);
        op_embed_backward(device,
                          &(EmbedBackwardArgs){.grad = param_grad_to_add(device, model->embedding),
                                               .dy = dhidden,
                                               .ids = ids,
                                               .skipped_id = pass.config->pad_token_id});
    }
    device_release(device, scratch);
    device_release(device, saved);
}

double model_loss_sum(Model *model) {
    double sum;
    device_read(model->device, &sum, model->loss_sum);
    return sum;
}

void model_balance_routers(Model *model) {
    const float rate = (float)model->recipe->optimizer.router_bias_rate;
    for (int64_t i = 0; i < model->recipe->model.num_hidden_layers; i++) {
        const Moe *moe = &model->layers[i].moe;
        if (model->layers[i].has_experts)
            op_balance_bias(model->device, &(BalanceBiasArgs){moe->bias->value, moe->load, rate});
    }
}
