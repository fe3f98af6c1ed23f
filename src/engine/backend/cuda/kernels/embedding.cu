// The embedding's backward pass. Tokens are sorted by id, so that each row of the gradient is
// summed in a fixed order and rounded once, with no atomics.
#include "engine/backend/cuda/kernels/elementwise.cuh"

namespace {

constexpr int THREADS = 256;

// A sort key is (embedding row << 32 | token index), so all keys are distinct. A token that adds to
// no row of this gradient has the row NO_ROW, which sorts last.
constexpr uint32_t NO_ROW = UINT32_MAX;

__device__ __forceinline__ uint64_t key_of(uint32_t row, uint32_t token) {
    return (uint64_t)row << 32 | token;
}

__device__ __forceinline__ uint32_t row_in(uint64_t key) {
    return (uint32_t)(key >> 32);
}

// Returns the first index in [first, end) whose key is not less than `key`.
__device__ __forceinline__ int search(const uint64_t *keys, int first, int end, uint64_t key) {
    while (first < end) {
        const int middle = first + (end - first) / 2;
        if (keys[middle] < key)
            first = middle + 1;
        else
            end = middle;
    }
    return first;
}

// Sorts each thread block's tokens by counting, for each key, how many keys are smaller.
__global__ void sort_blocks(uint64_t *keys, const __grid_constant__ EmbedBackwardArgs a) {
    const int64_t first = (int64_t)blockIdx.x * THREADS, token = grid_index();
    const int count = (int)min_i64(a.ids.rows - first, THREADS);
    uint64_t *all = shared<uint64_t[THREADS]>();
    if (thread_index() < count) {
        const int64_t id = row_of<int32_t>(a.ids, 0)[token], row = id - a.first_id;
        const bool counts = id != a.skipped_id && row >= 0 && row < a.grad.rows;
        all[thread_index()] = key_of(counts ? (uint32_t)row : NO_ROW, (uint32_t)token);
    }
    __syncthreads();
    if (thread_index() >= count)
        return;
    const uint64_t key = all[thread_index()];
    int smaller = 0;
    for (int i = 0; i < count; i++)
        smaller += all[i] < key;
    keys[first + smaller] = key;
}

// Merges adjacent sorted lists of `length` keys. The length is a power of two.
__global__ void merge_lists(uint64_t *merged, const uint64_t *keys, int tokens, int length) {
    if (grid_index() >= tokens)
        return;
    const int index = (int)grid_index(), other = min((index & -length) ^ length, tokens);
    const uint64_t key = keys[index];
    const int smaller = search(keys, other, other + min(length, tokens - other), key) - other;
    merged[(index & ~length) + smaller] = key;
}

// Finds runs of keys with the same row. ends[i] is the end of the run that starts at i, or else 0.
__global__ void find_runs(int32_t *ends, const uint64_t *keys, int tokens) {
    if (grid_index() >= tokens)
        return;
    const int index = (int)grid_index();
    const uint32_t row = row_in(keys[index]);
    const bool starts = row != NO_ROW && (index == 0 || row_in(keys[index - 1]) != row);
    ends[index] = starts ? search(keys, index + 1, tokens, key_of(row + 1, 0)) : 0;
}

__device__ __forceinline__ void add_tokens(Vec8 &sum, const Tensor &dy, int64_t col,
                                           const uint64_t *keys, int first, int end) {
    add_rows(sum, dy, col, first, end, [&](int index) { return (uint32_t)keys[index]; });
}

// The sorted tokens form blocks of TOKEN_BLOCK. This kernel sums dy over each block whose tokens
// all have the same id, so that many threads share the work for a frequent id.
__global__ void sum_token_blocks(const __grid_constant__ Tensor block_sums,
                                 const __grid_constant__ Tensor dy, const uint64_t *keys,
                                 ElementGrid grid) {
    const GridPosition p = thread_position(grid);
    if (!p.inside)
        return;
    const int first = (int)p.row * TOKEN_BLOCK, end = first + TOKEN_BLOCK;
    if (row_in(keys[first]) == NO_ROW || row_in(keys[first]) != row_in(keys[end - 1]))
        return;
    Vec8 sum = {};
    add_tokens(sum, dy, p.col, keys, first, end);
    store_vec8(block_sums, p.row, p.col, sum);
}

__global__ void add_runs(const __grid_constant__ EmbedBackwardArgs a,
                         const __grid_constant__ EmbedWorkspace ws, const uint64_t *keys,
                         ElementGrid grid) {
    const GridPosition p = thread_position(grid);
    const int first = (int)p.row, end = p.inside ? ws.run_ends[first] : 0;
    if (!end)
        return;
    const uint32_t row = row_in(keys[first]);
    const RawVec8 old = fetch(a.grad, row, p.col);
    const int first_block = (first + TOKEN_BLOCK - 1) / TOKEN_BLOCK,
              block_sums = max(end / TOKEN_BLOCK - first_block, 0),
              in_blocks = block_sums * TOKEN_BLOCK;
    Vec8 sum = {};
    // Add dy for the run's tokens outside whole blocks, and then the whole blocks' sums.
    add_rows(sum, a.dy, p.col, first, end - in_blocks, [&](int index) {
        return (uint32_t)keys[index < first_block * TOKEN_BLOCK ? index : index + in_blocks];
    });
    add_rows(sum, ws.block_sums, p.col, 0, block_sums, [&](int i) { return first_block + i; });
    add_to(sum, widen(a.grad, old));
    store_vec8(a.grad, row, p.col, sum);
}

} // namespace

void cuda_embed_backward(const Backend *, const EmbedBackwardArgs *a, Workspace *workspace) {
    const EmbedWorkspace ws = embed_backward_workspace(a, workspace);
    REQUIRE(a->dy.rows <= 1 << 30);
    const int tokens = (int)a->dy.rows;
    const int64_t blocks = ceil_div(tokens, THREADS);
    launch(sort_blocks, {{blocks}, THREADS, sizeof(uint64_t[THREADS])}, ws.keys[0], *a);
    int sorted = 0;
    for (int length = THREADS; length < tokens; length *= 2, sorted ^= 1)
        launch(merge_lists, {{blocks}, THREADS}, ws.keys[sorted ^ 1], ws.keys[sorted], tokens,
               length);
    const uint64_t *keys = ws.keys[sorted];
    launch(find_runs, {{blocks}, THREADS}, ws.run_ends, keys, tokens);
    const ElementGrid block_sums = element_grid(ws.block_sums.rows, a->dy.cols),
                      sorted_tokens = element_grid(tokens, a->dy.cols);
    launch(sum_token_blocks, launch_of(block_sums), ws.block_sums, a->dy, keys, block_sums);
    launch(add_runs, launch_of(sorted_tokens), *a, ws, keys, sorted_tokens);
}
