// The embedding lookup. Tensor parallelism shards the table by vocabulary, so each rank looks up
// the `ids` of all gathered tokens (see pass.h), and a reduce-scatter sums the partial results.
#pragma once

#include "engine/model/params.h"
#include "engine/model/pass.h"

void embedding_forward(const Pass *pass, const Param *table, Tensor out, Tensor ids);
void embedding_backward(const Pass *pass, Param *table, Tensor dy, Tensor ids);
