// ---- The DSA indexer. Its ops process the queries in chunks, which bounds their workspace.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "engine/backend/backend.h"

// The tensor-core kernels take BF16 heads up to this dimension; the backward ones, this many heads.
enum { MAX_INDEX_DIM = 128, MAX_INDEX_HEADS = 64 };

// Each run of consecutive queries in the causal mask is cut into tiles of this many queries.
enum { QUERY_TILE = 64 };

ANYWHERE int64_t tiles_in_run(const CausalMask *s) {
    return ceil_div(causal_mask_run_len(s), QUERY_TILE);
}

ANYWHERE int64_t tile_first_query(const CausalMask *s, int64_t tile) {
    return tile / tiles_in_run(s) * causal_mask_run_len(s) + tile % tiles_in_run(s) * QUERY_TILE;
}

typedef struct {
    // The scores as I32 radix keys, [queries of a chunk, keys of a sequence]. It has no rows if
    // every query selects all its visible keys.
    Tensor radix_keys;
    int64_t tiles, chunk_tiles;
} TopkWorkspace;

TopkWorkspace topk_workspace(const IndexerTopkArgs *a, Workspace *workspace);

// How the indexer's backward pass accumulates dK.
typedef enum {
    DK_FALLBACK,  // through `dk_partials`, without tensor cores
    DK_PARTIALS,  // through `dk_partials`, for a top-k selection
    DK_ATOMICS,   // with atomics, for a top-k selection when determinism is not required
    DK_KEY_TILES, // in registers, since without a selection adjacent keys have the same queries
} DkMethod;

typedef struct {
    Tensor targets, scores; // F32 [chunk's queries, slots]; dscores later overwrite `scores`
    Tensor dk_partials;     // for DK_FALLBACK and DK_PARTIALS
    Tensor ddots;           // for DK_FALLBACK: F32 [chunk's queries * slots, heads]
    DkMethod dk_method;
} IndexLossWorkspace;

IndexLossWorkspace index_loss_workspace(const Backend *backend, const IndexLossArgs *a,
                                        Workspace *workspace);

#ifdef __cplusplus
}
#endif
