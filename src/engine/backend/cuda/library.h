// Products on cuBLASLt. Sums are FP32, and the same call gives the same bits.
//
// The algorithms of the last few thousand shapes are remembered. A new shape costs the host a
// query of the library, and no allocation here. The library promises no algorithm for any given
// shape and alignment, so a small product that it declines is made without it.
#pragma once

#include "engine/backend/cuda/gpu.h"
#include "engine/backend/cuda/workspace/library.h"

#ifdef __cplusplus
extern "C" {
#endif

struct CublasLt *cublaslt_open(Error *error); // NULL on failure
void cublaslt_close(struct CublasLt *cublas);

// The op, as far as the library has it: factors of one type, which count as they are; `out` of that
// type or F32; and an addend of out's type, which is `out` or lies apart from it. Any alignment
// will do, but only rows on multiples of 16 bytes are fast.
void cublaslt_gemm(const Backend *backend, const MatmulArgs *args, CublasWorkspace ws);

// out = addend + a * b, from the first out.rows lanes of `a` and the first out.cols of `b`, which
// have one depth. Only for a family with native MXFP8. `out` is BF16 or F32, and its rows start and
// end on multiples of 16 bytes. The addend is optional, and as above and aligned likewise.
void cublaslt_gemm_mxfp8(const Backend *backend, Tensor out, PackedMx a, PackedMx b, Tensor addend,
                         CublasWorkspace ws);

#ifdef __cplusplus
}
#endif
