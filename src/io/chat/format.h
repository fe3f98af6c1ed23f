// The ChatFormat struct, for use within io/chat.
#pragma once

#include "io/chat/chat.h"
#include "io/chat/shipped_templates.h"
#include "io/jinja/jinja.h"

#define THINK_OPEN "<think>"
#define THINK_CLOSE "</think>"

// One Jinja template, and the form in which it expects messages.
typedef struct {
    const char *text;
    JinjaTemplate *compiled;
    const char *thinking_switch; // the variable that turns thinking on and off, or NULL
    bool has_developer_role;     // the text mentions the role `developer`
    bool has_think_tags;         // the text mentions <think> or </think>
    bool needs_parts;            // `content` must be a list of parts
    bool needs_null_content;     // a reply that only calls tools must have a null `content`
    bool takes_object_arguments, takes_string_arguments; // for a tool call's `arguments`
} ChatTemplate;

// The special tokens that only the template may write. In a message, they are encoded as text.
typedef struct {
    StringList texts;
    bool starts[256]; // starts[b] is true if some marker starts with byte b
    Tokens ids;       // the ids of the markers that are added tokens
} Markers;

struct ChatFormat {
    char *name;
    const ShippedTemplate *shipped; // NULL unless the template is built into Moxie
    bool is_version_1;              // it tokenizes as the first release did
    json_t *texts;                  // the templates by name, as a tokenizer stores them
    json_t *special_tokens;         // variables such as bos_token
    ChatTemplate plain, for_tools;  // `for_tools` is zero unless there is a template named tool_use
    Markers markers;
    StringList stops; // `items` ends with NULL

    // Some templates, such as GLM's, write no stop after the last reply. Moxie then appends
    // `ending`, or `ending_before_tool` if a tool's output comes next. Each of these texts ends
    // with a stop. They are NULL where they are not needed.
    char *ending, *ending_before_tool;
};

// Fills in the markers, stops, endings and template flags of a format whose templates are compiled.
// It finds them by rendering small test conversations.
bool format_probe(ChatFormat *format, const Tokenizer *tokenizer, Error *error);
