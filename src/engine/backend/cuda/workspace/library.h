// What cuBLASLt's products take of the workspace: its own part, and MXFP8 factors in its layout.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "engine/backend/backend.h"

typedef struct {
    void *memory;
    int64_t bytes;
} CublasWorkspace;

// At most 32 MiB. It serves any number of products, one after another, of up to about that size.
CublasWorkspace take_cublas_workspace(Workspace *workspace, int64_t m, int64_t n, int64_t depth,
                                      bool packed);

enum { PACKED_TILE = 128 };
enum { PACKED_COLS = 16 }; // packed factors are multiplied to a multiple of so many columns

// A factor in MXFP8. A lane is a row of the left factor or a column of the right one. Both sizes
// are padded with zeros to whole tiles, so lanes from a multiple of 128 on are a factor too.
typedef struct {
    uint8_t *codes;  // [lanes, depth]
    uint8_t *scales; // lanes * depth / 32, placed by packed_scale_index()
    int64_t outer, depth;
} PackedMx;

// It rounds both sizes up.
PackedMx take_packed(Workspace *workspace, int64_t outer, int64_t depth);

// Its rows are aligned to 16 bytes.
Tensor take_matrix(Workspace *workspace, Dtype dtype, int64_t rows, int64_t cols);

// As an output, or absent. FP8 products, unlike the others, must be aligned. A dry device's
// addresses are aligned as a real one's, so plans see the same.
bool is_fp8_gemm_aligned(Tensor t, int64_t step);

// The factor that starts `first` codes into `whole`. All three numbers are multiples of 128, and
// `first` of 128 * 128.
ANYWHERE PackedMx packed_part(PackedMx whole, int64_t first, int64_t outer, int64_t depth) {
    const PackedMx part = {whole.codes + first, whole.scales + first / MX_BLOCK, outer, depth};
    return part;
}

// Where the scale of code [lane, at] is. Tiles of 128 lanes by 4 blocks follow each other along the
// depth, and in a tile the lanes l, l + 32, l + 64 and l + 96 share 16 bytes.
ANYWHERE int64_t packed_scale_index(int64_t depth, int64_t outer, int64_t k) {
    const int64_t tile = (outer >> 7) * (depth >> 7) + (k >> 7);
    return tile * 512 + (outer & 31) * 16 + (outer >> 5 & 3) * 4 + (k >> 5 & 3);
}

#ifdef __cplusplus
}
#endif
