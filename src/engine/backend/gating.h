// A product's SwiGLU as the back end's own ops, wherever it is not fused. They take no workspace.
#pragma once

#include "engine/backend/backend.h"

static inline void gate_before(const Backend *backend, const Gating *gating) {
    if (tensor_present(gating->before.out))
        backend->ops->swiglu.run(backend, &gating->before, NULL);
}

static inline void gate_after(const Backend *backend, const Gating *gating) {
    if (tensor_present(gating->after.out))
        backend->ops->swiglu.run(backend, &gating->after, NULL);
    if (tensor_present(gating->backward.dy))
        backend->ops->swiglu_backward.run(backend, &gating->backward, NULL);
}
