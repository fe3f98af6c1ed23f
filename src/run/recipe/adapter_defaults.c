#include "run/recipe/adapter_defaults.h"

#include <stdlib.h>

#include "base/json.h"
#include "config/model_source.h"
#include "io/hub/peft_folder.h"

int64_t peft_default_rank(const json_t *config) {
    enum { PEFT_DEFAULT_RANK = 8 };
    const int64_t rank = json_get_integer(config, "r");
    return rank > 0 ? rank : PEFT_DEFAULT_RANK;
}

static bool read_config(Entries *entries, ModelFolder *folder, Error *error) {
    char *path = NULL;
    const bool ok = (!folder->hub || model_folder_require(folder, "config.json", &path, error)) &&
                    model_config_read(entries, folder->path, error);
    free(path);
    return ok;
}

static bool read_base_config(Entries *entries, const ModelFolder *adapter, const char *name,
                             bool trusts_cache, Error *error) {
    ModelFolder base;
    const bool ok = (trusts_cache ? model_folder_open_cached
                                  : model_folder_open)(&base, name, adapter->notes, error) &&
                    read_config(entries, &base, error);
    model_folder_close(&base);
    return ok ||
           fail_with_context(error, "the base model of the PEFT adapter in %s", adapter->name);
}

static void add_integer(Entries *entries, const char *key, int64_t value, Source source,
                        const char *origin) {
    char *text = string_format("%lld", (long long)value);
    entries_add_value(entries, key, text, source, origin);
    free(text);
}

bool folder_read_settings(Entries *entries, ModelFolder *folder, bool trains, bool trusts_cache,
                          Error *error) {
    // A command that does not train, such as `moxie plan`, downloads as little as it can: if the
    // repository has a config.json, the command does not look for an adapter's files.
    char *config = NULL;
    if (folder->hub && !trains && !model_folder_find(folder, "config.json", &config, error))
        return false;
    PeftFolder peft = {0};
    int64_t vocab_size = 0;
    const bool ok = (config || peft_folder_read(&peft, folder, error)) &&
                    (peft.base ? read_base_config(entries, folder, peft.base, trusts_cache, error)
                               : read_config(entries, folder, error)) &&
                    (!peft.config || peft_saved_vocab_size(folder, &vocab_size, error));
    if (ok && vocab_size)
        add_integer(entries, "model.vocab_size", vocab_size, SOURCE_MODEL_CONFIG, folder->name);
    if (ok && peft.config && trains)
        add_integer(entries, "lora.rank", peft_default_rank(peft.config), SOURCE_DEFAULT,
                    folder->name);
    peft_folder_free(&peft);
    free(config);
    return ok;
}
