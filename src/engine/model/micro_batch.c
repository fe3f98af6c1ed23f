#include "engine/model/micro_batch.h"

#include "base/random.h"
#include "engine/model/embedding.h"

static int64_t depths_of(const Model *model, const StepContext *step_context) {
    return step_context->learns ? model->settings->mtp.depth : 0;
}

static Tensor shape_of(Dtype dtype, int64_t rows, int64_t cols) {
    return (Tensor){NULL, dtype, rows, cols, cols};
}

Tensor stage_gradient_shape(const Model *model, const StepContext *step_context) {
    return shape_of(model->params.dtype, (1 + depths_of(model, step_context)) * model_tokens(model),
                    model->settings->model.hidden_size);
}

StageTensors stage_tensors_before(const Model *model, const StepContext *step_context,
                                  int64_t block) {
    const ModelConfig *config = &model->settings->model;
    const BlockKind kind = block_kind(config, block);
    if (kind == BLOCK_HEAD)
        return (StageTensors){{[STAGE_HIDDEN] = stage_gradient_shape(model, step_context)}};
    const int64_t tokens = model_tokens(model);
    const bool shares = step_context->stage == PHASE_SPARSE && kind == BLOCK_LAYER &&
                        !layer_has_indexer(config, block - 1);
    return (StageTensors){{shape_of(DTYPE_F32, tokens, config->hidden_size),
                           shape_of(DTYPE_I32, shares * tokens * model->layout->tensor.size,
                                    selection_width(config, model->settings->train.seq_len)),
                           shape_of(model->params.dtype, depths_of(model, step_context) * tokens,
                                    config->hidden_size)}};
}

// Returns the entries of `values` for the tokens in `runs` alone.
static const int32_t *batch_pick(const Batch *batch, const int32_t *values,
                                 const CausalMask *runs) {
    const int64_t length = causal_mask_run_len(runs);
    for (int64_t row = 0; row < batch->sequences * causal_mask_queries(runs); row += length)
        memcpy(batch->picked + row, values + causal_mask_token(runs, row),
               (size_t)length * sizeof *values);
    return batch->picked;
}

static Tensor upload(Device *device, const char *name, const Batch *batch, const int32_t *values,
                     const CausalMask *runs) {
    const Tensor tensor =
        saved_tensor(device, name, DTYPE_I32, batch->sequences * causal_mask_queries(runs), 1);
    device_write(device, tensor, batch_pick(batch, values, runs));
    return tensor;
}

static TokenFacts facts_of(Model *model, const Batch *batch, CausalMask runs) {
    Device *device = model->device;
    TokenFacts facts = {runs};
    facts.causal_mask.starts = upload(device, "document starts", batch, batch->starts, &runs);
    facts.real = upload(device, "padding mask", batch, batch->real, &runs);
    facts.rope_table = saved_tensor(device, "rope table", DTYPE_F32, facts.real.rows,
                                    2 * model->rope.frequencies.cols);
    op_rope_table(device,
                  &(RopeTableArgs){facts.rope_table,
                                   upload(device, "positions", batch, batch->positions, &runs),
                                   model->rope.frequencies, model->rope.gain});
    return facts;
}

static void divide_tokens(Pass *pass, Model *model, const Batch *batch) {
    const Layout *layout = model->layout;
    const Group all = layout->sequence;
    const int runs = batch->seq_len % (2 * all.size) ? 1 : 2, tp = layout->tensor.size;
    pass->tensor = (TokenSplit){model->device, model->comm, layout->tensor, batch->sequences, runs};
    pass->sequence = (TokenSplit){model->device, model->comm, all, batch->sequences, runs};
    pass->own = facts_of(model, batch, token_runs(batch->seq_len, runs, all.size, all.index));
    pass->wide = tp == 1
                     ? pass->own
                     : facts_of(model, batch,
                                token_runs(batch->seq_len, runs, all.size / tp, all.index / tp));
    pass->all_starts = tp == all.size
                           ? pass->wide.causal_mask.starts
                           : upload(model->device, "document starts", batch, batch->starts,
                                    &(CausalMask){.seq_len = batch->seq_len});
}

static Pass start_pass(Model *model, const StepContext *step_context, const Batch *batch,
                       int64_t first_sequence) {
    const EngineSettings *settings = model->settings;
    const double indexer_weight =
        step_context->learns && group_learns(GROUP_INDEXER, step_context->stage)
            ? settings->loss.indexer
            : 0;
    Pass pass = {
        .device = model->device,
        .config = &settings->model,
        .dtype = model->params.dtype,
        .tokens = model_tokens(model),
        .dispatcher = model->layout->experts.size > 1 ? &model->dispatcher : NULL,
        .dispatches_mxfp8 = settings->parallel.dispatch == DISPATCH_MXFP8,
        .attention_scale = model->rope.attention_scale,
        .stage = step_context->stage,
        .selective = settings->train.recompute == RECOMPUTE_SELECTIVE,
        .indexer_loss = {tensor_cols(model->loss_sums, SUM_INDEXER, 1),
                         (float)per(indexer_weight, step_context->counts.tokens)},
        .balance_loss = {tensor_cols(model->loss_sums, SUM_BALANCE, 1),
                         (float)per(settings->loss.balance, step_context->counts.documents)},
        .measures = step_context->measures,
        .force_balance = settings->train.force_balance,
        .random_key = step_context->random_key,
        .first_token = first_sequence * batch->seq_len,
    };
    divide_tokens(&pass, model, batch);
    return pass;
}

// Every rank has whole sequences on the host, so shifting never has to cross ranks.
void micro_batch_begin(MicroBatch *f, Model *model, const StepContext *step_context, Range blocks,
                       const Batch *batch, int64_t first_sequence) {
    f->model = model;
    f->step_context = step_context;
    f->blocks = blocks;
    f->pass = start_pass(model, step_context, batch, first_sequence);
    f->flow = (StageTensors){0};
    const CausalMask *wide = &f->pass.wide.causal_mask;
    for (int64_t j = 0; j <= depths_of(model, step_context); j++) {
        if (range_has(blocks, 0))
            f->ids[j] = upload(model->device, "token ids", batch,
                               batch_shift(batch, batch->ids, j, 0), wide);
        if (range_has(blocks, block_count(f->pass.config) - 1))
            f->targets[j] = upload(model->device, "targets", batch,
                                   batch_shift(batch, batch->targets, j, NO_TARGET), wide);
    }
}

static Tensor at_depth(const MicroBatch *f, Tensor all, int64_t depth) {
    return tensor_rows(all, depth * f->pass.tokens, f->pass.tokens);
}

static Tensor saved_like(const MicroBatch *f, const char *name, Tensor like) {
    return saved_tensor(f->pass.device, name, like.dtype, like.rows, like.cols);
}

static bool keeps_layers(const MicroBatch *f) {
    return step_runs_backward(f->step_context) &&
           f->model->settings->train.recompute != RECOMPUTE_FULL;
}

static void embed(MicroBatch *f) {
    const int64_t depths = depths_of(f->model, f->step_context);
    Tensor *parts = f->flow.parts;
    parts[STAGE_HIDDEN] = saved_residual(&f->pass, "embedded tokens");
    embedding_forward(&f->pass, f->model->embedding, parts[STAGE_HIDDEN], f->ids[0]);
    if (depths)
        parts[STAGE_MTP_EMBEDDINGS] = saved_like(
            f, "later embeddings",
            stage_tensors_before(f->model, f->step_context, 1).parts[STAGE_MTP_EMBEDDINGS]);
    for (int64_t j = 0; j < depths; j++)
        embedding_forward(&f->pass, f->model->embedding,
                          at_depth(f, parts[STAGE_MTP_EMBEDDINGS], j), f->ids[j + 1]);
}

static void embed_backward(MicroBatch *f, Tensor gradient) {
    const GradHold hold = grad_hold(f->model->embedding);
    for (int64_t j = 0; j <= depths_of(f->model, f->step_context); j++)
        embedding_backward(&f->pass, f->model->embedding, at_depth(f, gradient, j), f->ids[j]);
    grad_release(hold);
}

// Depths that share a router must not share its random draws.
static Pass pass_of_depth(const MicroBatch *f, int64_t j) {
    Pass pass = f->pass;
    pass.random_key = random_bits(pass.random_key, (uint64_t)j);
    return pass;
}

// Several depths add to the gradients of a layer that they share.
static GradHold hold_shared_layer(const MicroBatch *f, int64_t block, ParamGroup group) {
    Model *model = f->model;
    const size_t *starts = &model->block_starts[block];
    const bool shares = depths_of(model, f->step_context) > mtp_layer_count(model->settings);
    return grad_hold_range(&model->params, starts[0], starts[shares], group);
}

static void end_forward(MicroBatch *f, int64_t block) {
    const Model *model = f->model;
    const Tensor states =
        saved_like(f, "head inputs", stage_gradient_shape(model, f->step_context));
    const GradHold hold = hold_shared_layer(f, block, GROUP_INDEXER);
    f->trunk_output = f->flow.parts[STAGE_HIDDEN];
    norm_forward(&f->pass, &model->final_norm, at_depth(f, states, 0), f->trunk_output);
    for (int64_t j = 0; j < depths_of(model, f->step_context); j++) {
        const Pass pass = pass_of_depth(f, j);
        f->depths[j] =
            mtp_forward(&pass, &model->mtp[j], at_depth(f, f->flow.parts[STAGE_MTP_EMBEDDINGS], j),
                        at_depth(f, states, j), keeps_layers(f));
        norm_forward(&pass, &model->mtp[j].final_norm, at_depth(f, states, j + 1),
                     f->depths[j].layer.output);
    }
    grad_release(hold);
    f->flow = (StageTensors){{[STAGE_HIDDEN] = states}};
}

static void end_backward(MicroBatch *f, int64_t block, Tensor gradient) {
    const Model *model = f->model;
    const GradHold hold = hold_shared_layer(f, block, GROUP_MAIN);
    for (int64_t j = depths_of(model, f->step_context) - 1; j >= 0; j--) {
        const Pass pass = pass_of_depth(f, j);
        const Tensor dstate = at_depth(f, gradient, j + 1);
        norm_backward(&pass, &model->mtp[j].final_norm, dstate, dstate, f->depths[j].layer.output,
                      (Tensor){0});
        mtp_backward(&pass, &model->mtp[j], &f->depths[j], at_depth(f, gradient, j), dstate);
    }
    const Tensor dstate = at_depth(f, gradient, 0);
    norm_backward(&f->pass, &model->final_norm, dstate, dstate, f->trunk_output, (Tensor){0});
    grad_release(hold);
}

// Forward and backward in one, so it waits for the backward pass if there is one.
static void predict(MicroBatch *f, Tensor gradient) {
    Model *model = f->model;
    const EngineSettings *settings = model->settings;
    const size_t head = model->head->index;
    const GradHold hold =
        grad_hold_range(&model->params, head, head + tensor_present(gradient), GROUP_MAIN);
    for (int64_t j = 0; j <= depths_of(model, f->step_context); j++)
        head_loss(
            &f->pass, model->head,
            &(HeadLoss){.total = tensor_cols(model->loss_sums, SUM_DEPTH_0 + j, 1),
                        .dx = at_depth(f, gradient, j),
                        .x = at_depth(f, f->flow.parts[STAGE_HIDDEN], j),
                        .targets = f->targets[j],
                        .scale = (float)per(j ? per(settings->loss.mtp, settings->mtp.depth) : 1,
                                            f->step_context->counts.targets[j]),
                        .chunk = settings->loss.chunk,
                        .sink = j ? (LogitSink){0} : f->step_context->sink});
    grad_release(hold);
}

void micro_batch_forward(MicroBatch *f, int64_t block) {
    Device *device = f->pass.device;
    const double start = span_start(device);
    LayerRecord *record = &f->layers[block - f->blocks.first];
    Tensor *parts = f->flow.parts;
    switch (block_kind(f->pass.config, block)) {
    case BLOCK_EMBEDDING:
        embed(f);
        break;
    case BLOCK_LAYER:
        *record = layer_forward(&f->pass, &f->model->layers[block - 1], parts[STAGE_HIDDEN],
                                parts[STAGE_SELECTION], keeps_layers(f));
        parts[STAGE_HIDDEN] = record->output;
        parts[STAGE_SELECTION] = record->selection;
        span_end(device, start, "forward, layer", block - 1);
        break;
    case BLOCK_NORM_AND_MTP:
        end_forward(f, block);
        span_end(device, start, "forward, ending", -1);
        break;
    case BLOCK_HEAD:
        if (!step_runs_backward(f->step_context)) {
            predict(f, (Tensor){0});
            span_end(device, start, "head and losses", -1);
        }
        break;
    }
}

void micro_batch_backward(MicroBatch *f, int64_t block, Tensor gradient) {
    Device *device = f->pass.device;
    const double start = span_start(device);
    switch (block_kind(f->pass.config, block)) {
    case BLOCK_EMBEDDING:
        embed_backward(f, gradient);
        break;
    case BLOCK_LAYER:
        layer_backward(&f->pass, &f->model->layers[block - 1], &f->layers[block - f->blocks.first],
                       at_depth(f, gradient, 0));
        span_end(device, start, "backward, layer", block - 1);
        break;
    case BLOCK_NORM_AND_MTP:
        end_backward(f, block, gradient);
        span_end(device, start, "backward, ending", -1);
        break;
    case BLOCK_HEAD:
        predict(f, gradient);
        span_end(device, start, "head and losses", -1);
        break;
    }
}
