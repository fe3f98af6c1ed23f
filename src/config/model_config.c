#include "config/model_config.h"

#include <ctype.h>
#include <string.h>

#include "base/text.h"

// Returns the highest-precedence source that sets any of the NULL-terminated `keys`, or -1.
static int highest_source(const Entries *entries, const char *const *keys) {
    int highest = -1;
    for (; *keys; keys++) {
        const Entry *entry = entries_find(entries, *keys);
        // An empty entry means unset, except that an empty mlp_only_layers is a list of no layers.
        if (entry && (entry->values.count || strcmp(*keys, "model.mlp_only_layers") == 0) &&
            (int)entry->source > highest)
            highest = (int)entry->source;
    }
    return highest;
}

#define HIGHEST_SOURCE(entries, ...) \
    highest_source(entries, (const char *const[]){__VA_ARGS__, NULL})

// A rule computes one item of a per-layer list, such as mlp_layer_types, from scalar keys such as
// first_k_dense_replace.
typedef int64_t LayerRule(const ModelConfig *model, int64_t layer);

static int64_t mlp_by_count(const ModelConfig *model, int64_t layer) {
    return layer < model->first_k_dense_replace ? MLP_DENSE : MLP_SPARSE;
}

// In qwen3_moe, every decoder_sparse_step-th layer is MoE, unless mlp_only_layers lists it.
static int64_t mlp_by_period(const ModelConfig *model, int64_t layer) {
    return (layer + 1) % model->decoder_sparse_step ||
                   integer_list_has(&model->mlp_only_layers, layer)
               ? MLP_DENSE
               : MLP_SPARSE;
}

// The first index_skip_topk_offset layers each have their own indexer. After them, every
// index_topk_freq-th layer has one.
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

static bool read_indexer_pattern(ModelConfig *model, Error *error) {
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
    int list_source = HIGHEST_SOURCE(entries, "model.indexer_types");
    const int pattern_source = HIGHEST_SOURCE(entries, "model.index_topk_pattern");
    const bool by_pattern = pattern_source > list_source;
    if (pattern_source == list_source && list_source > SOURCE_MODEL_CONFIG)
        return fail_input(error, "give model.indexer_types or model.index_topk_pattern, not both");
    if (by_pattern) {
        list_source = pattern_source;
        if (!read_indexer_pattern(model, error))
            return false;
    }
    return resolve_layers(
               model, &model->indexer_types, by_pattern ? "index_topk_pattern" : "indexer_types",
               indexer_by_period, list_source,
               HIGHEST_SOURCE(entries, "model.index_topk_freq", "model.index_skip_topk_offset"),
               error) &&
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

// Gives neutral values to the MoE settings that the model type does not have, such as one expert
// group, or no experts in a dense model. The engine can then read these fields without checking the
// model type.
static void clear_unused_routing(ModelConfig *model) {
    if (model_type_is_among(model->model_type, DEEPSEEK_MOE_TYPES))
        return;
    model->n_shared_experts = model->num_nextn_predict_layers = 0;
    model->n_group = model->topk_group = 1;
    model->routed_scaling_factor = 1;
    model->scoring_func = SCORING_SOFTMAX;
    model->topk_method = TOPK_GREEDY;
    if (model_type_is_among(model->model_type, MOE_TYPES))
        return;
    model->n_routed_experts = model->num_experts_per_tok = model->moe_intermediate_size = 0;
    model->aux_loss_alpha = 0;
    model->first_k_dense_replace = model->num_hidden_layers;
    model->mlp_layer_types.count = 0;
}

static void resolve_routing(ModelConfig *model, const Entries *entries, const Notes *notes,
                            Error *problems) {
    clear_unused_routing(model);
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
    const bool by_period = model->model_type == QWEN3_MOE;
    Error problem;
    if (!resolve_layers(model, &model->mlp_layer_types, "mlp_layer_types",
                        by_period ? mlp_by_period : mlp_by_count,
                        HIGHEST_SOURCE(entries, "model.mlp_layer_types"),
                        by_period ? HIGHEST_SOURCE(entries, "model.decoder_sparse_step",
                                                   "model.mlp_only_layers")
                                  : HIGHEST_SOURCE(entries, "model.first_k_dense_replace"),
                        &problem))
        problems_add(problems, &problem);
}

static void resolve_rope(ModelConfig *model, Error *problems) {
    RopeScaling *scaling = &model->rope_scaling;
    if (model->partial_rotary_factor != 1 && model->model_type != GLM4_MOE)
        problems_add_input(problems, "model.rope_parameters.partial_rotary_factor must be 1, "
                                     "except for model_type glm4_moe");
    if (model->rope_type == ROPE_DEFAULT)
        return;
    if (!scaling->original_max_position_embeddings)
        scaling->original_max_position_embeddings = model->max_position_embeddings;
    if (model->rope_type != ROPE_YARN && model_has_mla(model))
        problems_add_input(problems,
                           "model.rope_parameters.rope_type must be default or yarn in MLA");
    else if (scaling->factor < 1)
        problems_add_input(problems, "RoPE scaling needs model.rope_parameters.factor");
    if (model->rope_type == ROPE_LLAMA3 &&
        !(scaling->low_freq_factor > 0 && scaling->high_freq_factor > scaling->low_freq_factor))
        problems_add_input(problems, "llama3 scaling needs model.rope_parameters.low_freq_factor, "
                                     "and a larger high_freq_factor");
}

// In MLA, num_key_value_heads and qk_head_dim follow from other keys, and must agree with them. The
// check is skipped if a higher-precedence source changed one of those other keys, as when the
// command line overrides the num_attention_heads of a config.json.
static void check_redundant_keys(const ModelConfig *m, const Entries *entries, Error *problems) {
    if (m->num_key_value_heads && m->num_key_value_heads != m->num_attention_heads &&
        HIGHEST_SOURCE(entries, "model.num_key_value_heads") >=
            HIGHEST_SOURCE(entries, "model.num_attention_heads"))
        problems_add_input(
            problems,
            "model.num_key_value_heads (%lld) must equal num_attention_heads (%lld) in MLA",
            (long long)m->num_key_value_heads, (long long)m->num_attention_heads);
    if (m->qk_head_dim && m->qk_head_dim != m->qk_nope_head_dim + m->qk_rope_head_dim &&
        HIGHEST_SOURCE(entries, "model.qk_head_dim") >=
            HIGHEST_SOURCE(entries, "model.qk_nope_head_dim", "model.qk_rope_head_dim"))
        problems_add_input(problems,
                           "model.qk_head_dim (%lld) must be qk_nope_head_dim + qk_rope_head_dim",
                           (long long)m->qk_head_dim);
}

static void resolve_mla(ModelConfig *m, const Entries *entries, Error *problems) {
    check_redundant_keys(m, entries, problems);
    if (m->attention_bias)
        problems_add_input(problems, "model.attention_bias is not supported in MLA");
    if (m->qk_rope_head_dim % 2)
        problems_add_input(
            problems, "model.qk_rope_head_dim must be even, since RoPE rotates pairs, not %lld",
            (long long)m->qk_rope_head_dim);
    m->num_key_value_heads = m->num_attention_heads;
    m->rotary_dim = m->qk_rope_head_dim;
    m->head_dim = 0;
    m->use_qk_norm = false;
}

static void resolve_gqa(ModelConfig *m, Error *problems) {
    const ModelType type = m->model_type;
    m->kv_lora_rank = m->q_lora_rank = m->qk_head_dim = 0;
    m->qk_nope_head_dim = m->qk_rope_head_dim = m->v_head_dim = 0;
    m->rope_interleave = false;
    m->qkv_bias = m->attention_bias || type == QWEN2;
    m->o_bias = m->attention_bias && type != QWEN2 && type != GLM4_MOE;
    m->use_qk_norm = type == GLM4_MOE ? m->use_qk_norm : model_type_is_among(type, QWEN3_TYPES);
    if (!m->num_key_value_heads)
        m->num_key_value_heads = m->num_attention_heads;
    if (m->head_dim < 2) // a null head_dim is stored as 1
        m->head_dim = m->hidden_size / m->num_attention_heads;
    m->rotary_dim = (int64_t)((double)m->head_dim * m->partial_rotary_factor);
    if (m->num_attention_heads % m->num_key_value_heads)
        problems_add_input(
            problems, "model.num_key_value_heads (%lld) must divide num_attention_heads (%lld)",
            (long long)m->num_key_value_heads, (long long)m->num_attention_heads);
    if (m->rotary_dim < 2 || m->rotary_dim % 2)
        problems_add_input(problems,
                           "model.head_dim (%lld) leaves RoPE %lld dimensions, which must be even "
                           "and at least 2, since RoPE rotates pairs",
                           (long long)m->head_dim, (long long)m->rotary_dim);
}

// Refuses a model in which any layer has something other than full or DSA attention. Many configs
// have a sliding_window that changes nothing, because no layer uses it or it spans the whole
// context, and those are accepted.
static void check_full_attention(const ModelConfig *m, Error *problems) {
    static const char *const SUPPORTED[] = {"full_attention", "attention", "indexed_attention",
                                            "deepseek_sparse_attention", NULL};
    // In qwen2 and qwen3, layer_types says which layers use the window. Without that list, the
    // layers after the first max_window_layers use it. In other types, all layers do.
    const bool is_per_layer = m->model_type == QWEN2 || m->model_type == QWEN3;
    const bool has_window = m->use_sliding_window && m->sliding_window &&
                            m->sliding_window < m->max_position_embeddings;
    for (size_t i = 0; i < m->layer_types.count && (int64_t)i < m->num_hidden_layers; i++) {
        if (!text_is_among(m->layer_types.items[i], SUPPORTED)) {
            problems_add_input(problems,
                               "model.layer_types: layer %zu has %s, which is not supported", i,
                               m->layer_types.items[i]);
            return;
        }
    }
    if (has_window &&
        !(is_per_layer && (m->layer_types.count || m->num_hidden_layers <= m->max_window_layers)))
        problems_add_input(
            problems, "model.sliding_window is %lld, but sliding-window attention is not supported",
            (long long)m->sliding_window);
}

static void check_experts(const ModelConfig *m, Error *problems) {
    const long long experts = m->n_routed_experts, chosen = m->num_experts_per_tok,
                    groups = m->n_group;
    const long long kept = m->topk_group;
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
    if (!model_type_is_among(type, DEEPSEEK_MOE_TYPES))
        return read;
    read.rope_interleave |= model_has_mla(model) && type != DEEPSEEK_V3 && type != GLM4_MOE_LITE;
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
    if (model->mlp_bias && model->model_type != LLAMA)
        problems_add_input(problems, "model.mlp_bias is supported only for model_type llama");
    if (model_has_mla(model))
        resolve_mla(model, entries, problems);
    else
        resolve_gqa(model, problems);
    check_full_attention(model, problems);
    resolve_routing(model, entries, notes, problems);
    check_experts(model, problems);
    resolve_rope(model, problems);
    if (model_has_indexer(model))
        resolve_indexer(model, entries, problems);
}
