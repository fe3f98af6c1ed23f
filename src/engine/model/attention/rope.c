#include "engine/model/attention/rope.h"

#include <math.h>
#include <stdlib.h>

#include "engine/model/attention/attention.h"

// RoPE rotates each pair of columns at its own frequency. Returns the fractional index of the pair
// that makes `turns` full rotations over the model's original context length.
static double pair_with_rotations(const ModelConfig *config, int64_t dim, double turns) {
    const double context = (double)config->rope_scaling.original_max_position_embeddings;
    return (double)dim * log(context / (2 * M_PI * turns)) / (2 * log(config->rope_theta));
}

// Keeps high frequencies, divides low frequencies by YaRN's factor, and interpolates in between.
static void apply_yarn(const ModelConfig *config, int64_t dim, float *frequencies) {
    const double low =
        fmax(floor(pair_with_rotations(config, dim, config->rope_scaling.beta_fast)), 0);
    const double high = fmin(ceil(pair_with_rotations(config, dim, config->rope_scaling.beta_slow)),
                             (double)dim - 1);
    for (int64_t i = 0; i < dim / 2; i++) {
        const double ramp =
            fmin(fmax(((double)i - low) / (high == low ? 0.001 : high - low), 0), 1);
        frequencies[i] = (float)(frequencies[i] * (1 - ramp + ramp / config->rope_scaling.factor));
    }
}

// Llama 3's scaling also keeps high frequencies and divides low ones by the factor. In between, it
// blends the two linearly in the number of rotations that a pair makes over the original context
// length.
static void apply_llama3(const RopeScaling *scaling, int64_t pairs, float *frequencies) {
    const float low = (float)scaling->low_freq_factor, high = (float)scaling->high_freq_factor;
    for (int64_t i = 0; i < pairs; i++) {
        const float wavelength = (float)(2 * M_PI) / frequencies[i],
                    turns = (float)scaling->original_max_position_embeddings / wavelength,
                    kept = fminf(fmaxf((turns - low) / (high - low), 0), 1);
        frequencies[i] =
            (1 - kept) * frequencies[i] / (float)scaling->factor + kept * frequencies[i];
    }
}

// YaRN's correction of the attention's magnitude, which transformers calls get_mscale().
static double magnitude(const RopeScaling *yarn, double mscale) {
    return 1 + 0.1 * fmax(mscale, 0) * log(yarn->factor);
}

// Returns the factor by which YaRN multiplies the cosines and sines.
static double rotary_gain(const RopeScaling *yarn) {
    if (yarn->attention_factor >= 0)
        return yarn->attention_factor;
    if (yarn->mscale > 0 && yarn->mscale_all_dim > 0)
        return magnitude(yarn, yarn->mscale) / magnitude(yarn, yarn->mscale_all_dim);
    return magnitude(yarn, 1);
}

Rope rope_create(Device *device, const ModelConfig *config) {
    const AttentionShape shape = attention_shape(config);
    const int64_t pairs = shape.rotary_dim / 2;
    float *frequencies = allocate((size_t)pairs, sizeof *frequencies);
    // The frequencies are computed in FP32, as in transformers. An angle is a frequency times a
    // position, so any difference in rounding would grow with the position.
    for (int64_t i = 0; i < pairs; i++)
        frequencies[i] = 1 / powf((float)config->rope_theta, (float)i / (float)pairs);

    // The softmax scale is 1/sqrt(qk_dim) of the unabsorbed head, even when absorbed MLA uses a
    // larger dimension.
    double gain = 1, scale = 1 / sqrt((double)shape.dense.qk_dim);
    const RopeScaling *scaling = &config->rope_scaling;
    switch (config->rope_type) {
    case ROPE_DEFAULT:
        break;
    case ROPE_LINEAR:
        for (int64_t i = 0; i < pairs; i++)
            frequencies[i] /= (float)scaling->factor;
        break;
    case ROPE_LLAMA3:
        apply_llama3(scaling, pairs, frequencies);
        break;
    case ROPE_YARN:
        apply_yarn(config, shape.rotary_dim, frequencies);
        gain = rotary_gain(scaling);
        if (shape.yarn_scales_softmax)
            scale *= pow(magnitude(scaling, scaling->mscale_all_dim), 2);
        break;
    }
    const Rope rope = {
        device_tensor(device, MEMORY_BUFFERS, "rope frequencies", DTYPE_F32, 1, pairs), (float)gain,
        (float)scale};
    device_write(device, rope.frequencies, frequencies);
    free(frequencies);
    return rope;
}

Tensor rope_table(Device *device, const Rope *rope, Tensor positions) {
    const Tensor table =
        saved_tensor(device, "rope table", DTYPE_F32, positions.rows, 2 * rope->frequencies.cols);
    op_rope_table(device, &(RopeTableArgs){table, positions, rope->frequencies, rope->gain});
    return table;
}
