// NOLINTBEGIN(misc-no-recursion): resolve_names() and macro_run() bound the nesting
#include "io/jinja/evaluate.h"

#include "io/jinja/printing.h"

enum { FEW = 8 }; // up to this many operands are kept on the stack, and more go in the arena

// Evaluates one child. Constants and names are very common, so they are handled inline for speed.
static inline Value operand(Jinja *j, Frame *frame, const Node *parent, size_t index) {
    const Node *node = parent->children[index];
    return node->kind == NODE_CONSTANT ? node->value
           : node->kind == NODE_NAME   ? value_at(j, frame, node->place)
                                       : evaluate_node(j, frame, node);
}

// Evaluates all children. The results go in the array `few` if it is not NULL and they fit, and
// otherwise in the arena.
static Value *operands(Jinja *j, Frame *frame, const Node *node, Value *few) {
    Value *values =
        few && node->count <= FEW ? few : jinja_allocate(j, node->count * sizeof *values);
    jinja_spend(j, node->count);
    for (size_t i = 0; i < node->count; i++)
        values[i] = operand(j, frame, node, i);
    j->line = node->line;
    return values;
}

static Arguments arguments_of(Jinja *j, Frame *frame, const Node *call) {
    ListBuilder positional = {0};
    DictBuilder named = {0};
    for (size_t i = 1; i < call->count; i++) {
        const Node *node = call->children[i];
        if (node->kind == NODE_KEYWORD) {
            dict_put(j, &named, node->value, operand(j, frame, node, 0));
        } else if (node->kind != NODE_SPREAD) {
            list_append(j, &positional, operand(j, frame, call, i));
        } else if (node->operation == OPERATOR_POWER) {
            dict_put_all(j, &named, operand(j, frame, node, 0));
        } else {
            const Value items = value_items(j, operand(j, frame, node, 0));
            for (size_t at = 0; at < items.size; at++)
                list_append(j, &positional, items.items[at]);
        }
    }
    j->line = call->line;
    return (Arguments){list_built(positional), dict_built(named)};
}

// Removes what was output after `start`, and returns it.
static Value take_output(Jinja *j, size_t start) {
    StringBuilder copy = {0};
    str_append(j, &copy, str_part(str_built(j->output), start, j->output.size));
    j->output.size = start;
    return str_built(copy);
}

// Calls a method, a function or a macro. `for_output` says that the result will be printed. A
// macro's text then stays in the output, which saves a copy, and the result is the empty string.
static Value call(Jinja *j, Frame *frame, const Node *node, bool for_output) {
    const Node *callee = node->children[0];
    Value function;
    if (callee->kind == NODE_ATTRIBUTE && callee->builtin) {
        const Value self = operand(j, frame, callee, 0);
        const Builtin *method = method_for(callee->builtin, self);
        if (method)
            return builtin_call(j, method, self, arguments_of(j, frame, node));
        j->line = callee->line;
        function = value_attribute(j, self, callee->value, NULL);
    } else {
        function = operand(j, frame, node, 0);
    }
    const Arguments arguments = arguments_of(j, frame, node);
    if (function.kind == KIND_FUNCTION) {
        const BoundBuiltin *bound = function.object;
        return builtin_call(j, bound->builtin, bound->self, arguments);
    }
    if (function.kind != KIND_MACRO)
        value_refuse(j, "call", function);
    const size_t start = j->output.size;
    j->captures++;
    macro_run(j, function.object, arguments);
    j->captures--;
    return for_output ? LITERAL("") : take_output(j, start);
}

static Value apply_builtin(Jinja *j, Frame *frame, const Node *node) {
    const Value self = operand(j, frame, node, 0);
    if (node->kind == NODE_TEST && node->count == 1 && node->builtin &&
        test_only_checks_kind(node->builtin))
        return value_bool(node->builtin->variant >> self.kind & 1);
    const Arguments arguments = arguments_of(j, frame, node);
    if (!node->builtin)
        jinja_fail(j, "the %s '%.*s' is not supported", node->kind == NODE_TEST ? "test" : "filter",
                   SHOWN(node->value));
    return builtin_call(j, node->builtin, self, arguments);
}

// Computes a + b + c or a ~ b ~ c. If all operands are strings and `for_output` is set, they are
// appended directly to the output, and the result is the empty string.
static Value combine(Jinja *j, Frame *frame, const Node *node, bool for_output) {
    Value few[FEW], *values = operands(j, frame, node, few);
    bool are_strings = true;
    for (size_t i = 0; i < node->count; i++) {
        if (node->kind == NODE_CONCAT)
            values[i] = value_str(j, values[i]);
        else
            are_strings &= values[i].kind == KIND_STRING && !values[i].is_markup;
    }
    if (are_strings && !for_output)
        return jinja_join(j, values, node->count);
    Value sum = LITERAL("");
    for (size_t i = 0; i < node->count; i++) {
        if (are_strings)
            str_append(j, &j->output, values[i]);
        else
            sum = i ? operator_apply(j, OPERATOR_ADD, sum, values[i]) : values[i];
    }
    return sum;
}

static bool compare(Jinja *j, Frame *frame, const Node *node) {
    Value left = operand(j, frame, node, 0);
    for (size_t i = 1; i < node->count; i++) {
        const Node *link = node->children[i];
        const Value right = operand(j, frame, link, 0);
        j->line = link->line;
        if (link->operation <= OPERATOR_NOT_EQUAL
                ? values_equal(j, left, right) != (link->operation == OPERATOR_EQUAL)
                : !operator_apply(j, link->operation, left, right).integer)
            return false;
        left = right;
    }
    return true;
}

// The rarer nodes are here, so that evaluate_node() needs little of the stack.
__attribute__((noinline)) static Value evaluate_other(Jinja *j, Frame *frame, const Node *node) {
    if (node->kind == NODE_MACRO)
        return value_object(KIND_MACRO, jinja_copy(j, &(Macro){node, frame}, sizeof(Macro)));
    if (node->kind == NODE_CAPTURE) {
        const size_t start = j->output.size;
        j->captures++;
        statement_run(j, frame, node->children[0]);
        j->captures--;
        return take_output(j, start);
    }
    if (node->kind == NODE_LIST || node->kind == NODE_TUPLE)
        return value_sized(node->kind == NODE_LIST ? KIND_LIST : KIND_TUPLE,
                           operands(j, frame, node, NULL), node->count);
    Value few[FEW] = {0};
    const Value *v = operands(j, frame, node, few);
    if (node->kind == NODE_ITEM)
        return value_item(j, v[0], v[1]);
    if (node->kind == NODE_SLICE)
        return value_slice(j, v[0], v[1], v[2], v[3]);
    if (node->kind == NODE_BINARY)
        return operator_apply(j, node->operation, v[0], v[1]);
    REQUIRE(node->kind == NODE_DICT);
    DictBuilder dict = {0};
    for (size_t i = 0; i + 1 < node->count; i += 2)
        dict_put(j, &dict, v[i], v[i + 1]);
    return dict_built(dict);
}

Value evaluate_node(Jinja *j, Frame *frame, const Node *node) {
    jinja_spend(j, 1);
    Value first;
    switch (node->kind) {
    case NODE_CONSTANT:
        return node->value;
    case NODE_NAME:
        return value_at(j, frame, node->place);
    case NODE_ATTRIBUTE:
        first = operand(j, frame, node, 0);
        j->line = node->line;
        return value_attribute(j, first, node->value, node->builtin);
    case NODE_CALL:
        return call(j, frame, node, false);
    case NODE_FILTER:
    case NODE_TEST:
        return apply_builtin(j, frame, node);
    case NODE_NOT:
        return value_bool(!value_truth(operand(j, frame, node, 0)));
    case NODE_AND:
    case NODE_OR:
        first = operand(j, frame, node, 0);
        return value_truth(first) == (node->kind == NODE_OR) ? first : operand(j, frame, node, 1);
    case NODE_SUM:
    case NODE_CONCAT:
        return combine(j, frame, node, false);
    case NODE_COMPARISONS:
        return value_bool(compare(j, frame, node));
    case NODE_CONDITIONAL:
        return operand(j, frame, node, value_truth(operand(j, frame, node, 1)) ? 0 : 2);
    default:
        return evaluate_other(j, frame, node);
    }
}

void evaluate_to_output(Jinja *j, Frame *frame, const Node *node) {
    const Value v = node->kind == NODE_CONSTANT ? node->value
                    : node->kind == NODE_CALL   ? call(j, frame, node, true)
                    : node->kind == NODE_SUM || node->kind == NODE_CONCAT
                        ? combine(j, frame, node, true)
                        : evaluate_node(j, frame, node);
    j->line = node->line;
    str_append(j, &j->output, v.kind == KIND_STRING ? v : value_str(j, v));
}
// NOLINTEND(misc-no-recursion)
