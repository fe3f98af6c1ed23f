#include "io/tokenizer/added_tokens.h"

#include <stdlib.h>
#include <string.h>

void added_tokens_insert(AddedTokens *added, const char *text, int32_t id) {
    added->tokens = grow(added->tokens, added->count, sizeof *added->tokens);
    size_t position = 0;
    for (size_t end = added->count; position < end;) {
        const size_t middle = (position + end) / 2;
        if (strcmp(added->tokens[middle].text, text) > 0)
            end = middle;
        else
            position = middle + 1;
    }
    memmove(&added->tokens[position + 1], &added->tokens[position],
            (added->count++ - position) * sizeof *added->tokens);
    added->tokens[position] = (AddedToken){string_copy(text), id};
    added->starts[(uint8_t)text[0]] = true;
}

void added_tokens_free(AddedTokens *added) {
    for (size_t i = 0; i < added->count; i++)
        free(added->tokens[i].text);
    free(added->tokens);
}

// Among tokens that share `depth` bytes, returns the first whose next byte is at least `byte`.
static size_t first_with(const AddedTokens *added, size_t low, size_t high, size_t depth,
                         int byte) {
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if ((uint8_t)added->tokens[middle].text[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static AddedTokenMatch longest_at(const AddedTokens *added, const char *start, const char *end) {
    AddedTokenMatch longest = {start, start, NO_TOKEN};
    size_t low = 0, high = added->count;
    for (size_t depth = 0; low < high && start + depth < end && start[depth]; depth++) {
        const int byte = (uint8_t)start[depth];
        low = first_with(added, low, high, depth, byte);
        high = first_with(added, low, high, depth, byte + 1);
        if (low < high && !added->tokens[low].text[depth + 1])
            longest = (AddedTokenMatch){start, start + depth + 1, added->tokens[low].id};
    }
    return longest;
}

int32_t added_tokens_find(const AddedTokens sets[static 2], const char *text) {
    for (int i = 0; i < 2; i++) {
        const AddedTokenMatch longest = longest_at(&sets[i], text, text + strlen(text));
        if (!*longest.end && longest.id != NO_TOKEN)
            return longest.id;
    }
    return NO_TOKEN;
}

AddedTokenMatch added_tokens_search(const AddedTokens *added, const char *text, const char *end) {
    for (const char *at = added->count ? text : end; at < end; at++) {
        if (!added->starts[(uint8_t)*at])
            continue;
        const AddedTokenMatch longest = longest_at(added, at, end);
        if (longest.id != NO_TOKEN)
            return longest;
    }
    return (AddedTokenMatch){end, end, NO_TOKEN};
}
