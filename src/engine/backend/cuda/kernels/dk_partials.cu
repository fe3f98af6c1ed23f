// Sums the dK partials, which have one row per (query, key) pair, by key. Each query's selected
// keys are sorted, so a key's rows are found by binary search, and no inverse index is stored.
#include "engine/backend/cuda/kernels/sparse.cuh"

namespace {

constexpr int THREADS = 256, KEYS = 16;
constexpr int IN_FLIGHT = 4; // loads per thread

struct RowLists {
    // rows[key][query] is the index of that pair's row of partials, or -1 if the query does not
    // attend to the key. compact_lists() moves each key's counts[key] valid indices to the front.
    int rows[KEYS][THREADS];
    int counts[KEYS];
};

// Finds the rows of the partials that belong to this thread block's keys. Each thread looks up the
// rows of one query.
__device__ __forceinline__ void find_rows(RowLists &lists, const DkPartials &c, int first_key) {
    const int query = thread_index();
    if (query >= c.queries)
        return;
    const AttendedKeys attended = attended_keys(c.selection, c.causal_mask, c.first_query + query);
    int slot = attended.slots_before(first_key), next = attended.key(slot);
    for (int k = 0; k < KEYS; k++) {
        const bool found = next == first_key + k;
        lists.rows[k][query] = found ? query * (int)c.slots + slot : -1;
        if (found)
            next = attended.key(++slot);
    }
}

// Removes the -1 entries from the keys' lists, with one warp per list.
__device__ __forceinline__ void compact_lists(RowLists &lists, int queries) {
    for (int k = warp_index(); k < KEYS; k += THREADS / WARP) {
        int count = 0;
        for (int first = 0; first < queries; first += WARP) {
            const int query = first + lane_index(),
                      row = query < queries ? lists.rows[k][query] : -1;
            const unsigned found = __ballot_sync(ALL_LANES, row >= 0);
            __syncwarp();
            if (row >= 0)
                lists.rows[k][count + __popc(found & ((1U << lane_index()) - 1))] = row;
            count += __popc(found);
        }
        if (lane_index() == 0)
            lists.counts[k] = count;
    }
}

__device__ __forceinline__ Vec8 sum_of(const Tensor &rows, const int *list, int count, int col) {
    Vec8 sum = {};
    if (rows.dtype == DTYPE_F32) {
        for (int i = 0; i < count; i++)
            add_to(sum, load_vec8(rows, list[i], col));
        return sum;
    }
    for (int first = 0; first < count; first += IN_FLIGHT) {
        uint4 bits[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            bits[i] = __ldg(reinterpret_cast<const uint4 *>(
                row_of<uint16_t>(rows, list[min(first + i, count - 1)]) + col));
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            if (first + i < count)
                add_to(sum, unpack_fixed_point(bits[i]));
        }
    }
    return sum;
}

__global__ void __launch_bounds__(THREADS, 4)
    add_dk_partials(const __grid_constant__ Tensor dkeys, const __grid_constant__ DkPartials c,
                    int keys_from) {
    RowLists &lists = shared<RowLists>();
    const int first_key = keys_from + (int)blockIdx.x * KEYS, vec8s = (int)c.rows.cols / VEC8;
    find_rows(lists, c, first_key);
    __syncthreads();
    compact_lists(lists, (int)c.queries);
    __syncthreads();
    for (int item = thread_index(); item < KEYS * vec8s; item += THREADS) {
        const int k = item / vec8s, col = item % vec8s * VEC8;
        if (!lists.counts[k])
            continue;
        Vec8 total = load_vec8(dkeys, first_key + k, col);
        add_to(total, sum_of(c.rows, lists.rows[k], lists.counts[k], col));
        store_vec8(dkeys, first_key + k, col, total);
    }
}

} // namespace

void sum_dk_partials(Tensor dkeys, DkPartials chunk) {
    REQUIRE(min_i64(chunk.queries, THREADS) * chunk.slots <= INT32_MAX);
    for (int64_t done = 0; done < chunk.queries; done += THREADS) {
        DkPartials c = chunk;
        c.first_query += done;
        c.queries = min_i64(chunk.queries - done, THREADS);
        c.rows = tensor_rows(chunk.rows, done * c.slots, c.queries * c.slots);
        const int64_t from = c.first_query / causal_mask_queries(&c.causal_mask) *
                             c.causal_mask.seq_len,
                      to = causal_mask_token(&c.causal_mask, c.first_query + c.queries - 1) + 1;
        launch(add_dk_partials, {{ceil_div(to - from, KEYS)}, THREADS, sizeof(RowLists)}, dkeys, c,
               (int)from);
    }
}
