#include "config/engine_settings.h"

#include <stdio.h>
#include <string.h>

enum {
    DEFAULT_GLOBAL_BATCH = 8,
    MIN_MICRO_BATCHES_PER_STAGE = 4,
    DEFAULT_MICRO_BATCH_TOKENS = 2048,
    MAX_MICRO_BATCH_TOKENS = 1 << 24
};

DsaPhase dsa_phase_at(const EngineSettings *settings, int64_t step) {
    if (!model_has_indexer(&settings->model) || step <= settings->indexer.dense_steps)
        return PHASE_DENSE;
    return step <= settings->indexer.dense_steps + settings->indexer.warmup_steps
               ? PHASE_INDEXER_WARMUP
               : PHASE_SPARSE;
}

int64_t dsa_first_step(const EngineSettings *settings, DsaPhase phase) {
    return 1 + (phase > PHASE_DENSE) * settings->indexer.dense_steps +
           (phase == PHASE_SPARSE) * settings->indexer.warmup_steps;
}

bool dsa_has_phase(const EngineSettings *settings, DsaPhase phase) {
    const int64_t step = dsa_first_step(settings, phase);
    return step <= settings->train.steps && dsa_phase_at(settings, step) == phase;
}

bool lora_adapts(const LoraSettings *lora, LoraGroup group, const char *matrix) {
    if (!lora || !lora->rank)
        return false;
    char name[32];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(matrix, "."), matrix);
    return integer_list_has(&lora->targets, group) ||
           integer_list_has(&lora->targets, choice_index(LORA_TARGET_CHOICES, name));
}

int64_t mtp_layer_count(const EngineSettings *settings) {
    return settings->mtp.depth ? settings->model.num_nextn_predict_layers : 0;
}

int64_t global_batch_size(const EngineSettings *settings, int64_t dp_size) {
    const TrainSettings *t = &settings->train;
    return t->global_batch  ? t->global_batch
           : t->micro_batch ? t->micro_batch * dp_size
                            : round_up(DEFAULT_GLOBAL_BATCH, dp_size);
}

bool resolve_batch_sizes(EngineSettings *settings, int64_t dp_size, Error *error) {
    TrainSettings *t = &settings->train;
    t->global_batch = global_batch_size(settings, dp_size);
    REQUIRE(t->global_batch % dp_size == 0);
    const int64_t each = t->global_batch / dp_size, stages = settings->parallel.pp;
    if (!t->micro_batch) { // a pipeline needs many micro-batches to keep its bubble small
        const int64_t limit = stages > 1 ? each / (MIN_MICRO_BATCHES_PER_STAGE * stages) : each;
        t->micro_batch = max_i64(1, min_i64(limit, DEFAULT_MICRO_BATCH_TOKENS / t->seq_len));
        while (each % t->micro_batch)
            t->micro_batch--;
    }
    if (t->global_batch % t->micro_batch)
        return fail_input(error, "train.micro_batch (%lld) must divide train.global_batch (%lld)",
                          (long long)t->micro_batch, (long long)t->global_batch);
    if (each % t->micro_batch)
        return fail_input(error,
                          "train.micro_batch (%lld) must divide the %lld sequences that each of "
                          "%lld data-parallel ranks gets; try train.micro_batch=%lld",
                          (long long)t->micro_batch, (long long)each, (long long)dp_size,
                          (long long)gcd_i64(each, t->micro_batch));
    const int64_t tokens = t->micro_batch * t->seq_len; // rows and expert slots have 32-bit indices
    const int64_t slots = max_i64(settings->model.num_experts_per_tok, 1);
    if (tokens > min_i64(MAX_MICRO_BATCH_TOKENS, INT32_MAX / slots))
        return fail_input(
            error,
            "train.micro_batch x train.seq_len is %lld tokens, too large for one micro-batch",
            (long long)tokens);
    return true;
}
