#include <stdlib.h>

#include "io/tokenizer/tokenizer.h"

void tokens_reserve(Tokens *tokens, size_t more) {
    if (tokens->room - tokens->count >= more)
        return;
    tokens->room = tokens->count * 2 + more;
    tokens->ids = reallocate(tokens->ids, tokens->room, sizeof *tokens->ids);
}

void tokens_append(Tokens *tokens, int32_t id) {
    tokens_reserve(tokens, 1);
    tokens->ids[tokens->count++] = id;
}

void tokens_free(Tokens *tokens) {
    free(tokens->ids);
    *tokens = (Tokens){0};
}
