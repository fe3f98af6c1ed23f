// What the parsers of statements and of expressions share.
#pragma once

#include "io/jinja/lexer.h"
#include "io/jinja/syntax.h"

typedef struct {
    Jinja *j;
    const Lexeme *at;
    int loops;      // how many loops `break` could leave here
} Parser;

// A node on the line of the next lexeme. `first` is its first child, or NULL.
Node *node_create(Parser *p, NodeKind kind, Node *first);
Node *node_add(Parser *p, Node *parent, Node *child); // returns the parent
Node *node_constant(Parser *p, Value value);

// `word` is a name or a symbol.
bool parser_sees(const Parser *p, const char *word);
bool parser_accept(Parser *p, const char *word);
void parser_expect(Parser *p, const char *word);
__attribute__((noreturn)) void parser_refuse(Parser *p, const char *expected);
Node *parse_name(Parser *p);

Node *parse_expression(Parser *p);

// Parses one expression, or a tuple without parentheses. A loop's items and the condition of `if`
// cannot be a conditional expression.
Node *parse_tuple(Parser *p, bool allows_conditional);

// Parses `name(arguments)`, which follows a bar.
Node *parse_filter(Parser *p, Node *value);
