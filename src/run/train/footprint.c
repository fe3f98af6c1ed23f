#include "run/train/footprint.h"

enum {
    PROCESS_BYTES = 8 << 20,
    MPI_BYTES = 12 << 20,
    THREAD_BYTES = 64 << 10,
    BATCH_BYTES_A_TOKEN = 28,
    SAVING_BYTES = 8 << 20,
    LISTED_TENSOR_BYTES = 4 << 10, // with its optimizer state
};

int64_t runtime_allowance(const Engine *engine) {
    const ParamTable *params = &engine->model.params;
    int64_t saving = SAVING_BYTES;
    for (size_t i = 0; i < params->count; i++) {
        const Param *param = params->items[i];
        if (param->own.count)
            saving += LISTED_TENSOR_BYTES *
                      ceil_div(param->experts.count * 2 * param->own.count, param->rows);
    }
    return PROCESS_BYTES + (engine->comm.size > 1) * MPI_BYTES +
           (int64_t)engine->device.backend.threads * THREAD_BYTES +
           engine->batch.sequences * engine->batch.seq_len * BATCH_BYTES_A_TOKEN +
           (recipe_of(engine->settings)->checkpoint.every ? saving : 0);
}

int64_t gpu_allowance(int ranks) {
    return (int64_t)(ranks > 1 ? 2048 : 512) << 20;
}

// There is nothing to do during a run's last save.
bool may_stage_saves(const Recipe *recipe) {
    return recipe->checkpoint.background != BACKGROUND_NEVER && recipe->checkpoint.every &&
           recipe->checkpoint.every < recipe_last_step(recipe);
}

int64_t staging_bytes(const Engine *engine) {
    SliceList slices = optimizer_state(&engine->optimizer);
    int64_t bytes = MEMORY_ALIGNMENT;
    for (size_t i = 0; i < slices.count; i++)
        bytes += tensor_room(slices.items[i].tensor);
    slices_free(&slices);
    return bytes;
}

// Unasked, the copy takes at most half of what is left: other programs' needs change.
int64_t staging_claim(const Recipe *recipe, int64_t bytes) {
    return recipe->checkpoint.background == BACKGROUND_AUTO ? 2 * bytes : bytes;
}
