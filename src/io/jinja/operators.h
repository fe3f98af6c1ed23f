// Arithmetic, comparison, and access to attributes, items and slices.
#pragma once

#include "io/jinja/builtins.h"

typedef enum {
    OPERATOR_ADD,
    OPERATOR_SUBTRACT,
    OPERATOR_MULTIPLY,
    OPERATOR_DIVIDE,
    OPERATOR_FLOOR_DIVIDE,
    OPERATOR_MODULO,
    OPERATOR_POWER,
    OPERATOR_EQUAL,
    OPERATOR_NOT_EQUAL,
    OPERATOR_LESS,
    OPERATOR_LESS_OR_EQUAL,
    OPERATOR_GREATER,
    OPERATOR_GREATER_OR_EQUAL,
    OPERATOR_IN,
    OPERATOR_NOT_IN,
    OPERATOR_COUNT
} Operator;

extern const char *const OPERATOR_SYMBOLS[OPERATOR_COUNT];

Value operator_apply(Jinja *j, Operator operation, Value a, Value b);

// If a dict has both a method and a key of the same name, such as "items", `v.name` gives the
// method and `v[key]` gives the item. `method` is method_named(name), which the parser looks up in
// advance.
Value value_attribute(Jinja *j, Value v, Value name, const Builtin *method);
Value value_item(Jinja *j, Value v, Value key);

// Each bound is an integer or none.
Value value_slice(Jinja *j, Value v, Value start, Value stop, Value step);
