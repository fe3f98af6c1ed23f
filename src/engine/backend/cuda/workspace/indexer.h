// The workspace of the indexer's ops. Both take the queries in chunks, so that it stays bounded.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "engine/backend/backend.h"

// The tensor cores' kernels are for BF16 heads up to this wide, and the gradients' for this many.
enum { WIDEST_INDEX_HEAD = 128, MAX_INDEX_HEADS = 64 };

// Each run of queries is cut into bands of this many, whose tokens are therefore consecutive.
enum { BAND_QUERIES = 64 };

ANYWHERE int64_t bands_in_run(const CausalMask *s) {
    return ceil_div(causal_mask_run_len(s), BAND_QUERIES);
}

ANYWHERE int64_t band_first_query(const CausalMask *s, int64_t band) {
    return band / bands_in_run(s) * causal_mask_run_len(s) + band % bands_in_run(s) * BAND_QUERIES;
}

typedef struct {
    // I32, a row for each query of a chunk and a column for each key of its sequence. It has no
    // rows if every query selects all that it sees.
    Tensor ranks;
    int64_t bands, chunk_bands;
} SelectWorkspace;

SelectWorkspace select_workspace(const IndexerTopkArgs *a, Workspace *workspace);

// The ways to the indexer's gradients, named for how those of the keys are summed.
typedef enum {
    PLAINLY,     // through `key_rows`, and with no tensor cores
    IN_KEY_ROWS, // for a selection
    ATOMICALLY,  // the same in any order
    BY_KEY_TILE, // without a selection, neighbouring keys have the same queries
} KeySum;

typedef struct {
    // F32, a row for each query of a chunk and a column for each key that it attends to
    Tensor targets, scores; // the scores then become their own gradient
    Tensor key_rows;        // for the first two ways
    Tensor ddots;           // for the first: F32, a row for each of the scores, by head
    KeySum key_sum;
} IndexLossWorkspace;

IndexLossWorkspace index_loss_workspace(const Backend *backend, const IndexLossArgs *a,
                                        Workspace *workspace);

#ifdef __cplusplus
}
#endif
