// The ops that treat each token's row on its own.
#include "backend/cpu/kernels/vector.h"

static void convert(const void *args, int64_t first, int64_t end) {
    const ConvertArgs *a = args;
    for (int64_t t = first; t < end; t++)
        span_scale(row_span(a->out, t), row_span(a->x, t), 1);
}

static void embed(const void *args, int64_t first, int64_t end) {
    const EmbedArgs *a = args;
    const int32_t *ids = tensor_at(a->ids, 0, 0);
    for (int64_t t = first; t < end; t++)
        span_scale(row_span(a->out, t), row_span(a->table, ids[t]), 1);
}

static void embed_backward(const EmbedBackwardArgs *a, const int32_t *next, int64_t token) {
    const Span grad = row_span(a->grad, *(int32_t *)tensor_at(a->ids, token, 0));
    const Tensor dy = a->dy;
    for (int64_t i = 0; i < grad.length; i += LANES) {
        Vec sum = load(grad, i);
        for (int64_t t = token; t >= 0; t = next[t])
            sum += load(row_span(dy, t), i);
        store(grad, i, sum);
    }
}

// The normalised row is (x - mean) * scale.
typedef struct {
    float mean, scale;
} Moments;

INLINE Moments row_moments(Span x, bool centred, float epsilon) {
    Vec sum = vec_splat(0), squares = sum;
    for (int64_t i = 0; i < x.length && centred; i += LANES)
        sum += load(x, i);
    const float mean = centred ? vec_sum(sum) / (float)x.length : 0;
    for (int64_t i = 0; i < x.length; i += LANES) {
        const Vec deviation = vec_pad(load(x, i) - mean, x.length - i, 0);
        squares = vec_fma(deviation, deviation, squares);
    }
    // If the squares overflow, a scale of 0 would hide it behind a finite loss.
    const float variance = vec_sum(squares) / (float)x.length;
    return (Moments){mean, isinf(variance) ? NAN : 1 / sqrtf(variance + epsilon)};
}

static void norm(const void *args, int64_t first, int64_t end) {
    const NormArgs *a = args;
    const Span gain = row_span(a->gain, 0), bias = row_span(a->bias, 0);
    for (int64_t t = first; t < end; t++) {
        const Span x = row_span(a->x, t), out = row_span(a->out, t);
        const Moments moments = row_moments(x, bias.data, a->epsilon);
        for (int64_t i = 0; i < x.length; i += LANES) {
            const Vec scaled = (load(x, i) - moments.mean) * moments.scale * load(gain, i);
            store(out, i, bias.data ? scaled + load(bias, i) : scaled);
        }
    }
}

static void norm_backward(const void *args, int64_t first, int64_t end) {
    const NormBackwardArgs *a = args;
    const Span gain = row_span(a->gain, 0), dgain = row_span(a->dgain, 0),
               dbias = row_span(a->dbias, 0);
    for (int64_t t = first; t < end; t++) {
        const Span x = row_span(a->x, t), dy = row_span(a->dy, t);
        const Span dx = row_span(a->dx, t), addend = row_span(a->addend, t);
        const Moments moments = row_moments(x, dbias.data, a->epsilon);
        Vec sum_u = vec_splat(0), sum_un = sum_u; // u = gain * dy, and n is the normalised x
        for (int64_t i = 0; i < x.length; i += LANES) {
            const Vec n = (load(x, i) - moments.mean) * moments.scale, d = load(dy, i);
            const Vec u = load(gain, i) * d;
            sum_u += u;
            sum_un = vec_fma(u, n, sum_un);
            store(dgain, i, vec_fma(d, n, load(dgain, i)));
            if (dbias.data)
                store(dbias, i, d + load(dbias, i));
        }
        const float mean_u = dbias.data ? vec_sum(sum_u) / (float)x.length : 0;
        const float mean_un = vec_sum(sum_un) / (float)x.length;
        for (int64_t i = 0; i < x.length; i += LANES) {
            const Vec n = (load(x, i) - moments.mean) * moments.scale;
            const Vec d = (load(gain, i) * load(dy, i) - mean_u - n * mean_un) * moments.scale;
            store(dx, i, addend.data ? d + load(addend, i) : d);
        }
    }
}

INLINE void rotate(Vec *u, Vec *w, Span table, int64_t pair, float direction) {
    const int64_t pairs = table.length / 2;
    const Vec cosine = load_f32((float *)table.data + pair, pairs - pair);
    const Vec sine = load_f32((float *)table.data + pairs + pair, pairs - pair) * direction;
    const Vec turned = *u * cosine - *w * sine;
    *w = *u * sine + *w * cosine;
    *u = turned;
}

INLINE void rope_interleaved(Span out, Span x, Span table, float direction) {
    for (int64_t i = 0; i < x.length; i += 2 * LANES) {
        const bool both = i + LANES < x.length;
        float mixed[2 * LANES], even[LANES], odd[LANES]; // the compiler makes shuffles of these
        store_f32(mixed, load(x, i), LANES);
        store_f32(mixed + LANES, both ? load(x, i + LANES) : vec_splat(0), LANES);
        for (int64_t j = 0; j < LANES; j++) {
            even[j] = mixed[2 * j];
            odd[j] = mixed[2 * j + 1];
        }
        Vec u = load_f32(even, LANES), w = load_f32(odd, LANES);
        rotate(&u, &w, table, i / 2, direction);
        store_f32(even, u, LANES);
        store_f32(odd, w, LANES);
        for (int64_t j = 0; j < LANES; j++) {
            mixed[2 * j] = even[j];
            mixed[2 * j + 1] = odd[j];
        }
        store(out, i, load_f32(mixed, LANES));
        if (both)
            store(out, i + LANES, load_f32(mixed + LANES, LANES));
    }
}

INLINE Span half_of(Span whole, int64_t half) {
    const int64_t length = whole.length / 2;
    return (Span){(char *)whole.data + half * length * dtype_size(whole.dtype), whole.dtype,
                  length};
}

static void rope(const void *args, int64_t first, int64_t end) {
    const RopeArgs *a = args;
    const int64_t heads = a->x.rows / a->table.rows;
    const float direction = a->inverse ? -1 : 1;
    for (int64_t row = first; row < end; row++) {
        const Span x = row_span(a->x, row), out = row_span(a->out, row);
        const Span table = row_span(a->table, row / heads);
        if (a->interleaved) {
            rope_interleaved(out, x, table, direction);
            continue;
        }
        for (int64_t i = 0; i < x.length / 2; i += LANES) {
            Vec u = load(half_of(x, 0), i), w = load(half_of(x, 1), i);
            rotate(&u, &w, table, i, direction);
            store(half_of(out, 0), i, u);
            store(half_of(out, 1), i, w);
        }
    }
}

INLINE float row_scale(Tensor scale, int64_t row) {
    return tensor_present(scale) ? *(float *)tensor_at(scale, row, 0) : 1;
}

static void swiglu(const void *args, int64_t first, int64_t end) {
    const SwigluArgs *a = args;
    for (int64_t row = first; row < end; row++) {
        const Span gate_up = row_span(a->gate_up, row), out = row_span(a->out, row);
        const float scale = row_scale(a->scale, row);
        for (int64_t i = 0; i < out.length; i += LANES) {
            const Vec gate = load(half_of(gate_up, 0), i), up = load(half_of(gate_up, 1), i);
            store(out, i, gate * vec_sigmoid(gate) * up * scale);
        }
    }
}

static void swiglu_backward(const void *args, int64_t first, int64_t end) {
    const SwigluBackwardArgs *a = args;
    for (int64_t row = first; row < end; row++) {
        const Span gate_up = row_span(a->gate_up, row), dgate_up = row_span(a->dgate_up, row);
        const Span dys = row_span(a->dy, row);
        const float scale = row_scale(a->scale, row);
        Vec dscale = vec_splat(0);
        for (int64_t i = 0; i < dys.length; i += LANES) {
            const Vec gate = load(half_of(gate_up, 0), i), up = load(half_of(gate_up, 1), i);
            const Vec dy = load(dys, i), s = vec_sigmoid(gate), silu = gate * s;
            dscale = vec_fma(dy, silu * up, dscale);
            store(half_of(dgate_up, 0), i, dy * scale * up * vec_fma(silu, 1 - s, s));
            store(half_of(dgate_up, 1), i, dy * scale * silu);
        }
        if (tensor_present(a->scale))
            *(float *)tensor_at(a->dscale, row, 0) = vec_sum(dscale);
    }
}

// In blocks, so that FP32 lanes do not lose the small terms of a large vocabulary.
INLINE double sum_exponentials(Span x, float shift) {
    enum { BLOCK = 64 * LANES };
    double total = 0;
    for (int64_t block = 0; block < x.length; block += BLOCK) {
        Vec sum = vec_splat(0);
        for (int64_t i = block; i < min_i64(block + BLOCK, x.length); i += LANES)
            sum += vec_pad(vec_exp(load(x, i) - shift), x.length - i, 0);
        total += vec_sum(sum);
    }
    return total;
}

static void cross_entropy(const void *args, int64_t first, int64_t end) {
    const CrossEntropyArgs *a = args;
    for (int64_t t = first; t < end; t++) {
        const int64_t target = *(int32_t *)tensor_at(a->targets, t, 0);
        const float *values = tensor_at(a->logits, t, 0);
        const Span logits = f32_span(values, a->logits.cols), dlogits = row_span(a->dlogits, t);
        float *loss = tensor_at(a->losses, t, 0);
        if (target < 0) {
            *loss = 0;
            if (dlogits.data)
                memset(dlogits.data, 0, (size_t)(dlogits.length * dtype_size(dlogits.dtype)));
            continue;
        }
        const float largest = span_largest(logits);
        const double sum = sum_exponentials(logits, largest);
        const double exact_loss = log(sum) + ((double)largest - values[target]);
        *loss = (float)exact_loss;
        if (!dlogits.data)
            continue;
        const float factor = (float)(a->scale / sum);
        for (int64_t i = 0; i < logits.length; i += LANES)
            store(dlogits, i, vec_exp(load(logits, i) - largest) * factor);
        const Span at_target = {dlogits.data, dlogits.dtype, target + 1};
        store(at_target, target, vec_splat((float)(a->scale * expm1(-exact_loss))));
    }
}

static void combine(const void *args, int64_t first, int64_t end) {
    const CombineArgs *a = args;
    const Rows rows = rows_of(a->rows);
    const int64_t chosen = a->slots.cols;
    for (int64_t t = first; t < end; t++) {
        const int32_t *slots = tensor_at(a->slots, t, 0);
        const Span out = row_span(a->out, t), addend = row_span(a->addend, t);
        for (int64_t i = 0; i < out.length; i += LANES) {
            Vec sum = load(addend, i);
            for (int64_t k = 0; k < chosen; k++)
                sum += load((Span){rows.data + slots[k] * rows.stride, rows.dtype, out.length}, i);
            store(out, i, sum);
        }
    }
}

const RowKernels KERNELS(ROW_KERNELS) = {
    .convert = convert,
    .embed = embed,
    .embed_backward = embed_backward,
    .norm = norm,
    .norm_backward = norm_backward,
    .rope = rope,
    .swiglu = swiglu,
    .swiglu_backward = swiglu_backward,
    .cross_entropy = cross_entropy,
    .combine = combine,
};
