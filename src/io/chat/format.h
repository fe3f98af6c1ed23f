// The ChatFormat struct, for use within io/chat.
#pragma once

#include "io/chat/chat.h"
#include "io/chat/shipped_templates.h"
#include "io/jinja/jinja.h"

#define THINK_OPEN "<think>"
#define THINK_CLOSE "</think>"

// One Jinja template, and the shape of messages that it takes.
typedef struct {
    const char *text;
    JinjaTemplate *compiled;
    const char *thinking_switch; // the variable that turns thinking on and off, or NULL
    bool has_developer_role;
    bool has_think_tags;
    bool needs_parts;        // `content` must be a list of parts
    bool needs_null_content; // a reply that only calls tools must have none as its `content`
    bool takes_object_arguments, takes_string_arguments;
} ChatTemplate;

// Special tokens that only the template may write.
typedef struct {
    StringList texts;
    bool starts[256]; // starts[b] is true if some marker starts with byte b
    Tokens ids;       // of those that are added tokens
} Markers;

struct ChatFormat {
    char *name;
    const ShippedTemplate *shipped; // or NULL
    bool is_version_1;              // it tokenizes as the first release did
    json_t *texts;                  // the templates by name, as a tokenizer stores them
    json_t *special_tokens;         // variables such as bos_token
    ChatTemplate plain, for_tools;  // `for_tools` is zero unless there is a template named tool_use
    Markers markers;
    StringList stops; // `items` ends with NULL

    // If the template writes no stop after the last reply, these are the texts to append, up to the
    // end of a stop. Otherwise they are NULL.
    char *ending, *ending_before_tool;
};

// Finds out the rest of a format by rendering small conversations with its compiled templates.
bool format_probe(ChatFormat *format, const Tokenizer *tokenizer, Error *error);
