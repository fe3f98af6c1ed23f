#include "engine/backend/ref/internal.h"

#define RUN(op, Args) .op.run = ref_##op,
#define SIZE(op, Args) .op.size = ref_##op##_size,
static const OpTable OPS = {FOR_EACH_OP(RUN) FOR_EACH_OP_WITH_WORKSPACE(SIZE)};

Backend ref_backend(void) {
    return (Backend){.name = "ref", .ops = &OPS, .memory = &HOST_MEMORY, .threads = 1};
}
