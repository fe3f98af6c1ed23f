#include "engine/step/pipeline.h"

#include <stdlib.h>

#include "engine/step/p2p_buffers.h"

typedef struct {
    Pipeline *pipeline;
    const Timetable *table;
    const Feed *feed;
    const Errand *errand;
    Parcels parcels;
    Tensor berths; // absent if activations can be freed in turn
} Run;

static Stretch blocks_of(const Pipeline *pipeline, int chunk) {
    return chunk_blocks(&pipeline->model->layout->chunks, chunk);
}

static int64_t nth_block(const Pipeline *pipeline, const Action *action, int64_t n) {
    const Stretch blocks = blocks_of(pipeline, action->chunk);
    return action->kind == ACTION_FORWARD ? blocks.first + n : stretch_end(blocks) - 1 - n;
}

static int64_t next_to_gather(const Run *run, const Action *action, int64_t n) {
    const Pipeline *pipeline = run->pipeline;
    if (!tensor_present(pipeline->replicas->gathered))
        return NO_BLOCK;
    for (; action < run->table->actions + run->table->count; action++, n = 0) {
        for (; action->kind != ACTION_RECEIVE && n < blocks_of(pipeline, action->chunk).count;
             n++) {
            if (replicas_gather_for(pipeline->replicas, nth_block(pipeline, action, n)))
                return nth_block(pipeline, action, n);
        }
    }
    return NO_BLOCK;
}

// `gradient` is absent going forward.
static void visit_blocks(const Run *run, const Action *action, Tensor gradient) {
    Pipeline *pipeline = run->pipeline;
    Flight *flight = &pipeline->flights[action->flight];
    const bool forward = action->kind == ACTION_FORWARD;
    for (int64_t n = 0; n < flight->blocks.count; n++) {
        const Visit visit = {nth_block(pipeline, action, n), forward ? GROUP_INDEXER : GROUP_MAIN,
                             action->micro + 1 == run->table->micro_batches,
                             next_to_gather(run, action, n + 1)};
        replicas_enter(pipeline->replicas, &visit);
        if (forward)
            flight_forward(flight, visit.block);
        else
            flight_backward(flight, visit.block, gradient);
        replicas_leave(pipeline->replicas, &visit);
    }
}

static void go_forward(const Run *run, const Action *action, const Batch *batch,
                       int64_t first_sequence) {
    Pipeline *pipeline = run->pipeline;
    Model *model = pipeline->model;
    Flight *flight = &pipeline->flights[action->flight];
    const Stretch blocks = blocks_of(pipeline, action->chunk);
    flight_begin(flight, model, run->errand, blocks, batch, first_sequence);
    if (action->in != NO_PARCEL) {
        flight->flow = parcels_open(&run->parcels, action);
        // The parcel lasts only through this action. Later embeddings may just be passing through.
        const bool ends = stretch_has(blocks, block_count(&model->recipe->model) - 2);
        for (FlowPart part = 0; part < (ends ? FLOW_PARTS : FLOW_LATER); part++) {
            const Tensor arrived = flight->flow.parts[part];
            if (tensor_present(arrived)) {
                flight->flow.parts[part] = saved_tensor(model->device, "stage input", arrived.dtype,
                                                        arrived.rows, arrived.cols);
                device_copy(model->device, flight->flow.parts[part], arrived);
            }
        }
    }
    visit_blocks(run, action, (Tensor){0});
    if (action->out != NO_PARCEL)
        parcels_send(&run->parcels, action, &flight->flow);
}

static void go_back(const Run *run, const Action *action) {
    const Model *model = run->pipeline->model;
    const ArenaMark mark = scratch_mark(model->device);
    const Tensor gradient =
        scratch_like(model->device, "hidden gradient", flow_gradient_shape(model, run->errand));
    if (action->in != NO_PARCEL)
        device_copy(model->device, gradient, parcels_open(&run->parcels, action).parts[0]);
    visit_blocks(run, action, gradient);
    if (action->out != NO_PARCEL)
        parcels_send(&run->parcels, action, &(Flow){{gradient}});
    device_release(model->device, mark);
}

static void act(const Run *run, const Action *action, ArenaMark saved) {
    Device *device = run->pipeline->model->device;
    if (action->kind == ACTION_RECEIVE) {
        parcels_expect(&run->parcels, action);
    } else if (action->kind == ACTION_BACKWARD) {
        go_back(run, action);
        device_release(device, saved);
    } else {
        Arena berth;
        if (tensor_present(run->berths)) {
            berth = arena_inside(&device->arena,
                                 tensor_cols(run->berths, action->berth_offset,
                                             run->pipeline->chunk_bytes[action->chunk]));
            device->berth = &berth;
        }
        go_forward(run, action, run->feed->micro, feed_fetch(run->feed, action->micro));
        device->berth = NULL;
        if (!run->table->backward)
            device_release(device, saved);
    }
}

static Timetable make_table(Pipeline *pipeline, int64_t micro_batches, bool backward) {
    const Layout *layout = pipeline->model->layout;
    const Timetable table = timetable_create(
        &(TimetableSpec){layout->pipeline.size, layout->pipeline.index, layout->chunks.count,
                         micro_batches, backward, backward ? pipeline->chunk_bytes : NULL});
    for (; pipeline->post_count < table.parcels; pipeline->post_count++) {
        pipeline->posts =
            reallocate(pipeline->posts, (size_t)pipeline->post_count + 1, sizeof(Exchange));
        pipeline->posts[pipeline->post_count] = (Exchange){0};
    }
    return table;
}

static Run start_run(Pipeline *pipeline, const Timetable *table, const Feed *feed,
                     const Errand *errand) {
    Run run = {pipeline, table, feed, errand,
               parcels_take(pipeline->model, errand, pipeline->posts, table->parcels)};
    if (table->berth_bytes)
        run.berths = saved_tensor(pipeline->model->device, "micro-batches in flight", DTYPE_U8, 1,
                                  table->berth_bytes);
    return run;
}

void pipeline_run(Pipeline *pipeline, const Feed *feed, const Errand *errand) {
    Device *device = pipeline->model->device;
    const Timetable *usual = &pipeline->tables[errand_goes_back(errand)];
    Timetable other = {0}; // as for validation
    if (feed_micro_batches(feed) != usual->micro_batches)
        other = make_table(pipeline, feed_micro_batches(feed), errand_goes_back(errand));
    REQUIRE(other.flights <= pipeline->tables[true].flights);

    const ArenaMark before = saved_mark(device);
    const Run run = start_run(pipeline, other.actions ? &other : usual, feed, errand);
    const ArenaMark saved = saved_mark(device);
    const Usher usher = pipeline->usher;
    for (const Action *a = run.table->actions; a < run.table->actions + run.table->count; a++) {
        if (!usher.admits || usher.admits(usher.context, run.table, a))
            act(&run, a, saved);
    }
    if (usher.admits)
        usher.admits(usher.context, run.table, NULL);
    parcels_finish(&run.parcels);
    replicas_finish(pipeline->replicas);
    device_release(device, before);
    timetable_free(&other);
}

static void provide_flights(Pipeline *pipeline, int count) {
    const Chunks *chunks = &pipeline->model->layout->chunks;
    int64_t longest = 0;
    for (int chunk = 0; chunk < chunks->count; chunk++)
        longest = max_i64(longest, chunk_blocks(chunks, chunk).count);
    pipeline->flights = reallocate(pipeline->flights, (size_t)count, sizeof(Flight));
    pipeline->records =
        reallocate(pipeline->records, (size_t)(count * longest), sizeof(LayerRecord));
    for (int i = 0; i < count; i++)
        pipeline->flights[i].layers = pipeline->records + i * longest;
}

static int64_t measure_chunk(Pipeline *pipeline, int chunk, const Errand *errand,
                             const Batch *batch) {
    Device *device = pipeline->model->device;
    const ArenaMark mark = saved_mark(device);
    Action action = {ACTION_FORWARD, ACTION_FORWARD, chunk, .in = chunk ? 0 : NO_PARCEL,
                     .out = NO_PARCEL};
    const Timetable table = {&action, 1};
    const Run run = {pipeline, &table, NULL, errand,
                     parcels_take(pipeline->model, errand, &(Exchange){0}, 1)};
    Arena berth = arena_dry();
    device->berth = &berth;
    go_forward(&run, &action, batch, 0);
    device->berth = NULL;
    replicas_finish(pipeline->replicas);
    device_release(device, mark);
    return berth.peak.bytes;
}

void pipeline_create(Pipeline *pipeline, Model *model, Replicas *replicas, const Batch *batch) {
    const Recipe *recipe = model->recipe;
    const Layout *layout = model->layout;
    const Group stages = layout->pipeline;
    *pipeline = (Pipeline){model, replicas};
    provide_flights(pipeline, 1);
    for (Stage stage = 0; stages.size > 1 && stage < STAGE_COUNT; stage++) {
        const Errand errand = {.stage = stage, .learns = true};
        for (int chunk = stages.index; recipe_has_stage(recipe, stage) &&
                                       errand_goes_back(&errand) && chunk < layout->chunks.count;
             chunk += stages.size)
            pipeline->chunk_bytes[chunk] = max_i64(pipeline->chunk_bytes[chunk],
                                                   measure_chunk(pipeline, chunk, &errand, batch));
    }
    const int64_t micro_batches =
        recipe->train.global_batch / recipe->train.micro_batch / layout->data.size;
    if (recipe_has_stage(recipe, STAGE_INDEXER_WARMUP))
        pipeline->tables[false] = make_table(pipeline, micro_batches, false);
    pipeline->tables[true] = make_table(pipeline, micro_batches, true);
    provide_flights(pipeline, pipeline->tables[true].flights);
}

void pipeline_free(Pipeline *pipeline) {
    timetable_free(&pipeline->tables[0]);
    timetable_free(&pipeline->tables[1]);
    free(pipeline->flights);
    free(pipeline->records);
    free(pipeline->posts);
    *pipeline = (Pipeline){0};
}
