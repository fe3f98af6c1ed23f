// Shared by the indexer's loss and its backward pass.
#pragma once

#include "engine/backend/cuda/kernels/sparse.cuh"

struct IndexLossChunk {
    IndexLossArgs args;
    IndexLossWorkspace ws;
    int64_t first_query, queries;

    // In these methods, `query` is relative to the chunk.
    __device__ __forceinline__ AttendedKeys attended(int64_t query) const {
        return attended_keys(args.attention.selection, args.attention.causal_mask,
                             first_query + query);
    }

    __device__ __forceinline__ bool is_unmasked(int64_t query) const {
        return *row_of<int32_t>(args.token_mask, first_query + query);
    }
};

// Returns the block size for the kernels that run one thread block per query.
inline int threads_for(const IndexLossChunk &c) {
    return c.ws.scores.cols > 512 ? 256 : WARP;
}

// Reads dscores from ws.scores, writes the chunk's dqueries and dweights, and adds to dkeys.
void indexer_backward(const IndexLossChunk &c);

// Loads the first `count` of eight BF16 elements one at a time, and sets the others to zero.
__device__ __forceinline__ uint4 load_chunk_unaligned(const uint16_t *from, int count) {
    uint4 bits = {};
#pragma unroll 1
    for (int i = min(count, VEC8) - 1; i >= 0; i--)
        bits = make_uint4(bits.x << 16 | from[i], bits.y << 16 | bits.x >> 16,
                          bits.z << 16 | bits.y >> 16, bits.w << 16 | bits.z >> 16);
    return bits;
}

// Returns the dot product of one of the query's heads with a key.
__device__ __forceinline__ float fallback_dot(const Tensor &queries, int64_t query, int64_t head,
                                              const Tensor &keys, int key) {
    float dot = 0;
#pragma unroll 1
    for (int64_t i = 0; i < keys.cols; i++)
        dot = fmaf(load(queries, query, head * keys.cols + i), load(keys, key, i), dot);
    return dot;
}
