// Muon: each hidden matrix steps along its momentum with the singular values brought near 1.
#pragma once

#include "engine/optim/optimizer.h"

void muon_update(Optimizer *optimizer, const Param *param, double grad_scale);

// QK-clip: scales each head whose largest logit in this step passed the limit, so that it would
// not.
void muon_clip_heads(Optimizer *optimizer, const Model *model);
