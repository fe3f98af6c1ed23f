#include "io/chat/chat.h"

#include <stdlib.h>

#include "io/chat/format.h"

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
    const bool ok = chat_read(example, format->controls, prompts, &chat, error) &&
                    format->write(&chat, format->version, &script, error) &&
                    script_encode(&script, encoder, out, error);
    script_free(&script);
    chat_free(&chat);
    return ok;
}
