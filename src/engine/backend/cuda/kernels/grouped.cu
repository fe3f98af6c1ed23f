// The experts' products of F32 and BF16 factors.
#include "engine/backend/cuda/grouped.h"

#include "engine/backend/cuda/kernels/grouped/gating.cuh"
#include "engine/backend/cuda/kernels/grouped/pipeline.cuh"

namespace {

// The widest tile that the registers hold, which asks least of L2.
template <bool TRANSPOSE> using Applying = Pipeline<128, GROUPED_TILE_COLS, 4, false, !TRANSPOSE>;

// A gradient is only as deep as its expert has rows, and is large. With two blocks on a
// multiprocessor, one multiplies while the other writes.
using Summing = Pipeline<128, 128, 3, true, true>;

// Those 16 bytes of the output, plus the sums.
__device__ __forceinline__ uint4 plus(uint4 old, const float *sums, bool narrow) {
    const float4 a = *reinterpret_cast<const float4 *>(sums);
    if (!narrow)
        return make_uint4(__float_as_uint(__uint_as_float(old.x) + a.x),
                          __float_as_uint(__uint_as_float(old.y) + a.y),
                          __float_as_uint(__uint_as_float(old.z) + a.z),
                          __float_as_uint(__uint_as_float(old.w) + a.w));
    const float4 b = *reinterpret_cast<const float4 *>(sums + 4);
    const Vec8 o = unpack_vec8(old);
    return pack_vec8({{o.v[0] + a.x, o.v[1] + a.y, o.v[2] + a.z, o.v[3] + a.w, o.v[4] + b.x,
                       o.v[5] + b.y, o.v[6] + b.z, o.v[7] + b.w}});
}

// 16 bytes for each thread, and the old values of several rows at once, to hide their latency.
template <typename P, typename Element>
__device__ __forceinline__ void write_aligned(const Tensor &out, const Task &task,
                                              const typename P::Shared &s, bool accumulate) {
    constexpr int WIDTH = 16 / sizeof(Element), ACROSS = P::COLS / WIDTH,
                  DOWN = P::THREADS / ACROSS, AT_ONCE = 16;
    const int col = thread_index() % ACROSS * WIDTH;
    if (col >= task.cols)
        return;
#pragma unroll 1
    for (int top = thread_index() / ACROSS; top < task.rows; top += AT_ONCE * DOWN) {
        Element *first = row_of<Element>(out, task.out_row + top) + task.out_col + col;
        const auto place = [&](int i) {
            return reinterpret_cast<uint4 *>(first + out.stride * i * DOWN);
        };
        uint4 old[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            old[i] = accumulate && top + i * DOWN < task.rows ? *place(i) : make_uint4(0, 0, 0, 0);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (top + i * DOWN < task.rows)
                *place(i) = plus(old[i], &s.sums[top + i * DOWN][col], sizeof(Element) == 2);
        }
    }
}

__device__ __forceinline__ void write_one(const Tensor &out, const Task &task, int r, int c,
                                          float sum, bool accumulate) {
    const int64_t row = task.out_row + r, col = task.out_col + c;
    store(out, row, col, (accumulate ? load(out, row, col) : 0) + sum);
}

template <typename P>
__device__ __forceinline__ void write_sums(const Tensor &out, const Task &task,
                                           const typename P::Shared &s, bool accumulate) {
    if (!rows_aligned(out) || task.cols % VEC8) {
#pragma unroll 1
        for (int i = thread_index(); i < task.rows * task.cols; i += P::THREADS)
            write_one(out, task, i / task.cols, i % task.cols, s.sums[i / task.cols][i % task.cols],
                      accumulate);
    } else if (out.dtype == DTYPE_BF16) {
        write_aligned<P, uint16_t>(out, task, s, accumulate);
    } else {
        write_aligned<P, float>(out, task, s, accumulate);
    }
}

// The grid may be smaller than the tasks turn out to be. If it `fuses`, that is the SwiGLU after a
// product with transposed weights, or its backward pass after one without.
template <typename P>
__global__ void __launch_bounds__(P::THREADS, 1)
    apply_experts(const __grid_constant__ GroupedMatmulArgs a, bool fuses,
                  const __grid_constant__ Tensor dscale_parts) {
    typename P::Shared &s = shared<typename P::Shared>();
    for (int number = (int)blockIdx.x;; number += (int)gridDim.x) {
        const Task task = find_task<P::ROWS, P::COLS>(a, number, P::TRANSPOSES && fuses);
        if (task.last)
            return;
        if (!task.rows)
            continue;
        P::multiply(s, task);
        if (!fuses)
            write_sums<P>(a.out, task, s, a.accumulate);
        else if constexpr (P::TRANSPOSES)
            write_gated<P>(a.gating.after, task, s);
        else
            write_gate_gradients<P>(a.gating, dscale_parts, task, s);
        __syncthreads();
    }
}

__global__ void __launch_bounds__(Summing::THREADS, 2)
    sum_expert_gradients(const __grid_constant__ GroupedWeightGradArgs a) {
    Summing::Shared &s = shared<Summing::Shared>();
    const Task task = find_task<Summing::ROWS, Summing::COLS>(a, (int)blockIdx.x);
    if (!task.rows)
        return;
    Summing::multiply(s, task);
    write_sums<Summing>(a.grad, task, s, a.accumulate);
}

constexpr int ROW_THREADS = 128;

__global__ void sum_each_row(Tensor out, Tensor parts) {
    if (grid_index() >= out.rows)
        return;
    float sum = 0;
    for (int i = 0; i < parts.cols; i++)
        sum += row_of<float>(parts, grid_index())[i];
    row_of<float>(out, 0)[grid_index()] = sum;
}

// Without tensor cores, each thread makes a few rows and columns straight from global memory.
constexpr int PLAIN_SIDE = 32, PLAIN_OWN = 4, PLAIN_ACROSS = PLAIN_SIDE / PLAIN_OWN,
              PLAIN_THREADS = PLAIN_ACROSS * PLAIN_ACROSS;

__device__ __forceinline__ float element(const Panel &p, bool down, int lane, int k) {
    return load(*p.values, p.source_row(down ? k : lane), p.first_col + (down ? lane : k));
}

__device__ __forceinline__ void run_plainly(const Tensor &out, const Task &task, bool left_down,
                                            bool right_down, bool accumulate) {
    const int m = thread_index() / PLAIN_ACROSS * PLAIN_OWN,
              n = thread_index() % PLAIN_ACROSS * PLAIN_OWN;
    if (m >= task.rows || n >= task.cols)
        return;
    float sums[PLAIN_OWN][PLAIN_OWN] = {};
#pragma unroll 1
    for (int k = 0; k < task.depth; k++) {
        float left[PLAIN_OWN], right[PLAIN_OWN];
#pragma unroll
        for (int i = 0; i < PLAIN_OWN; i++) {
            left[i] = element(task.left, left_down, min(m + i, task.rows - 1), k);
            right[i] = element(task.right, right_down, min(n + i, task.cols - 1), k);
        }
#pragma unroll
        for (int i = 0; i < PLAIN_OWN; i++) {
#pragma unroll
            for (int j = 0; j < PLAIN_OWN; j++)
                sums[i][j] = fmaf(left[i], right[j], sums[i][j]);
        }
    }
#pragma unroll
    for (int i = 0; i < PLAIN_OWN; i++) {
#pragma unroll
        for (int j = 0; j < PLAIN_OWN; j++) {
            if (m + i < task.rows && n + j < task.cols)
                write_one(out, task, m + i, n + j, sums[i][j], accumulate);
        }
    }
}

__global__ void apply_experts_plainly(const __grid_constant__ GroupedMatmulArgs a) {
    run_plainly(a.out, find_task<PLAIN_SIDE, PLAIN_SIDE>(a, (int)blockIdx.x), false, !a.transpose,
                a.accumulate);
}

__global__ void sum_expert_gradients_plainly(const __grid_constant__ GroupedWeightGradArgs a) {
    run_plainly(a.grad, find_task<PLAIN_SIDE, PLAIN_SIDE>(a, (int)blockIdx.x), true, true,
                a.accumulate);
}

// Feeds count rows, and the bytes between them, in 32 bits.
bool suits_tensor_cores(Tensor left, Tensor right) {
    REQUIRE(max_i64(max_i64(left.rows, right.rows), max_i64(left.stride, right.stride)) < 1 << 30);
    return left.dtype == DTYPE_BF16 && right.dtype == DTYPE_BF16;
}

int64_t most_tasks(const GroupedMatmulArgs *a, int64_t rows, int tile_rows, int tile_cols) {
    return first_strip(rows, a->offsets.cols - 1, tile_rows) * ceil_div(a->out.cols, tile_cols);
}

template <typename P>
void launch_applying(const GroupedMatmulArgs *a, const GroupedWorkspace *room, int64_t rows) {
    launch(apply_experts<P>,
           {{most_tasks(a, rows, P::ROWS, P::COLS)}, P::THREADS, sizeof(typename P::Shared)}, *a,
           room->fused != FUSED_NOTHING, room->dscale_parts);
}

} // namespace

void multiply_groups(const GroupedMatmulArgs *a, const GroupedWorkspace *room,
                     int64_t likely_rows) {
    if (!suits_tensor_cores(a->x, a->weights))
        launch(
            apply_experts_plainly,
            {{most_tasks(a, a->out.rows - a->spare_rows, PLAIN_SIDE, PLAIN_SIDE)}, PLAIN_THREADS},
            *a);
    else if (a->transpose)
        launch_applying<Applying<true>>(a, room, likely_rows);
    else
        launch_applying<Applying<false>>(a, room, likely_rows);
}

void sum_across(Tensor out, Tensor parts) {
    launch(sum_each_row, {{ceil_div(out.rows, ROW_THREADS)}, ROW_THREADS}, out, parts);
}

void sum_group_gradients(const GroupedWeightGradArgs *a) {
    const auto tasks = [&](int rows, int cols) {
        return (a->offsets.cols - 1) * ceil_div(a->dy.cols, rows) * ceil_div(a->x.cols, cols);
    };
    if (suits_tensor_cores(a->dy, a->x))
        launch(sum_expert_gradients,
               {{tasks(Summing::ROWS, Summing::COLS)}, Summing::THREADS, sizeof(Summing::Shared)},
               *a);
    else
        launch(sum_expert_gradients_plainly, {{tasks(PLAIN_SIDE, PLAIN_SIDE)}, PLAIN_THREADS}, *a);
}
