// Jinja's tests, such as `defined` in `x is defined`. These are not unit tests.
#include "io/jinja/operators.h"
#include "io/jinja/printing.h"

#define BIT(kind) (1 << KIND_##kind)

enum {
    ALL_KINDS = 0xFFFF,
    NUMBERS = BIT(BOOL) | BIT(INT) | BIT(FLOAT),
    SEQUENCES = BIT(UNDEFINED) | BIT(STRING) | BIT(LIST) | BIT(TUPLE) | BIT(RANGE) | BIT(DICT),
    ITERABLES = SEQUENCES | BIT(VIEW) | BIT(GENERATOR) | BIT(LOOP),
    CALLABLES = BIT(UNDEFINED) | BIT(LOOP) | BIT(MACRO) | BIT(FUNCTION),
};

static Value test_kind(const BuiltinCall *c) {
    return value_bool(c->variant >> c->self.kind & 1);
}

static Value test_boolean(const BuiltinCall *c) {
    return value_bool(c->self.kind == KIND_BOOL && c->self.integer == c->variant);
}

static Value test_operator(const BuiltinCall *c) {
    return operator_apply(c->j, (Operator)c->variant, c->self, c->given[0]);
}

static Value test_remainder(const BuiltinCall *c) {
    const Value rest =
        operator_apply(c->j, OPERATOR_MODULO, c->self, given_or(c->given[0], value_int(2)));
    return value_bool(values_equal(c->j, rest, value_int(c->variant)));
}

static Value test_case(const BuiltinCall *c) {
    return value_bool(str_has_case(c->j, value_str(c->j, c->self), (LetterCase)c->variant));
}

// Whether two equal strings, numbers or lists are the same object depends on Python's internals,
// so that question is refused. Python has just one object for each integer from -5 to 256.
static Value test_sameas(const BuiltinCall *c) {
    const Value a = c->self, b = c->given[0];
    const bool is_same = a.size == b.size && a.integer == b.integer;
    if (a.kind != b.kind || (!is_same && !values_equal(c->j, a, b)))
        return value_bool(false);
    if (!(a.kind == KIND_NONE || a.kind == KIND_NAMESPACE || (a.kind == KIND_DICT && a.size) ||
          (value_is_integer(a) && a.integer >= -5 && a.integer <= 256)))
        jinja_fail(c->j, "the test 'sameas' is not supported on %s", value_type_name(a));
    return value_bool(is_same);
}

static Value test_escaped(const BuiltinCall *c) {
    return value_bool(c->self.is_markup);
}

#define COMPARISON(name, operation) \
    { name, test_operator, "other", OPERATOR_##operation, 1 }

const Builtin JINJA_TESTS[] = {
    {"defined", test_kind, "", ALL_KINDS & ~BIT(UNDEFINED)},
    {"undefined", test_kind, "", BIT(UNDEFINED)},
    {"none", test_kind, "", BIT(NONE)},
    {"boolean", test_kind, "", BIT(BOOL)},
    {"integer", test_kind, "", BIT(INT)},
    {"float", test_kind, "", BIT(FLOAT)},
    {"number", test_kind, "", NUMBERS},
    {"string", test_kind, "", BIT(STRING)},
    {"mapping", test_kind, "", BIT(DICT)},
    {"sequence", test_kind, "", SEQUENCES},
    {"iterable", test_kind, "", ITERABLES},
    {"callable", test_kind, "", CALLABLES},
    {"true", test_boolean, "", true},
    {"false", test_boolean, "", false},
    {"even", test_remainder, "", 0},
    {"odd", test_remainder, "", 1},
    {"divisibleby", test_remainder, "num", 0, 1},
    {"lower", test_case, "", CASE_LOWER},
    {"upper", test_case, "", CASE_UPPER},
    {"sameas", test_sameas, "other", 0, 1},
    {"escaped", test_escaped, ""},
    // clang-format off
    COMPARISON("in", IN),
    COMPARISON("==", EQUAL), COMPARISON("eq", EQUAL), COMPARISON("equalto", EQUAL),
    COMPARISON("!=", NOT_EQUAL), COMPARISON("ne", NOT_EQUAL),
    COMPARISON("<", LESS), COMPARISON("lt", LESS), COMPARISON("lessthan", LESS),
    COMPARISON(">", GREATER), COMPARISON("gt", GREATER), COMPARISON("greaterthan", GREATER),
    COMPARISON("<=", LESS_OR_EQUAL), COMPARISON("le", LESS_OR_EQUAL),
    COMPARISON(">=", GREATER_OR_EQUAL), COMPARISON("ge", GREATER_OR_EQUAL),
    // clang-format on
    {0},
};

bool test_only_checks_kind(const Builtin *test) {
    return test->call == test_kind;
}
