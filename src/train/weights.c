#include "train/weights.h"

#include "checkpoint/transfer.h"

Tensor weights_take_staging(Engine *engine) {
    int64_t elements = 1;
    for (size_t i = 0; i < engine->model.params.count; i++) {
        const Param *param = engine->model.params.items[i];
        const int64_t cols = param->cols.count;
        elements = max_i64(elements, min_i64(param->own.count, transfer_rows(cols)) * cols);
    }
    return scratch_tensor(&engine->device, "initial weights", DTYPE_F32, 1, elements);
}

static bool start_slice(Engine *engine, Pretrained *pretrained, const Param *param,
                        const Slice *slice, Tensor staging, Error *error) {
    const Recipe *recipe = engine->recipe;
    const int64_t cols = param->cols.count, step = transfer_rows(cols);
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

bool weights_start(Engine *engine, Pretrained *pretrained, Error *error) {
    const ArenaMark mark = scratch_mark(&engine->device);
    const Tensor staging = weights_take_staging(engine);
    bool ok = true;
    for (size_t i = 0; ok && i < engine->model.params.count; i++) {
        const Param *param = engine->model.params.items[i];
        for (int64_t j = 0; ok && j < param_slice_count(param); j++) {
            const Slice slice = param_slice(param, j, param_own_value(param), "");
            ok = start_slice(engine, pretrained, param, &slice, staging, error);
        }
    }
    device_release(&engine->device, mark);
    return ok;
}
