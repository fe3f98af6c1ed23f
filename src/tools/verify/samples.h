// Data with something to learn, for a card that is given none. It is the same everywhere, and is
// part of a card's format: losses on other data could not be compared.
#pragma once

#include <stdint.h>

// Sentences of a small grammar, at least that many bytes of them. The caller frees these.
char *sample_text(int64_t bytes);

// JSON Lines of short questions, each with its one answer.
char *sample_chats(int64_t count);
