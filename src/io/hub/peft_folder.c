#include "io/hub/peft_folder.h"

#include <stdlib.h>
#include <strings.h>

#include "base/json.h"
#include "io/storage/safetensors.h"

const char PEFT_CONFIG[] = "adapter_config.json", PEFT_WEIGHTS[] = "adapter_model.safetensors",
           PEFT_PREFIX[] = "base_model.model.";

// Trainers save other files beside an adapter, such as value_head.safetensors. A file with such a
// name counts as the model's weights only if a config.json is there too, which may refer to it.
static bool has_model_weights(const char *folder) {
    StringList files = {0};
    bool found = false;
    folder_list(folder, &files, &(Error){0});
    const bool has_config = string_list_has(&files, "config.json");
    for (size_t i = 0; i < files.count; i++) {
        const char *file = files.items[i];
        found |= starts_with(file, "model.safetensors") ||
                 (has_config && ends_with(file, ".safetensors") && !starts_with(file, "adapter"));
    }
    string_list_free(&files);
    return found;
}

// Sets `*found` to whether the adapter's own folder holds the base model. If an adapter on the hub
// names another repository as its base, transformers uses that one even if the adapter's repository
// has model weights too. Those weights may already have the adapter merged in.
static bool find_own_base(ModelFolder *folder, const char *base, bool *found, Error *error) {
    HubName own, other;
    char *config = NULL;
    const bool names_other_model = base && hub_is_name(base) && hub_name_parse(&other, base) &&
                                   hub_name_parse(&own, folder->name) &&
                                   strcasecmp(own.repository, other.repository) != 0,
               ok = !folder->hub || names_other_model ||
                    model_folder_find(folder, "config.json", &config, error);
    *found = folder->hub ? config != NULL : has_model_weights(folder->path);
    free(config);
    return ok;
}

// Returns the base model's absolute path or hub name, or NULL. PEFT resolves a relative path
// against the working directory. The adapter may have been saved with a different working
// directory, so the parent of the adapter's folder is tried too.
static char *locate_base(const ModelFolder *folder, const char *base, const char *revision) {
    char *beside = path_beside(folder->path, base), *path = path_absolute(base), *found = NULL;
    if (path_is_folder(path) || path_is_folder(beside))
        found = path_absolute(path_is_folder(path) ? path : beside);
    else if (hub_is_name(base))
        found = revision ? string_format("%s@%s", base, revision) : string_copy(base);
    free(path);
    free(beside);
    return found;
}

bool peft_folder_read(PeftFolder *peft, ModelFolder *folder, Error *error) {
    *peft = (PeftFolder){0};
    char *path;
    const bool ok = model_folder_find(folder, PEFT_CONFIG, &path, error) &&
                    (!path || (peft->config = json_object_read(path, 16 << 20, error)));
    free(path);
    const char *base = json_get_string(peft->config, "base_model_name_or_path");
    base = base && *base ? base : NULL;
    if (!peft->config)
        return ok;
    bool is_beside_base;
    if (!find_own_base(folder, base, &is_beside_base, error))
        return false;
    if (is_beside_base)
        return true;
    peft->base = base ? locate_base(folder, base, json_get_string(peft->config, "revision")) : NULL;
    return peft->base ||
           fail_input(error,
                      "%s has a PEFT adapter but no model, and base_model_name_or_path in its %s "
                      "is %s, which is not a folder or a name on the hub; correct it, or put the "
                      "adapter's files in a copy of the base model's folder",
                      folder->name, PEFT_CONFIG, base ? base : "empty");
}

void peft_folder_free(PeftFolder *peft) {
    json_decref(peft->config);
    free(peft->base);
    *peft = (PeftFolder){0};
}

bool peft_saved_vocab_size(ModelFolder *folder, int64_t *size, Error *error) {
    static const char *const ENDS[] = {
        "model.embed_tokens.weight", "model.embed_tokens.base_layer.weight", "lm_head.weight",
        "lm_head.base_layer.weight", "token_adapter.base_layer.weight"};
    *size = 0;
    char *path;
    SafetensorsReader reader = {0};
    bool ok = model_folder_require(folder, PEFT_WEIGHTS, &path, error) &&
              safetensors_open(&reader, path, error);
    const char *name;
    json_t *entry;
    json_object_foreach (reader.tensors, name, entry) {
        for (size_t i = 0; ok && i < COUNT_OF(ENDS); i++) {
            StoredTensor tensor;
            if (ends_with(name, ENDS[i]) && (ok = safetensors_find(&reader, name, &tensor, error)))
                *size = max_i64(*size, tensor.shape.sizes[0]);
        }
    }
    safetensors_close(&reader);
    free(path);
    return ok;
}

bool model_folder_open_holding(ModelFolder *folder, const char *path_or_name,
                               const char *const *files, const Notes *notes, Error *error) {
    char *path = NULL;
    PeftFolder peft = {0};
    bool ok = model_folder_open(folder, path_or_name, notes, error);
    for (; ok && !path && *files; files++)
        ok = model_folder_find(folder, *files, &path, error);
    ok = ok && (path || peft_folder_read(&peft, folder, error));
    if (ok && peft.base) {
        model_folder_close(folder);
        ok = model_folder_open_cached(folder, peft.base, notes, error);
    }
    peft_folder_free(&peft);
    free(path);
    return ok;
}
