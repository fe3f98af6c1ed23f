#include "train/engine.h"

#include <math.h>
#include <stdio.h>
#include <strings.h>

#include "backend/cpu/cpu.h"
#include "backend/ref/ref.h"
#include "base/host.h"
#include "base/random.h"
#include "checkpoint/transfer.h"
#include "train/muon.h"

// Beyond the arena: code, stacks, file buffers and a checkpoint's manifest.
static const int64_t RUNTIME_ALLOWANCE = 64 << 20;

bool backend_choose(Backend *backend, const TrainSettings *settings, Error *error) {
    if (strcasecmp(settings->backend, "ref") == 0) {
        *backend = ref_backend();
        return true;
    }
    char choices[128] = "";
    const CpuKernels *kernels;
    for (int i = 0; (kernels = cpu_kernels_supported(i)); i++) {
        if (strcasecmp(settings->backend, "auto") == 0 ||
            strcasecmp(settings->backend, cpu_kernels_name(kernels)) == 0) {
            *backend = cpu_backend(kernels, settings->threads ? (int)settings->threads
                                                              : (int)min_i64(host_cores(), 1024));
            return true;
        }
        snprintf(choices + strlen(choices), sizeof choices - strlen(choices), "%s|",
                 cpu_kernels_name(kernels));
    }
    return fail_input(error,
                      "train.backend: '%s' cannot run on this processor; it must be auto|%sref",
                      settings->backend, choices);
}

static void build(Engine *engine) {
    model_create(&engine->model, &engine->device, engine->recipe,
                 engine->trains ? optimizer_stream(&engine->optimizer, engine->recipe)
                                : (GradientStream){0});
    if (engine->trains)
        optimizer_create(&engine->optimizer, &engine->model.params, engine->recipe);
}

static void dismantle(Engine *engine) {
    optimizer_free(&engine->optimizer);
    model_free(&engine->model);
    device_close(&engine->device);
}

// Room for the most rows of any parameter that move at one time.
static Tensor take_staging(Engine *engine) {
    int64_t elements = 0;
    for (size_t i = 0; i < engine->model.params.count; i++) {
        const Tensor value = engine->model.params.items[i]->value;
        elements = max_i64(elements, min_i64(value.rows, transfer_rows(value.cols)) * value.cols);
    }
    return scratch_tensor(&engine->device, "initial weights", DTYPE_F32, 1, elements);
}

void engine_plan(Engine *engine, const Recipe *recipe, Backend backend, bool trains) {
    *engine = (Engine){.recipe = recipe, .trains = trains, .device = device_dry(backend)};
    engine->batch = batch_create(recipe->train.micro_batch, recipe->train.seq_len);
    build(engine);

    const ArenaMark mark = scratch_mark(&engine->device);
    take_staging(engine);
    device_release(&engine->device, mark);

    // Every micro-batch of a stage has the same shapes, and validation does a part of its work.
    for (Stage stage = 0; stage < STAGE_COUNT; stage++) {
        if (!recipe_has_stage(recipe, stage))
            continue;
        model_start_step(&engine->model);
        model_run(&engine->model, &(MicroBatch){.batch = &engine->batch,
                                                .counts = &(BatchCounts){.tokens = 1},
                                                .stage = stage,
                                                .learns = true,
                                                .measures = true});
        if (trains)
            optimizer_finish_step(&engine->optimizer, true);
    }
    engine->plan = engine->device.arena.peak;
}

static bool refuse_size(const ArenaPeak *plan, int64_t available, Error *error) {
    char parts[256] = "";
    for (int kind = 0; kind < MEMORY_KINDS; kind++) {
        if (plan->by_kind[kind] > plan->bytes / 200)
            snprintf(parts + strlen(parts), sizeof parts - strlen(parts), "%s%s %s",
                     *parts ? ", " : "", memory_kind_name((MemoryKind)kind),
                     format_bytes((double)plan->by_kind[kind]).text);
    }
    const int64_t passing = plan->by_kind[MEMORY_SAVED] + plan->by_kind[MEMORY_SCRATCH];
    return fail_input(
        error,
        "the model is too large for this machine: it needs %s of memory (%s), and %s is available; "
        "%s",
        format_bytes((double)plan->bytes).text, parts, format_bytes((double)available).text,
        plan->bytes - passing > available
            ? "cut it down (model.num_hidden_layers, model.n_routed_experts, model.hidden_size), "
              "or use optimizer.state=lean with one micro-batch"
            : "set train.recompute=full, or lower train.seq_len or the batch sizes");
}

bool engine_allocate(Engine *engine, Error *error) {
    const Backend backend = engine->device.backend;
    const int64_t available = backend.memory->available() - RUNTIME_ALLOWANCE;
    if (engine->plan.bytes > available)
        return refuse_size(&engine->plan, max_i64(available, 0), error);
    dismantle(engine);
    if (!device_open(&engine->device, backend, engine->plan.bytes, error))
        return false;
    build(engine);
    return true;
}

void engine_close(Engine *engine) {
    dismantle(engine);
    batch_free(&engine->batch);
}

static bool start_slice(Engine *engine, Pretrained *pretrained, const Param *param,
                        const Slice *slice, Tensor staging, Error *error) {
    const Recipe *recipe = engine->recipe;
    const int64_t cols = slice->tensor.cols, step = transfer_rows(cols);
    for (int64_t row = 0; row < slice->tensor.rows; row += step) {
        const int64_t rows = min_i64(step, slice->tensor.rows - row);
        const Tensor weights = tensor_reshape(tensor_cols(staging, 0, rows * cols), cols);
        // Frozen tensors only steer choices, so no later check would notice a NaN in one.
        if (!pretrained)
            param_initial_rows(&engine->device, param, slice, row, (uint64_t)recipe->train.seed,
                               (float)recipe->model.initializer_range, weights);
        else if (!pretrained_read_rows(pretrained, slice, row, &engine->device, weights,
                                       param->spec.frozen, error))
            return false;
        if (engine->trains)
            optimizer_start_rows(&engine->optimizer, param, slice->first_row + row, weights);
        else
            op_convert(&engine->device,
                       &(ConvertArgs){tensor_rows(slice->tensor, row, rows), weights});
    }
    return true;
}

bool engine_start_weights(Engine *engine, Pretrained *pretrained, Error *error) {
    const ArenaMark mark = scratch_mark(&engine->device);
    const Tensor staging = take_staging(engine);
    bool ok = true;
    for (size_t i = 0; ok && i < engine->model.params.count; i++) {
        const Param *param = engine->model.params.items[i];
        for (int64_t j = 0; ok && j < param_slice_count(param); j++) {
            const Slice slice = param_slice(param, j, param->value, "");
            ok = start_slice(engine, pretrained, param, &slice, staging, error);
        }
    }
    device_release(&engine->device, mark);
    return ok;
}

// A last micro-batch that falls short is padded, which keeps its shapes and its memory as planned.
static void fetch_micro_batch(Batch *micro, const GlobalBatch *batch, int64_t first) {
    for (int64_t i = 0; i < micro->sequences; i++) {
        const Batch sequence = batch_sequence(micro, i);
        const bool filler = first + i >= batch->count;
        batch->source.fetch(batch->source.context, batch->first + (filler ? first : first + i),
                            &sequence);
        for (int64_t t = 0; filler && t < sequence.seq_len; t++) {
            sequence.targets[t] = NO_TARGET;
            sequence.positions[t] = PADDING;
        }
    }
    batch_find_documents(micro);
}

Losses engine_run(Engine *engine, const GlobalBatch *batch) {
    const Recipe *recipe = engine->recipe;
    Batch *micro = &engine->batch;
    BatchCounts counts = {0};
    for (int64_t first = 0; first < batch->count; first += micro->sequences) {
        fetch_micro_batch(micro, batch, first);
        batch_add_counts(micro, recipe->mtp.depth, &counts);
    }
    const uint64_t key =
        random_bits(random_key((uint64_t)recipe->train.seed, "step"), (uint64_t)batch->step);

    model_start_step(&engine->model);
    for (int64_t first = 0; first < batch->count; first += micro->sequences) {
        fetch_micro_batch(micro, batch, first);
        model_run(&engine->model, &(MicroBatch){.batch = micro,
                                                .counts = &counts,
                                                .stage = recipe_stage(recipe, batch->step),
                                                .learns = batch->learns,
                                                .measures = batch->measures,
                                                .random_key = key,
                                                .first_sequence = first,
                                                .sink = batch->sink});
    }
    return model_losses(&engine->model, &counts);
}

StepResult engine_step(Engine *engine, GlobalBatch batch, double rate) {
    batch.learns = true;
    const bool indexer_alone = recipe_stage(engine->recipe, batch.step) == STAGE_INDEXER_WARMUP;
    optimizer_start_step(&engine->optimizer, rate, indexer_alone ? GROUP_INDEXER : GROUP_MAIN);
    StepResult result = {.losses = engine_run(engine, &batch)};
    const double start = span_start(&engine->device);
    result.grad_norm = optimizer_finish_step(&engine->optimizer, isfinite(result.losses.total));
    span_end(&engine->device, start, "update", -1);
    result.skipped = !isfinite(result.losses.total) || !isfinite(result.grad_norm);
    if (!result.skipped && engine->optimizer.updated[GROUP_MAIN]) {
        model_balance_routers(&engine->model);
        muon_clip_heads(&engine->optimizer, &engine->model);
    }
    return result;
}

// The first of the parameter's tensors on disk whose squares do not have a finite sum.
static bool find_bad_slice(Engine *engine, const Param *param, Tensor whole, Slice *slice) {
    for (int64_t i = 0; tensor_present(whole) && i < param_slice_count(param); i++) {
        *slice = param_slice(param, i, whole, "");
        if (!isfinite(optimizer_sum_squares(&engine->optimizer, slice->tensor)))
            return true;
    }
    return false;
}

char *engine_explain_skip(Engine *engine, const Losses *losses) {
    const ParamTable *params = &engine->model.params;
    const Param *streamed = engine->optimizer.first_bad;
    Slice slice;
    for (size_t i = 0; i < params->count; i++) {
        if (find_bad_slice(engine, params->items[i], params->items[i]->value, &slice))
            return string_format("the weight %s is huge or not finite", slice.name);
    }
    if (!isfinite(losses->total))
        return string_copy("the activations overflowed, so the loss is not finite");
    if (streamed)
        return string_format("the gradient of %s%s is not finite", streamed->prefix,
                             streamed->spec.parts[0].name);
    // Gradients flow from the last parameter to the first, so the fault starts at the last bad one.
    for (size_t i = params->count; i-- > 0;) {
        if (params->items[i]->grad_started &&
            find_bad_slice(engine, params->items[i], params->items[i]->grad, &slice))
            return string_format("the gradient of %s is not finite", slice.name);
    }
    return string_copy("the gradient's norm overflowed");
}
