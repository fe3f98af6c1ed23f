#include "engine/model/embedding.h"

void embedding_forward(const Pass *pass, const Param *table, Tensor out, Tensor ids) {
    const ArenaMark mark = scratch_mark(pass->device);
    const bool split = is_split(&pass->tensor);
    const Tensor rows =
        split ? scratch_tensor(pass->device, "partial embeddings", pass->dtype, ids.rows, out.cols)
              : out;
    op_embed(pass->device, &(EmbedArgs){rows, table->value, ids, table->part_rows[0].first});
    if (split)
        tokens_reduce_scatter_into(&pass->tensor, out, rows, (Tensor){0});
    device_release(pass->device, mark);
}

void embedding_backward(const Pass *pass, Param *table, Tensor dy, Tensor ids) {
    if (table->spec.frozen)
        return;
    const GradScope grad_scope = grad_scope_begin(table);
    op_embed_backward(
        pass->device,
        &(EmbedBackwardArgs){.grad = param_grad_to_add(pass->device, table),
                             .dy = tokens_all_gather(&pass->tensor, "gathered gradients", dy),
                             .ids = ids,
                             .skipped_id = pass->config->pad_token_id,
                             .first_id = table->part_rows[0].first});
    grad_scope_end(grad_scope); // also frees the scratch memory
}
