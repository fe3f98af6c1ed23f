// One depth of multi-token prediction (MTP): an MoE layer whose input is a projection of two
// concatenated vectors: a later token's embedding, and the hidden state of the previous depth (or
// of the main model). That hidden state is taken after its final norm, as inference engines do when
// they run the released weights.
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
