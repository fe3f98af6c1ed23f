// Token ids to rows of the embedding table. Each tensor rank has some of the vocabulary, so the ids
// are of the wide tokens.
#pragma once

#include "engine/model/params.h"
#include "engine/model/pass.h"

void embedding_forward(const Pass *pass, const Param *table, Tensor out, Tensor ids);
void embedding_backward(const Pass *pass, Param *table, Tensor dy, Tensor ids);
