// The supported values of model_type, and what transformers defines for each.
#pragma once

#include <stdbool.h>

typedef enum {
    GLM_MOE_DSA,
    DEEPSEEK_V32,
    DEEPSEEK_V3,
    KIMI_K2,
    GLM4_MOE_LITE,
    DEEPSEEK_V2,
    GLM4_MOE,
    LLAMA,
    QWEN2,
    QWEN3,
    QWEN3_MOE,
    MODEL_TYPE_COUNT
} ModelType;

// The names, in the order of ModelType.
#define MODEL_TYPE_CHOICES                                                                   \
    "glm_moe_dsa|deepseek_v32|deepseek_v3|kimi_k2|glm4_moe_lite|deepseek_v2|glm4_moe|llama|" \
    "qwen2|qwen3|qwen3_moe"

// A set of model types is a bit mask, with one bit for each ModelType.
#define TYPE_BIT(type) (1 << (type))

enum {
    INDEXER_TYPES = TYPE_BIT(GLM_MOE_DSA) | TYPE_BIT(DEEPSEEK_V32),
    MLA_TYPES = INDEXER_TYPES | TYPE_BIT(DEEPSEEK_V3) | TYPE_BIT(KIMI_K2) |
                TYPE_BIT(GLM4_MOE_LITE) | TYPE_BIT(DEEPSEEK_V2),
    QWEN3_TYPES = TYPE_BIT(QWEN3) | TYPE_BIT(QWEN3_MOE),
    QWEN_TYPES = TYPE_BIT(QWEN2) | QWEN3_TYPES,
    GQA_TYPES = TYPE_BIT(GLM4_MOE) | TYPE_BIT(LLAMA) | QWEN_TYPES,
    // These types have DeepSeek's keys for shared experts, expert groups and multi-token
    // prediction.
    DEEPSEEK_MOE_TYPES = MLA_TYPES | TYPE_BIT(GLM4_MOE),
    MOE_TYPES = DEEPSEEK_MOE_TYPES | TYPE_BIT(QWEN3_MOE),
};

static inline bool model_type_is_among(ModelType type, unsigned types) {
    return types & TYPE_BIT(type);
}

typedef struct {
    const char *class_name; // transformers' class, without "ForCausalLM"
    const char *defaults;   // a YAML mapping of the defaults that differ from settings_table.c
} ModelTypeInfo;

extern const ModelTypeInfo MODEL_TYPES[MODEL_TYPE_COUNT];
