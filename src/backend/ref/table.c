#include "backend/ref/internal.h"

static const OpTable OPS = {
#define X(op, Args) .op.run = ref_##op,
    FOR_EACH_OP(X)
#undef X
        .index_select.size = ref_index_select_size,
    .sparse_attention.size = ref_sparse_attention_size,
    .sparse_attention_backward.size = ref_sparse_attention_backward_size,
    .route.size = ref_route_size,
};

Backend ref_backend(void) {
    return (Backend){.name = "ref", .ops = &OPS, .memory = &HOST_MEMORY, .threads = 1};
}
