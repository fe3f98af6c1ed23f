#include "io/jinja/operators.h"

#include <math.h>

#include "io/jinja/printing.h"

const char *const OPERATOR_SYMBOLS[OPERATOR_COUNT] = {
    "+", "-", "*", "/", "//", "%", "**", "==", "!=", "<", "<=", ">", ">=", "in", "not in"};

static Value apply_to_floats(Operator operation, double a, double b) {
    if (operation == OPERATOR_FLOOR_DIVIDE || operation == OPERATOR_MODULO) {
        double rest = fmod(a, b);
        rest = rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
        return value_float(operation == OPERATOR_MODULO ? rest : round((a - rest) / b));
    }
    return value_float(operation == OPERATOR_ADD        ? a + b
                       : operation == OPERATOR_SUBTRACT ? a - b
                       : operation == OPERATOR_MULTIPLY ? a * b
                       : operation == OPERATOR_DIVIDE   ? a / b
                                                        : pow(a, b));
}

static Value apply_to_integers(Jinja *j, Operator operation, __int128 a, __int128 b) {
    __int128 result = 1;
    if (operation == OPERATOR_POWER) {
        jinja_spend(j, (size_t)min_i64((int64_t)b, INT32_MAX));
        for (; b && result == (int64_t)result; b--)
            result *= a;
    } else if (operation == OPERATOR_FLOOR_DIVIDE || operation == OPERATOR_MODULO) {
        const __int128 rest = (a % b + b) % b;
        result = operation == OPERATOR_MODULO ? rest : (a - rest) / b;
    } else {
        result = operation == OPERATOR_ADD ? a + b : operation == OPERATOR_SUBTRACT ? a - b : a * b;
    }
    if (result != (int64_t)result)
        jinja_fail(j, "integers of more than 64 bits are not supported");
    return value_int((int64_t)result);
}

static bool is_sequence(Value v) {
    return v.kind >= KIND_STRING && v.kind <= KIND_TUPLE;
}

static Value add_sequences(Jinja *j, Value a, Value b) {
    if (a.kind == KIND_STRING) {
        const bool is_markup = a.is_markup || b.is_markup;
        const Value both[] = {is_markup ? str_escape(j, a) : a, is_markup ? str_escape(j, b) : b};
        return str_with_markup(jinja_join(j, both, 2), is_markup);
    }
    const size_t count = (size_t)a.size + b.size;
    jinja_check_size(j, count);
    Value *items = jinja_allocate(j, count * sizeof *items);
    for (size_t i = 0; i < count; i++)
        items[i] = i < a.size ? a.items[i] : b.items[i - a.size];
    return value_sized(a.kind, items, count);
}

static Value repeat(Jinja *j, Value v, int64_t times) {
    StringBuilder string = {0};
    ListBuilder list = {0};
    for (; v.size && times > 0; times--) {
        jinja_spend(j, 1);
        if (v.kind == KIND_STRING)
            str_append(j, &string, v);
        for (size_t i = 0; v.kind != KIND_STRING && i < v.size; i++)
            list_append(j, &list, v.items[i]);
    }
    return v.kind == KIND_STRING ? str_with_markup(str_built(string), v.is_markup)
                                 : value_sized(v.kind, list.items, list.count);
}

static bool contains(Jinja *j, Value container, Value wanted) {
    if (container.kind == KIND_STRING)
        return str_find(j, container, expect_string(j, wanted), 0) >= 0;
    if (container.kind == KIND_DICT)
        return dict_find(j, container, wanted);
    const Value items = value_items(j, container);
    for (size_t i = 0; i < items.size; i++) {
        if (!values_equal(j, items.items[i], wanted))
            continue;
        if (container.kind == KIND_GENERATOR)
            *(Value *)container.object = jinja_list(items.items + i + 1, items.size - i - 1);
        return true;
    }
    return false;
}

static bool holds(Jinja *j, Operator operation, Value a, Value b) {
    if (operation <= OPERATOR_NOT_EQUAL)
        return values_equal(j, a, b) == (operation == OPERATOR_EQUAL);
    if (operation >= OPERATOR_IN)
        return contains(j, b, a) == (operation == OPERATOR_IN);
    const int order = values_compare(j, a, b);
    return order < 0 ? operation <= OPERATOR_LESS_OR_EQUAL
           : order > 0
               ? operation >= OPERATOR_GREATER
               : operation == OPERATOR_LESS_OR_EQUAL || operation == OPERATOR_GREATER_OR_EQUAL;
}

Value operator_apply(Jinja *j, Operator operation, Value a, Value b) {
    if (operation >= OPERATOR_EQUAL)
        return value_bool(holds(j, operation, a, b));
    if (value_is_number(a) && value_is_number(b)) {
        if (operation >= OPERATOR_DIVIDE && operation <= OPERATOR_MODULO && !value_truth(b))
            jinja_fail(j, "cannot divide by zero");
        if (operation == OPERATOR_POWER && value_real(a) < 0 &&
            value_real(b) != floor(value_real(b)))
            jinja_fail(j, "complex numbers are not supported");
        // Python rounds only the quotient, but here each integer would be rounded to a double
        // first.
        if (operation == OPERATOR_DIVIDE && value_is_integer(a) && value_is_integer(b) &&
            fmax(fabs(value_real(a)), fabs(value_real(b))) >= 0x1p53)
            jinja_fail(j, "dividing integers of more than 53 bits is not supported");
        return value_is_integer(a) && value_is_integer(b) && operation != OPERATOR_DIVIDE &&
                       (operation != OPERATOR_POWER || b.integer >= 0)
                   ? apply_to_integers(j, operation, a.integer, b.integer)
                   : apply_to_floats(operation, value_real(a), value_real(b));
    }
    if (operation == OPERATOR_ADD && a.kind == b.kind && is_sequence(a))
        return add_sequences(j, a, b);
    if (operation == OPERATOR_MULTIPLY && is_sequence(a) && value_is_integer(b))
        return repeat(j, a, b.integer);
    if (operation == OPERATOR_MULTIPLY && value_is_integer(a) && is_sequence(b))
        return repeat(j, b, a.integer);
    if (operation == OPERATOR_MODULO && a.kind == KIND_STRING)
        return format_with_percent(j, a, b);
    if (a.kind == KIND_UNDEFINED || b.kind == KIND_UNDEFINED)
        value_refuse(j, "compute with", a.kind == KIND_UNDEFINED ? a : b);
    jinja_fail(j, "cannot apply %s to %s and %s", OPERATOR_SYMBOLS[operation], value_type_name(a),
               value_type_name(b));
}
