#include "run/hf/tensor_names.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"

const char EMBEDDING_NAME[] = "model.embed_tokens.weight", HEAD_NAME[] = "lm_head.weight";

static const char EXPERTS[] = ".mlp.experts.";

TensorName tensor_name(const char *format, ...) {
    TensorName name;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name.text, sizeof name.text, format, arguments);
    va_end(arguments);
    return name;
}

bool name_strip(TensorName *name, const char *end) {
    const bool found = ends_with(name->text, end);
    if (found)
        name->text[strlen(name->text) - strlen(end)] = '\0';
    return found;
}

int64_t name_layer(const char *name, const char **rest) {
    static const char LAYERS[] = "model.layers.";
    if (!starts_with(name, LAYERS) || !isdigit((unsigned char)name[strlen(LAYERS)]))
        return -1;
    char *end;
    const int64_t layer = strtoll(name + strlen(LAYERS), &end, 10);
    if (rest)
        *rest = end;
    return *end == '.' && layer < INT32_MAX ? layer : -1;
}

int64_t name_expert(const char *name) {
    const char *place = strstr(name, EXPERTS);
    char *end = NULL;
    const int64_t expert = place ? strtoll(place + strlen(EXPERTS), &end, 10) : -1;
    return end && *end == '.' && expert < INT32_MAX ? expert : -1;
}

const char *tied_tensor_name(const char *name) {
    const char *rest;
    if (name_layer(name, &rest) < 0)
        return NULL;
    if (strcmp(rest, ".embed_tokens.weight") == 0)
        return EMBEDDING_NAME;
    return strcmp(rest, ".shared_head.head.weight") == 0 ? HEAD_NAME : NULL;
}

bool name_is_lora_matrix(const char *name, TensorName *weight) {
    const bool found = ends_with(name, ".lora_A.weight") || ends_with(name, ".lora_B.weight");
    if (found)
        *weight = tensor_name("%.*s.weight", (int)(strlen(name) - strlen(".lora_A.weight")), name);
    return found;
}

bool name_spans_vocabulary(const char *name) {
    return strcmp(name, EMBEDDING_NAME) == 0 || strcmp(name, HEAD_NAME) == 0 ||
           tied_tensor_name(name);
}

// Skips a leading "model.". Kimi-K2.5's released checkpoint has names such as vision_tower.*, which
// transformers 5 saves as model.vision_tower.*.
static const char *within_wrapper(const char *stored) {
    return stored + (starts_with(stored, "model.") ? strlen("model.") : 0);
}

bool name_is_vision_tensor(const char *stored) {
    return starts_with(within_wrapper(stored), "vision_tower.") ||
           starts_with(within_wrapper(stored), "mm_projector.");
}

// When transformers 5 saves Kimi-K2.5, it renames the layers to "blocks", as in the vision tower.
TensorName name_unwrapped(const char *stored) {
    static const char TEXT_MODEL[] = "language_model.", BLOCKS[] = "model.blocks.";
    const char *inner = within_wrapper(stored);
    if (!starts_with(inner, TEXT_MODEL))
        return tensor_name("%s", stored);
    const char *rest = inner + strlen(TEXT_MODEL);
    if (starts_with(rest, BLOCKS))
        return tensor_name("model.layers.%s", rest + strlen(BLOCKS));
    return tensor_name("%.*s%s", (int)(inner - stored), stored, rest);
}

TensorName name_in_model(const char *stored) {
    TensorName name = name_unwrapped(stored);
    if (ends_with(name.text, ".weight_packed"))
        name_strip(&name, "_packed");
    return name;
}

FusedExpert fused_expert_of(const char *weight) {
    const bool is_down = ends_with(weight, ".down_proj.weight"),
               is_up = ends_with(weight, ".up_proj.weight");
    const char *experts = strstr(weight, EXPERTS);
    if (!experts || name_expert(weight) < 0 ||
        !(is_down || is_up || ends_with(weight, ".gate_proj.weight")))
        return (FusedExpert){-1};
    const int stem = (int)(experts + strlen(EXPERTS) - weight);
    return (FusedExpert){name_expert(weight), is_up, is_down ? 1 : 2,
                         tensor_name("%.*s%s_proj", stem, weight, is_down ? "down" : "gate_up"),
                         tensor_name("%.*s%s_proj", stem, weight,
                                     is_down ? "down"
                                     : is_up ? "up"
                                             : "gate")};
}

const char *names_find(const json_t *names, const char *weight) {
    const char *stored = json_get_string(names, weight);
    if (stored)
        return stored;
    const FusedExpert fused = fused_expert_of(weight);
    return fused.expert < 0 ? NULL : json_get_string(names, fused.parameter.text);
}
