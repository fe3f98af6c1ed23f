// Token ids to rows of the embedding table.
#pragma once

#include "model/params.h"
#include "model/pass.h"

// The result is saved.
static inline Tensor embedding_forward(const Pass *pass, const Param *table, Tensor ids) {
    const Tensor out = saved_residual(pass, "embedded tokens");
    op_embed(pass->device, &(EmbedArgs){.out = out, .table = table->value, .ids = ids});
    return out;
}

static inline void embedding_backward(const Pass *pass, Param *table, Tensor dy, Tensor ids) {
    const GradHold hold = grad_hold(table);
    op_embed_backward(pass->device,
                      &(EmbedBackwardArgs){.grad = param_grad_to_add(pass->device, table),
                                           .dy = dy,
                                           .ids = ids,
                                           .skipped_id = pass->config->pad_token_id});
    grad_release(hold);
}
