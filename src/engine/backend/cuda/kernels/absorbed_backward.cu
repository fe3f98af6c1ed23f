// The backward pass of attention in the latent space. A chunk of queries goes through three
// products, each with a kernel whose registers hold the factor or the sums that it uses most:
//
// 1. p and dp = dout . values, for each head and slot, and each head's mean = sum(p * dp).
// 2. ddots = scale * p * (dp - mean), and dqueries = ddots * keys.
// 3. dkeys, in absorbed_keys.cu.
//
// So nothing is multiplied twice, and the mean is exact, without the forward pass's result.
#include "engine/backend/cuda/kernels/absorbed.cuh"

namespace {

constexpr int KEYS = 32, STAGES = 4, GATHERERS = 256;
constexpr int PATCH_QUADS = 4; // a lane's float4s in a patch of products: two of p, two of dp

using KeyTile = Tile<KEYS, ABSORBED_WIDTH>;
using Stream = KeyStream<GATHERERS, KEYS>;

union KeysOrHeads {
    KeyTile keys[STAGES];
    HeadTile heads[2];
};

// The gatherers' eight warps each look after one patch of a tile.
__device__ __forceinline__ int own_head() {
    return warp_index() % HEAD_BLOCKS * 16;
}

__device__ __forceinline__ int own_half() {
    return warp_index() / HEAD_BLOCKS % 2;
}

__device__ __forceinline__ float4 *own_products(const BackwardChunk &c, const HeadGroup &heads,
                                                int first_slot) {
    const int64_t patch =
        patch_of(c, (int)blockIdx.y, first_slot + own_half() * 16, heads.first + own_head());
    return static_cast<float4 *>(c.products) + patch * PATCH_QUADS * WARP + lane_index();
}

// Of a half of the slots, from this warp's first head on.
__device__ __forceinline__ float *means_of(const BackwardChunk &c, const HeadGroup &heads,
                                           int half) {
    return c.means + (int64_t)((int)blockIdx.y * 2 + half) * c.heads + heads.first + own_head();
}

__device__ __forceinline__ float4 quad_of(const float (&v)[4]) {
    return make_float4(v[0], v[1], v[2], v[3]);
}

// ---- 1. Two warps share 16 heads, whose queries and dout stay in their registers: alternate
// blocks of columns in each. A fragment of keys then serves both products.

constexpr int DEPTH_STEPS = ABSORBED_WIDTH / 32, VALUE_STEPS = ABSORBED_RANK / 32;

struct ProductsShared {
    KeysOrHeads tiles;
    float4 handed[GATHERERS / WARP][PATCH_QUADS][WARP]; // to that warp, for its patch
};

struct HeadFactors {
    Fragment queries[DEPTH_STEPS], dout[VALUE_STEPS];
};

struct Products {
    Sums dots, dp; // keys by heads
};

__device__ __forceinline__ int depth_at(int step) {
    return step * 32 + own_half() * 16;
}

__device__ __forceinline__ void load_factors(HeadFactors &f, const HeadTile (&tiles)[2], int width,
                                             int rank) {
#pragma unroll
    for (int i = 0; i < DEPTH_STEPS; i++) {
        if (depth_at(i) < width)
            f.queries[i] = right_from_nk(tiles[0], own_head(), depth_at(i));
        if (i < VALUE_STEPS && depth_at(i) < rank)
            f.dout[i] = right_from_nk(tiles[1], own_head(), depth_at(i));
    }
}

// For this warp's own 16 keys of the tile.
__device__ __forceinline__ Products multiply_keys(ProductsShared &s, const KeyTile &tile,
                                                  const HeadFactors &f, int width, int rank) {
    Products halves[2] = {}; // its own, and the other warp's
#pragma unroll
    for (int i = 0; i < DEPTH_STEPS; i++) {
        if (depth_at(i) >= width)
            break;
#pragma unroll
        for (int j = 0; j < 2; j++) {
            const Fragment keys = left_from_mk(tile, (own_half() ^ j) * 16, depth_at(i));
            multiply_add(halves[j].dots, keys, f.queries[i]);
            if (i < VALUE_STEPS && depth_at(i) < rank)
                multiply_add(halves[j].dp, keys, f.dout[i]);
        }
    }
#pragma unroll
    for (int q = 0; q < PATCH_QUADS; q++)
        s.handed[warp_index() ^ HEAD_BLOCKS][q][lane_index()] =
            quad_of((q < 2 ? halves[1].dots : halves[1].dp).v[q % 2]);
    barrier(1 + warp_index() % HEAD_BLOCKS, 2 * WARP);
#pragma unroll
    for (int q = 0; q < PATCH_QUADS; q++) {
        const float4 other = s.handed[warp_index()][q][lane_index()];
        float(&own)[4] = (q < 2 ? halves[0].dots : halves[0].dp).v[q % 2];
        own[0] += other.x;
        own[1] += other.y;
        own[2] += other.z;
        own[3] += other.w;
    }
    return halves[0];
}

// A thread's four heads: [half][i % 2] is for v[half][i] of a patch.
struct PerHead {
    float v[2][2];
};

__device__ __forceinline__ void store_products(float4 *to, Products x, PerHead &means,
                                               const PerHead &logsumexp, float scale,
                                               int keys_left) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float p[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float exponent = fmaf(x.dots.v[half][i], scale, -logsumexp.v[half][i % 2]);
            p[i] = sum_row(i) < keys_left ? fast_exp2(exponent) : 0;
            means.v[half][i % 2] = fmaf(p[i], x.dp.v[half][i], means.v[half][i % 2]);
        }
        to[half * WARP] = quad_of(p);
        to[(2 + half) * WARP] = quad_of(x.dp.v[half]);
    }
}

__device__ __forceinline__ void store_means(float *to, const PerHead &means) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float mean = means.v[i / 2][i % 2];
#pragma unroll
        for (int distance = 4; distance < WARP; distance *= 2)
            mean += __shfl_xor_sync(ALL_LANES, mean, distance);
        if (lane_index() < 4)
            to[sum_col(i / 2, i)] = mean;
    }
}

// Like the next kernel, it has a block for each group of heads and each query of the chunk.
template <bool FULL>
__global__ void __launch_bounds__(GATHERERS)
    find_products(const __grid_constant__ AttentionBackwardArgs b,
                  const __grid_constant__ BackwardChunk c, int64_t first_query) {
    ProductsShared &s = shared<ProductsShared>();
    const AttentionArgs &a = b.forward;
    const HeadGroup heads = head_group(a, first_query + blockIdx.y, (int)blockIdx.x);
    const int width = FULL ? ABSORBED_WIDTH : (int)a.keys.cols,
              rank = FULL ? ABSORBED_RANK : (int)b.dout.cols;
    const bool has_heads = own_head() < heads.count;
    fetch_heads(s.tiles.heads[0], a.queries, heads);
    fetch_heads(s.tiles.heads[1], b.dout, heads);
    cp_async_commit();
    const Attended attended = attended_by(a.selection, a.causal_mask, first_query + blockIdx.y);
    Stream stream;
    stream.seek(attended, 0);
    PerHead logsumexp, means = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int h = own_head() + sum_col(i / 2, i);
        logsumexp.v[i / 2][i % 2] =
            h < heads.count ? row_of<float>(a.logsumexp, 0)[heads.first_row + h] * LOG2_OF_E : 0;
    }
    cp_async_wait<0>();
    __syncthreads();
    HeadFactors factors = {};
    if (has_heads)
        load_factors(factors, s.tiles.heads, width, rank);

    for (int tile = 1 - STAGES; tile * KEYS < attended.count; tile++) {
        cp_async_wait<STAGES - 2>();
        if (tile >= 0 || stream.slot == 0)
            __syncthreads();
        if (stream.slot < attended.count)
            stream.fetch(s.tiles.keys[(tile + STAGES - 1) % STAGES], a.keys, attended);
        cp_async_commit();
        if (tile >= 0 && has_heads)
            store_products(own_products(c, heads, tile * KEYS),
                           multiply_keys(s, s.tiles.keys[tile % STAGES], factors, width, rank),
                           means, logsumexp, a.scale * LOG2_OF_E,
                           attended.count - tile * KEYS - own_half() * 16);
    }
    if (has_heads)
        store_means(means_of(c, heads, own_half()), means);
}

// ---- 2. Twelve warps each sum 48 columns of all the group's heads.

constexpr int QUERY_THREADS = 384, QUERY_WARPS = QUERY_THREADS / WARP;
constexpr int COL_BLOCKS = ABSORBED_WIDTH / 16 / QUERY_WARPS;

struct QueriesShared {
    KeysOrHeads tiles;
    float4 products[STAGES][PATCH_QUADS][GATHERERS]; // each thread reads what it fetched itself
    Tile<KEYS, HEAD_GROUP> ddots[2];
};

__device__ __forceinline__ int own_col(int block) {
    return (block * QUERY_WARPS + warp_index()) * 16;
}

__device__ __forceinline__ uint4 bits_of(const Sums &patch) {
    const Fragment f = left_from_sums(patch);
    return make_uint4(f.r[0], f.r[1], f.r[2], f.r[3]);
}

// Of this warp's patch, for the block and for the keys' gradient.
__device__ __forceinline__ void find_ddots(QueriesShared &s, const BackwardChunk &c,
                                           const HeadGroup &heads, int tile, const PerHead &means,
                                           float scale) {
    Sums p, ddots;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float4 x = s.products[tile % STAGES][half][thread_index()],
                     y = s.products[tile % STAGES][2 + half][thread_index()];
        const float own_p[4] = {x.x, x.y, x.z, x.w}, dp[4] = {y.x, y.y, y.z, y.w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            p.v[half][i] = own_p[i];
            ddots.v[half][i] = scale * own_p[i] * (dp[i] - means.v[half][i % 2]);
        }
    }
    store_sums(s.ddots[tile % 2], own_half() * 16, own_head(), ddots);
    const int64_t patch =
        patch_of(c, (int)blockIdx.y, tile * KEYS + own_half() * 16, heads.first + own_head());
    uint4 *weights = static_cast<uint4 *>(c.weights) + patch * 2 * WARP + lane_index();
    weights[0] = bits_of(p);
    weights[WARP] = bits_of(ddots);
}

__global__ void __launch_bounds__(QUERY_THREADS)
    find_dqueries(const __grid_constant__ AttentionBackwardArgs b,
                  const __grid_constant__ BackwardChunk c, int64_t first_query) {
    QueriesShared &s = shared<QueriesShared>();
    const AttentionArgs &a = b.forward;
    const HeadGroup heads = head_group(a, first_query + blockIdx.y, (int)blockIdx.x);
    const Attended attended = attended_by(a.selection, a.causal_mask, first_query + blockIdx.y);
    const bool gathers = thread_index() < GATHERERS,
               has_patch = gathers && own_head() < heads.count;
    const auto in_use = [&](int n) { return own_col(n) < (int)a.keys.cols; };
    Stream stream;
    stream.seek(attended, 0);
    PerHead means = {};
#pragma unroll
    for (int i = 0; i < 4 && has_patch; i++)
        means.v[i / 2][i % 2] =
            means_of(c, heads, 0)[sum_col(i / 2, i)] + means_of(c, heads, 1)[sum_col(i / 2, i)];

    Sums sums[HEAD_BLOCKS][COL_BLOCKS] = {};
    for (int tile = 1 - STAGES; tile * KEYS < attended.count; tile++) {
        if (tile >= 0) {
            cp_async_wait<STAGES - 2>();
            if (has_patch)
                find_ddots(s, c, heads, tile, means, a.scale);
            __syncthreads();
        }
        if (gathers && stream.slot < attended.count) {
            const int stage = (tile + STAGES - 1) % STAGES;
#pragma unroll
            for (int q = 0; q < PATCH_QUADS && has_patch; q++)
                cp_async_16(&s.products[stage][q][thread_index()],
                            own_products(c, heads, stream.slot) + q * WARP, 16);
            stream.fetch(s.tiles.keys[stage], a.keys, attended);
        }
        cp_async_commit();
#pragma unroll
        for (int k = 0; k < KEYS && tile >= 0; k += 16)
            multiply_patches(
                sums, heads.count, [&](int m) { return left_from_km(s.ddots[tile % 2], k, m); },
                in_use,
                [&](int n) { return right_from_kn(s.tiles.keys[tile % STAGES], k, own_col(n)); });
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < HEAD_BLOCKS * COL_BLOCKS; i++) {
        const int m = i / COL_BLOCKS, n = i % COL_BLOCKS;
        if (m * 16 < heads.count && in_use(n))
            store_sums(s.tiles.heads[0], m * 16, own_col(n), sums[m][n]);
    }
    __syncthreads();
    store_heads(b.dqueries, s.tiles.heads[0], heads);
}

} // namespace

void cuda_attention_backward(const Backend *backend, const AttentionBackwardArgs *args,
                             Workspace *workspace) {
    const AttentionBackwardArgs b = by_head(*args);
    const FillArgs zeros = {.out = b.dkeys};
    cuda_fill(backend, &zeros, workspace);
    if (!absorbed_on_tensor_cores(&args->forward)) {
        attend_back_plainly(b, take_plain_chunk(&args->forward, true, workspace));
        return;
    }
    BackwardChunk c = take_backward_chunk(backend, &args->forward, workspace);
    const int64_t queries = args->dqueries.rows, groups = ceil_div(c.heads, HEAD_GROUP);
    const bool full = b.dkeys.cols == ABSORBED_WIDTH && b.dout.cols == ABSORBED_RANK;
    for (int64_t first = 0; first < queries; first += c.queries) {
        c.queries = min_i64(c.queries, queries - first);
        launch(full ? find_products<true> : find_products<false>,
               {{groups, c.queries}, GATHERERS, sizeof(ProductsShared)}, b, c, first);
        launch(find_dqueries, {{groups, c.queries}, QUERY_THREADS, sizeof(QueriesShared)}, b, c,
               first);
        add_key_gradients(b, c, first);
    }
}
