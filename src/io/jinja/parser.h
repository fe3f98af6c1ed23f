// Declarations shared by the statement parser (parser.c) and the expression parser (expressions.c).
#pragma once

#include "io/jinja/lexer.h"
#include "io/jinja/syntax.h"

typedef struct {
    Jinja *j;
    const Lexeme *at;
    int loops; // how many loops enclose this point, within the current macro or block
} Parser;

// Creates a node with the line number of the next lexeme. `first` is its first child, or NULL.
Node *node_create(Parser *p, NodeKind kind, Node *first);
Node *node_add(Parser *p, Node *parent, Node *child); // returns the parent
Node *node_constant(Parser *p, Value value);

// `word` is a name or a symbol. parser_sees() tells whether it is the next lexeme, parser_accept()
// also consumes it if so, and parser_expect() consumes it or fails.
bool parser_sees(const Parser *p, const char *word);
bool parser_accept(Parser *p, const char *word);
void parser_expect(Parser *p, const char *word);
__attribute__((noreturn)) void parser_refuse(Parser *p, const char *expected);
Node *parse_name(Parser *p);

Node *parse_expression(Parser *p);

// Parses one expression, or a tuple without parentheses. `allows_conditional` permits `a if b else
// c`. It is false for the iterable of `for` and the condition of `if`, as in Jinja.
Node *parse_tuple(Parser *p, bool allows_conditional);

// Parses the `name(arguments)` of `value | name(arguments)`.
Node *parse_filter(Parser *p, Node *value);
