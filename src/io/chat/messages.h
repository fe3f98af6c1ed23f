// Parses and validates a JSON Lines example, in any accepted shape, into a list of messages.
#pragma once

#include <jansson.h>
#include <string.h>

#include "base/util.h"

// Borrowed text, which may contain NUL bytes. NULL `bytes` means absent, as opposed to empty.
typedef struct {
    const char *bytes;
    size_t size;
} StringView;

static inline StringView view_of(const json_t *string) {
    return (StringView){json_string_value(string), json_string_length(string)};
}

StringView view_trimmed(StringView view); // like Python's strip()

typedef enum { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL, ROLE_NONE } ChatRole;

typedef struct {
    ChatRole role;
    StringView content;
    StringView reasoning; // only in a reply
    const json_t *calls;  // only in a reply: a non-empty list of tool calls, or NULL
    bool has_loss;
} ChatMessage;

// Returns the `function` member of a tool or tool call, or else the entry itself. The result has a
// `name`, and for a call also `arguments`, which is an object or a string.
const json_t *function_of(const json_t *entry);

// The thinking options that a format supports. Each level includes the ones before it.
typedef enum {
    CONTROLS_NONE,
    CONTROLS_MODE, // thinking on or off; a <think> block in a reply is its reasoning
    CONTROLS_EFFORT
} ThinkingControls;

typedef struct {
    ChatMessage *messages;
    size_t count;
    const json_t *tools; // a non-empty list, or NULL
    bool thinks;         // thinking mode: `enable_thinking`, or else whether there is reasoning
    bool is_high_effort; // whether `reasoning_effort` is "high" instead of "max"
    bool is_prompt;      // whether the text ends with the generation prompt
    json_t *owned;       // JSON values that were created while parsing
} Chat;

// Whether a JSON Lines object has `messages`, or `prompt` and `completion`.
bool chat_is_example(const json_t *line);

// `chat` borrows from `example`. Free it even after a failure.
bool chat_read(const json_t *example, ThinkingControls controls, bool is_prompt, Chat *chat,
               Error *error);
void chat_free(Chat *chat);

// Returns ROLE_NONE if `index` is out of range, including (size_t)-1.
static inline ChatRole role_at(const Chat *chat, size_t index) {
    return index < chat->count ? chat->messages[index].role : ROLE_NONE;
}
