#include "run/hf/inventory.h"

#include <stdlib.h>

#include "engine/backend/ref/ref.h"
#include "engine/model/flops.h"
#include "engine/model/model.h"
#include "run/checkpoint/distributed_checkpoint.h"

static TensorRole role_of(const Param *param, const char *name) {
    if (strstr(name, ".lora_"))
        return ROLE_ADAPTER;
    if (strstr(name, ".e_score_correction_bias"))
        return ROLE_ROUTER_BIAS;
    if (param_stays_fp32(param))
        return ROLE_SMALL;
    return param->spec.is_embedding_or_head || strstr(name, ".eh_proj.") ||
                   strstr(name, ".weights_proj.")
               ? ROLE_UNQUANTIZED
               : ROLE_PROJECTION;
}

// To list the tensors, this builds the model for one rank and the smallest batch, on a dry-run
// device that allocates no memory.
Inventory inventory_of(const Recipe *recipe, bool with_mtp) {
    Recipe alone = *recipe;
    alone.precision = PRECISION_BF16;
    alone.parallel = (ParallelSettings){.tp = 1, .pp = 1, .ep = 1, .cp = 1};
    alone.train.global_batch = alone.train.micro_batch = alone.train.seq_len = 1;
    alone.mtp.depth = with_mtp ? recipe->model.num_nextn_predict_layers : 0;
    Layout layout;
    Error error;
    REQUIRE(layout_create(&layout, &alone.engine, 0, 1, 1, &error));
    layout.chunks = chunks_by_flops(&alone.engine, 1);
    Device device = device_dry(ref_backend());
    Model model;
    model_create(&model, &device, &(Comm){.size = 1}, &layout, &alone.engine, (GradReadyHook){0});

    Inventory inventory = {0};
    for (size_t i = 0; i < model.params.count; i++) {
        const Param *param = model.params.items[i];
        for (int64_t j = 0; j < param_slice_count(param); j++) {
            const Slice slice = param_slice(param, j, (Tensor){0}, "");
            inventory.items = grow(inventory.items, inventory.count, sizeof *inventory.items);
            TensorSpec *item = &inventory.items[inventory.count++];
            *item = (TensorSpec){.shape = slice_global_shape(&slice),
                                 .role = role_of(param, slice.name)};
            memcpy(item->name, slice.name, sizeof item->name);
        }
    }
    model_free(&model);
    device_close(&device);
    return inventory;
}
