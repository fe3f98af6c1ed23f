// One depth of multi-token prediction (MTP): an MoE layer whose input concatenates a later token's
// embedding with the previous depth's hidden state. That state is taken after its final norm,
// which is how inference engines run the released weights.
#pragma once

#include "engine/model/layer.h"

typedef struct {
    Norm embedding_norm, state_norm, final_norm;
    Param *eh_proj;
    const Layer *layer;
} Mtp;

typedef struct {
    Tensor embedded, state;
    LinearInput joined;
    LayerSaved layer; // layer.output is this depth's state before its final norm
} MtpSaved;

// `layer` must have been declared in the same scope.
Mtp mtp_declare(Scope scope, const ModelConfig *config, const Layer *layer);

MtpSaved mtp_forward(const Pass *pass, const Mtp *mtp, Tensor embedded, Tensor state, bool keep);

// `dhidden` holds the gradient of the layer's output on entry, and that of `embedded` on return.
// The gradient of `state` is added to `dstate`.
void mtp_backward(const Pass *pass, const Mtp *mtp, MtpSaved *record, Tensor dstate,
                  Tensor dhidden);
