// Parses statements.
// NOLINTBEGIN(misc-no-recursion): jinja_enter() bounds the nesting
#include "io/jinja/parser.h"

#include <stdio.h>

#include "base/bytes.h"

enum { LEVELS_PER_BODY = 10 };

Node *node_create(Parser *p, NodeKind kind, Node *first) {
    Node *node = jinja_copy(p->j, &(Node){kind, p->at->line}, sizeof *node);
    p->j->line = node->line;
    return first ? node_add(p, node, first) : node;
}

Node *node_add(Parser *p, Node *parent, Node *child) {
    parent->children = jinja_grow(p->j, (void *)parent->children, parent->count, sizeof(Node *));
    parent->children[parent->count++] = child;
    return parent;
}

Node *node_constant(Parser *p, Value value) {
    Node *node = node_create(p, NODE_CONSTANT, NULL);
    node->value = value;
    return node;
}

bool parser_sees(const Parser *p, const char *word) {
    return (p->at->kind == LEXEME_NAME || p->at->kind == LEXEME_SYMBOL) &&
           *p->at->value.bytes == *word && string_is(p->at->value, word);
}

bool parser_accept(Parser *p, const char *word) {
    const bool sees = parser_sees(p, word);
    p->at += sees;
    return sees;
}

void parser_refuse(Parser *p, const char *expected) {
    p->j->line = p->at->line;
    if (p->at->kind == LEXEME_END || p->at->kind == LEXEME_CONSTANT)
        jinja_fail(p->j, "expected %s, not %s", expected,
                   p->at->kind == LEXEME_END ? "the end of the template"
                                             : value_type_name(p->at->value));
    jinja_fail(p->j, "expected %s, not '%.*s'", expected, SHOWN(p->at->value));
}

void parser_expect(Parser *p, const char *word) {
    char quoted[24];
    if (parser_accept(p, word))
        return;
    snprintf(quoted, sizeof quoted, "'%s'", word);
    parser_refuse(p, quoted);
}

Node *parse_name(Parser *p) {
    if (p->at->kind != LEXEME_NAME)
        parser_refuse(p, "a name");
    Node *node = node_create(p, NODE_NAME, NULL);
    node->value = p->at++->value;
    return node;
}

static void close_tag(Parser *p) {
    if (p->at->kind != LEXEME_CLOSE)
        parser_refuse(p, "the end of the tag");
    p->at++;
}

static Node *parse_statement(Parser *p);

// Whether the next tag ends a body, as `else` and `endfor` do.
static bool sees_end(const Parser *p) {
    const Parser inside = {p->j, p->at + 1};
    return p->at->kind == LEXEME_TAG_BEGIN &&
           (parser_sees(&inside, "else") || parser_sees(&inside, "elif") ||
            (inside.at->kind == LEXEME_NAME &&
             bytes_start_with(inside.at->value.bytes, inside.at->value.size, "end")));
}

// Adds statements to `body`, and stops at the name of the tag that ends it.
static Node *parse_statements(Parser *p, Node *body) {
    jinja_enter(p->j, LEVELS_PER_BODY);
    while (p->at->kind != LEXEME_END && !sees_end(p)) {
        const Lexeme *first = p->at++;
        if (first->kind == LEXEME_TEXT) {
            node_add(p, body, node_create(p, NODE_OUTPUT, node_constant(p, first->value)));
            continue;
        }
        node_add(p, body,
                 first->kind == LEXEME_TAG_BEGIN
                     ? parse_statement(p)
                     : node_create(p, NODE_OUTPUT, parse_tuple(p, true)));
        close_tag(p);
    }
    p->at += p->at->kind != LEXEME_END;
    jinja_leave(p->j, LEVELS_PER_BODY);
    return body;
}

static Node *parse_body(Parser *p) {
    parser_accept(p, ":");
    close_tag(p);
    return parse_statements(p, node_create(p, NODE_BODY, NULL));
}

// Parses the body of a macro or of a `set`, `filter` or `generation` block, and its end tag.
// `break` and `continue` in such a body cannot refer to a loop outside it.
static Node *parse_closed_body(Parser *p, const char *end) {
    const int loops = p->loops;
    p->loops = 0;
    Node *body = parse_body(p);
    p->loops = loops;
    parser_expect(p, end);
    return body;
}

static Node *parse_target(Parser *p) {
    Node *targets = node_create(p, NODE_TUPLE, NULL);
    jinja_enter(p->j, LEVELS_PER_BODY);
    do {
        const bool is_nested = parser_accept(p, "(");
        node_add(p, targets, is_nested ? parse_target(p) : parse_name(p));
        if (is_nested)
            parser_expect(p, ")");
    } while (parser_accept(p, ","));
    jinja_leave(p->j, LEVELS_PER_BODY);
    return targets->count > 1 ? targets : targets->children[0];
}

static Node *parse_if(Parser *p) {
    Node *node = node_create(p, NODE_IF, NULL);
    do {
        node_add(p, node, parse_tuple(p, false));
        node_add(p, node, parse_body(p));
    } while (parser_accept(p, "elif"));
    if (parser_accept(p, "else"))
        node_add(p, node, parse_body(p));
    parser_expect(p, "endif");
    return node;
}

static Node *parse_for(Parser *p) {
    Parser again = *p;
    Node *scope = node_create(p, NODE_SCOPE, parse_target(p)), *filter = NULL,
         *loop = node_create(p, NODE_NAME, NULL);
    loop->value = LITERAL("loop");
    parser_expect(p, "in");
    Node *node = node_create(p, NODE_FOR, parse_tuple(p, false));
    if (parser_accept(p, "if")) // the condition has its own copy of the loop's variables
        filter =
            node_add(p, node_create(&again, NODE_SCOPE, parse_target(&again)), parse_expression(p));
    if (parser_sees(p, "recursive"))
        jinja_fail(p->j, "a recursive loop is not supported");
    p->loops++;
    node_add(p, node, node_add(p, node_add(p, scope, loop), parse_body(p)));
    p->loops--;
    Node *otherwise = parser_accept(p, "else") ? parse_body(p) : node_create(p, NODE_BODY, NULL);
    node_add(p, node, node_create(p, NODE_SCOPE, otherwise));
    parser_expect(p, "endfor");
    return filter ? node_add(p, node, filter) : node;
}

// Parses the filters, if any, and then the body that they apply to.
static Node *parse_capture(Parser *p, bool starts_with_filter, const char *end) {
    Node *capture = node_create(p, NODE_CAPTURE, NULL),
         *value = starts_with_filter ? parse_filter(p, capture) : capture;
    while (parser_accept(p, "|"))
        value = parse_filter(p, value);
    node_add(p, capture, node_create(p, NODE_SCOPE, parse_closed_body(p, end)));
    return value;
}

static Node *parse_set(Parser *p) {
    Node *node = node_create(p, NODE_SET, NULL), *target = parse_target(p);
    if (target->kind == NODE_NAME && parser_accept(p, ".")) {
        target = node_create(p, NODE_ATTRIBUTE, target);
        target->value = parse_name(p)->value;
    }
    node_add(p, node,
             parser_accept(p, "=") ? parse_tuple(p, true) : parse_capture(p, false, "endset"));
    return node_add(p, node, target);
}

static Node *parse_with(Parser *p) {
    Node *node = node_create(p, NODE_WITH, NULL), *scope = node_create(p, NODE_SCOPE, NULL);
    while (p->at->kind != LEXEME_CLOSE && (!node->count || parser_accept(p, ","))) {
        node_add(p, scope, parse_target(p));
        parser_expect(p, "=");
        node_add(p, node, parse_expression(p));
    }
    node_add(p, scope, parse_body(p));
    parser_expect(p, "endwith");
    return node_add(p, node, scope);
}

// A macro definition is parsed as a `set` statement that assigns the macro to its name.
static Node *parse_macro(Parser *p) {
    Node *name = parse_name(p), *scope = node_create(p, NODE_SCOPE, NULL),
         *body = node_create(p, NODE_BODY, NULL), *macro = node_create(p, NODE_MACRO, scope);
    macro->value = name->value;
    parser_expect(p, "(");
    while (!parser_accept(p, ")")) {
        if (scope->count)
            parser_expect(p, ",");
        Node *parameter = parse_name(p);
        node_add(p, scope, parameter);
        Node *fallback = parser_accept(p, "=")
                             ? parse_expression(p)
                             : node_constant(p, value_undefined(parameter->value));
        node_add(p, body, node_add(p, node_create(p, NODE_DEFAULT, parameter), fallback));
    }
    node_add(p, scope, node_add(p, body, parse_closed_body(p, "endmacro")));
    return node_add(p, node_create(p, NODE_SET, macro), name);
}

static Node *parse_statement(Parser *p) {
    if (parser_accept(p, "if"))
        return parse_if(p);
    if (parser_accept(p, "for"))
        return parse_for(p);
    if (parser_accept(p, "set"))
        return parse_set(p);
    if (parser_accept(p, "with"))
        return parse_with(p);
    if (parser_accept(p, "macro"))
        return parse_macro(p);
    if (parser_accept(p, "filter"))
        return node_create(p, NODE_OUTPUT, parse_capture(p, true, "endfilter"));
    if (parser_accept(p, "generation"))
        return node_create(p, NODE_GENERATION,
                           node_create(p, NODE_SCOPE, parse_closed_body(p, "endgeneration")));
    const Value name = parse_name(p)->value;
    if (!string_is(name, "break") && !string_is(name, "continue"))
        jinja_fail(p->j, "the tag '%.*s' is not supported", SHOWN(name));
    if (!p->loops)
        jinja_fail(p->j, "the tag '%.*s' is not directly inside a loop", SHOWN(name));
    return node_create(p, string_is(name, "break") ? NODE_BREAK : NODE_CONTINUE, NULL);
}

Node *parse_template(Jinja *j, const char *text) {
    Parser p = {j, lex_template(j, text)};
    Node *body = parse_statements(&p, node_create(&p, NODE_BODY, NULL));
    if (p.at->kind != LEXEME_END)
        parser_refuse(&p, "the end of the template");
    return node_create(&p, NODE_MACRO, node_create(&p, NODE_SCOPE, body));
}
// NOLINTEND(misc-no-recursion)
