#include "engine/parallel/data_parallel.h"

#include <stdlib.h>

#define FOR_EACH_PARAM_OF(param, replicas, block)                                                  \
    for (Param **at_ = (replicas)->model->params.items + (replicas)->model->block_starts[block],   \
               **end_ =                                                                            \
                   (replicas)->model->params.items + (replicas)->model->block_starts[(block) + 1], \
               *param;                                                                             \
         at_ < end_ && (param = *at_); at_++)

static bool is_reduced(const Param *param) {
    return param->replicas.size > 1 && !param->spec.frozen;
}

static Tensor parts_shape(const Param *param) {
    return (Tensor){NULL, param->grad.dtype, (param->replicas.size - 1) * param->own.count,
                    param->cols.count};
}

// The next part of `buffer`.
static Tensor carve(const DataParallel *r, Tensor buffer, int64_t *used, Tensor like) {
    if (!like.rows)
        return (Tensor){0};
    const Tensor tensor = tensor_carve(buffer, *used, like);
    *used += tensor_room(like);
    device_renew(r->model->device, tensor);
    return tensor;
}

static Tensor take_buffer(Model *model, const char *name, int64_t bytes) {
    return bytes ? device_tensor(model->device, MEMORY_BUFFERS, name, DTYPE_U8, 1, bytes)
                 : (Tensor){0};
}

static int64_t gathered_bytes(const DataParallel *r, int64_t block) {
    int64_t bytes = 0;
    FOR_EACH_PARAM_OF (param, r, block)
        bytes += param->fsdp_sharded ? tensor_room(param->value) : 0;
    return bytes;
}

void data_parallel_create(DataParallel *r, Model *model) {
    *r = (DataParallel){model, allocate(model->params.count, sizeof(Transit)), .reducing = NO_BLOCK,
                        .resident = {NO_BLOCK, NO_BLOCK}};
    int64_t most_parts = 0, most_weights = 0, next_most_weights = 0, most_grads = 0;
    for (int64_t block = 0; block < block_count(&model->settings->model); block++) {
        const int64_t weights = gathered_bytes(r, block);
        int64_t parts = 0, grads = 0;
        FOR_EACH_PARAM_OF (param, r, block) {
            parts += is_reduced(param) ? tensor_room(parts_shape(param)) : 0;
            grads += param->fsdp_sharded ? tensor_room(param->grad) : 0;
        }
        most_parts = max_i64(most_parts, parts);
        next_most_weights = max_i64(next_most_weights, min_i64(most_weights, weights));
        most_weights = max_i64(most_weights, weights);
        most_grads = max_i64(most_grads, grads);
    }
    r->inbox = take_buffer(model, "received gradients", most_parts);
    r->gathered = take_buffer(model, "gathered weights", most_weights + next_most_weights);
    for (int i = 0; i < 2; i++)
        r->grad_buffers[i] = take_buffer(model, "a block's gradients", most_grads);
}

void data_parallel_free(DataParallel *replicas) {
    free(replicas->transits);
    *replicas = (DataParallel){0};
}

static Tensor share_in(const Param *param, Tensor all, int replica) {
    const Range rows = param_share(param, replica);
    return tensor_rows(all, rows.first, rows.count);
}

static void start_gather(DataParallel *r, const Param *param) {
    Exchange *exchange = &r->transits[param->index].weights;
    const Group group = param->replicas;
    const Tensor own = share_in(param, param->value, group.index);
    if (param->fsdp_sharded && own.rows)
        device_copy(r->model->device, own, param->own_value);
    if (r->model->comm->uncounted)
        return;
    *exchange = exchange_open(r->model->comm, CHANNEL_WEIGHTS, group);
    for (int replica = 0; replica < group.size; replica++) {
        if (replica != group.index)
            send_and_receive(r->model->device, exchange, replica,
                             share_in(param, param->value, replica), own);
    }
    exchange_start(exchange);
}

static void await_weights(DataParallel *r, int64_t block) {
    FOR_EACH_PARAM_OF (param, r, block)
        await(r->model->device, &r->transits[param->index].weights);
}

void data_parallel_all_gather_weights(DataParallel *r, bool all) {
    const int64_t blocks = block_count(&r->model->settings->model);
    for (int64_t block = 0; block < blocks; block++) {
        FOR_EACH_PARAM_OF (param, r, block) {
            if (param->replicas.size > 1 && !param->fsdp_sharded && (all || param->grad_started))
                start_gather(r, param);
        }
        if (block > 0)
            await_weights(r, block - 1);
    }
    await_weights(r, blocks - 1);
}

bool data_parallel_gathers(const DataParallel *r, int64_t block) {
    FOR_EACH_PARAM_OF (param, r, block) {
        if (param->fsdp_sharded)
            return true;
    }
    return false;
}

static void evict(DataParallel *r, int buffer) {
    if (r->resident[buffer] == NO_BLOCK)
        return;
    FOR_EACH_PARAM_OF (param, r, r->resident[buffer]) {
        if (param->fsdp_sharded)
            param->value.data = NULL;
    }
    r->resident[buffer] = NO_BLOCK;
}

// Returns the end that its weights are in, or are on their way to.
static int fetch(DataParallel *r, int64_t block) {
    const int buffer = !r->weights_in_use;
    if (r->resident[0] == block || r->resident[1] == block)
        return r->resident[1] == block;
    evict(r, buffer);
    r->resident[buffer] = block;
    int64_t used = buffer ? tensor_bytes(r->gathered) - gathered_bytes(r, block) : 0;
    FOR_EACH_PARAM_OF (param, r, block) {
        if (param->fsdp_sharded) {
            param->value = carve(r, r->gathered, &used, param->value);
            start_gather(r, param);
        }
    }
    return buffer;
}

static bool learns_in(const Param *param, const Visit *visit) {
    return is_reduced(param) && param->spec.group == visit->learner;
}

void data_parallel_before_block(DataParallel *r, const Visit *visit) {
    if (data_parallel_gathers(r, visit->block))
        r->weights_in_use = fetch(r, visit->block);
    if (visit->next != NO_BLOCK)
        fetch(r, visit->next);
    await_weights(r, visit->block);
    int64_t used = 0;
    FOR_EACH_PARAM_OF (param, r, visit->block) {
        if (param->fsdp_sharded && learns_in(param, visit)) {
            param->grad = carve(r, r->grad_buffers[r->free_grads], &used, param->grad);
            param->grad_started = false;
        }
    }
}

static void start_reduction(DataParallel *r, Param *param, int64_t *inbox_used) {
    Transit *t = &r->transits[param->index];
    const Group group = param->replicas;
    t->sent = param->grad;
    t->parts = carve(r, r->inbox, inbox_used, parts_shape(param));
    t->accumulates = param->fsdp_sharded && param->own_grad_started;
    param->own_grad_started = true;
    if (r->model->comm->uncounted)
        return;
    t->gradients = exchange_open(r->model->comm, CHANNEL_GRADIENTS, group);
    for (int replica = 0, part = 0; replica < group.size; replica++) {
        if (replica != group.index)
            send_and_receive(r->model->device, &t->gradients, replica,
                             tensor_rows(t->parts, part++ * param->own.count, param->own.count),
                             share_in(param, t->sent, replica));
    }
    exchange_start(&t->gradients);
}

static void finish_reduction(DataParallel *r) {
    Device *device = r->model->device;
    if (r->reducing == NO_BLOCK)
        return;
    FOR_EACH_PARAM_OF (param, r, r->reducing) {
        Transit *t = &r->transits[param->index];
        await(device, &t->gradients);
        if (tensor_present(t->parts)) {
            const Tensor ours = share_in(param, t->sent, param->replicas.index),
                         total = param_own_grad(param);
            op_add_parts(device, &(AddPartsArgs){t->accumulates ? ours : total, t->parts, ours});
            if (t->accumulates)
                op_add_parts(device, &(AddPartsArgs){total, ours, total});
        }
        t->parts = (Tensor){0};
    }
    r->reducing = NO_BLOCK;
}

static bool is_due(const Param *param, const Visit *visit) {
    return learns_in(param, visit) && param->grad_started && (param->fsdp_sharded || visit->last);
}

void data_parallel_after_block(DataParallel *r, const Visit *visit) {
    bool any = false;
    FOR_EACH_PARAM_OF (param, r, visit->block)
        any |= is_due(param, visit);
    if (any) {
        finish_reduction(r);
        r->reducing = visit->block;
        r->free_grads = !r->free_grads;
    }
    int64_t inbox_used = 0;
    FOR_EACH_PARAM_OF (param, r, visit->block) {
        if (is_due(param, visit))
            start_reduction(r, param, &inbox_used);
        if (param->fsdp_sharded) {
            param->grad.data = NULL;
            param->grad_started = param->own_grad_started;
        }
    }
}

void data_parallel_finish_grad_sync(DataParallel *r) {
    finish_reduction(r);
    evict(r, 0);
    evict(r, 1);
}
