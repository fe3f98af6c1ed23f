#include "engine/step/diagnosis.h"

#include <math.h>
#include <stdlib.h>

#include "engine/comm/collectives.h"

// The first of the parameter's tensors on disk whose squares do not have a finite sum.
static bool find_bad_slice(Engine *engine, const Param *param, Tensor own, Slice *slice) {
    for (int64_t i = 0; tensor_present(own) && i < param_slice_count(param); i++) {
        *slice = param_slice(param, i, own, "");
        if (slice->tensor.rows &&
            !isfinite(optimizer_sum_squares(&engine->optimizer, slice->tensor)))
            return true;
    }
    return false;
}

// Of the ranks' findings, that of the greatest weight is nearest to the cause.
typedef struct {
    size_t weight;
    char *text;
} Finding;

static Finding examine(Engine *engine, const Losses *losses) {
    const ParamTable *params = &engine->model.params;
    const Param *streamed = engine->optimizer.first_bad;
    const size_t count = params->count;
    Slice slice;
    for (size_t i = 0; i < count; i++) {
        if (find_bad_slice(engine, params->items[i], param_own_value(params->items[i]), &slice))
            return (Finding){2 * count - i,
                             string_format("the weight %s is huge or not finite", slice.name)};
    }
    if (!isfinite(losses->total))
        return (Finding){0, string_copy("the activations overflowed, so the loss is not finite")};
    if (streamed)
        return (Finding){0, string_format("the gradient of %s%s%s is not finite",
                                          streamed->spec.factor ? "the adapter of " : "",
                                          streamed->prefix, streamed->spec.parts[0].name)};
    // Gradients flow from the last parameter to the first, so the fault starts at the last bad one.
    for (size_t i = count; i-- > 0;) {
        if (params->items[i]->grad_started &&
            find_bad_slice(engine, params->items[i], param_own_grad(params->items[i]), &slice))
            return (Finding){1 + i, string_format("the gradient of %s is not finite", slice.name)};
    }
    return (Finding){0, string_copy("the gradient's norm overflowed")};
}

char *diagnose_skip(Engine *engine, const Losses *losses) {
    const Finding own = examine(engine, losses);
    char *text =
        comm_broadcast_text(&engine->comm, comm_argmax(&engine->comm, (int)own.weight), own.text);
    free(own.text);
    return text;
}
