#include "run/hf/peft_export.h"

#include <math.h>

#include "base/json.h"
#include "config/hub_name.h"
#include "run/hf/config_file.h"

// PEFT matches targets as suffixes of module names. Dense MLPs, shared experts and routed experts
// all have a gate_proj, up_proj and down_proj. So a target includes its parent module's name,
// unless that projection has an adapter in every kind of MLP that the model type has.
static json_t *target_modules(const Import *import, const LoraSettings *lora) {
    json_t *seen = json_object(), *targets = json_array();
    for (size_t i = 0; i < import->inventory.count; i++) {
        const char *name = import->inventory.items[i].name, *end = strstr(name, ".lora_A.");
        if (!end || import_is_mtp(import, name))
            continue;
        const char *leaf = end;
        while (leaf[-1] != '.')
            leaf--;
        const bool all_mlps =
            !import->model->n_routed_experts ||
            (lora_adapts(lora, LORA_MLP, leaf) && lora_adapts(lora, LORA_EXPERTS, leaf));
        const char *parent = all_mlps || !strstr(name, ".mlp.") ? ""
                             : strstr(name, ".shared_experts.") ? "shared_experts."
                             : strstr(name, ".experts.")        ? "experts."
                                                                : "mlp.";
        json_t *target = json_sprintf("%s%.*s", parent, (int)(end - leaf), leaf);
        if (!json_object_get(seen, json_string_value(target)))
            json_array_append(targets, target);
        json_object_set_new(seen, json_string_value(target), target);
    }
    json_decref(seen);
    return targets;
}

// transformers fuses the routed experts' gate_proj and up_proj, so PEFT 0.22 refuses an adapter on
// only one of them. If both have adapters but down_proj has none, PEFT drops those two adapters
// with a warning.
bool peft_check_targets(const Recipe *run, Error *error) {
    const bool gate = lora_adapts(&run->lora, LORA_EXPERTS, "gate_proj"),
               up = lora_adapts(&run->lora, LORA_EXPERTS, "up_proj"),
               down = lora_adapts(&run->lora, LORA_EXPERTS, "down_proj");
    return !recipe_has_experts(run) || (!gate && !up) || (gate && up && down) ||
           fail_input(error, "PEFT reads adapters of the routed experts only if they are on "
                             "down_proj alone or on all three matrices, and this run's are not; "
                             "export it with --adapters merged");
}

const char *peft_base(const WeightSource *source) {
    return json_get_string(source->record, "origin");
}

// Whether the base model's weights have changed since the run began, so that the adapters would
// silently give a different model. A missing folder counts as unchanged, since it may have moved.
static bool was_overwritten(const char *folder, const WeightSource *source) {
    json_t *checksums = json_object_get(source->record, "checksums");
    Archive archive = {0};
    Error unused;
    bool same = true;
    if (checksums && path_is_folder(folder) &&
        archive_open_model(&archive, folder, NULL, &unused)) {
        archive.progress_counter = source->files.progress_counter;
        archive_expect_checksums(&archive, checksums);
        for (size_t i = 0; same && i < archive.tensor_count; i++) {
            ArchiveTensor *tensor = &archive.tensors[i];
            if (tensor->slices->unverified && archive_find(&archive, tensor->name, &unused))
                same = archive_verify(&archive, tensor, region_of_shape(tensor->shape), &unused);
        }
    }
    archive_close(&archive);
    return !same;
}

static void write_base_model_name(json_t *config, const Recipe *recipe, const Import *import,
                                  const Notes *notes) {
    const char *origin = peft_base(import->source);
    HubName name;
    // An adapter with its own embeddings may have another vocabulary size than its base model, so
    // the comparison below ignores that size.
    Recipe of_base = *recipe;
    if (recipe->lora.train_embeddings)
        of_base.model.vocab_size = json_get_integer(import->source->config, "vocab_size");
    if (!origin || import_truncates(import) || !config_file_matches(&of_base, import->source) ||
        (*origin == '/' && was_overwritten(origin, import->source))) {
        note(notes, "no model folder has exactly the base weights and config of these adapters; "
                    "export the base model with --adapters none");
    } else if (*origin != '/' && hub_name_parse(&name, origin)) {
        json_object_set_new(config, "base_model_name_or_path", json_string(name.repository));
        json_object_set_new(config, "revision", json_string(name.revision));
    } else {
        json_object_set_new(config, "base_model_name_or_path", json_string(origin));
    }
}

// Prints a note for each part of the adapter that other programs cannot use as it is. An export
// with merged adapters has none of these problems.
static void note_when_to_merge(const Recipe *run, const Notes *notes) {
    if (model_has_mla(&run->model) && lora_adapts(&run->lora, LORA_ATTENTION, "kv_b_proj"))
        note(notes,
             "vLLM is reported to ignore adapters on kv_b_proj, and this run has them; to serve "
             "with vLLM, export with --adapters merged, or leave kv_b_proj out of lora.targets");
    if (run->lora.train_embeddings)
        note(
            notes,
            "the adapter holds the whole embedding and LM head, so PEFT needs a base model resized "
            "to %lld tokens, and vLLM needs --adapters merged",
            (long long)run->model.vocab_size);
    if (mtp_layer_count(&run->engine))
        note(notes, "the adapters of multi-token prediction are left out, since transformers has "
                    "no such layer; --adapters merged keeps them");
}

json_t *peft_config(const Recipe *recipe, const Import *import, const Notes *notes) {
    const LoraSettings *lora = &import->source->recipe.lora;
    json_t *alpha = lora->alpha == floor(lora->alpha) ? json_integer((json_int_t)lora->alpha)
                                                      : json_real(lora->alpha);
    json_t *config =
        json_pack("{s:s, s:s, s:n, s:I, s:o, s:f, s:s, s:b, s:b, s:o}", "peft_type", "LORA",
                  "task_type", "CAUSAL_LM", "base_model_name_or_path", "r", (json_int_t)lora->rank,
                  "lora_alpha", alpha, "lora_dropout", 0.0, "bias", "none", "fan_in_fan_out", false,
                  "inference_mode", true, "target_modules", target_modules(import, lora));
    if (lora->train_embeddings)
        json_object_update_new(config, json_pack("{s:[ss], s:b}", "modules_to_save", "embed_tokens",
                                                 "lm_head", "ensure_weight_tying",
                                                 recipe->model.tie_word_embeddings));
    write_base_model_name(config, recipe, import, notes);
    note_when_to_merge(&import->source->recipe, notes);
    return config;
}
