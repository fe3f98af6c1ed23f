// Applies a tokenizer's config files: the added tokens that they list, and BOS and EOS.
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/text.h"
#include "io/tokenizer/internal.h"

#define LISTED "added_tokens_decoder"
#define EXTRA "extra_special_tokens"
#define ADDITIONAL "additional_special_tokens" // the legacy name of EXTRA

static const char *const COMMON_EOS_TOKENS[] = {
    "<|endoftext|>", "<｜end▁of▁sentence｜>", "<|end_of_text|>", "[EOS]", "</s>", "<eos>"};

// The named special tokens, in the order in which transformers adds them.
static const char *const NAMED[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                    "pad_token", "cls_token", "mask_token"};

// A token is given as a string, or as an object with a `content`.
static const char *text_of_token(const json_t *token) {
    return json_string_value(json_is_object(token) ? json_object_get(token, "content") : token);
}

// special_tokens_map.json takes precedence over tokenizer_config.json.
static json_t *setting(const ConfigFiles *files, const char *key) {
    json_t *value = json_object_get(files->special_tokens, key);
    return value ? value : json_object_get(files->config, key);
}

static void add_special(json_t *tokens, json_t *token) {
    const char *text = text_of_token(token);
    if (text && *text && !json_object_get(tokens, text))
        json_object_set_new(tokens, text,
                            json_is_object(token) ? json_incref(token)
                                                  : json_pack("{s:s}", "content", text));
}

static void add_specials(json_t *tokens, json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++)
        add_special(tokens, json_array_get(list, i));
}

// Returns all special tokens, as a new object keyed by text.
static json_t *special_tokens(const ConfigFiles *files) {
    json_t *tokens = json_object(), *value;
    for (size_t i = 0; i < COUNT_OF(NAMED); i++)
        add_special(tokens, setting(files, NAMED[i]));
    const char *key;
    json_t *sources[] = {files->config, files->special_tokens};
    for (size_t i = 0; i < COUNT_OF(sources); i++) {
        json_object_foreach (sources[i], key, value)
            if (ends_with(key, "_token"))
                add_special(tokens, setting(files, key));
        json_object_foreach (json_object_get(sources[i], EXTRA), key, value)
            add_special(tokens, value);
    }
    json_t *extra = json_object_get(files->config, EXTRA),
           *additional = json_object_get(files->config, ADDITIONAL),
           *of_map = json_object_get(files->special_tokens, EXTRA);
    json_t *list = additional && !json_array_size(extra) ? additional : extra;
    add_specials(tokens,
                 json_is_array(list) || json_is_array(of_map) ? list : setting(files, ADDITIONAL));
    add_specials(tokens, of_map);
    return tokens;
}

// Returns the added tokens, keyed by id. Skips ids in added_tokens.json that tokenizer.json uses.
static json_t *listed_tokens(const ConfigFiles *files, json_t *own, const json_t *specials) {
    json_t *listed = json_object_get(files->config, LISTED), *value;
    if (listed)
        return json_incref(listed);
    listed = json_object();
    const char *text;
    json_object_foreach (files->added_tokens, text, value)
        json_object_set_new(listed, format_real(json_number_value(value)).text,
                            json_pack("{s:s, s:b}", "content", text, "special",
                                      json_object_get(specials, text) != NULL));
    size_t i;
    json_array_foreach (own, i, value)
        json_object_del(listed, format_real(json_get_number(value, "id")).text);
    return listed;
}

static int by_id(const void *left, const void *right) {
    const double a = strtod(*(char *const *)left, NULL), b = strtod(*(char *const *)right, NULL);
    return (a > b) - (a < b);
}

json_t *configured_tokens(const ConfigFiles *files, json_t *own) {
    json_t *specials = special_tokens(files), *listed = listed_tokens(files, own, specials);
    json_t *tokens = json_object(), *token;
    StringList ids = {0};
    const char *id;
    json_object_foreach (listed, id, token)
        string_list_add(&ids, id);
    if (ids.count)
        qsort(ids.items, ids.count, sizeof *ids.items, by_id);
    for (size_t i = 0; i < ids.count; i++) {
        token = json_copy(json_object_get(listed, ids.items[i]));
        json_object_set_new(token, "id", json_real(strtod(ids.items[i], NULL)));
        if (!json_object_get(token, "normalized"))
            json_object_set_new(token, "normalized",
                                json_boolean(!json_is_true(json_object_get(token, "special"))));
        json_object_set_new(tokens, text_of_token(token), token);
    }
    size_t i;
    json_array_foreach (own, i, token)
        json_object_del(specials, text_of_token(token));
    json_object_update_missing(tokens, specials);
    string_list_free(&ids);
    json_decref(listed);
    json_decref(specials);
    return tokens;
}

static bool is_not_added(const Tokenizer *tokenizer, const json_t *token) {
    return text_of_token(token) && added_tokens_find(tokenizer->added, text_of_token(token)) < 0;
}

// Under data.version 1 the config overrides special_tokens_map.json, and neither adds tokens. This
// edits the config so that transformers gets the same tokens from the saved files.
static void apply_version_1_rules(Tokenizer *tokenizer) {
    ConfigFiles *files = &tokenizer->files;
    for (size_t i = 0; i < COUNT_OF(NAMED); i++) {
        const char *text = text_of_token(json_object_get(files->special_tokens, NAMED[i]));
        if (text && !text_of_token(json_object_get(files->config, NAMED[i])))
            json_object_set_new(files->config, NAMED[i], json_string(text));
    }
    json_object_clear(files->special_tokens);
    json_t *groups[] = {files->config, json_object_get(files->config, LISTED),
                        json_object_get(files->config, EXTRA),
                        json_object_get(files->config, ADDITIONAL)};
    for (size_t g = 0; g < COUNT_OF(groups); g++) {
        const char *key;
        json_t *token;
        void *next;
        json_object_foreach_safe(groups[g], next, key, token) {
            const char *text = text_of_token(token);
            const bool is_end = strcmp(key, "bos_token") == 0 || strcmp(key, "eos_token") == 0;
            if ((g || ends_with(key, "_token")) && is_not_added(tokenizer, token) &&
                !(is_end && vocabulary_find(&tokenizer->vocabulary, text, strlen(text)) >= 0))
                json_object_del(groups[g], key);
        }
        for (size_t i = json_array_size(groups[g]); i--;)
            if (is_not_added(tokenizer, json_array_get(groups[g], i)))
                json_array_remove(groups[g], i);
    }
}

static int32_t find_named(const Tokenizer *tokenizer, const char *key, const char *path,
                          const Notes *notes) {
    const char *text = text_of_token(setting(&tokenizer->files, key));
    if (!text)
        return NO_TOKEN;
    int32_t id = added_tokens_find(tokenizer->added, text);
    if (id == NO_TOKEN)
        id = vocabulary_find(&tokenizer->vocabulary, text, strlen(text));
    if (id == NO_TOKEN)
        note(notes, "%s has no token %s, which its config gives as the %s", path, text, key);
    return id;
}

// Sets a generic `tokenizer_class`. A model-specific class would override the pipeline in
// tokenizer.json, and with no class transformers would choose one by the model type.
static void set_generic_class(json_t *config) {
    if (!json_string_is(config, "tokenizer_class", "TokenizersBackend") &&
        !json_string_is(config, "tokenizer_class", "PreTrainedTokenizer") &&
        !json_string_is(config, "tokenizer_class", "PreTrainedTokenizerFast")) {
        json_object_set_new(config, "tokenizer_class", json_string("PreTrainedTokenizerFast"));
        json_object_set_new(config, "clean_up_tokenization_spaces", json_false());
    }
    json_object_del(config, "auto_map");
}

bool tokenizer_configure(Tokenizer *tokenizer, const char *path, const Notes *notes, Error *error) {
    static const char *const REFUSED[] = {"split_special_tokens", "fast_tokenizer_files"};
    ConfigFiles *files = &tokenizer->files;
    json_t *config = files->config = files->config ? files->config : json_object();
    for (size_t i = 0; i < COUNT_OF(REFUSED); i++) {
        const json_t *value = json_object_get(config, REFUSED[i]);
        if (!tokenizer->is_version_1 && (json_is_true(value) || json_array_size(value)))
            return fail_input(error, "the " CONFIG_FILE " of %s: %s is not supported", path,
                              REFUSED[i]);
        if (tokenizer->is_version_1)
            json_object_del(config, REFUSED[i]);
    }
    if (tokenizer->is_version_1)
        apply_version_1_rules(tokenizer);
    tokenizer->bos = find_named(tokenizer, "bos_token", path, notes);
    tokenizer->eos = find_named(tokenizer, "eos_token", path, notes);
    for (size_t i = 0; tokenizer->eos == NO_TOKEN && i < COUNT_OF(COMMON_EOS_TOKENS); i++) {
        tokenizer->eos = added_tokens_find(tokenizer->added, COMMON_EOS_TOKENS[i]);
        if (tokenizer->eos != NO_TOKEN)
            json_object_set_new(config, "eos_token", json_string(COMMON_EOS_TOKENS[i]));
    }
    if (!tokenizer->is_rank_file)
        set_generic_class(config);
    return true;
}
