// The chat templates that are built into Moxie. Their texts are in templates/.
#pragma once

#include "base/sha.h"
#include "io/chat/messages.h"
#include "io/tokenizer/tokenizer.h"

// Each marks its replies with {% generation %}.
typedef struct {
    const char *name;
    const char *family; // names its file
    int version;        // within the family
    ThinkingControls controls;
    const char *const *markers, *const *stops; // each ends with NULL; NULL if they vary
    const char *released_digest;               // the SHA-256 of its text in the first release
} ShippedTemplate;

extern const ShippedTemplate SHIPPED_TEMPLATES[]; // ends with a NULL name

const ShippedTemplate *shipped_template_named(const char *name); // in any letter case, or NULL
char *shipped_template_text(const ShippedTemplate *shipped);     // the caller frees it

// Returns the shipped template that has this text, or had it in the first release, or NULL.
const ShippedTemplate *shipped_template_with_text(const char *text);

// Chooses by the tokenizer's added tokens. `name` is "auto", "glm" or "deepseek". `own` is empty,
// or the tokenizer's template to guess from as the first release did. Returns NULL if none suits.
const ShippedTemplate *shipped_template_guess(const char *name, const Tokenizer *tokenizer,
                                              const char *own);

// Whether the tokenizer has the markers of the family "glm" or "deepseek".
bool tokenizer_is_of_family(const Tokenizer *tokenizer, const char *family);

// Hashes the text as Jinja sees it: CR LF becomes LF, and one final newline is dropped.
Digest template_digest(const char *text);
