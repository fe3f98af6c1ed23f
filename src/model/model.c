#include "model/model.h"

#include <stdlib.h>

#include "base/random.h"
#include "model/embedding.h"

// Columns of loss_sums. The next-token loss is depth 0.
enum { SUM_INDEXER, SUM_BALANCE, SUM_DEPTH_0, SUM_COUNT = SUM_DEPTH_0 + 1 + MOST_MTP_DEPTH };

static Param *declare_over_vocabulary(Scope scope, const char *name, const ModelConfig *config) {
    return param_add(scope, (ParamSpec){.parts = {{name, config->vocab_size}},
                                        .cols = config->hidden_size,
                                        .shard = SHARD_ROWS,
                                        .over_vocabulary = true});
}

static Scope layer_scope(Scope trunk, const Recipe *recipe, int64_t layer) {
    const int64_t last = recipe->model.num_hidden_layers - 1,
                  place = min_i64(layer, last); // MTP follows the last
    Scope scope = scope_numbered(trunk, "layers", layer);
    scope.mxfp8 = recipe->precision == PRECISION_MXFP8 &&
                  place >= recipe->mxfp8.bf16_first_layers &&
                  place <= last - recipe->mxfp8.bf16_last_layers;
    return scope;
}

void model_create(Model *model, Device *device, const Recipe *recipe, GradientStream stream) {
    const ModelConfig *config = &recipe->model;
    const int64_t layers = config->num_hidden_layers, mtp_layers = recipe_mtp_layers(recipe);
    *model = (Model){
        .recipe = recipe,
        .device = device,
        .params = {.device = device,
                   .dtype = recipe->precision == PRECISION_FP32 ? DTYPE_F32 : DTYPE_BF16,
                   .grad_dtype =
                       recipe->optimizer.gradients == GRADIENTS_BF16 ? DTYPE_BF16 : DTYPE_F32,
                   .stream = stream},
        .layers = allocate((size_t)(layers + mtp_layers), sizeof(Layer)),
        .layer_count = layers + mtp_layers,
        .records = allocate((size_t)layers, sizeof(LayerRecord)),
    };
    const Scope top = {.table = &model->params}, trunk = scope_within(top, "model");
    model->embedding = declare_over_vocabulary(trunk, "embed_tokens.weight", config);
    for (int64_t i = 0; i < layers; i++)
        model->layers[i] =
            layer_declare(layer_scope(trunk, recipe, i), recipe, layer_has_indexer(config, i),
                          config->mlp_layer_types.items[i] == MLP_SPARSE);
    model->final_norm =
        norm_declare(trunk, "norm.weight", config->hidden_size, config->rms_norm_eps);
    model->head = declare_over_vocabulary(
        (Scope){top.table, .mxfp8 = recipe->precision == PRECISION_MXFP8 && recipe->mxfp8.head},
        "lm_head.weight", config);
    for (int64_t j = 0; j < mtp_layers; j++) {
        const Scope scope = layer_scope(trunk, recipe, layers + j);
        model->layers[layers + j] = layer_declare(scope, recipe, model_has_indexer(config), true);
        model->mtp[j] = mtp_declare(scope, config, &model->layers[layers + j]);
    }
    for (int64_t j = mtp_layers; j < recipe->mtp.depth; j++)
        model->mtp[j] = model->mtp[0];
    model->rope = rope_create(device, config);
    model->loss_sums = device_tensor(device, MEMORY_BUFFERS, "loss sums", DTYPE_F64, 1, SUM_COUNT);
}

void model_free(Model *model) {
    params_free(&model->params);
    free(model->layers);
    free(model->records);
    *model = (Model){0};
}

void model_start_step(Model *model) {
    params_start_step(&model->params);
    device_zero(model->device, model->loss_sums);
    for (int64_t i = 0; i < model->layer_count; i++) {
        if (model->layers[i].has_experts)
            device_zero(model->device, model->layers[i].moe.load);
        if (tensor_present(model->layers[i].mla.largest_logits))
            device_zero(model->device, model->layers[i].mla.largest_logits);
    }
}

static double per(double value, int64_t count) {
    return value / (double)max_i64(count, 1);
}

static Pass start_pass(Model *model, const MicroBatch *micro) {
    const Recipe *recipe = model->recipe;
    const Batch *batch = micro->batch;
    const double indexer_weight =
        micro->learns && group_learns(GROUP_INDEXER, micro->stage) ? recipe->loss.indexer : 0;
    Pass pass = {
        .device = model->device,
        .config = &recipe->model,
        .dtype = model->params.dtype,
        .tokens = batch->sequences * batch->seq_len,
        .seq_len = batch->seq_len,
        .attention_scale = model->rope.attention_scale,
        .stage = micro->stage,
        .selective = recipe->train.recompute == RECOMPUTE_SELECTIVE,
        .indexer_loss = {tensor_cols(model->loss_sums, SUM_INDEXER, 1),
                         (float)per(indexer_weight, micro->counts->tokens)},
        .balance_loss = {tensor_cols(model->loss_sums, SUM_BALANCE, 1),
                         (float)per(recipe->loss.balance, micro->counts->documents)},
        .measures = micro->measures,
        .force_balance = recipe->train.force_balance,
        .random_key = micro->random_key,
        .first_token = micro->first_sequence * batch->seq_len,
    };
    pass.starts = upload_tokens(&pass, "document starts", batch->starts);
    pass.real = upload_tokens(&pass, "padding mask", batch->real);
    pass.rope_table = saved_tensor(pass.device, "rope table", DTYPE_F32, pass.tokens,
                                   pass.config->qk_rope_head_dim);
    op_rope_table(pass.device, &(RopeTableArgs){pass.rope_table,
                                                upload_tokens(&pass, "positions", batch->positions),
                                                model->rope.frequencies, model->rope.gain});
    return pass;
}

// The end of the trunk or of a depth: its final norm, and its loss through the shared head.
typedef struct {
    const Norm *norm;
    Tensor hidden, state; // before and after the norm
    Tensor dstate;        // scratch; absent if there is no backward pass
} Prediction;

static Prediction predict(Model *model, const Pass *pass, const MicroBatch *micro, int64_t depth,
                          Tensor hidden, Tensor dstate) {
    const Recipe *recipe = model->recipe;
    const Batch *batch = micro->batch;
    Prediction p = {depth ? &model->mtp[depth - 1].final_norm : &model->final_norm, hidden,
                    saved_rows(pass, "head input", hidden.cols), dstate};
    norm_forward(pass, p.norm, p.state, hidden);
    head_loss(
        pass, model->head,
        &(HeadLoss){.total = tensor_cols(model->loss_sums, SUM_DEPTH_0 + depth, 1),
                    .dx = p.dstate,
                    .x = p.state,
                    .targets = upload_tokens(pass, "targets",
                                             batch_shift(batch, batch->targets, depth, NO_TARGET)),
                    .scale = (float)per(depth ? per(recipe->loss.mtp, recipe->mtp.depth) : 1,
                                        micro->counts->targets[depth]),
                    .chunk = recipe->loss.chunk,
                    .sink = depth ? (LogitSink){0} : micro->sink});
    return p;
}

static Tensor prediction_backward(const Pass *pass, const Prediction *p) {
    norm_backward(pass, p->norm, p->dstate, p->dstate, p->hidden, (Tensor){0});
    return p->dstate;
}

// Every loss on the trunk's output. Writes that output's gradient to `dhidden`, if it is present.
static void run_predictions(Model *model, const Pass *pass, const MicroBatch *micro, Tensor hidden,
                            Tensor dhidden, bool keep) {
    const int64_t depths = micro->learns ? model->recipe->mtp.depth : 0;
    const bool backward = tensor_present(dhidden);
    const ArenaMark mark = scratch_mark(pass->device);
    Tensor dstates[1 + MOST_MTP_DEPTH] = {dhidden};
    for (int64_t j = 1; backward && j <= depths; j++)
        dstates[j] = scratch_like(pass->device, "mtp state gradient", dhidden);

    // Gradients that several depths add to. MTP's parameters follow the head's in the table.
    const size_t head = model->head->index;
    const bool shares_layer = depths > recipe_mtp_layers(model->recipe);
    const GradHold layer_hold =
        grad_hold_range(&model->params, head + 1, shares_layer ? model->params.count : head + 1);
    const GradHold head_hold = grad_hold_range(&model->params, head, head + backward);

    Prediction predictions[1 + MOST_MTP_DEPTH] = {predict(model, pass, micro, 0, hidden, dhidden)};
    MtpRecord records[MOST_MTP_DEPTH];
    Pass passes[MOST_MTP_DEPTH]; // depths that share a router must not share its random draws
    for (int64_t j = 0; j < depths; j++) {
        const Tensor ids = upload_tokens(pass, "later token ids",
                                         batch_shift(micro->batch, micro->batch->ids, j + 1, 0));
        passes[j] = *pass;
        passes[j].random_key = random_bits(pass->random_key, (uint64_t)j);
        records[j] = mtp_forward(&passes[j], &model->mtp[j], model->embedding, ids,
                                 predictions[j].state, keep);
        predictions[j + 1] =
            predict(model, pass, micro, j + 1, records[j].layer.output, dstates[j + 1]);
    }
    grad_release(head_hold);
    for (int64_t j = depths - 1; backward && j >= 0; j--)
        mtp_backward(&passes[j], &model->mtp[j], model->embedding, &records[j], dstates[j],
                     prediction_backward(pass, &predictions[j + 1]));
    if (backward)
        prediction_backward(pass, &predictions[0]);
    grad_release(layer_hold);
    device_release(pass->device, mark);
}

void model_run(Model *model, const MicroBatch *micro) {
    Device *device = model->device;
    const ArenaMark saved = saved_mark(device), scratch = scratch_mark(device);
    const Pass pass = start_pass(model, micro);
    const int64_t layers = pass.config->num_hidden_layers;
    const bool backward = micro->learns && group_learns(GROUP_MAIN, micro->stage);
    const bool keep = backward && model->recipe->train.recompute != RECOMPUTE_FULL;

    const Tensor ids = upload_tokens(&pass, "token ids", micro->batch->ids);
    Tensor hidden = embedding_forward(&pass, model->embedding, ids), selection = {0};
    for (int64_t i = 0; i < layers; i++) {
        const double start = span_start(device);
        model->records[i] = layer_forward(&pass, &model->layers[i], hidden, selection, keep);
        span_end(device, start, "forward, layer", i);
        hidden = model->records[i].output;
        selection = model->records[i].selection;
    }
    const Tensor dhidden =
        backward ? scratch_rows(&pass, "hidden gradient", hidden.cols) : (Tensor){0};
    // MTP adds to the embedding's gradient long before the trunk does.
    const size_t embedding = model->embedding->index;
    const GradHold hold = grad_hold_range(&model->params, embedding,
                                          embedding + (backward && model->recipe->mtp.depth));
    const double predictions_start = span_start(device);
    run_predictions(model, &pass, micro, hidden, dhidden, keep);
    span_end(device, predictions_start, "head and losses", -1);
    if (backward) {
        for (int64_t i = layers - 1; i >= 0; i--) {
            const double start = span_start(device);
            layer_backward(&pass, &model->layers[i], &model->records[i], dhidden);
            span_end(device, start, "backward, layer", i);
        }
        embedding_backward(&pass, model->embedding, dhidden, ids);
    }
    grad_release(hold);
    device_release(device, scratch);
    device_release(device, saved);
}

Losses model_losses(Model *model, const BatchCounts *counts) {
    const Recipe *recipe = model->recipe;
    double sums[SUM_COUNT];
    device_read(model->device, sums, model->loss_sums);
    Losses losses = {
        .lm = per(sums[SUM_DEPTH_0], counts->targets[0]),
        .indexer = per(sums[SUM_INDEXER], counts->tokens),
        .balance = per(sums[SUM_BALANCE], counts->documents),
    };
    for (int64_t depth = 1; depth <= recipe->mtp.depth; depth++)
        losses.mtp +=
            per(per(sums[SUM_DEPTH_0 + depth], counts->targets[depth]), recipe->mtp.depth);
    losses.total = losses.lm + recipe->loss.mtp * losses.mtp +
                   recipe->loss.indexer * losses.indexer + recipe->loss.balance * losses.balance;
    return losses;
}

void model_balance_routers(Model *model) {
    const float rate = (float)model->recipe->optimizer.router_bias_rate;
    for (int64_t i = 0; i < model->layer_count; i++) {
        const Moe *moe = &model->layers[i].moe;
        if (moe->bias)
            op_balance_bias(model->device, &(BalanceBiasArgs){moe->bias->value, moe->load, rate});
    }
}

int64_t model_expert_loads(Model *model, int64_t *loads) {
    int64_t count = 0;
    for (int64_t i = 0; i < model->layer_count; i++) {
        const Tensor load = model->layers[i].moe.load;
        if (model->layers[i].has_experts)
            device_read(model->device, loads + count++ * load.cols, load);
    }
    return count;
}
