#include "run/hf/peft_import.h"

#include <stdlib.h>

#include "base/json.h"

static const char BASE_LAYER[] = ".base_layer";

static bool targets_experts(const PeftAdapter *adapter, const FusedExpert *fused) {
    return adapter_targets_parameter(adapter->config, fused->parameter.text, fused->module.text);
}

// Returns the name of expert 0's weight in the fused parameter that `module` adapts. PEFT wraps the
// experts module once for each adapted parameter, and the tensor names do not say which parameter
// that is. If both are adapted, the inner wrapper (whose name ends in .base_layer) is for
// gate_up_proj, and the outer one is for down_proj.
static TensorName fused_weight(const PeftAdapter *adapter, TensorName module) {
    const bool is_inner = name_strip(&module, BASE_LAYER);
    const TensorName down = tensor_name("%s.0.down_proj.weight", module.text);
    const FusedExpert fused = fused_expert_of(down.text);
    return !is_inner && targets_experts(adapter, &fused)
               ? down
               : tensor_name("%s.0.gate_proj.weight", module.text);
}

// With ensure_weight_tying, PEFT gives the output head the embedding's adapter without listing it.
static bool is_target(const PeftAdapter *adapter, const char *module, const char *weight,
                      const FusedExpert *fused) {
    const json_t *config = adapter->config;
    if (fused->expert >= 0)
        return targets_experts(adapter, fused);
    if (ends_with(module, ".mlp.gate"))
        return adapter_targets_parameter(config, weight, module);
    return adapter_targets_module(config, module) ||
           adapter_targets_parameter(config, weight, "") ||
           (ends_with(weight, HEAD_NAME) &&
            json_is_true(json_object_get(config, "ensure_weight_tying")));
}

// An adapter may have separate A and B matrices for each expert, which PEFT fuses when it loads
// them. Returns whether the update keeps its scale when that happens. A rank_pattern, an
// alpha_pattern or rsLoRA can change the scale, and Moxie's result would then differ from PEFT's.
static bool keeps_scale_when_fused(const PeftAdapter *adapter, const FusedExpert *fused,
                                   LoraSize size) {
    const LoraSize whole = adapter_size(adapter->config, fused->parameter.text);
    return whole.alpha / (double)whole.rank == size.alpha / (double)size.rank &&
           (fused->parts == 1 || !json_is_true(json_object_get(adapter->config, "use_rslora")));
}

static bool add_lora_matrix(PeftAdapter *adapter, const json_t *weights, TensorName module,
                            const char *role, const char *tensor, Error *error) {
    TensorName outer = module;
    name_strip(&outer, BASE_LAYER);
    const bool is_fused = ends_with(outer.text, ".mlp.experts");
    const TensorName weight =
        is_fused ? fused_weight(adapter, module) : tensor_name("%s.weight", module.text);
    const FusedExpert fused = fused_expert_of(weight.text);
    if (!names_find(weights, name_unwrapped(weight.text).text))
        return fail_input(error, "%s is for a weight that the model does not have", tensor);
    const TensorName key = name_unwrapped(is_fused ? fused.parameter.text : weight.text);
    if (!json_object_get(adapter->updates, key.text))
        json_object_set_new(adapter->updates, key.text, json_object());
    json_t *update = json_object_get(adapter->updates, key.text);
    if (!is_target(adapter, module.text, weight.text, &fused) || json_object_get(update, role))
        return fail_input(error, "%s is for a module that %s does not target", tensor, PEFT_CONFIG);
    const bool is_parameter = ends_with(module.text, ".mlp.gate") ||
                              adapter_targets_parameter(adapter->config, weight.text, "");
    const LoraSize size = adapter_size(adapter->config, is_fused       ? fused.parameter.text
                                                        : is_parameter ? weight.text
                                                                       : module.text);
    if (fused.expert >= 0 && !is_fused && !keeps_scale_when_fused(adapter, &fused, size))
        return fail_input(error, "%s would not keep its rank and scale when PEFT fuses the experts",
                          tensor);
    json_object_update_new(update, json_pack("{s:s, s:I, s:f}", role, tensor, "rank",
                                             (json_int_t)size.rank, "alpha", size.alpha));
    return true;
}

// Records the rows that trainable_token_indices replaces. If the vocabulary was resized, PEFT saves
// the embedding's rows a second time under the name of a tied output head. PEFT never reads that
// copy, so it is skipped.
static bool add_token_rows(PeftAdapter *adapter, const char *module, const char *tensor,
                           Error *error) {
    json_t *ids = adapter_token_indices(adapter->config, module);
    const TensorName weight = name_unwrapped(tensor_name("%s.weight", module).text);
    if (!ids && adapter->ties_embeddings && strcmp(weight.text, HEAD_NAME) == 0)
        return true;
    if (!json_is_array(ids) || !name_spans_vocabulary(weight.text))
        return fail_input(error, "%s is for a module that %s does not target", tensor, PEFT_CONFIG);
    json_object_set_new(adapter->token_rows, weight.text,
                        json_pack("{s:s, s:O}", "tensor", tensor, "ids", ids));
    return true;
}

// Replaces `part`, such as ".base_layer.", with a single dot if the name contains it.
static void remove_part(TensorName *name, const char *part) {
    const char *place = strstr(name->text, part);
    if (place)
        *name = tensor_name("%.*s.%s", (int)(place - name->text), name->text, place + strlen(part));
}

static bool add_tensor(PeftAdapter *adapter, const json_t *weights, const char *tensor,
                       Error *error) {
    static const char *const MATRICES[][2] = {{".lora_A.weight", "a"},
                                              {".lora_B.weight", "b"},
                                              {".lora_embedding_A", "a"},
                                              {".lora_embedding_B", "b"}};
    TensorName name =
        tensor_name("%s", tensor + (starts_with(tensor, PEFT_PREFIX) ? strlen(PEFT_PREFIX) : 0));
    if (name_is_vision_tensor(name.text))
        return true;
    for (size_t i = 0; i < COUNT_OF(MATRICES); i++) {
        if (name_strip(&name, MATRICES[i][0]))
            return add_lora_matrix(adapter, weights, name, MATRICES[i][1], tensor, error);
    }
    if (name_strip(&name, ".token_adapter.trainable_tokens_delta"))
        return add_token_rows(adapter, name.text, tensor, error);
    name = name_unwrapped(name.text);
    // PEFT wraps a module in modules_to_save, and keeps the untrained module as original_module. If
    // the vocabulary was resized, PEFT saves that module's weights too, but they are not used.
    if (strstr(name.text, ".original_module."))
        return true;
    remove_part(&name, ".token_adapter.");
    remove_part(&name, ".base_layer.");
    remove_part(&name, ".modules_to_save.");
    TensorName weight = name;
    if (name_strip(&weight, ".experts.gate_up_proj") || name_strip(&weight, ".experts.down_proj"))
        weight = tensor_name("%s.experts.0.down_proj.weight", weight.text);
    if (!names_find(weights, weight.text))
        return fail_input(error, "%s is neither a LoRA matrix nor one of the model's weights",
                          tensor);
    json_object_set_new(adapter->replacements, name.text, json_string(tensor));
    return true;
}

static bool saves_copy_of(const PeftAdapter *adapter, const char *weight) {
    TensorName module = tensor_name("%s", weight);
    name_strip(&module, ".weight");
    return json_object_get(adapter->replacements, weight) &&
           adapter_saves_module(adapter->config, module.text);
}

bool adapter_trains_embeddings(const PeftAdapter *adapter) {
    return saves_copy_of(adapter, EMBEDDING_NAME) || saves_copy_of(adapter, HEAD_NAME) ||
           json_object_size(adapter->token_rows);
}

// For tied embeddings, makes the tensor that replaces the weight `saved` replace the weight `other`
// too, if PEFT would. PEFT loads a saved embedding into the model's own tensor, which the tied
// output head shares. But a module in modules_to_save is a separate copy, which the other module
// uses only if ensure_weight_tying is set.
static void share_replacement(PeftAdapter *adapter, const char *saved, const char *other) {
    json_t *tensor = json_object_get(adapter->replacements, saved);
    if (tensor && !json_object_get(adapter->replacements, other) &&
        (!saves_copy_of(adapter, saved) ||
         json_is_true(json_object_get(adapter->config, "ensure_weight_tying"))))
        json_object_set(adapter->replacements, other, tensor);
}

bool adapter_read(PeftAdapter *adapter, const json_t *weights, Error *error) {
    ModelFolder *folder = &adapter->tensors.folder;
    adapter->updates = json_object();
    adapter->replacements = json_object();
    adapter->token_rows = json_object();
    bool ok = adapter_config_check(adapter->config, error) &&
              archive_list(&adapter->tensors, PEFT_WEIGHTS, error) &&
              peft_saved_vocab_size(folder, &adapter->vocab_size, error) &&
              (adapter->tensors.tensor_count || fail_input(error, "%s is empty", PEFT_WEIGHTS));
    for (size_t i = 0; ok && i < adapter->tensors.tensor_count; i++)
        ok = add_tensor(adapter, weights, adapter->tensors.tensors[i].name, error);
    if (ok && adapter->ties_embeddings) {
        share_replacement(adapter, EMBEDDING_NAME, HEAD_NAME);
        share_replacement(adapter, HEAD_NAME, EMBEDDING_NAME);
        json_t *tokens = json_object_get(adapter->token_rows, EMBEDDING_NAME);
        if (tokens && !json_object_get(adapter->token_rows, HEAD_NAME))
            json_object_set(adapter->token_rows, HEAD_NAME, tokens);
    }
    return ok ||
           fail_with_context(error,
                             "cannot apply the PEFT adapter in %s (merge it with PEFT, or use a "
                             "folder without its %s)",
                             folder->name, PEFT_CONFIG);
}

void adapter_close(PeftAdapter *adapter) {
    archive_close(&adapter->tensors);
    json_decref(adapter->token_rows);
    json_decref(adapter->replacements);
    json_decref(adapter->updates);
    json_decref(adapter->config);
    *adapter = (PeftAdapter){0};
}

// Returns the weight's entry in `updates`, or NULL. If the entry is for a layer's fused experts,
// `*fused` gives the weight's position among them. Otherwise `fused->expert` is -1.
static const json_t *update_of(const PeftAdapter *adapter, const char *weight, FusedExpert *fused) {
    *fused = fused_expert_of(weight);
    const json_t *shared = json_object_get(adapter->updates, fused->parameter.text);
    if (!shared)
        fused->expert = -1;
    return shared ? shared : json_object_get(adapter->updates, weight);
}

LoraSize adapter_update_size(const PeftAdapter *adapter, const char *weight) {
    const json_t *update = update_of(adapter, weight, &(FusedExpert){0});
    return (LoraSize){json_get_integer(update, "rank"), json_get_number(update, "alpha")};
}

// Narrows the A and B matrices of fused experts to those of one expert's weight, and returns false
// if their shapes do not fit. With n experts, each expert has `rank` consecutive rows of A and
// every n-th column of B. Its gate and up projections share those, and each takes half of B's rows.
static bool select_expert(LoraUpdate *update, const FusedExpert *fused, Shape shape, int64_t rank) {
    const int64_t rows = shape.sizes[0], cols = shape.sizes[1],
                  experts = update->a.shape.sizes[0] / rank;
    if (fused->expert >= experts ||
        !shape_equal(update->a.shape, (Shape){2, {experts * rank, cols}}) ||
        !shape_equal(update->b.shape, (Shape){2, {fused->parts * rows, experts * rank}}))
        return false;
    update->a.shape.sizes[0] = rank;
    update->a.first_row = fused->expert * rank;
    update->b.shape = (Shape){2, {rows, rank}};
    update->b.first_row = fused->part * rows;
    update->b.first_col = fused->expert;
    update->b.col_step = experts;
    return true;
}

bool adapter_find_update(PeftAdapter *adapter, const char *weight, Shape shape, LoraUpdate *update,
                         Error *error) {
    FusedExpert fused;
    const json_t *entry = update_of(adapter, weight, &fused);
    if (!entry)
        return true;
    const char *a = json_get_string(entry, "a"), *b = json_get_string(entry, "b");
    const int64_t rank = json_get_integer(entry, "rank");
    const Quantization none = quantization_default();
    if (a && b &&
        !(encoded_find(&update->a, &adapter->tensors, a, &none, error) &&
          encoded_find(&update->b, &adapter->tensors, b, &none, error)))
        return false;
    const bool is_transposed = update->is_transposed = a && ends_with(a, ".lora_embedding_A");
    update->scale = (float)(json_get_number(entry, "alpha") / (double)rank);
    return (a && b && shape.rank == 2 &&
            (fused.expert < 0 || select_expert(update, &fused, shape, rank)) &&
            shape_equal(update->a.shape, (Shape){2, {rank, shape.sizes[!is_transposed]}}) &&
            shape_equal(update->b.shape, (Shape){2, {shape.sizes[is_transposed], rank}})) ||
           fail_input(
               error,
               "%s: the adapter of %s does not match that weight or the rank and scale in %s",
               adapter->tensors.folder.name, weight, PEFT_CONFIG);
}

bool adapter_find_tokens(PeftAdapter *adapter, const char *weight, Shape shape, TokenRows *tokens,
                         Error *error) {
    const json_t *entry = json_object_get(adapter->token_rows, weight),
                 *ids = tokens->ids = json_object_get(entry, "ids");
    const Quantization none = quantization_default();
    if (!entry)
        return true;
    if (!encoded_find(&tokens->rows, &adapter->tensors, json_get_string(entry, "tensor"), &none,
                      error))
        return false;
    bool fits =
        shape.rank == 2 && shape_equal(tokens->rows.shape,
                                       (Shape){2, {(int64_t)json_array_size(ids), shape.sizes[1]}});
    for (size_t i = 0; i < json_array_size(ids); i++)
        fits &= json_is_integer(json_array_get(ids, i)) &&
                range_has((Range){0, shape.sizes[0]}, json_integer_value(json_array_get(ids, i)));
    return fits ||
           fail_input(error, "%s: trainable_token_indices does not fit %s, or %s of shape %s",
                      adapter->tensors.folder.name, tokens->rows.values->name, weight,
                      format_shape(shape).text);
}
