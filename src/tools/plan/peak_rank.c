#include "tools/plan/peak_rank.h"

#include <stdlib.h>

// For each rank of the stage: what lasts, and the most room that a block's gradients arrive in.
typedef struct {
    double kept, arriving, most_arriving;
} Share;

static void add_param(const Engine *engine, const Param *param, Share *shares) {
    const Group replicas = param->replicas;
    const int64_t grad = param->spec.frozen ? 0 : dtype_size(param->grad.dtype);
    const int64_t kept = optimizer_bytes_each(&engine->optimizer, param) +
                         (param->fsdp_sharded ? dtype_size(param->value.dtype) + grad : 0);
    for (int replica = 0; replica < replicas.size; replica++) {
        const double elements = (double)(param_share(param, replica).count * param->cols.count);
        for (int i = replica * replicas.stride; i < (replica + 1) * replicas.stride; i++) {
            shares[i].kept += elements * (double)kept;
            shares[i].arriving += elements * (double)(grad * (replicas.size - 1));
        }
    }
}

int likely_peak_rank(const Engine *engine) {
    const Model *model = &engine->model;
    const Group stage = engine->layout.stage;
    Share *shares = allocate((size_t)stage.size, sizeof *shares);
    for (int64_t block = 0; block < block_count(&engine->settings->model); block++) {
        for (size_t i = model->block_starts[block]; i < model->block_starts[block + 1]; i++) {
            if (model->params.items[i]->replicas.size > 1)
                add_param(engine, model->params.items[i], shares);
        }
        for (Share *s = shares; s < shares + stage.size; s++)
            *s = (Share){s->kept, 0,
                         s->arriving > s->most_arriving ? s->arriving : s->most_arriving};
    }
    int best = stage.size - 1; // ties go to the last, which has any odd row of the vocabulary
    for (int i = best; i >= 0; i--) {
        if (shares[i].kept + shares[i].most_arriving >
            shares[best].kept + shares[best].most_arriving)
            best = i;
    }
    free(shares);
    return group_rank(stage, best);
}
