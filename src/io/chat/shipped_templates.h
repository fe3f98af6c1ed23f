// The chat templates that are built into Moxie. Their texts are in templates/.
#pragma once

#include "base/sha.h"
#include "io/chat/messages.h"
#include "io/tokenizer/tokenizer.h"

// Every shipped template wraps its replies in {% generation %} blocks.
typedef struct {
    const char *name;
    const char *family; // the template's text is in templates/FAMILY.jinja
    int version;        // the value of the variable `version` in that file
    ThinkingControls controls;
    const char *const *markers, *const *stops; // NULL-ended lists, or NULL to find them by probing
    const char *released_digest;               // the SHA-256 of its text in the first release
} ShippedTemplate;

extern const ShippedTemplate SHIPPED_TEMPLATES[]; // ends with a NULL name

const ShippedTemplate *shipped_template_named(const char *name); // in any letter case, or NULL
char *shipped_template_text(const ShippedTemplate *shipped);     // the caller frees it

// Returns the shipped template that has this text, or had it in the first release, or NULL.
const ShippedTemplate *shipped_template_with_text(const char *text);

// Chooses a shipped template by the tokenizer's added tokens. `name` is "auto", "glm" or
// "deepseek". `own` is normally empty. To guess as the first release did, pass the text of the
// tokenizer's own template, which then affects the choice. Returns NULL if no shipped template
// suits.
const ShippedTemplate *shipped_template_guess(const char *name, const Tokenizer *tokenizer,
                                              const char *own);

// Whether the tokenizer has the markers of the family "glm" or "deepseek".
bool tokenizer_is_of_family(const Tokenizer *tokenizer, const char *family);

// Hashes the text as Jinja sees it: CR LF becomes LF, and one final newline is dropped.
Digest template_digest(const char *text);
