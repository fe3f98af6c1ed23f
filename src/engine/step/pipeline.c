#include "engine/step/pipeline.h"

#include <stdlib.h>

#include "engine/parallel/layout.h"

// The buffers in which activations and their gradients pass between pipeline stages.
typedef struct {
    const Model *model;
    const StepContext *step;
    Tensor memory;       // U8, a row for each buffer
    Exchange *exchanges; // borrowed: each buffer's send or receive
} P2pBuffers;

// The shapes of the tensors that cross the boundary at the start of `chunk`.
static StageTensors shapes_at(const P2pBuffers *p, int chunk, bool forward) {
    return forward ? stage_tensors_before(p->model, p->step, p->model->layout->chunks.starts[chunk])
                   : (StageTensors){{stage_gradient_shape(p->model, p->step)}};
}

// Packs the tensors into `memory`, if it is present. Returns their total size in bytes.
static int64_t lay_out(StageTensors *tensors, Tensor memory) {
    int64_t bytes = 0;
    for (Tensor *part = tensors->parts; part < tensors->parts + STAGE_TENSOR_COUNT; part++) {
        if (part->rows && tensor_present(memory))
            *part = tensor_carve(memory, bytes, *part);
        bytes += tensor_room(*part);
    }
    return bytes;
}

static P2pBuffers p2p_buffers_take(const Model *model, const StepContext *step, Exchange *exchanges,
                                   int count) {
    P2pBuffers p = {model, step, .exchanges = exchanges};
    int64_t bytes = 0;
    for (int chunk = 1; chunk < model->layout->chunks.count; chunk++) {
        StageTensors forward = shapes_at(&p, chunk, true), back = shapes_at(&p, chunk, false);
        bytes = max_i64(bytes, max_i64(lay_out(&forward, p.memory), lay_out(&back, p.memory)));
    }
    if (count)
        p.memory = saved_tensor(model->device, "pipeline p2p buffers", DTYPE_U8, count, bytes);
    return p;
}

static Tensor p2p_buffer(const P2pBuffers *p, int number) {
    return tensor_rows(p->memory, number, 1);
}

static void post(const P2pBuffers *p, int number, bool forward, bool sends, int64_t bytes) {
    const Group link = pipeline_link(p->model->layout, forward, sends);
    Exchange *exchange = &p->exchanges[number];
    *exchange = exchange_open(p->model->comm, forward ? CHANNEL_FORWARD : CHANNEL_BACKWARD, link);
    (sends ? send_tensor : receive_tensor)(exchange, sends,
                                           tensor_cols(p2p_buffer(p, number), 0, bytes));
    exchange_start(exchange);
}

static StageTensors input_shapes(const P2pBuffers *p, const Action *action) {
    return shapes_at(p, action->chunk, action->serves == ACTION_FORWARD);
}

static void reclaim(const P2pBuffers *p, int number) {
    await(p->model->device, &p->exchanges[number]);
    device_renew(p->model->device, p2p_buffer(p, number));
}

static void p2p_buffers_receive(const P2pBuffers *p, const Action *action) {
    StageTensors shapes = input_shapes(p, action);
    reclaim(p, action->in);
    post(p, action->in, action->serves == ACTION_FORWARD, false, lay_out(&shapes, (Tensor){0}));
}

// Waits for the action's input. In a backward pass that is only parts[0], the gradient.
static StageTensors p2p_buffers_open(const P2pBuffers *p, const Action *action) {
    StageTensors tensors = input_shapes(p, action);
    await(p->model->device, &p->exchanges[action->in]);
    lay_out(&tensors, p2p_buffer(p, action->in));
    return tensors;
}

static void p2p_buffers_send(const P2pBuffers *p, const Action *action,
                             const StageTensors *tensors) {
    const bool forward = action->kind == ACTION_FORWARD;
    StageTensors packed = shapes_at(p, action->chunk + forward, forward);
    reclaim(p, action->out);
    const int64_t bytes = lay_out(&packed, p2p_buffer(p, action->out));
    for (StageTensor part = 0; part < STAGE_TENSOR_COUNT; part++) {
        if (tensor_present(packed.parts[part]))
            device_copy(p->model->device, packed.parts[part], tensors->parts[part]);
    }
    post(p, action->out, forward, true, bytes);
}

typedef struct {
    Pipeline *pipeline;
    const PipelineSchedule *schedule;
    const GlobalBatch *batch;
    const StepContext *step;
    P2pBuffers p2p_buffers;
    Tensor slot_memory; // the activation slots; absent with one stage, which frees in stack order
} PipelineRun;

static Range blocks_of(const Pipeline *pipeline, int chunk) {
    return chunk_blocks(&pipeline->model->layout->chunks, chunk);
}

static int64_t nth_block(const Pipeline *pipeline, const Action *action, int64_t n) {
    const Range blocks = blocks_of(pipeline, action->chunk);
    return action->kind == ACTION_FORWARD ? blocks.first + n : range_end(blocks) - 1 - n;
}

static int64_t next_to_gather(const PipelineRun *run, const Action *action, int64_t n) {
    const Pipeline *pipeline = run->pipeline;
    if (!tensor_present(pipeline->data_parallel->gathered))
        return NO_BLOCK;
    for (; action < run->schedule->actions + run->schedule->count; action++, n = 0) {
        for (; action->kind != ACTION_RECEIVE && n < blocks_of(pipeline, action->chunk).count;
             n++) {
            if (data_parallel_gathers(pipeline->data_parallel, nth_block(pipeline, action, n)))
                return nth_block(pipeline, action, n);
        }
    }
    return NO_BLOCK;
}

// Runs the chunk's blocks between data parallelism's hooks. `gradient` is absent in a forward pass.
static void run_blocks(const PipelineRun *run, const Action *action, Tensor gradient) {
    Pipeline *pipeline = run->pipeline;
    MicroBatch *micro_batch = &pipeline->in_flight[action->slot];
    const bool forward = action->kind == ACTION_FORWARD;
    for (int64_t n = 0; n < micro_batch->blocks.count; n++) {
        const BlockCall call = {
            nth_block(pipeline, action, n), forward ? GROUP_INDEXER : GROUP_MAIN,
            action->micro + 1 == run->schedule->micro_batches, next_to_gather(run, action, n + 1)};
        data_parallel_before_block(pipeline->data_parallel, &call);
        if (forward)
            micro_batch_forward(micro_batch, call.block);
        else
            micro_batch_backward(micro_batch, call.block, gradient);
        data_parallel_after_block(pipeline->data_parallel, &call);
    }
}

static void run_forward(const PipelineRun *run, const Action *action, int64_t first_sequence) {
    Pipeline *pipeline = run->pipeline;
    Model *model = pipeline->model;
    MicroBatch *micro_batch = &pipeline->in_flight[action->slot];
    const Range blocks = blocks_of(pipeline, action->chunk);
    micro_batch_begin(micro_batch, model, run->step, blocks, pipeline->buffer, first_sequence);
    if (action->in != NO_P2P_BUFFER) {
        micro_batch->tensors = p2p_buffers_open(&run->p2p_buffers, action);
        // The p2p buffer is reused after this action, so the inputs that backward needs are copied
        // out. The MTP embeddings only pass through, except in the chunk that has the MTP layers.
        const bool ends = range_has(blocks, block_count(&model->settings->model) - 2);
        for (StageTensor part = 0; part < (ends ? STAGE_TENSOR_COUNT : STAGE_MTP_EMBEDDINGS);
             part++) {
            const Tensor received = micro_batch->tensors.parts[part];
            if (tensor_present(received)) {
                micro_batch->tensors.parts[part] = saved_tensor(
                    model->device, "stage input", received.dtype, received.rows, received.cols);
                device_copy(model->device, micro_batch->tensors.parts[part], received);
            }
        }
    }
    run_blocks(run, action, (Tensor){0});
    if (action->out != NO_P2P_BUFFER)
        p2p_buffers_send(&run->p2p_buffers, action, &micro_batch->tensors);
}

static void run_backward(const PipelineRun *run, const Action *action) {
    const Model *model = run->pipeline->model;
    const ArenaMark mark = scratch_mark(model->device);
    const Tensor gradient =
        scratch_like(model->device, "hidden gradient", stage_gradient_shape(model, run->step));
    if (action->in != NO_P2P_BUFFER)
        device_copy(model->device, gradient, p2p_buffers_open(&run->p2p_buffers, action).parts[0]);
    run_blocks(run, action, gradient);
    if (action->out != NO_P2P_BUFFER)
        p2p_buffers_send(&run->p2p_buffers, action, &(StageTensors){{gradient}});
    device_release(model->device, mark);
}

static void run_action(const PipelineRun *run, const Action *action, ArenaMark saved) {
    Device *device = run->pipeline->model->device;
    if (action->kind == ACTION_RECEIVE) {
        p2p_buffers_receive(&run->p2p_buffers, action);
    } else if (action->kind == ACTION_BACKWARD) {
        run_backward(run, action);
        device_release(device, saved);
    } else {
        Arena slot_memory;
        if (tensor_present(run->slot_memory)) {
            slot_memory = arena_inside(&device->arena,
                                       tensor_cols(run->slot_memory, action->slot_offset,
                                                   run->pipeline->chunk_bytes[action->chunk]));
            device->slot_memory = &slot_memory;
        }
        run_forward(run, action,
                    global_batch_fetch(run->batch, run->pipeline->model, action->micro,
                                       run->pipeline->buffer));
        device->slot_memory = NULL;
        if (!run->schedule->backward)
            device_release(device, saved);
    }
}

static PipelineSchedule make_schedule(Pipeline *pipeline, int64_t micro_batches, bool backward) {
    const Layout *layout = pipeline->model->layout;
    const PipelineSchedule schedule = pipeline_schedule_create(
        &(PipelineScheduleSpec){layout->pipeline.size, layout->pipeline.index, layout->chunks.count,
                                micro_batches, backward, backward ? pipeline->chunk_bytes : NULL});
    for (; pipeline->exchange_count < schedule.p2p_buffers; pipeline->exchange_count++) {
        pipeline->exchanges =
            reallocate(pipeline->exchanges, (size_t)pipeline->exchange_count + 1, sizeof(Exchange));
        pipeline->exchanges[pipeline->exchange_count] = (Exchange){0};
    }
    return schedule;
}

void pipeline_run(Pipeline *pipeline, const GlobalBatch *batch, const StepContext *step) {
    Device *device = pipeline->model->device;
    const PipelineSchedule *usual = &pipeline->schedules[step_runs_backward(step)];
    PipelineSchedule other = {0}; // for another number of micro-batches, as in validation
    const int64_t micro_batches = global_batch_micro_batches(batch, pipeline->model);
    if (micro_batches != usual->micro_batches)
        other = make_schedule(pipeline, micro_batches, step_runs_backward(step));
    REQUIRE(other.slots <= pipeline->schedules[true].slots);

    const ArenaMark before = saved_mark(device);
    PipelineRun run = {pipeline, other.actions ? &other : usual, batch, step};
    run.p2p_buffers =
        p2p_buffers_take(pipeline->model, step, pipeline->exchanges, run.schedule->p2p_buffers);
    if (run.schedule->slots_bytes)
        run.slot_memory =
            saved_tensor(device, "micro-batches in flight", DTYPE_U8, 1, run.schedule->slots_bytes);
    const ArenaMark saved = saved_mark(device);
    const ActionFilter filter = pipeline->filter;
    for (const Action *a = run.schedule->actions; a < run.schedule->actions + run.schedule->count;
         a++) {
        if (!filter.accepts || filter.accepts(filter.context, run.schedule, a))
            run_action(&run, a, saved);
    }
    if (filter.accepts)
        filter.accepts(filter.context, run.schedule, NULL);
    for (int number = 0; number < run.p2p_buffers.memory.rows; number++)
        await(device, &pipeline->exchanges[number]);
    data_parallel_finish_grad_sync(pipeline->data_parallel);
    device_release(device, before);
    pipeline_schedule_free(&other);
}

static void allocate_in_flight(Pipeline *pipeline, int count) {
    const Chunks *chunks = &pipeline->model->layout->chunks;
    int64_t longest = 0;
    for (int chunk = 0; chunk < chunks->count; chunk++)
        longest = max_i64(longest, chunk_blocks(chunks, chunk).count);
    pipeline->in_flight = reallocate(pipeline->in_flight, (size_t)count, sizeof(MicroBatch));
    pipeline->records =
        reallocate(pipeline->records, (size_t)(count * longest), sizeof(LayerRecord));
    for (int i = 0; i < count; i++)
        pipeline->in_flight[i].layers = pipeline->records + i * longest;
}

static int64_t measure_chunk(Pipeline *pipeline, int chunk, const StepContext *step) {
    Device *device = pipeline->model->device;
    const ArenaMark mark = saved_mark(device);
    Action action = {ACTION_FORWARD, ACTION_FORWARD, chunk, .in = chunk ? 0 : NO_P2P_BUFFER,
                     .out = NO_P2P_BUFFER};
    const PipelineSchedule schedule = {&action, 1};
    const PipelineRun run = {pipeline, &schedule, NULL, step,
                             p2p_buffers_take(pipeline->model, step, &(Exchange){0}, 1)};
    Arena slot_memory = arena_dry();
    device->slot_memory = &slot_memory;
    run_forward(&run, &action, 0);
    device->slot_memory = NULL;
    data_parallel_finish_grad_sync(pipeline->data_parallel);
    device_release(device, mark);
    return slot_memory.peak.bytes;
}

void pipeline_create(Pipeline *pipeline, Model *model, DataParallel *data_parallel, Batch *buffer) {
    const EngineSettings *settings = model->settings;
    const Layout *layout = model->layout;
    const Group stages = layout->pipeline;
    *pipeline = (Pipeline){model, data_parallel, buffer};
    allocate_in_flight(pipeline, 1);
    for (DsaPhase phase = 0; stages.size > 1 && phase < PHASE_COUNT; phase++) {
        const StepContext step = {.phase = phase, .learns = true};
        for (int chunk = stages.index; dsa_has_phase(settings, phase) &&
                                       step_runs_backward(&step) && chunk < layout->chunks.count;
             chunk += stages.size)
            pipeline->chunk_bytes[chunk] =
                max_i64(pipeline->chunk_bytes[chunk], measure_chunk(pipeline, chunk, &step));
    }
    const int64_t micro_batches =
        settings->train.global_batch / settings->train.micro_batch / layout->data.size;
    if (dsa_has_phase(settings, PHASE_INDEXER_WARMUP))
        pipeline->schedules[false] = make_schedule(pipeline, micro_batches, false);
    pipeline->schedules[true] = make_schedule(pipeline, micro_batches, true);
    allocate_in_flight(pipeline, pipeline->schedules[true].slots);
}

void pipeline_free(Pipeline *pipeline) {
    pipeline_schedule_free(&pipeline->schedules[0]);
    pipeline_schedule_free(&pipeline->schedules[1]);
    free(pipeline->in_flight);
    free(pipeline->records);
    free(pipeline->exchanges);
    *pipeline = (Pipeline){0};
}
