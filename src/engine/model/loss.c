#include "engine/model/loss.h"

#include "engine/model/linear.h"

static void send_logits(const Pass *gathered, const Param *head, LogitSink sink, Tensor logits,
                        int64_t first) {
    const int64_t run = causal_mask_run_len(&gathered->local.causal_mask);
    for (int64_t row = 0, count; sink.receive && row < logits.rows; row += count) {
        count = min_i64(run - (first + row) % run, logits.rows - row);
        sink.receive(sink.context, tensor_rows(logits, row, count),
                     global_token(gathered, first + row), head->part_rows[0].first);
    }
}

// Vocabulary-parallel cross-entropy: each tensor-parallel rank has a shard of the logits, and the
// ranks all-gather three softmax statistics per token.
static void cross_entropy(const Pass *pass, const Param *head, const CrossEntropyArgs *a) {
    if (!is_split(&pass->tensor)) {
        op_cross_entropy(pass->device, a);
        return;
    }
    const ArenaMark mark = scratch_mark(pass->device);
    const ShardedSoftmaxArgs part = {
        scratch_tensor(pass->device, "softmax totals", DTYPE_F32, a->logits.rows, SHARD_STATISTICS),
        a->logits, a->targets, head->part_rows[0].first};
    op_sharded_softmax(pass->device, &part);
    const Tensor all = all_gather_rows(pass->device, pass->tensor.comm, pass->tensor.group,
                                       "softmax totals", part.totals);
    op_sharded_cross_entropy(
        pass->device, &(ShardedCrossEntropyArgs){a->losses, a->dlogits, all, part, a->scale});
    device_release(pass->device, mark);
}

static void run_chunks(const Pass *gathered, Param *head, const HeadLoss *loss) {
    Device *device = gathered->device;
    const ArenaMark mark = scratch_mark(device);
    const bool backward = tensor_present(loss->dx);
    // Chunk sizes are nearly equal, and are multiples of MX_BLOCK so that no MXFP8 block is split.
    const int64_t blocks = ceil_div(gathered->tokens, MX_BLOCK),
                  chunks = ceil_div(blocks, loss->chunk / MX_BLOCK);
    const int64_t chunk = min_i64(ceil_div(blocks, chunks) * MX_BLOCK, gathered->tokens);
    const Tensor losses = scratch_tensor(device, "token losses", DTYPE_F32, gathered->tokens, 1);
    const Tensor all_logits = scratch_tensor(device, "logits", DTYPE_F32, chunk, head->rows);
    const Tensor all_dlogits =
        backward ? scratch_tensor(device, "logit gradients", gathered->dtype, chunk, head->rows)
                 : (Tensor){0};

    for (int64_t first = 0; first < gathered->tokens; first += chunk) {
        const int64_t count = min_i64(chunk, gathered->tokens - first);
        const Tensor x = tensor_rows(loss->x, first, count);
        const Tensor logits = tensor_rows(all_logits, 0, count),
                     dlogits = tensor_rows(all_dlogits, 0, count);
        linear_forward(gathered, head, logits, linear_input(x), (Tensor){0});
        send_logits(gathered, head, loss->sink, logits, first);
        cross_entropy(gathered, head,
                      &(CrossEntropyArgs){.losses = tensor_rows(losses, first, count),
                                          .dlogits = dlogits,
                                          .logits = logits,
                                          .targets = tensor_rows(loss->targets, first, count),
                                          .scale = loss->scale});
        if (backward)
            linear_backward(gathered, head, tensor_rows(loss->dx, first, count), dlogits,
                            linear_input(x), (Tensor){0});
    }
    if (gathered->tensor.group.index == 0) // all tensor-parallel ranks have the same losses
        op_reduce(device, &(ReduceArgs){.total = loss->total, .x = losses});
    device_release(device, mark);
}

void head_loss(const Pass *pass, Param *head, const HeadLoss *loss) {
    const ArenaMark mark = scratch_mark(pass->device);
    const Pass gathered = gathered_pass(pass);
    const bool scatters = is_split(&pass->tensor) && tensor_present(loss->dx);
    HeadLoss whole = *loss;
    whole.x = tokens_all_gather(&pass->tensor, "gathered head input", loss->x);
    if (scatters)
        whole.dx = scratch_like(pass->device, "partial gradients", whole.x);
    run_chunks(&gathered, head, &whole);
    if (scatters)
        tokens_reduce_scatter_into(&pass->tensor, loss->dx, whole.dx, (Tensor){0});
    device_release(pass->device, mark);
}
