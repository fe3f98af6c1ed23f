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

extern const char *const ROLE_NAMES[ROLE_NONE];

typedef struct {
    ChatRole role;
    bool is_developer;    // a system message whose role was given as `developer`
    const json_t *object; // the message as it was given, or NULL if it was just a string
    StringView text;      // the content as it was given, which may start with the reasoning
    StringView content;   // `text` without that reasoning
    StringView reasoning; // only in a reply
    const json_t *calls;  // only in a reply: a non-empty list of tool calls, or NULL
    bool has_loss;
} ChatMessage;

// Returns whether the reasoning was given inside the content, as <think>REASONING</think>ANSWER.
static inline bool has_typed_reasoning(const ChatMessage *message) {
    return message->content.size < message->text.size;
}

// Returns the `function` member of a tool or tool call, or else the entry itself. The result has a
// `name`, and for a call also `arguments`, which is an object or a string.
const json_t *function_of(const json_t *entry);

// The thinking options that a format supports. The first three values are for shipped templates,
// and each of them includes the ones before it. The last two are for all other templates.
typedef enum {
    CONTROLS_NONE,
    CONTROLS_MODE,        // thinking on or off; a <think> block in a reply is its reasoning
    CONTROLS_EFFORT,      // `reasoning_effort` as well
    CONTROLS_OF_TEMPLATE, // any option goes to the template
    CONTROLS_OF_TEMPLATE_WITHOUT_TAGS // the same, but a <think> block is ordinary content
} ThinkingControls;

typedef struct {
    ChatMessage *messages;
    size_t count;
    size_t read_count;   // `count`, plus the final messages that `is_prompt` leaves out
    const json_t *tools; // a non-empty list, or NULL
    bool thinks;         // thinking mode: `enable_thinking`, or else whether there is reasoning
    bool asks_to_think;  // whether `enable_thinking` is true
    json_t *options;     // the template's other variables, such as `reasoning_effort`, or NULL
    bool is_prompt;      // whether the text ends with the generation prompt
    json_t *owned;       // JSON values that were created while parsing
} Chat;

// Whether a JSON Lines object has `messages`, or `prompt` and `completion`.
bool chat_is_example(const json_t *line);
bool chat_has_tools(const json_t *line);

// `chat` borrows from `example`. Call chat_free() even after a failure.
bool chat_read(const json_t *example, ThinkingControls controls, bool is_prompt, Chat *chat,
               Error *error);
void chat_free(Chat *chat);

// Returns ROLE_NONE if `index` is out of range, including (size_t)-1.
static inline ChatRole role_at(const Chat *chat, size_t index) {
    return index < chat->count ? chat->messages[index].role : ROLE_NONE;
}
