#include "train/start.h"

static void note_batch(const Recipe *recipe, bool trains, const Notes *notes) {
    if (trains && recipe->optimizer.state == STATE_LEAN &&
        recipe->train.micro_batch != recipe->train.global_batch)
        note(notes,
             "optimizer.state=lean keeps whole gradients, since a step has several micro-batches; "
             "with train.global_batch equal to train.micro_batch it needs none");
    const ModelConfig *model = &recipe->model;
    if (recipe->train.seq_len > model->max_position_embeddings)
        note(notes, "train.seq_len (%lld) is beyond model.max_position_embeddings (%lld)",
             (long long)recipe->train.seq_len, (long long)model->max_position_embeddings);
}

bool plan_engine(Engine *engine, Recipe *recipe, bool trains, const Notes *notes, Error *error) {
    Backend backend;
    if (!recipe_resolve_batch(recipe, error) || !backend_choose(&backend, &recipe->train, error))
        return false;
    note_batch(recipe, trains, notes);
    engine_plan(engine, recipe, backend, trains);
    return true;
}

bool start_engine(Engine *engine, const Notes *notes, Error *error) {
    const Recipe *recipe = engine->recipe;
    if (!engine_allocate(engine, error))
        return false;
    if (!recipe->model_weights)
        return engine_start_weights(engine, NULL, error);
    Pretrained pretrained;
    const bool ok = pretrained_open(&pretrained, recipe->model_weights, &engine->model.params,
                                    engine->model.layer_count, notes, error) &&
                    engine_start_weights(engine, &pretrained, error);
    pretrained_close(&pretrained);
    return ok;
}
