// RMS norm and LayerNorm. With HELD, rows stay in registers from one pass over them to the next:
// x and dy are whole, aligned octets of the types X and DY, and the other rows are plain. Without
// it, any row of any type is read again from the cache. Both give the same bits.
#include "engine/backend/cuda/kernels/teams.cuh"
#include "engine/backend/cuda/kernels/vec8.cuh"

namespace {

// A thread's octets of one row. A team past the last row has no columns, yet joins in the sums.
template <bool HELD> struct Share {
    Team team;
    int64_t row;
    int cols;

    __device__ __forceinline__ Share(const Team &own, int64_t own_row, const Tensor &x)
        : team(own), row(own_row), cols(own_row < x.rows ? (int)x.cols : 0) {
    }

    __device__ __forceinline__ int col(int k) const {
        return (k * team.size + team.lane) * VEC8;
    }

    template <typename Visit> __device__ __forceinline__ void each(Visit visit) const {
        if constexpr (HELD) {
#pragma unroll
            for (int k = 0; k < TEAM_VEC8S; k++) {
                if (col(k) < cols)
                    visit(k);
            }
        } else {
#pragma unroll 1
            for (int k = 0; col(k) < cols; k++)
                visit(k);
        }
    }

    __device__ __forceinline__ bool has(int k, int i) const {
        return HELD || col(k) + i < cols;
    }

    // Of the gain or the bias.
    __device__ __forceinline__ Vec8 parameter(const Tensor &t, int k) const {
        return widen(t, HELD ? fetch_aligned(t, 0, col(k)) : fetch(t, 0, col(k)));
    }
};

// That share of a tensor, which is zeros if the tensor is absent. Only HELD heeds TYPE.
template <bool HELD, Dtype TYPE> struct Input {
    const Share<HELD> &share;
    const Tensor &tensor;
    Fetched held[TEAM_VEC8S] = {};

    __device__ __forceinline__ Input(const Share<HELD> &own, const Tensor &t)
        : share(own), tensor(t) {
        if constexpr (HELD) {
            share.each([&](int k) {
                if (t.data)
                    held[k] = fetch_aligned(typed(), own.row, own.col(k));
            });
        }
    }

    // The compiler then leaves out the code and the registers for the other type.
    __device__ __forceinline__ Tensor typed() const {
        Tensor t = tensor;
        t.dtype = TYPE;
        return t;
    }

    __device__ __forceinline__ Vec8 operator[](int k) const {
        if constexpr (HELD)
            return widen(typed(), held[k]);
        else
            return widen(tensor, fetch(tensor, share.row, share.col(k)));
    }

    __device__ __forceinline__ Vec8 less(float mean, int k) const {
        Vec8 o = (*this)[k];
#pragma unroll
        for (int i = 0; i < VEC8; i++)
            o.v[i] = share.has(k, i) ? o.v[i] - mean : 0;
        return o;
    }
};

template <bool HELD, Dtype X> __device__ __forceinline__ float mean_of(const Input<HELD, X> &x) {
    float sum[1] = {};
    x.share.each([&](int k) {
        const Vec8 o = x[k];
#pragma unroll
        for (int i = 0; i < VEC8; i++)
            sum[0] += o.v[i];
    });
    sum_over(x.share.team, sum);
    return sum[0] / (float)x.tensor.cols;
}

__device__ __forceinline__ float scale_of(float squares, int64_t cols, float epsilon) {
    return 1 / sqrtf(squares / (float)cols + epsilon);
}

template <bool HELD, Dtype X = DTYPE_BF16>
__global__ void __launch_bounds__(TEAM_BLOCK)
    normalize(const __grid_constant__ NormArgs a, int team_size) {
    const Team team = own_team(team_size);
    const Share<HELD> share(team, (int64_t)blockIdx.x * team.count + team.index, a.x);
    const Input<HELD, X> x(share, a.x);
    const float mean = a.bias.data ? mean_of(x) : 0;
    float squares[1] = {};
    share.each([&](int k) {
        const Vec8 o = x.less(mean, k);
#pragma unroll
        for (int i = 0; i < VEC8; i++)
            squares[0] = fmaf(o.v[i], o.v[i], squares[0]);
    });
    sum_over(team, squares);
    const float scale = scale_of(squares[0], a.x.cols, a.epsilon);
    share.each([&](int k) {
        const Vec8 gain = share.parameter(a.gain, k);
        Vec8 o = x.less(mean, k);
#pragma unroll
        for (int i = 0; i < VEC8; i++)
            o.v[i] = o.v[i] * scale * gain.v[i];
        if (a.bias.data)
            add_to(o, share.parameter(a.bias, k));
        Access<HELD>::write(a.out, share.row, share.col(k), o);
    });
}

// A block's running sums of one gradient are [octets, 2, TEAM_BLOCK] quads: each thread has its
// own, beside its neighbour's.
__device__ __forceinline__ int running_index(int k, int i, int thread) {
    return ((k * 2 + i / 4) * TEAM_BLOCK + thread) * 4 + i % 4;
}

__device__ __forceinline__ void add_running(float *running, int k, const Vec8 &o) {
#pragma unroll
    for (int i = 0; i < VEC8; i += 4) {
        float4 &sum = *reinterpret_cast<float4 *>(running + running_index(k, i, thread_index()));
        const float4 old = sum;
        sum =
            make_float4(old.x + o.v[i], old.y + o.v[i + 1], old.z + o.v[i + 2], old.w + o.v[i + 3]);
    }
}

template <bool HELD, Dtype X, Dtype DY>
__device__ __forceinline__ void row_backward(const NormBackwardArgs &a, const Share<HELD> &share,
                                             float *dgain, float *dbias) {
    const Input<HELD, X> x(share, a.x);
    const Input<HELD, DY> dy(share, a.dy);
    const Input<HELD, DTYPE_BF16> addend(share, a.addend);
    const float mean = a.dbias.data ? mean_of(x) : 0;
    enum { SQUARES, U, UX, SUMS }; // u = gain * dy, and x is less its mean
    float sums[SUMS] = {};
    share.each([&](int k) {
        const Vec8 gain = share.parameter(a.gain, k), o = x.less(mean, k), d = dy[k];
#pragma unroll
        for (int i = 0; i < VEC8; i++) {
            const float u = gain.v[i] * d.v[i];
            sums[SQUARES] = fmaf(o.v[i], o.v[i], sums[SQUARES]);
            sums[U] += u;
            sums[UX] = fmaf(u, o.v[i], sums[UX]);
        }
    });
    sum_over(share.team, sums);
    const float scale = scale_of(sums[SQUARES], a.x.cols, a.epsilon),
                mean_u = a.dbias.data ? sums[U] / (float)a.x.cols : 0,
                mean_un = sums[UX] * scale / (float)a.x.cols;
    share.each([&](int k) {
        const Vec8 gain = share.parameter(a.gain, k), o = x.less(mean, k), d = dy[k];
        Vec8 dx = addend[k], of_gain;
#pragma unroll
        for (int i = 0; i < VEC8; i++) {
            const float n = o.v[i] * scale;
            dx.v[i] = fmaf(scale, fmaf(-n, mean_un, gain.v[i] * d.v[i] - mean_u), dx.v[i]);
            of_gain.v[i] = d.v[i] * n;
        }
        Access<HELD>::write(a.dx, share.row, share.col(k), dx);
        if (a.dgain.data)
            add_running(dgain, k, of_gain);
        if (a.dbias.data)
            add_running(dbias, k, d);
    });
}

template <bool HELD, Dtype X = DTYPE_BF16, Dtype DY = DTYPE_BF16>
__global__ void __launch_bounds__(TEAM_BLOCK, 2)
    normalize_backward(const __grid_constant__ NormBackwardArgs a, int team_size,
                       NormWorkspace room) {
    const Team team = own_team(team_size);
    const int cols = (int)a.x.cols, each = (int)room.running_floats, all = room.gradients * each;
    float *running = !HELD && room.running
                         ? room.running + (int64_t)blockIdx.x * all
                         : reinterpret_cast<float *>(shared_memory() + sizeof(TeamSums));
    for (int i = thread_index(); i < all / 4; i += TEAM_BLOCK)
        reinterpret_cast<float4 *>(running)[i] = make_float4(0, 0, 0, 0);
    for (int64_t first = (int64_t)blockIdx.x * team.count; first < a.x.rows;
         first += (int64_t)gridDim.x * team.count)
        row_backward<HELD, X, DY>(a, Share<HELD>(team, first + team.index, a.x), running,
                                  running + each);

    __syncthreads();
    for (int gradient = 0; gradient < room.gradients; gradient++) {
        for (int col = thread_index(); col < cols; col += TEAM_BLOCK) {
            const int vec8 = col / VEC8, k = vec8 * team.count / TEAM_BLOCK;
            float sum = 0;
#pragma unroll 1
            for (int thread = vec8 & (team.size - 1); thread < TEAM_BLOCK; thread += team.size)
                sum += running[gradient * each + running_index(k, col % VEC8, thread)];
            room.sums[((int64_t)blockIdx.x * room.gradients + gradient) * cols + col] = sum;
        }
    }
}

constexpr int JOIN_WARPS = 16;
using JoinedSums = float[JOIN_WARPS][WARP];

// A lane for each column, and a warp for every JOIN_WARPS-th block's sums.
__global__ void join_blocks(float *dgain, float *dbias, int64_t cols, NormWorkspace room) {
    const int64_t col = (int64_t)blockIdx.x * WARP + lane_index();
    float *gradient = blockIdx.y ? dbias : dgain;
    float sum = 0;
    if (col < cols) {
#pragma unroll 8
        for (int block = warp_index(); block < (int)room.blocks; block += JOIN_WARPS)
            sum += room.sums[((int64_t)block * room.gradients + blockIdx.y) * cols + col];
    }
    JoinedSums &sums = shared<JoinedSums>();
    sums[warp_index()][lane_index()] = sum;
    __syncthreads();
    if (warp_index() > 0 || col >= cols || !gradient)
        return;
    for (int warp = 1; warp < JOIN_WARPS; warp++)
        sum += sums[warp][lane_index()];
    gradient[col] += sum;
}

bool can_hold(Tensor x, Tensor gain) {
    return x.cols % VEC8 == 0 && x.cols <= TEAM_COLS && rows_aligned(x) && rows_aligned(gain);
}

auto forward_kernel(const NormArgs *a) {
    if (!can_hold(a->x, a->gain) || !are_plain(a->out) || !rows_aligned(a->bias))
        return normalize<false>;
    return a->x.dtype == DTYPE_F32 ? normalize<true, DTYPE_F32> : normalize<true, DTYPE_BF16>;
}

template <Dtype X> auto held_backward_kernel(Dtype dy) {
    return dy == DTYPE_F32 ? normalize_backward<true, X, DTYPE_F32>
                           : normalize_backward<true, X, DTYPE_BF16>;
}

// In BF16 training x is F32 where it is the residual stream, and dy where it is a sum of several
// gradients. The model has all four pairs.
auto backward_kernel(const NormBackwardArgs *a) {
    if (!can_hold(a->x, a->gain) || !rows_aligned(a->dy) || !are_plain(a->dx, a->addend))
        return normalize_backward<false>;
    return a->x.dtype == DTYPE_F32 ? held_backward_kernel<DTYPE_F32>(a->dy.dtype)
                                   : held_backward_kernel<DTYPE_BF16>(a->dy.dtype);
}

} // namespace

void cuda_norm(const Backend *, const NormArgs *a, Workspace *) {
    launch(forward_kernel(a), team_launch(a->x), *a, team_size(a->x.cols));
}

void cuda_norm_backward(const Backend *, const NormBackwardArgs *a, Workspace *workspace) {
    const NormWorkspace room = norm_backward_workspace(a, workspace);
    const size_t running_bytes =
        room.running ? 0 : sizeof(float[TEAM_COLS]) * (size_t)room.gradients;
    launch(backward_kernel(a), {{room.blocks}, TEAM_BLOCK, sizeof(TeamSums) + running_bytes}, *a,
           team_size(a->x.cols), room);
    if (room.gradients)
        launch(join_blocks,
               {{ceil_div(a->x.cols, WARP), room.gradients}, JOIN_WARPS * WARP, sizeof(JoinedSums)},
               (float *)a->dgain.data, (float *)a->dbias.data, a->x.cols, room);
}
