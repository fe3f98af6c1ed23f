// RoPE and SwiGLU.
#include "engine/backend/cuda/grouped.h"
#include "engine/backend/cuda/kernels/swiglu.cuh"
#include "engine/backend/cuda/kernels/teams.cuh"
#include "engine/backend/cuda/kernels/vec8.cuh"

namespace {

// The first half of each row's columns, and the second.
struct Halves {
    Tensor first, second;
};

Halves halves_of(Tensor t) {
    return {tensor_cols(t, 0, t.cols / 2), tensor_cols(t, t.cols / 2, t.cols / 2)};
}

// ---- RoPE

struct Turn {
    double cosine, sine;
};

// Within 1e-13 for any angle that a position can have. The library's functions would do as well,
// but they need a stack.
__device__ __forceinline__ Turn turn_of(double angle) {
    const double quarters = rint(angle * 0.6366197723675814);
    const double x =
        fma(-quarters, 6.123233995736766e-17, fma(-quarters, 1.5707963267948966, angle));
    double cosine = 1, sine = 1;
#pragma unroll
    for (int n = 14; n; n -= 2) {
        cosine = fma(cosine * (x * x), -1.0 / (n * (n - 1)), 1.0);
        sine = fma(sine * (x * x), -1.0 / (n * (n + 1)), 1.0);
    }
    sine *= x;
    const int64_t quadrant = (int64_t)quarters;
    const Turn turn = quadrant & 1 ? Turn{-sine, cosine} : Turn{cosine, sine};
    return quadrant & 2 ? Turn{-turn.cosine, -turn.sine} : turn;
}

__global__ void tabulate_turns(const __grid_constant__ RopeTableArgs a, Sweep sweep) {
    const Place p = own_place(sweep);
    if (!p.inside)
        return;
    // Rounded to FP32, as the models were trained.
    const Turn turn = turn_of((float)((double)row_of<int32_t>(a.positions, 0)[p.row] *
                                      row_of<float>(a.frequencies, 0)[p.col]));
    float *out = row_of<float>(a.out, p.row) + p.col;
    out[0] = (float)(a.scale * turn.cosine);
    out[a.frequencies.cols] = (float)(a.scale * turn.sine);
}

struct Rope {
    Halves out, x; // when interleaved, both halves are the whole
    Halves table;
    Divisor heads;
    float sine_sign;
    bool interleaved;
};

__device__ __forceinline__ void turn_pair(float &u, float &w, float cosine, float sine) {
    const float turned = fmaf(u, cosine, -w * sine);
    w = fmaf(w, cosine, u * sine);
    u = turned;
}

template <bool PLAIN>
__device__ __forceinline__ Vec8 table_vec8(const Tensor &half, int64_t token, int64_t col) {
    const Tensor t = known_f32(half);
    return widen(t, PLAIN ? fetch_aligned(t, token, col) : fetch(t, token, col));
}

// A thread for each eight pairs, which are two octets.
template <bool PLAIN> __global__ void turn_pairs(const __grid_constant__ Rope a, Sweep sweep) {
    using X = Access<PLAIN>;
    const Place p = own_place(sweep);
    if (!p.inside)
        return;
    const int64_t token = quotient(p.row, a.heads), first = a.interleaved ? 2 * p.col : p.col,
                  second = a.interleaved ? first + VEC8 : first;
    const Fetched fetched[] = {X::start(a.x.first, p.row, first),
                               X::start(a.x.second, p.row, second)};
    const Vec8 cosines = table_vec8<PLAIN>(a.table.first, token, p.col),
               sines = table_vec8<PLAIN>(a.table.second, token, p.col);
    Vec8 x[] = {X::finish(a.x.first, fetched[0]), X::finish(a.x.second, fetched[1])};
    if (a.interleaved) {
#pragma unroll
        for (int i = 0; i < VEC8; i++)
            turn_pair(x[i / 4].v[i % 4 * 2], x[i / 4].v[i % 4 * 2 + 1], cosines.v[i],
                      sines.v[i] * a.sine_sign);
    } else {
#pragma unroll
        for (int i = 0; i < VEC8; i++)
            turn_pair(x[0].v[i], x[1].v[i], cosines.v[i], sines.v[i] * a.sine_sign);
    }
    X::write(a.out.first, p.row, first, x[0]);
    if (PLAIN || second < a.out.second.cols)
        X::write(a.out.second, p.row, second, x[1]);
}

// ---- SwiGLU

struct Swiglu {
    Tensor y; // the output, or its gradient
    Halves gate_up, dgate_up;
    const float *scale;
    float *dscale;
    Tensor activation; // optional: the output again, going back
};

template <bool PLAIN> __global__ void gate_rows(const __grid_constant__ Swiglu a, Sweep sweep) {
    using X = Access<PLAIN>;
    const Place p = own_place(sweep);
    if (!p.inside)
        return;
    const Tensor &gates = a.gate_up.first, &ups = a.gate_up.second;
    const float scale = a.scale ? a.scale[p.row] : 1;
    const Fetched fetched[] = {X::start(gates, p.row, p.col), X::start(ups, p.row, p.col)};
    const Vec8 gate = X::finish(gates, fetched[0]), up = X::finish(ups, fetched[1]);
    X::write(a.y, p.row, p.col, swiglu(gate, up, scale));
}

template <bool PLAIN>
__global__ void gate_rows_backward(const __grid_constant__ Swiglu a, int team_size) {
    using X = Access<PLAIN>;
    const Team team = own_team(team_size);
    const Tensor &gates = a.gate_up.first, &ups = a.gate_up.second;
    const int64_t row = (int64_t)blockIdx.x * team.count + team.index;
    const int cols = row < a.y.rows ? (int)a.y.cols : 0;
    const float scale = a.scale && cols ? a.scale[row] : 1;
    float dscale[1] = {};
#pragma unroll 1
    for (int col = team.lane * VEC8; col < cols; col += team.size * VEC8) {
        const Fetched fetched[] = {X::start(gates, row, col), X::start(ups, row, col),
                                   X::start(a.y, row, col)};
        Vec8 gate = X::finish(gates, fetched[0]), up = X::finish(ups, fetched[1]);
        const Vec8 dy = X::finish(a.y, fetched[2]);
        if (tensor_present(a.activation))
            X::write(a.activation, row, col, swiglu(gate, up, scale));
        dscale[0] = to_swiglu_gradients(gate, up, scale, dy, dscale[0]);
        X::write(a.dgate_up.first, row, col, gate);
        X::write(a.dgate_up.second, row, col, up);
    }
    if (!a.scale)
        return;
    sum_over(team, dscale);
    if (cols && team.lane == 0)
        a.dscale[row] = dscale[0];
}

} // namespace

void cuda_rope_table(const Backend *, const RopeTableArgs *a, Workspace *) {
    const Sweep sweep = sweep_of(a->out.rows, a->frequencies.cols, 1);
    launch(tabulate_turns, launch_of(sweep), *a, sweep);
}

void cuda_rope(const Backend *, const RopeArgs *a, Workspace *) {
    const Sweep sweep = sweep_of(a->x.rows, a->x.cols / 2);
    const Rope rope = {a->interleaved ? Halves{a->out, a->out} : halves_of(a->out),
                       a->interleaved ? Halves{a->x, a->x} : halves_of(a->x),
                       halves_of(a->table),
                       divisor_of(a->x.rows / a->table.rows),
                       a->inverse ? -1.0F : 1.0F,
                       a->interleaved};
    const bool plain =
        are_plain(a->out, a->x) && a->x.cols / 2 % VEC8 == 0 && rows_aligned(a->table);
    launch(plain ? turn_pairs<true> : turn_pairs<false>, launch_of(sweep), rope, sweep);
}

void cuda_swiglu(const Backend *, const SwigluArgs *a, Workspace *) {
    const Sweep sweep = sweep_of(a->out.rows, a->out.cols);
    launch(are_plain(a->out, a->gate_up) ? gate_rows<true> : gate_rows<false>, launch_of(sweep),
           Swiglu{a->out, halves_of(a->gate_up), {}, (const float *)a->scale.data}, sweep);
}

void swiglu_both_ways(const SwigluBackwardArgs *a, Tensor activation) {
    const bool plain = are_plain(a->dy, a->gate_up, a->dgate_up, activation);
    launch(plain ? gate_rows_backward<true> : gate_rows_backward<false>, team_launch(a->dy),
           Swiglu{a->dy, halves_of(a->gate_up), halves_of(a->dgate_up),
                  (const float *)a->scale.data, (float *)a->dscale.data, activation},
           team_size(a->dy.cols));
}

void cuda_swiglu_backward(const Backend *, const SwigluBackwardArgs *a, Workspace *) {
    swiglu_both_ways(a, {});
}
