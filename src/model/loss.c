#include "model/loss.h"

#include "model/linear.h"

void head_loss(const Pass *pass, Param *head, const HeadLoss *loss) {
    Device *device = pass->device;
    const ArenaMark mark = scratch_mark(device);
    const bool backward = tensor_present(loss->dx);
    const int64_t vocabulary = head->value.rows;
    // Chunks are nearly equal, and whole MXFP8 blocks, so that they do not cut those along the
    // tokens.
    const int64_t blocks = ceil_div(pass->tokens, MX_BLOCK),
                  chunks = ceil_div(blocks, loss->chunk / MX_BLOCK);
    const int64_t chunk = min_i64(ceil_div(blocks, chunks) * MX_BLOCK, pass->tokens);
    const Tensor losses = scratch_tensor(device, "token losses", DTYPE_F32, pass->tokens, 1);
    const Tensor all_logits = scratch_tensor(device, "logits", DTYPE_F32, chunk, vocabulary);
    const Tensor all_dlogits =
        backward ? scratch_tensor(device, "logit gradients", pass->dtype, chunk, vocabulary)
                 : (Tensor){0};

    for (int64_t first = 0; first < pass->tokens; first += chunk) {
        const int64_t count = min_i64(chunk, pass->tokens - first);
        const Tensor x = tensor_rows(loss->x, first, count);
        const Tensor logits = tensor_rows(all_logits, 0, count),
                     dlogits = tensor_rows(all_dlogits, 0, count);
        linear_forward(pass, head, logits, plain(x), (Tensor){0});
        if (loss->sink.receive)
            loss->sink.receive(loss->sink.context, logits, pass->first_token + first);
        op_cross_entropy(device,
                         &(CrossEntropyArgs){.losses = tensor_rows(losses, first, count),
                                             .dlogits = dlogits,
                                             .logits = logits,
                                             .targets = tensor_rows(loss->targets, first, count),
                                             .scale = loss->scale});
        if (backward)
            linear_backward(pass, head, tensor_rows(loss->dx, first, count), dlogits, plain(x),
                            (Tensor){0});
    }
    op_reduce(device, &(ReduceArgs){.total = loss->total, .x = losses});
    device_release(device, mark);
}
