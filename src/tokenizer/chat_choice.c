// Which format a name means. A family's versions share their tokens, so the template tells them
// apart. It is only searched for telling words, and never run.
#include <stdlib.h>
#include <strings.h>

#include "tokenizer/chat_format.h"
#include "tokenizer/internal.h"

static const ChatFormat *const FORMATS[] = {
    &GLM_5_CHAT,         &GLM_5_1_CHAT,       &GLM_5_2_CHAT, &DEEPSEEK_V3_CHAT,
    &DEEPSEEK_V3_1_CHAT, &DEEPSEEK_V3_2_CHAT, &CHATML_CHAT};

static bool has_token(const Tokenizer *tokenizer, const char *text) {
    return tokenizer_added_token(tokenizer, text) != NO_TOKEN;
}

static const char *file_of(const Tokenizer *tokenizer, const char *name) {
    for (size_t i = 0; i < tokenizer->file_names.count; i++)
        if (strcmp(tokenizer->file_names.items[i], name) == 0)
            return tokenizer->file_texts.items[i];
    return NULL;
}

// Empty if it came with none. As in transformers, a file of its own goes before the config's key,
// which may be a list of named templates. The caller frees it.
static char *template_of(const Tokenizer *tokenizer) {
    const char *text = file_of(tokenizer, "chat_template.jinja");
    if (text)
        return string_copy(text);
    text = file_of(tokenizer, CONFIG_FILE);
    // transformers writes 10^30 in full for a length that has no limit.
    json_t *config = text ? json_loads(text, JSON_DECODE_INT_AS_REAL, NULL) : NULL;
    const json_t *given = json_object_get(config, "chat_template");
    text = json_string_value(given);
    for (size_t i = 0; i < json_array_size(given); i++)
        if (json_says(json_array_get(given, i), "name", "default"))
            text = json_string_value(json_object_get(json_array_get(given, i), "template"));
    char *template = string_copy(text ? text : "");
    json_decref(config);
    return template;
}

// A template that Moxie exported names its format on its first line.
static const ChatFormat *exported_format(const char *template) {
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++)
        if (strncmp(template, FORMATS[i]->template, strcspn(FORMATS[i]->template, "\n")) == 0)
            return FORMATS[i];
    return NULL;
}

static const ChatFormat *glm_format(const char *template) {
    if (strstr(template, "Reasoning Effort"))
        return &GLM_5_2_CHAT;
    const bool is_first = strstr(template, "<arg_key>") && !strstr(template, "defer_loading");
    return is_first ? &GLM_5_CHAT : &GLM_5_1_CHAT;
}

// R1 has the tokens of thinking, as V3.1 does, but V3's turns and fenced arguments.
static const ChatFormat *deepseek_format(const Tokenizer *tokenizer, const char *template) {
    if (has_token(tokenizer, "｜DSML｜"))
        return &DEEPSEEK_V3_2_CHAT;
    const bool has_modes = has_token(tokenizer, "</think>") && !strstr(template, "```json");
    return has_modes ? &DEEPSEEK_V3_1_CHAT : &DEEPSEEK_V3_CHAT;
}

static const ChatFormat *unknown_name(const char *name, Error *error) {
    StringList names = {0};
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++)
        string_list_take(&names, string_copy(FORMATS[i]->name));
    char *choices = string_list_join(&names, ", ");
    error_set(error, ERROR_INPUT, "data.chat: '%s' is not one of auto, glm, deepseek, %s", name,
              choices);
    free(choices);
    string_list_free(&names);
    return NULL;
}

static const ChatFormat *choose(const char *name, const Tokenizer *tokenizer, const char *template,
                                Error *error) {
    const bool is_auto = strcasecmp(name, "auto") == 0;
    const bool says_glm = strcasecmp(name, "glm") == 0;
    const bool says_deepseek = strcasecmp(name, "deepseek") == 0;
    if (!is_auto && !says_glm && !says_deepseek)
        return unknown_name(name, error);

    const ChatFormat *exported = exported_format(template);
    if (exported && (is_auto || strncasecmp(exported->name, name, strlen(name)) == 0))
        return exported;
    const bool has_glm = has_token(tokenizer, "[gMASK]") || has_token(tokenizer, "<|observation|>");
    if (says_glm || (is_auto && has_glm))
        return glm_format(template);
    if (says_deepseek || has_token(tokenizer, "<｜Assistant｜>"))
        return deepseek_format(tokenizer, template);
    if (!*template || strstr(template, "<|im_start|>"))
        return &CHATML_CHAT;
    error_set(error, ERROR_INPUT,
              "the tokenizer's chat template is not GLM's, DeepSeek's or ChatML; to use one of "
              "those in its place, set data.chat to glm, deepseek or chatml");
    return NULL;
}

const ChatFormat *chat_format_find(const char *name, const Tokenizer *tokenizer, Error *error) {
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++)
        if (strcasecmp(name, FORMATS[i]->name) == 0)
            return FORMATS[i];
    char *template = template_of(tokenizer);
    const ChatFormat *format = choose(name, tokenizer, template, error);
    free(template);
    return format;
}
