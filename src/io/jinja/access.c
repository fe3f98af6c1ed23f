// Reads attributes, items and slices.
#include "io/jinja/loops.h"

// Whether Python may have an attribute of that name, other than the methods in JINJA_METHODS.
static bool has_python_attribute(Value v, Value name) {
    static const char *const NAMES[] = {
        "real",      "imag",     "numerator",  "denominator",      "conjugate",
        "hex",       "fromhex",  "is_integer", "as_integer_ratio", "bit_length",
        "bit_count", "to_bytes", "from_bytes"};
    for (size_t i = 0; value_is_number(v) && i < COUNT_OF(NAMES); i++)
        if (string_is(name, NAMES[i]))
            return true;
    return v.kind == KIND_RANGE || v.kind == KIND_VIEW || v.kind == KIND_MACRO ||
           (v.is_markup && (string_is(name, "striptags") || string_is(name, "unescape")));
}

Value value_attribute(Jinja *j, Value v, Value name, const Builtin *method) {
    if (v.kind == KIND_UNDEFINED)
        value_refuse(j, "read an attribute of", v);
    if (method && (method = method_for(method, v)))
        return method->call == method_that_mutates ? value_undefined(name)
                                                   : function_value(j, method, v);
    if (v.kind == KIND_LOOP)
        return loop_attribute(j, v.object, name);
    const Value dict = v.kind == KIND_NAMESPACE ? dict_built(*(DictBuilder *)v.object) : v;
    const Value *found = dict.kind == KIND_DICT ? dict_find(j, dict, name) : NULL;
    if (!found && has_python_attribute(v, name))
        jinja_fail(j, "the attribute '%.*s' of %s is not supported", SHOWN(name),
                   value_type_name(v));
    return found ? *found : value_undefined(name);
}

Value value_item(Jinja *j, Value v, Value key) {
    if (v.kind == KIND_UNDEFINED)
        value_refuse(j, "read an item of", v);
    const bool is_key = v.kind == KIND_DICT && key.kind != KIND_LIST && key.kind != KIND_DICT;
    const Value *found = is_key ? dict_find(j, v, key) : NULL;
    if (found)
        return *found;
    if (key.kind == KIND_STRING)
        return value_attribute(j, v, key, method_named(key));
    if (!value_is_integer(key) || v.kind < KIND_STRING || v.kind > KIND_RANGE)
        return value_undefined(key);
    const int64_t length = (int64_t)value_length(j, v),
                  index = key.integer < 0 ? key.integer + length : key.integer;
    if (index < 0 || index >= length)
        return value_undefined(key);
    return v.kind == KIND_STRING ? value_slice(j, v, value_int(index), value_int(index + 1), NONE)
                                 : v.items[index];
}

static int64_t slice_bound(Jinja *j, Value bound, int64_t length, int64_t step, bool is_start) {
    const int64_t lowest = step < 0 ? -1 : 0, highest = lowest + length;
    if (bound.kind == KIND_NONE)
        return is_start == (step > 0) ? lowest : highest;
    const int64_t index = expect_integer(j, bound);
    return max_i64(lowest, min_i64(index < 0 ? index + length : index, highest));
}

Value value_slice(Jinja *j, Value v, Value start, Value stop, Value step) {
    if (v.kind < KIND_STRING || v.kind > KIND_RANGE)
        value_refuse(j, "slice", v);
    const int64_t stride = step.kind == KIND_NONE
                               ? 1
                               : max_i64(-INT32_MAX, min_i64(expect_integer(j, step), INT32_MAX));
    if (!stride)
        jinja_fail(j, "the step of a slice cannot be zero");
    const int64_t length = (int64_t)value_length(j, v),
                  first = slice_bound(j, start, length, stride, true),
                  end = slice_bound(j, stop, length, stride, false);
    if (stride == 1) {
        const size_t count = (size_t)max_i64(0, end - first);
        if (v.kind != KIND_STRING)
            return value_sized(v.kind, count ? v.items + first : NULL, count);
        const Value rest = str_part(v, str_position(j, v, (size_t)first), v.size);
        return str_part(rest, 0, str_position(j, rest, count));
    }
    const Value items = value_items(j, v);
    ListBuilder taken = {0};
    for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride)
        list_append(j, &taken, items.items[i]);
    return v.kind == KIND_STRING
               ? str_with_markup(jinja_join(j, taken.items, taken.count), v.is_markup)
               : value_sized(v.kind, taken.items, taken.count);
}
