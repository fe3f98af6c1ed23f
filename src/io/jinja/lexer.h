// Splits a template into lexemes (tokens), with Jinja's options trim_blocks and lstrip_blocks on.
#pragma once

#include "io/jinja/values.h"

typedef enum {
    LEXEME_END, // the end of the template
    LEXEME_TEXT,
    LEXEME_OUTPUT_BEGIN,
    LEXEME_TAG_BEGIN,
    LEXEME_CLOSE, // }} or %}
    LEXEME_NAME,
    LEXEME_SYMBOL,
    LEXEME_CONSTANT,
} LexemeKind;

typedef struct {
    LexemeKind kind;
    int line;
    Value value; // a constant's value, or else the lexeme's text
} Lexeme;

// The result ends with LEXEME_END, and has no pointers into `text`.
const Lexeme *lex_template(Jinja *j, const char *text);
