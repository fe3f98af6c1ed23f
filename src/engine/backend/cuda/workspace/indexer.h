// The workspace of the indexer's ops. Both take the queries in chunks, so that it stays bounded.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "engine/backend/backend.h"

// The tensor cores' kernels are for BF16 heads up to this wide, and the gradients' for this many.
enum { MAX_INDEX_DIM = 128, MAX_INDEX_HEADS = 64 };

// Each run of queries is cut into bands of this many, whose tokens are therefore consecutive.
enum { QUERY_TILE = 64 };

ANYWHERE int64_t tiles_in_run(const CausalMask *s) {
    return ceil_div(causal_mask_run_len(s), QUERY_TILE);
}

ANYWHERE int64_t tile_first_query(const CausalMask *s, int64_t tile) {
    return tile / tiles_in_run(s) * causal_mask_run_len(s) + tile % tiles_in_run(s) * QUERY_TILE;
}

typedef struct {
    // I32, a row for each query of a chunk and a column for each key of its sequence. It has no
    // rows if every query selects all that it sees.
    Tensor radix_keys;
    int64_t tiles, chunk_tiles;
} TopkWorkspace;

TopkWorkspace topk_workspace(const IndexerTopkArgs *a, Workspace *workspace);

// The ways to the indexer's gradients, named for how those of the keys are summed.
typedef enum {
    DK_FALLBACK,  // through `dk_partials`, and with no tensor cores
    DK_PARTIALS,  // for a selection
    DK_ATOMICS,   // the same in any order
    DK_KEY_TILES, // without a selection, neighbouring keys have the same queries
} DkMethod;

typedef struct {
    // F32, a row for each query of a chunk and a column for each key that it attends to
    Tensor targets, scores; // the scores then become their own gradient
    Tensor dk_partials;     // for the first two ways
    Tensor ddots;           // for the first: F32, a row for each of the scores, by head
    DkMethod dk_method;
} IndexLossWorkspace;

IndexLossWorkspace index_loss_workspace(const Backend *backend, const IndexLossArgs *a,
                                        Workspace *workspace);

#ifdef __cplusplus
}
#endif
