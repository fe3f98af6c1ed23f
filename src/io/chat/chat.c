#include "io/chat/chat.h"

#include <stdlib.h>
#include <strings.h>

#include "io/chat/format.h"
#include "io/tokenizer/internal.h"

const ChatFormat *const CHAT_FORMATS[] = {
    &GLM_5_CHAT,         &GLM_5_1_CHAT,       &GLM_5_2_CHAT, &DEEPSEEK_V3_CHAT,
    &DEEPSEEK_V3_1_CHAT, &DEEPSEEK_V3_2_CHAT, &CHATML_CHAT,  NULL};

static bool has_token(const Tokenizer *tokenizer, const char *text) {
    return tokenizer_added_token(tokenizer, text) != NO_TOKEN;
}

// The next three functions guess the format. `template` is empty unless data.version is 1.
static const ChatFormat *named_on_first_line(const char *template) {
    for (const ChatFormat *const *format = CHAT_FORMATS; *format; format++)
        if (strncmp(template, (*format)->template, strcspn((*format)->template, "\n")) == 0)
            return *format;
    return NULL;
}

static const ChatFormat *glm_format(const char *template) {
    if (strstr(template, "Reasoning Effort"))
        return &GLM_5_2_CHAT;
    const bool is_glm_5 = strstr(template, "<arg_key>") && !strstr(template, "defer_loading");
    return is_glm_5 ? &GLM_5_CHAT : &GLM_5_1_CHAT;
}

// R1 has V3.1's thinking tokens, but uses V3's format, with tool arguments in a ```json block.
static const ChatFormat *deepseek_format(const Tokenizer *tokenizer, const char *template) {
    if (has_token(tokenizer, "｜DSML｜"))
        return &DEEPSEEK_V3_2_CHAT;
    const bool has_modes = has_token(tokenizer, "</think>") && !strstr(template, "```json");
    return has_modes ? &DEEPSEEK_V3_1_CHAT : &DEEPSEEK_V3_CHAT;
}

// Reports an unknown format name, or an unknown chat template if `name` is NULL.
static const ChatFormat *refuse(const char *name, Error *error) {
    StringList names = {0};
    for (const ChatFormat *const *format = CHAT_FORMATS; *format; format++)
        string_list_add(&names, (*format)->name);
    char *choices = string_list_join(&names, ", ");
    if (name)
        error_set(error, ERROR_INPUT, "data.chat: '%s' is not one of auto, glm, deepseek, %s", name,
                  choices);
    else
        error_set(error, ERROR_INPUT,
                  "Moxie does not know the tokenizer's chat template, and cannot run it; to use a "
                  "built-in chat format instead, set data.chat=NAME, where NAME is one of %s",
                  choices);
    free(choices);
    string_list_free(&names);
    return NULL;
}

const ChatFormat *chat_format_find(const char *name, const Tokenizer *tokenizer, Error *error) {
    for (const ChatFormat *const *format = CHAT_FORMATS; *format; format++)
        if (strcasecmp(name, (*format)->name) == 0)
            return *format;
    const bool is_auto = strcasecmp(name, "auto") == 0;
    const bool says_glm = strcasecmp(name, "glm") == 0;
    const bool says_deepseek = strcasecmp(name, "deepseek") == 0;
    if (!is_auto && !says_glm && !says_deepseek)
        return refuse(name, error);

    const json_t *templates = tokenizer->files.templates,
                 *text = json_object_get(templates, "default");
    const bool guesses = tokenizer->guesses_template;
    const char *template = guesses && text ? json_string_value(text) : "";
    const ChatFormat *known =
        guesses ? named_on_first_line(template) : format_of_templates(templates);
    if (known && (is_auto || strncasecmp(known->name, name, strlen(name)) == 0))
        return known;

    // A family name such as "glm" does not say which version an unknown template is.
    const bool has_glm = has_token(tokenizer, "[gMASK]") || has_token(tokenizer, "<|observation|>");
    const bool has_deepseek = has_token(tokenizer, "<｜Assistant｜>");
    if (!guesses && !known && json_object_size(templates) &&
        (is_auto || (says_glm ? has_glm : has_deepseek)))
        return refuse(NULL, error);
    if (says_glm || (is_auto && has_glm))
        return glm_format(template);
    if (says_deepseek || has_deepseek)
        return deepseek_format(tokenizer, template);
    return !*template || strstr(template, "<|im_start|>") ? &CHATML_CHAT : refuse(NULL, error);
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
    free(conversation->loss_mask);
    *conversation = (Conversation){0};
}

bool chat_encode(const ChatFormat *format, Encoder *encoder, const json_t *example, bool is_prompt,
                 Conversation *out, Error *error) {
    Chat chat;
    Rendering rendering = {.markers = format->markers};
    out->tokens.count = 0;
    const bool ok = chat_read(example, format->controls, is_prompt, &chat, error) &&
                    format->write(&chat, format->version, &rendering, error) &&
                    rendering_encode(&rendering, encoder, &out->tokens, &out->loss_mask, error);
    rendering_free(&rendering);
    chat_free(&chat);
    return ok;
}
