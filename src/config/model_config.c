#include "config/model_config.h"

#include <ctype.h>
#include <string.h>

// Returns the highest-precedence source that sets any of the NULL-terminated `keys`, or -1.
static int latest_source(const Entries *entries, const char *const *keys) {
    int latest = -1;
    for (; *keys; keys++) {
        const Entry *entry = entries_find(entries, *keys);
        if (entry && entry->values.count && (int)entry->source > latest)
            latest = (int)entry->source;
    }
    return latest;
}

#define LATEST(entries, ...) latest_source(entries, (const char *const[]){__VA_ARGS__, NULL})

typedef int64_t LayerRule(const ModelConfig *model, int64_t layer);

static int64_t mlp_by_count(const ModelConfig *model, int64_t layer) {
    return layer < model->first_k_dense_replace ? MLP_DENSE : MLP_SPARSE;
}

static int64_t indexer_by_period(const ModelConfig *model, int64_t layer) {
    const int64_t place = max_i64(layer + 1 - model->index_skip_topk_offset, 0);
    return place % model->index_topk_freq == 0 ? INDEXER_FULL : INDEXER_SHARED;
}

// As in transformers, a per-layer list overrides the rule that would generate it, unless the rule's
// source has higher precedence. The list is truncated to the number of layers. A list that is too
// short is extended by the rule, but only if its existing items match the rule.
static bool resolve_layers(const ModelConfig *model, IntegerList *list, const char *key,
                           LayerRule *rule, int list_source, int rule_source, Error *error) {
    if (rule_source > list_source)
        list->count = 0;
    const size_t layers = (size_t)model->num_hidden_layers;
    bool agrees = true;
    for (size_t i = 0; i < list->count && i < layers; i++)
        agrees &= list->items[i] == rule(model, (int64_t)i);
    if (!agrees && list->count < layers)
        return fail_input(error, "model.%s covers %zu layers, but model.num_hidden_layers is %zu",
                          key, list->count, layers);
    if (!agrees && rule_source == list_source && rule_source > SOURCE_MODEL_CONFIG)
        return fail_input(error,
                          "model.%s contradicts a setting it replaces; give only one of them", key);
    list->items = reallocate(list->items, layers, sizeof *list->items);
    for (size_t i = list->count; i < layers; i++)
        list->items[i] = rule(model, (int64_t)i);
    list->count = layers;
    return true;
}

static bool read_pattern(ModelConfig *model, Error *error) {
    const char *pattern = model->index_topk_pattern;
    IntegerList *types = &model->indexer_types;
    if (pattern[strspn(pattern, "FSfs")])
        return fail_input(error,
                          "model.index_topk_pattern must have an F or S for each layer, not '%s'",
                          pattern);
    types->count = strlen(pattern);
    types->items = reallocate(types->items, types->count, sizeof *types->items);
    for (size_t i = 0; i < types->count; i++)
        types->items[i] = toupper(pattern[i]) == 'F' ? INDEXER_FULL : INDEXER_SHARED;
    return true;
}

static bool resolve_indexer_types(ModelConfig *model, const Entries *entries, Error *error) {
    int list_source = LATEST(entries, "model.indexer_types");
    const int pattern_source = LATEST(entries, "model.index_topk_pattern");
    const bool by_pattern = pattern_source > list_source;
    if (pattern_source == list_source && list_source > SOURCE_MODEL_CONFIG)
        return fail_input(error, "give model.indexer_types or model.index_topk_pattern, not both");
    if (by_pattern) {
        list_source = pattern_source;
        if (!read_pattern(model, error))
            return false;
    }
    return resolve_layers(
               model, &model->indexer_types, by_pattern ? "index_topk_pattern" : "indexer_types",
               indexer_by_period, list_source,
               LATEST(entries, "model.index_topk_freq", "model.index_skip_topk_offset"), error) &&
           (model->indexer_types.items[0] == INDEXER_FULL ||
            fail_input(error, "model.indexer_types: layer 0 must be full, as it has no earlier "
                              "indexer to share"));
}

static void resolve_indexer(ModelConfig *model, const Entries *entries, Error *problems) {
    Error problem;
    if (!resolve_indexer_types(model, entries, &problem))
        problems_add(problems, &problem);
    if (!model->q_lora_rank)
        problems_add_input(problems, "model.q_lora_rank cannot be null in a model with an indexer, "
                                     "which reads the query latent");
    if (model->qk_rope_head_dim > model->index_head_dim)
        problems_add_input(problems,
                           "model.index_head_dim (%lld) must be at least qk_rope_head_dim (%lld)",
                           (long long)model->index_head_dim, (long long)model->qk_rope_head_dim);
}

static void resolve_routing(ModelConfig *model, const Entries *entries, const Notes *notes,
                            Error *problems) {
    if (model->topk_method == TOPK_GREEDY && model->n_group > 1)
        note(notes, "model.n_group has no effect, as model.topk_method is greedy");
    if (model->topk_method == TOPK_GREEDY || !model->n_group)
        model->n_group = model->topk_group = 1;
    if (!model->topk_group)
        model->topk_group = model->n_group;
    if (model->model_type == DEEPSEEK_V2 && model->norm_topk_prob)
        problems_add_input(
            problems,
            "model.norm_topk_prob must be false for deepseek_v2: transformers ignores it there");
    Error problem;
    if (!resolve_layers(model, &model->mlp_layer_types, "mlp_layer_types", mlp_by_count,
                        LATEST(entries, "model.mlp_layer_types"),
                        LATEST(entries, "model.first_k_dense_replace"), &problem))
        problems_add(problems, &problem);
}

static void resolve_yarn(ModelConfig *model, Error *problems) {
    if (!model->yarn.original_max_position_embeddings)
        model->yarn.original_max_position_embeddings = model->max_position_embeddings;
    if (model->yarn.factor < 1)
        problems_add_input(problems, "YaRN needs model.rope_parameters.factor");
}

// A redundant key must match its input keys, unless a higher-precedence source set an input.
static void check_redundant_keys(const ModelConfig *m, const Entries *entries, Error *problems) {
    if (m->num_key_value_heads && m->num_key_value_heads != m->num_attention_heads &&
        LATEST(entries, "model.num_key_value_heads") >=
            LATEST(entries, "model.num_attention_heads"))
        problems_add_input(
            problems,
            "model.num_key_value_heads (%lld) must equal num_attention_heads (%lld) in MLA",
            (long long)m->num_key_value_heads, (long long)m->num_attention_heads);
    if (m->qk_head_dim && m->qk_head_dim != m->qk_nope_head_dim + m->qk_rope_head_dim &&
        LATEST(entries, "model.qk_head_dim") >=
            LATEST(entries, "model.qk_nope_head_dim", "model.qk_rope_head_dim"))
        problems_add_input(problems,
                           "model.qk_head_dim (%lld) must be qk_nope_head_dim + qk_rope_head_dim",
                           (long long)m->qk_head_dim);
}

static void check_shapes(const ModelConfig *m, Error *problems) {
    const long long experts = m->n_routed_experts, chosen = m->num_experts_per_tok,
                    groups = m->n_group;
    const long long kept = m->topk_group, rope = m->qk_rope_head_dim;
    if (rope % 2)
        problems_add_input(
            problems, "model.qk_rope_head_dim must be even, since RoPE rotates pairs, not %lld",
            rope);
    if (experts % groups)
        problems_add_input(problems, "model.n_group (%lld) must divide n_routed_experts (%lld)",
                           groups, experts);
    if (kept > groups)
        problems_add_input(problems, "model.topk_group (%lld) exceeds n_group (%lld)", kept,
                           groups);
    if (chosen > experts)
        problems_add_input(problems,
                           "model.num_experts_per_tok (%lld) exceeds n_routed_experts (%lld)",
                           chosen, experts);
    else if (experts % groups == 0 && chosen > experts / groups * kept)
        problems_add_input(
            problems,
            "model.num_experts_per_tok (%lld) exceeds the %lld experts in the topk_group "
            "groups that a token may use",
            chosen, experts / groups * kept);
}

ModelConfig model_as_transformers_reads(const ModelConfig *model) {
    const ModelType type = model->model_type;
    ModelConfig read = *model;
    read.rope_interleave |= type != DEEPSEEK_V3 && type != GLM4_MOE_LITE;
    if (model_has_indexer(model))
        read.indexer_rope_interleave = type == GLM_MOE_DSA;
    read.scoring_func = type == DEEPSEEK_V2 ? SCORING_SOFTMAX : SCORING_SIGMOID;
    if (type != DEEPSEEK_V2)
        read.topk_method = TOPK_NOAUX_TC;
    else if (model->topk_method == TOPK_NOAUX_TC)
        read.topk_method = TOPK_GREEDY;
    return read;
}

void model_config_derive(ModelConfig *model, const Entries *entries, const Notes *notes,
                         Error *problems) {
    if (model->pad_token_id >= model->vocab_size) {
        note(notes, "model.pad_token_id (%lld) is outside the vocabulary, so no token is padding",
             (long long)model->pad_token_id);
        model->pad_token_id = -1;
    }
    // GLM's latent norms default to rms_norm_eps, as in Megatron-Core, MaxText, vLLM and SGLang.
    if ((model->model_type == GLM_MOE_DSA || model->model_type == GLM4_MOE_LITE) &&
        !entries_find(entries, "model.latent_norm_eps"))
        model->latent_norm_eps = model->rms_norm_eps;
    check_redundant_keys(model, entries, problems);
    resolve_routing(model, entries, notes, problems);
    check_shapes(model, problems);
    if (model->rope_type == ROPE_YARN)
        resolve_yarn(model, problems);
    if (model_has_indexer(model))
        resolve_indexer(model, entries, problems);
}
