// One depth of multi-token prediction (MTP): an MoE layer whose input concatenates a later token's
// embedding with the previous depth's hidden state. That state is taken after its final norm,
// which is how inference engines run the released weights.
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
    LayerRecord layer; // layer.output is this depth's state before its final norm
} MtpRecord;

// `layer` must have been declared in the same scope.
Mtp mtp_declare(Scope scope, const ModelConfig *config, const Layer *layer);

MtpRecord mtp_forward(const Pass *pass, const Mtp *mtp, Tensor embedded, Tensor state, bool keep);

// `dhidden` holds the gradient of the layer's output on entry, and that of `embedded` on return.
// The gradient of `state` is added to `dstate`.
void mtp_backward(const Pass *pass, const Mtp *mtp, MtpRecord *record, Tensor dstate,
                  Tensor dhidden);
