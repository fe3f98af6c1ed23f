#include "engine/model/attention/rope.h"

#include <math.h>
#include <stdlib.h>

// The pair that turns `turns` times over the original context.
static double pair_turning(const ModelConfig *config, double turns) {
    const double context = (double)config->yarn.original_max_position_embeddings;
    return (double)config->qk_rope_head_dim * log(context / (2 * M_PI * turns)) /
           (2 * log(config->rope_theta));
}

// Fast pairs keep their frequency, slow ones are slowed by the factor, and a ramp joins them.
static void range(const ModelConfig *config, float *frequencies) {
    const double low = fmax(floor(pair_turning(config, config->yarn.beta_fast)), 0);
    const double high = fmin(ceil(pair_turning(config, config->yarn.beta_slow)),
                             (double)config->qk_rope_head_dim - 1);
    for (int64_t i = 0; i < config->qk_rope_head_dim / 2; i++) {
        const double ramp =
            fmin(fmax(((double)i - low) / (high == low ? 0.001 : high - low), 0), 1);
        frequencies[i] = (float)(frequencies[i] * (1 - ramp + ramp / config->yarn.factor));
    }
}

static double magnitude(const Yarn *yarn, double mscale) {
    return 1 + 0.1 * fmax(mscale, 0) * log(yarn->factor);
}

static double rotary_gain(const Yarn *yarn) {
    if (yarn->attention_factor >= 0)
        return yarn->attention_factor;
    if (yarn->mscale > 0 && yarn->mscale_all_dim > 0)
        return magnitude(yarn, yarn->mscale) / magnitude(yarn, yarn->mscale_all_dim);
    return magnitude(yarn, 1);
}

Rope rope_create(Device *device, const ModelConfig *config) {
    const int64_t pairs = config->qk_rope_head_dim / 2;
    float *frequencies = allocate((size_t)pairs, sizeof *frequencies);
    // In FP32 like the reference, as far positions magnify any difference.
    for (int64_t i = 0; i < pairs; i++)
        frequencies[i] = 1 / powf((float)config->rope_theta, (float)i / (float)pairs);

    // The scale is that of the heads, though attention runs in the wider latent space.
    double gain = 1,
           scale = 1 / sqrt((double)(config->qk_nope_head_dim + config->qk_rope_head_dim));
    if (config->rope_type == ROPE_YARN) {
        range(config, frequencies);
        gain = rotary_gain(&config->yarn);
        scale *= pow(magnitude(&config->yarn, config->yarn.mscale_all_dim), 2);
    }
    const Rope rope = {
        device_tensor(device, MEMORY_BUFFERS, "rope frequencies", DTYPE_F32, 1, pairs), (float)gain,
        (float)scale};
    device_write(device, rope.frequencies, frequencies);
    free(frequencies);
    return rope;
}
