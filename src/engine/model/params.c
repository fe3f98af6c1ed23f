#include "engine/model/params.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/util.h"

Scope scope_within(Scope outer, const char *name) {
    Scope inner = {
        .table = outer.table, .mxfp8 = outer.mxfp8, .on_other_stage = outer.on_other_stage};
    const int length = snprintf(inner.prefix, sizeof inner.prefix, "%s%s.", outer.prefix, name);
    REQUIRE(length < (int)sizeof inner.prefix);
    return inner;
}

static bool is_vector(const ParamSpec *spec) {
    return spec->parts[0].rows == 0;
}

bool param_stays_fp32(const Param *param) {
    return param->spec.fp32 || is_vector(&param->spec);
}

// Returns whether the optimizer updates this parameter inside the backward pass, so that its
// gradient can be freed early. A tied embedding is excluded. The LM head writes its gradient at the
// start of the backward pass and the lookup adds to it at the end, so it cannot be freed early.
static bool is_updated_in_backward(const Param *param) {
    return param->table->grad_ready.run && !param->spec.frozen && !param_stays_fp32(param) &&
           !param->spec.tied;
}

// A vector counts as one row.
static int64_t rows_of_part(const ParamSpec *spec, int part) {
    return spec->parts[part].name ? max_i64(spec->parts[part].rows, 1) : 0;
}

static Range part_of(int64_t total, bool divided, ProcessGroup group) {
    return divided ? split_range(total, group.size, group.index) : (Range){0, total};
}

static void set_local_part(Param *param, bool on_other_stage) {
    static const ProcessGroup ALONE = {.stride = 1, .size = 1};
    const Layout *layout = param->table->layout;
    const ParamSpec *spec = &param->spec;
    const ShardAxis axis = spec->shard;
    const ProcessGroup tensor = layout->tensor;
    param->experts = part_of(max_i64(spec->experts, 1), axis == SHARD_EXPERTS, layout->experts);
    for (int part = 0; part < 2; part++)
        param->part_rows[part] = part_of(rows_of_part(spec, part), axis == SHARD_ROWS, tensor);
    param->cols = part_of(spec->cols, axis == SHARD_COLS, tensor);
    param->rows = on_other_stage ? 0
                                 : param->experts.count *
                                       (param->part_rows[0].count + param->part_rows[1].count);
    param->replicas = on_other_stage          ? ALONE
                      : axis == SHARD_NONE    ? layout->stage
                      : axis == SHARD_EXPERTS ? layout->expert_replicas
                                              : layout->tensor_replicas;
    param->own = param_shard_rows(param, param->replicas.index);
}

// Which replica gets which shard rotates with the parameter's index, because otherwise one rank
// would own every one-row vector. A tied LM head uses the embedding's index, so that the two have
// the same shards.
Range param_shard_rows(const Param *param, int replica) {
    const int64_t size = param->replicas.size;
    const size_t index = (param->spec.tied_to ? param->spec.tied_to : param)->index;
    return split_range(param->rows, size, (replica + (int64_t)index) % size);
}

Param *param_shard_holder(Param *param) {
    Param *embedding = param->spec.tied_to;
    return embedding && embedding->rows && param->rows ? embedding : param;
}

// Allocates `rows` rows of the parameter's width. The result is absent if `rows` is 0.
static Tensor rows_of_param(const Param *param, MemoryKind kind, Dtype dtype, int64_t rows) {
    return rows ? device_tensor(param->table->device, kind, param->spec.parts[0].name, dtype, rows,
                                param->cols.count)
                : (Tensor){0};
}

static void allocate_part(Param *param) {
    const ParamTable *table = param->table;
    const bool small = param_stays_fp32(param),
               has_grad = !param->spec.frozen && !is_updated_in_backward(param);
    const Dtype dtype = small ? DTYPE_F32 : table->dtype,
                grad_dtype = small ? DTYPE_F32 : table->grad_dtype;
    param->fsdp_sharded = table->fsdp && param->replicas.size > 1 && !small;
    const int64_t rows = param->fsdp_sharded ? param->own.count : param->rows;
    const Param *holder = param_shard_holder(param);
    Tensor value = holder->shard_value, grad = holder->shard_grad;
    if (holder == param) {
        value = rows_of_param(param, MEMORY_WEIGHTS, dtype, rows);
        grad = rows_of_param(param, MEMORY_GRADIENTS, grad_dtype, has_grad ? rows : 0);
    }
    if (param->fsdp_sharded) {
        param->shard_value = value;
        param->shard_grad = grad;
        param->value = (Tensor){NULL, dtype, param->rows, param->cols.count};
        param->grad = (Tensor){NULL, grad_dtype, has_grad ? param->rows : 0, param->cols.count};
    } else {
        param->value = value;
        param->grad = grad;
    }
}

Param *param_add(Scope scope, ParamSpec spec) {
    ParamTable *table = scope.table;
    Param *param = allocate(1, sizeof *param);
    spec.frozen |=
        !table->trains || (table->lora && !spec.lora_matrix &&
                           !(spec.is_embedding_or_head && table->lora->train_embeddings));
    *param = (Param){.table = table, .spec = spec, .index = table->count};
    memcpy(param->prefix, scope.prefix, sizeof param->prefix);
    table->items = grow(table->items, table->count, sizeof(Param *));
    table->items[table->count++] = param;

    set_local_part(param, scope.on_other_stage);
    allocate_part(param);
    param->mxfp8 = scope.mxfp8 && !param_stays_fp32(param);
    if (param->mxfp8)
        param->numerics = device_tensor(table->device, MEMORY_BUFFERS, "numerics", DTYPE_F64,
                                        OPERANDS, MX_STATISTICS);
    return param;
}

void params_free(ParamTable *table) {
    for (size_t i = 0; i < table->count; i++)
        free(table->items[i]);
    free(table->items);
    *table = (ParamTable){0};
}

bool param_decays(const Param *param) {
    return !is_vector(&param->spec);
}

Tensor param_shard_value(const Param *param) {
    return param->fsdp_sharded ? param->shard_value
                               : tensor_rows(param->value, param->own.first, param->own.count);
}

Tensor param_shard_grad(const Param *param) {
    return param->fsdp_sharded ? param->shard_grad
                               : tensor_rows(param->grad, param->own.first, param->own.count);
}

int64_t param_global_elements(const Param *param) {
    const ParamSpec *spec = &param->spec;
    if (spec->tied_to)
        return 0;
    return max_i64(spec->experts, 1) * (rows_of_part(spec, 0) + rows_of_part(spec, 1)) * spec->cols;
}

void params_start_step(ParamTable *table) {
    for (size_t i = 0; i < table->count; i++) {
        table->items[i]->grad_started = table->items[i]->shard_grad_started = false;
        if (tensor_present(table->items[i]->numerics))
            device_zero(table->device, table->items[i]->numerics);
    }
}

bool param_grad_accumulates(Param *param) {
    const bool started = param->grad_started;
    param->grad_started = true;
    return started;
}

Tensor param_grad_to_add(Device *device, Param *param) {
    if (!param_grad_accumulates(param))
        device_zero(device, param->grad);
    return param->grad;
}

GradScope grad_scope_begin(Param *param) {
    return grad_scope_begin_range(param->table, param->index,
                                  param->index + 1 + 2 * (size_t)param->adapter_count,
                                  param->spec.group);
}

GradScope grad_scope_begin_range(ParamTable *table, size_t first, size_t end, ParamGroup group) {
    const GradScope grad_scope = {table, first, end, group, scratch_mark(table->device)};
    for (size_t i = first; i < end; i++) {
        Param *param = table->items[i];
        if (is_updated_in_backward(param) && param->spec.group == group &&
            param->scope_depth++ == 0) {
            // If this step had already written the gradient, an earlier scope would have updated
            // the weight with only part of it.
            REQUIRE(!param->grad_started);
            param->grad = scratch_tensor(table->device, "streamed gradient", table->grad_dtype,
                                         param->value.rows, param->value.cols);
        }
    }
    return grad_scope;
}

void grad_scope_end(GradScope grad_scope) {
    for (size_t i = grad_scope.first; i < grad_scope.end; i++) {
        Param *param = grad_scope.table->items[i];
        if (is_updated_in_backward(param) && param->spec.group == grad_scope.group &&
            --param->scope_depth == 0) {
            if (param->grad_started)
                grad_scope.table->grad_ready.run(grad_scope.table->grad_ready.context, param);
            param->grad = (Tensor){0};
        }
    }
    device_release(grad_scope.table->device, grad_scope.mark);
}
