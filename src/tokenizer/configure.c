// What a tokenizer_config.json adds to the vocabulary.
#include "tokenizer/internal.h"

static const char *const USUAL_ENDS[] = {
    "<|endoftext|>", "<｜end▁of▁sentence｜>", "<|end_of_text|>", "[EOS]", "</s>", "<eos>"};

// It is a string, or an object with a content.
static const char *token_named(const json_t *config, const char *key) {
    const json_t *token = json_object_get(config, key);
    return json_string_value(json_is_object(token) ? json_object_get(token, "content") : token);
}

static int32_t find_named(const Tokenizer *tokenizer, const json_t *config, const json_t *map,
                          const char *key, const char *path, const Notes *notes) {
    const char *text = token_named(config, key);
    if (!text && !(text = token_named(map, key)))
        return NO_TOKEN;
    int32_t id = tokenizer_added_token(tokenizer, text);
    if (id == NO_TOKEN)
        id = vocabulary_find(&tokenizer->vocabulary, text, strlen(text));
    if (id == NO_TOKEN)
        note(notes, "%s has no token %s, which its config gives as the %s", path, text, key);
    return id;
}

bool tokenizer_configure(Tokenizer *tokenizer, json_t *config, const json_t *special_tokens_map,
                         const char *path, const Notes *notes) {
    bool is_changed = false;
    tokenizer->bos = find_named(tokenizer, config, special_tokens_map, "bos_token", path, notes);
    tokenizer->eos = find_named(tokenizer, config, special_tokens_map, "eos_token", path, notes);
    for (size_t i = 0; tokenizer->eos == NO_TOKEN && i < COUNT_OF(USUAL_ENDS); i++) {
        tokenizer->eos = tokenizer_added_token(tokenizer, USUAL_ENDS[i]);
        is_changed = tokenizer->eos != NO_TOKEN;
        if (is_changed)
            json_object_set_new(config, "eos_token", json_string(USUAL_ENDS[i]));
    }

    // Without a class, transformers goes by the model's type. With Llama's, which DeepSeek names,
    // it may put SentencePiece's steps in place of the file's.
    const char *kind = json_string_value(json_object_get(config, "tokenizer_class"));
    if (strcmp(tokenizer->file_names.items[0], JSON_FILE) == 0 &&
        (!kind || strncmp(kind, "Llama", 5) == 0)) {
        json_object_set_new(config, "tokenizer_class", json_string("PreTrainedTokenizerFast"));
        json_object_set_new(config, "clean_up_tokenization_spaces", json_false());
        is_changed = true;
    }
    return is_changed;
}
