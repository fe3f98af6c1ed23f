// A line of JSON Lines as checked messages, whichever of the accepted shapes it had.
#pragma once

#include <jansson.h>
#include <string.h>

#include "base/util.h"

// Borrowed UTF-8, which may hold zero bytes. All zeros is no text, as opposed to an empty one.
typedef struct {
    const char *bytes;
    size_t size;
} StringView;

static inline StringView view_of(const json_t *string) {
    return (StringView){json_string_value(string), json_string_length(string)};
}

StringView view_trimmed(StringView view); // as by Python's strip()

typedef enum { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL, ROLE_NONE } ChatRole;

typedef struct {
    ChatRole role;
    StringView content;
    StringView reasoning; // a reply's
    const json_t *calls;  // a reply's: a list that is not empty, or NULL
    bool has_loss;
} ChatMessage;

// Of a call or a tool: what is under `function`, or else itself. It has a `name`, and a call's has
// `arguments`, which are an object or a string.
const json_t *function_of(const json_t *entry);

// What a line may choose in a format. Each has those before it too.
typedef enum {
    CONTROLS_NONE,
    CONTROLS_MODE, // whether the model is to think; a reply's own <think> block is its reasoning
    CONTROLS_EFFORT
} ThinkingControls;

typedef struct {
    ChatMessage *messages;
    size_t count;
    const json_t *tools; // a list that is not empty, or NULL
    bool thinks;         // whether the last replies are in thinking mode
    bool is_high_effort; // whether `reasoning_effort` is high, which is less than max
    bool is_prompt;      // whether it ends by asking for a reply
    json_t *owned;       // holds what the line itself does not
} Chat;

// Whether a line of JSON Lines has `messages`, or `prompt` and `completion`.
bool chat_is_example(const json_t *line);

// `chat` borrows from `example`, and is to be freed even after a failure.
bool chat_read(const json_t *example, ThinkingControls controls, bool is_prompt, Chat *chat,
               Error *error);
void chat_free(Chat *chat);

// ROLE_NONE beyond either end.
static inline ChatRole role_at(const Chat *chat, size_t index) {
    return index < chat->count ? chat->messages[index].role : ROLE_NONE;
}
