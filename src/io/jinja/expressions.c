// Parses expressions, with Jinja's precedence.
// NOLINTBEGIN(misc-no-recursion): jinja_enter() bounds the nesting
#include "io/jinja/parser.h"

enum { LEVELS_PER_EXPRESSION = 10 };

static Node *parse_or(Parser *p);

static Node *pair_of(Parser *p, NodeKind kind, Node *first, Node *second) {
    Node *node = node_add(p, node_create(p, kind, first), second);
    node->line = second->line;
    return node;
}

static Node *binary(Parser *p, Operator operation, Node *first, Node *second) {
    Node *node = pair_of(p, NODE_BINARY, first, second);
    node->operation = operation;
    return node;
}

// Whether another item of a bracketed list follows. A comma may follow the last item.
static bool has_item(Parser *p, const char *closer, bool is_first) {
    if (!is_first && !parser_sees(p, closer))
        parser_expect(p, ",");
    return !parser_accept(p, closer);
}

static Node *parse_arguments(Parser *p, Node *call) {
    for (bool is_first = true; has_item(p, ")", is_first); is_first = false) {
        const bool is_keyword = p->at->kind == LEXEME_NAME && p->at[1].kind == LEXEME_SYMBOL &&
                                string_is(p->at[1].value, "=");
        if (!is_keyword && !parser_sees(p, "*") && !parser_sees(p, "**")) {
            node_add(p, call, parse_expression(p));
            continue;
        }
        Node *argument = node_create(p, is_keyword ? NODE_KEYWORD : NODE_SPREAD, NULL);
        argument->value = p->at->value;
        argument->operation = parser_sees(p, "**") ? OPERATOR_POWER : OPERATOR_MULTIPLY;
        p->at += is_keyword ? 2 : 1;
        node_add(p, call, node_add(p, argument, parse_expression(p)));
    }
    return call;
}

static Node *parse_constant(Parser *p) {
    Node *node = node_constant(p, p->at->value);
    for (p->at++; node->value.kind == KIND_STRING && p->at->kind == LEXEME_CONSTANT &&
                  p->at->value.kind == KIND_STRING;
         p->at++)
        node->value = operator_apply(p->j, OPERATOR_ADD, node->value, p->at->value);
    return node;
}

static Node *parse_primary(Parser *p) {
    if (p->at->kind == LEXEME_CONSTANT)
        return parse_constant(p);
    if (parser_accept(p, "true") || parser_accept(p, "True"))
        return node_constant(p, value_bool(true));
    if (parser_accept(p, "false") || parser_accept(p, "False"))
        return node_constant(p, value_bool(false));
    if (parser_accept(p, "none") || parser_accept(p, "None"))
        return node_constant(p, NONE);
    if (p->at->kind == LEXEME_NAME)
        return parse_name(p);
    if (parser_accept(p, "(")) {
        Node *inner = parser_sees(p, ")") ? node_create(p, NODE_TUPLE, NULL) : parse_tuple(p, true);
        parser_expect(p, ")");
        return inner;
    }
    const bool is_dict = parser_accept(p, "{");
    if (!is_dict && !parser_accept(p, "["))
        parser_refuse(p, "an expression");
    Node *node = node_create(p, is_dict ? NODE_DICT : NODE_LIST, NULL);
    while (has_item(p, is_dict ? "}" : "]", !node->count)) {
        node_add(p, node, parse_expression(p));
        if (is_dict) {
            parser_expect(p, ":");
            node_add(p, node, parse_expression(p));
        }
    }
    return node;
}

static Node *parse_bound(Parser *p) {
    return parser_sees(p, ":") || parser_sees(p, "]") ? node_constant(p, NONE)
                                                      : parse_expression(p);
}

static Node *attribute_of(Parser *p, Node *object, Value name) {
    Node *node = node_create(p, NODE_ATTRIBUTE, object);
    node->value = name;
    node->builtin = method_named(name);
    return node;
}

// x['name'] is compiled as x.name, which is faster. The two differ only if a method has that name.
static Node *parse_subscript(Parser *p, Node *object) {
    Node *key = parser_sees(p, ":") ? node_constant(p, NONE) : parse_expression(p),
         *node = pair_of(p, NODE_ITEM, object, key);
    if (parser_accept(p, ":")) {
        node->kind = NODE_SLICE;
        node_add(p, node, parse_bound(p));
        node_add(p, node, parser_accept(p, ":") ? parse_bound(p) : node_constant(p, NONE));
    } else if (key->kind == NODE_CONSTANT && key->value.kind == KIND_STRING &&
               !method_named(key->value)) {
        node = attribute_of(p, object, key->value);
    }
    parser_expect(p, "]");
    return node;
}

static Node *parse_postfix(Parser *p, Node *node) {
    for (;;) {
        if (parser_accept(p, "["))
            node = parse_subscript(p, node);
        else if (parser_accept(p, "("))
            node = parse_arguments(p, node_create(p, NODE_CALL, node));
        else if (!parser_accept(p, "."))
            return node;
        else if (p->at->value.kind == KIND_INT)
            node = pair_of(p, NODE_ITEM, node, parse_constant(p));
        else
            node = attribute_of(p, node, parse_name(p)->value);
    }
}

static Node *parse_builtin(Parser *p, NodeKind kind, Node *value) {
    Node *node = node_create(p, kind, value);
    node->value = parse_name(p)->value;
    node->builtin =
        kind == NODE_TEST ? builtin_named(JINJA_TESTS, node->value) : filter_named(node->value);
    return node;
}

Node *parse_filter(Parser *p, Node *value) {
    Node *node = parse_builtin(p, NODE_FILTER, value);
    return parser_accept(p, "(") ? parse_arguments(p, node) : node;
}

// A test's only argument needs no parentheses, as in `x is sameas true`.
static Node *parse_test(Parser *p, Node *value) {
    const bool is_negated = parser_accept(p, "not");
    Node *node = parse_builtin(p, NODE_TEST, value);
    if (parser_accept(p, "("))
        parse_arguments(p, node);
    else if (p->at->kind == LEXEME_CONSTANT || parser_sees(p, "[") || parser_sees(p, "{") ||
             (p->at->kind == LEXEME_NAME && !parser_sees(p, "else") && !parser_sees(p, "or") &&
              !parser_sees(p, "and")))
        node_add(p, node, parse_postfix(p, parse_primary(p)));
    return is_negated ? node_create(p, NODE_NOT, node) : node;
}

static Node *parse_signed(Parser *p) {
    const bool is_negative = parser_accept(p, "-");
    if (!is_negative && !parser_accept(p, "+"))
        return parse_postfix(p, parse_primary(p));
    jinja_enter(p->j, 1);
    Node *operand = parse_signed(p);
    jinja_leave(p->j, 1);
    if (operand->kind == NODE_CONSTANT && operand->value.kind == KIND_INT)
        return node_constant(
            p, value_int(is_negative ? -operand->value.integer : operand->value.integer));
    // -x is compiled as (x - 0) * -1. The subtraction makes it an error if x is a string or a list,
    // which multiplication alone would accept as repetition.
    return binary(p, OPERATOR_MULTIPLY,
                  binary(p, OPERATOR_SUBTRACT, operand, node_constant(p, value_int(0))),
                  node_constant(p, value_int(is_negative ? -1 : 1)));
}

static Node *parse_filtered(Parser *p) {
    for (Node *node = parse_signed(p);;) {
        if (parser_accept(p, "|"))
            node = parse_filter(p, node);
        else if (parser_accept(p, "is"))
            node = parse_test(p, node);
        else
            return node;
    }
}

// If the next lexeme is one of the operators from `first` to `last`, consumes it and returns that
// operator. Otherwise returns -1.
static int accept_operator(Parser *p, Operator first, Operator last) {
    for (Operator operation = first; operation <= last; operation++)
        if (parser_accept(p, OPERATOR_SYMBOLS[operation]))
            return (int)operation;
    return -1;
}

static Node *parse_power(Parser *p) {
    Node *node = parse_filtered(p);
    while (parser_accept(p, "**"))
        node = binary(p, OPERATOR_POWER, node, parse_filtered(p));
    return node;
}

static Node *parse_product(Parser *p) {
    Node *node = parse_power(p);
    for (int found; (found = accept_operator(p, OPERATOR_MULTIPLY, OPERATOR_MODULO)) >= 0;)
        node = binary(p, (Operator)found, node, parse_power(p));
    return node;
}

static Node *parse_concat(Parser *p) {
    Node *node = parse_product(p);
    if (parser_sees(p, "~"))
        node = node_create(p, NODE_CONCAT, node);
    while (parser_accept(p, "~"))
        node_add(p, node, parse_product(p));
    return node;
}

static Node *parse_sum(Parser *p) {
    Node *node = parse_concat(p);
    for (int found; (found = accept_operator(p, OPERATOR_ADD, OPERATOR_SUBTRACT)) >= 0;) {
        if (found == OPERATOR_ADD && node->kind != NODE_SUM)
            node = node_create(p, NODE_SUM, node);
        node = found == OPERATOR_ADD ? node_add(p, node, parse_concat(p))
                                     : binary(p, OPERATOR_SUBTRACT, node, parse_concat(p));
    }
    return node;
}

static Node *parse_comparison(Parser *p) {
    Node *first = parse_sum(p), *chain = NULL;
    for (;;) {
        int found = accept_operator(p, OPERATOR_EQUAL, OPERATOR_IN);
        if (found < 0 && parser_accept(p, "not")) {
            parser_expect(p, "in");
            found = OPERATOR_NOT_IN;
        }
        if (found < 0)
            return chain ? chain : first;
        chain = chain ? chain : node_create(p, NODE_COMPARISONS, first);
        Node *link = node_create(p, NODE_BINARY, NULL);
        link->operation = (Operator)found;
        node_add(p, chain, node_add(p, link, parse_sum(p)));
    }
}

static Node *parse_not(Parser *p) {
    jinja_enter(p->j, LEVELS_PER_EXPRESSION);
    Node *node =
        parser_accept(p, "not") ? node_create(p, NODE_NOT, parse_not(p)) : parse_comparison(p);
    jinja_leave(p->j, LEVELS_PER_EXPRESSION);
    return node;
}

static Node *parse_and(Parser *p) {
    Node *node = parse_not(p);
    while (parser_accept(p, "and"))
        node = pair_of(p, NODE_AND, node, parse_not(p));
    return node;
}

static Node *parse_or(Parser *p) {
    Node *node = parse_and(p);
    while (parser_accept(p, "or"))
        node = pair_of(p, NODE_OR, node, parse_and(p));
    return node;
}

Node *parse_expression(Parser *p) {
    jinja_enter(p->j, 1);
    Node *node = parse_or(p);
    while (parser_accept(p, "if")) {
        node = pair_of(p, NODE_CONDITIONAL, node, parse_or(p));
        node_add(p, node,
                 parser_accept(p, "else") ? parse_expression(p)
                                          : node_constant(p, value_undefined(NONE)));
    }
    jinja_leave(p->j, 1);
    return node;
}

Node *parse_tuple(Parser *p, bool allows_conditional) {
    Node *(*parse_item)(Parser *) = allows_conditional ? parse_expression : parse_or;
    Node *node = parse_item(p);
    if (parser_sees(p, ","))
        node = node_create(p, NODE_TUPLE, node);
    while (parser_accept(p, ",") && p->at->kind != LEXEME_CLOSE && !parser_sees(p, ")"))
        node_add(p, node, parse_item(p));
    return node;
}
// NOLINTEND(misc-no-recursion)
