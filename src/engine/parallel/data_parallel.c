#include "engine/parallel/data_parallel.h"

#include <stdlib.h>

#include "engine/parallel/tied_embedding.h"

#define FOR_EACH_PARAM_OF(param, dp, block)                                                 \
    for (Param **at_ = (dp)->model->params.items + (dp)->model->block_starts[block],        \
               **end_ = (dp)->model->params.items + (dp)->model->block_starts[(block) + 1], \
               *param;                                                                      \
         at_ < end_ && (param = *at_); at_++)

static bool is_reduced(const Param *param) {
    return param->replicas.size > 1 && !param->spec.frozen;
}

// The shape of the buffer that receives this rank's gradient shard from each other replica.
static Tensor parts_shape(const Param *param) {
    return (Tensor){NULL, param->grad.dtype, (param->replicas.size - 1) * param->own.count,
                    param->cols.count};
}

// Returns the next piece of `buffer`, with the shape of `like`.
static Tensor suballocate(const DataParallel *dp, Tensor buffer, int64_t *used, Tensor like) {
    if (!like.rows)
        return (Tensor){0};
    const Tensor tensor = tensor_view_at(buffer, *used, like);
    *used += tensor_aligned_bytes(like);
    device_poison(dp->model->device, tensor);
    return tensor;
}

static Tensor allocate_buffer(Model *model, const char *name, int64_t bytes) {
    return bytes ? device_tensor(model->device, MEMORY_BUFFERS, name, DTYPE_U8, 1, bytes)
                 : (Tensor){0};
}

static int64_t gathered_bytes(const DataParallel *dp, int64_t block) {
    int64_t bytes = 0;
    FOR_EACH_PARAM_OF (param, dp, block)
        bytes += param->fsdp_sharded ? tensor_aligned_bytes(param->value) : 0;
    return bytes;
}

void data_parallel_create(DataParallel *dp, Model *model) {
    *dp = (DataParallel){model, allocate(model->params.count, sizeof(ParamComm)),
                         .reducing = NO_BLOCK, .resident = {NO_BLOCK, NO_BLOCK}};
    int64_t max_parts = 0, max_weights = 0, second_max_weights = 0, max_grads = 0;
    for (int64_t block = 0; block < block_count(&model->settings->model); block++) {
        const int64_t weights = gathered_bytes(dp, block);
        int64_t parts = 0, grads = 0;
        FOR_EACH_PARAM_OF (param, dp, block) {
            parts += is_reduced(param) ? tensor_aligned_bytes(parts_shape(param)) : 0;
            grads += param->fsdp_sharded ? tensor_aligned_bytes(param->grad) : 0;
        }
        max_parts = max_i64(max_parts, parts);
        second_max_weights = max_i64(second_max_weights, min_i64(max_weights, weights));
        max_weights = max_i64(max_weights, weights);
        max_grads = max_i64(max_grads, grads);
    }
    dp->received = allocate_buffer(model, "received gradients", max_parts);
    dp->gathered = allocate_buffer(model, "gathered weights", max_weights + second_max_weights);
    for (int i = 0; i < 2; i++)
        dp->grad_buffers[i] = allocate_buffer(model, "a block's gradients", max_grads);
}

void data_parallel_free(DataParallel *dp) {
    free(dp->comms);
    *dp = (DataParallel){0};
}

// Returns the rows of `all` that are in `replica`'s shard.
static Tensor shard_of(const Param *param, Tensor all, int replica) {
    const Range rows = param_shard_rows(param, replica);
    return tensor_rows(all, rows.first, rows.count);
}

static void start_all_gather(DataParallel *dp, const Param *param) {
    Exchange *exchange = &dp->comms[param->index].weights;
    const ProcessGroup group = param->replicas;
    const Tensor own = shard_of(param, param->value, group.index);
    if (param->fsdp_sharded && own.rows)
        device_copy(dp->model->device, own, param->shard_value);
    if (dp->model->comm->memory_only)
        return;
    *exchange = exchange_open(dp->model->comm, CHANNEL_WEIGHTS, group);
    for (int replica = 0; replica < group.size; replica++) {
        if (replica != group.index)
            send_and_receive(dp->model->device, exchange, replica,
                             shard_of(param, param->value, replica), own);
    }
    exchange_start(exchange);
}

static void await_weights(DataParallel *dp, int64_t block) {
    FOR_EACH_PARAM_OF (param, dp, block)
        await(dp->model->device, &dp->comms[param->index].weights);
}

void data_parallel_all_gather_weights(DataParallel *dp, bool all) {
    const int64_t blocks = block_count(&dp->model->settings->model);
    tied_embedding_send_weights(dp->model, all);
    for (int64_t block = 0; block < blocks; block++) {
        FOR_EACH_PARAM_OF (param, dp, block) {
            if (param->replicas.size > 1 && !param->fsdp_sharded && (all || param->grad_started))
                start_all_gather(dp, param);
        }
        if (block > 0)
            await_weights(dp, block - 1);
    }
    await_weights(dp, blocks - 1);
}

bool data_parallel_gathers(const DataParallel *dp, int64_t block) {
    return gathered_bytes(dp, block) > 0;
}

// Drops the all-gathered weights that one end of dp->gathered holds.
static void evict(DataParallel *dp, int buffer) {
    if (dp->resident[buffer] == NO_BLOCK)
        return;
    FOR_EACH_PARAM_OF (param, dp, dp->resident[buffer]) {
        if (param->fsdp_sharded)
            param->value.data = NULL;
    }
    dp->resident[buffer] = NO_BLOCK;
}

// Starts FSDP's all-gather of the block's weights, unless it has started already. Returns which end
// of dp->gathered receives them: 0 or 1.
static int fetch(DataParallel *dp, int64_t block) {
    const int buffer = !dp->weights_in_use;
    if (dp->resident[0] == block || dp->resident[1] == block)
        return dp->resident[1] == block;
    evict(dp, buffer);
    dp->resident[buffer] = block;
    int64_t used = buffer ? tensor_bytes(dp->gathered) - gathered_bytes(dp, block) : 0;
    FOR_EACH_PARAM_OF (param, dp, block) {
        if (param->fsdp_sharded) {
            param->value = suballocate(dp, dp->gathered, &used, param->value);
            start_all_gather(dp, param);
        }
    }
    return buffer;
}

static bool gets_gradient_in(const Param *param, const BlockPass *call) {
    return is_reduced(param) && param->spec.group == call->group;
}

void data_parallel_before_block(DataParallel *dp, const BlockPass *call) {
    if (data_parallel_gathers(dp, call->block))
        dp->weights_in_use = fetch(dp, call->block);
    if (call->next != NO_BLOCK)
        fetch(dp, call->next);
    await_weights(dp, call->block);
    int64_t used = 0;
    FOR_EACH_PARAM_OF (param, dp, call->block) {
        if (param->fsdp_sharded && gets_gradient_in(param, call)) {
            param->grad = suballocate(dp, dp->grad_buffers[dp->free_grads], &used, param->grad);
            param->grad_started = false;
        }
    }
}

// Sends each shard of the local gradient to the replica that owns it. finish_reduce_scatter() then
// adds the received terms in rank order, so the sum is deterministic.
static void start_reduce_scatter(DataParallel *dp, Param *param, int64_t *received_used) {
    ParamComm *comm = &dp->comms[param->index];
    const ProcessGroup group = param->replicas;
    comm->sent = param->grad;
    comm->parts = suballocate(dp, dp->received, received_used, parts_shape(param));
    // Under FSDP, a tied LM head and the embedding add to the same gradient shard.
    Param *holder = param_shard_holder(param);
    comm->accumulates = param->fsdp_sharded && holder->shard_grad_started;
    holder->shard_grad_started = true;
    if (dp->model->comm->memory_only)
        return;
    comm->gradients = exchange_open(dp->model->comm, CHANNEL_GRADIENTS, group);
    for (int replica = 0, part = 0; replica < group.size; replica++) {
        if (replica != group.index)
            send_and_receive(dp->model->device, &comm->gradients, replica,
                             tensor_rows(comm->parts, part++ * param->own.count, param->own.count),
                             shard_of(param, comm->sent, replica));
    }
    exchange_start(&comm->gradients);
}

static void finish_reduce_scatter(DataParallel *dp) {
    Device *device = dp->model->device;
    if (dp->reducing == NO_BLOCK)
        return;
    FOR_EACH_PARAM_OF (param, dp, dp->reducing) {
        ParamComm *comm = &dp->comms[param->index];
        await(device, &comm->gradients);
        if (tensor_present(comm->parts)) {
            const Tensor ours = shard_of(param, comm->sent, param->replicas.index),
                         total = param_shard_grad(param);
            op_add_parts(device,
                         &(AddPartsArgs){comm->accumulates ? ours : total, comm->parts, ours});
            if (comm->accumulates)
                op_add_parts(device, &(AddPartsArgs){total, ours, total});
        }
        comm->parts = (Tensor){0};
    }
    dp->reducing = NO_BLOCK;
}

static bool needs_reduce_scatter(const Param *param, const BlockPass *call) {
    return gets_gradient_in(param, call) && param->grad_started &&
           (param->fsdp_sharded || call->last);
}

void data_parallel_after_block(DataParallel *dp, const BlockPass *call) {
    bool any = false;
    FOR_EACH_PARAM_OF (param, dp, call->block)
        any |= needs_reduce_scatter(param, call);
    if (any) {
        finish_reduce_scatter(dp);
        dp->reducing = call->block;
        dp->free_grads = !dp->free_grads;
    }
    int64_t received_used = 0;
    FOR_EACH_PARAM_OF (param, dp, call->block) {
        if (needs_reduce_scatter(param, call))
            start_reduce_scatter(dp, param, &received_used);
        if (param->fsdp_sharded) {
            param->grad.data = NULL;
            param->grad_started = param->shard_grad_started;
        }
    }
}

void data_parallel_finish_grad_sync(DataParallel *dp) {
    finish_reduce_scatter(dp);
    evict(dp, 0);
    evict(dp, 1);
}
