#include "tokenizer/chat.h"

#include <stdlib.h>
#include <strings.h>

#include "tokenizer/chat_format.h"

static const ChatFormat *const FORMATS[] = {
    &GLM_5_CHAT,         &GLM_5_1_CHAT,       &GLM_5_2_CHAT, &DEEPSEEK_V3_CHAT,
    &DEEPSEEK_V3_1_CHAT, &DEEPSEEK_V3_2_CHAT, &CHATML_CHAT};

static bool has_token(const Tokenizer *tokenizer, const char *text) {
    return tokenizer_added_token(tokenizer, text) != NO_TOKEN;
}

static const ChatFormat *glm_format_of(const Tokenizer *tokenizer) {
    return &GLM_5_1_CHAT;
}

static const ChatFormat *deepseek_format_of(const Tokenizer *tokenizer) {
    if (has_token(tokenizer, "｜DSML｜"))
        return &DEEPSEEK_V3_2_CHAT;
    return has_token(tokenizer, "</think>") ? &DEEPSEEK_V3_1_CHAT : &DEEPSEEK_V3_CHAT;
}

const ChatFormat *chat_format_find(const char *name, const Tokenizer *tokenizer, Error *error) {
    const bool is_auto = strcasecmp(name, "auto") == 0;
    if (is_auto ? has_token(tokenizer, "<|observation|>") : strcasecmp(name, "glm") == 0)
        return glm_format_of(tokenizer);
    if (is_auto ? has_token(tokenizer, "<｜Assistant｜>") : strcasecmp(name, "deepseek") == 0)
        return deepseek_format_of(tokenizer);
    if (is_auto)
        return &CHATML_CHAT;
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++)
        if (strcasecmp(name, FORMATS[i]->name) == 0)
            return FORMATS[i];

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

const char *chat_format_name(const ChatFormat *format) {
    return format->name;
}

const char *const *chat_stops(const ChatFormat *format) {
    return format->stops;
}

const char *chat_template(const ChatFormat *format) {
    return format->template;
}

void conversation_free(Conversation *conversation) {
    tokens_free(&conversation->tokens);
    free(conversation->learned);
    *conversation = (Conversation){0};
}

bool chat_encode(const ChatFormat *format, Encoder *encoder, const json_t *example, bool prompts,
                 Conversation *out, Error *error) {
    Chat chat;
    Script script = {.markers = format->markers};
    out->tokens.count = 0;
    const bool ok = chat_read(example, format->has_modes, prompts, &chat, error) &&
                    format->write(&chat, &script, error) &&
                    script_encode(&script, encoder, out, error);
    script_free(&script);
    chat_free(&chat);
    return ok;
}
