// One depth of multi-token prediction: a MoE layer over [a later token's embedding ; the state from
// the depth before]. That state is taken after its final norm, as released weights are served.
#pragma once

#include "engine/model/layer.h"

typedef struct {
    Norm embedding_norm, state_norm, final_norm;
    Param *merge;
    const Layer *layer;
} Mtp;

typedef struct {
    Tensor embedded, state;
    LinearInput joined;
    LayerRecord layer; // its output is the depth's, before the final norm
} MtpRecord;

// `layer` was declared in the same scope.
Mtp mtp_declare(Scope scope, const ModelConfig *config, const Layer *layer);

MtpRecord mtp_forward(const Pass *pass, const Mtp *mtp, Tensor embedded, Tensor state, bool keep);

// `dhidden` comes in as the gradient of the layer's output, and leaves as that of `embedded`. Adds
// to `dstate`.
void mtp_backward(const Pass *pass, const Mtp *mtp, MtpRecord *record, Tensor dstate,
                  Tensor dhidden);
