#include "support/conversations.h"

json_t *parse_line(const char *line) {
    const char *text = double_quoted(line);
    json_error_t cause;
    json_t *json = json_loads(text, JSON_ALLOW_NUL, &cause);
    CHECK(json, "%s: %s", cause.text, text);
    return json;
}

bool encode_line(const Tokenizer *tokenizer, const char *name, const char *line, bool is_prompt,
                 Conversation *out, Error *error) {
    ChatFormat *format = chat_format_open(name, tokenizer, error);
    Encoder *encoder = encoder_create(tokenizer);
    json_t *example = parse_line(line);
    *out = (Conversation){0};
    const bool ok = format && chat_encode(format, encoder, example, is_prompt, out, error);
    json_decref(example);
    encoder_free(encoder);
    chat_format_close(format);
    conversation_free(&(Conversation){.workspace = out->workspace});
    out->workspace = NULL;
    keep(out->tokens.ids);
    keep(out->loss_mask);
    keep(out->ends);
    return ok;
}

const char *conversation_shown(const Tokenizer *tokenizer, Conversation c) {
    char *text;
    size_t size, length;
    FILE *out = open_memstream(&text, &size);
    for (size_t sample = 0, i = 0; sample < c.samples; sample++) {
        bool learning = false;
        fputs(sample ? " || " : "", out);
        for (; i < c.ends[sample]; i++) {
            if (c.loss_mask[i] != learning)
                fputs(learning ? "»" : "«", out);
            learning = c.loss_mask[i];
            const char *bytes = tokenizer_text(tokenizer, c.tokens.ids[i], &length);
            fwrite(bytes, 1, length, out);
        }
        fputs(learning ? "»" : "", out);
    }
    fclose(out);
    return keep(text);
}

int count_of_token(const Tokenizer *tokenizer, Conversation conversation, const char *text) {
    const int32_t id = tokenizer_added_token(tokenizer, text);
    CHECK(id != NO_TOKEN, "%s is no token", text);
    int count = 0;
    for (size_t i = 0; i < conversation.tokens.count; i++)
        count += conversation.tokens.ids[i] == id;
    return count;
}
