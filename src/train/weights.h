// An engine's first weights.
#pragma once

#include "checkpoint/pretrained.h"
#include "train/engine.h"

// Scratch memory for the most rows of any parameter that move at one time.
Tensor weights_take_staging(Engine *engine);

// Sets this rank's own rows: from `pretrained`, or at random if that is NULL.
bool weights_start(Engine *engine, Pretrained *pretrained, Error *error);
