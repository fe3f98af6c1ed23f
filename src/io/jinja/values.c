// NOLINTBEGIN(misc-no-recursion): jinja_enter() and Jansson bound the nesting
#include "io/jinja/values.h"

#include <math.h>

#include "base/utf8.h"

const char *value_type_name(Value v) {
    static const char *const NAMES[] = {"an undefined value",
                                        "none",
                                        "a boolean",
                                        "an integer",
                                        "a float",
                                        "a string",
                                        "a list",
                                        "a tuple",
                                        "a range",
                                        "a dict view",
                                        "a dict",
                                        "a generator",
                                        "a namespace",
                                        "the loop",
                                        "a macro",
                                        "a function"};
    return NAMES[v.kind];
}

void value_refuse(Jinja *j, const char *action, Value v) {
    if (v.kind == KIND_UNDEFINED && v.size)
        jinja_fail(j, "cannot %s '%.*s', which is undefined", action, SHOWN(v));
    jinja_fail(j, "cannot %s %s", action, value_type_name(v));
}

void refuse_markup(Jinja *j, const char *operation, Value string) {
    if (string.is_markup)
        jinja_fail(j, "%s is not supported on the result of 'safe' or 'escape'", operation);
}

int64_t expect_integer(Jinja *j, Value v) {
    if (!value_is_integer(v))
        value_refuse(j, "take an integer from", v);
    return v.integer;
}

Value expect_string(Jinja *j, Value v) {
    if (v.kind != KIND_STRING)
        value_refuse(j, "take a string from", v);
    return v;
}

JinjaValue jinja_string(Jinja *j, const char *bytes, size_t size, JinjaOrigin origin) {
    j->at.input += sizeof(Value) + size;
    return str_with_origin(bytes, j->at.input > JINJA_MAX_SIZE ? 0 : size, origin);
}

JinjaValue jinja_list(const JinjaValue *items, size_t count) {
    return value_sized(KIND_LIST, items, count);
}

JinjaValue jinja_dict(const JinjaValue *keys_and_values, size_t pairs) {
    return value_sized(KIND_DICT, keys_and_values, pairs);
}

JinjaValue jinja_from_json(Jinja *j, const json_t *json, JinjaOrigin origin) {
    if (json_is_string(json))
        return jinja_string(j, json_string_value(json), json_string_length(json), origin);
    j->at.input += sizeof(Value);
    if (json_is_array(json)) {
        Value *items = jinja_allocate(j, json_array_size(json) * sizeof *items);
        for (size_t i = 0; i < json_array_size(json); i++)
            items[i] = jinja_from_json(j, json_array_get(json, i), origin);
        return jinja_list(items, json_array_size(json));
    }
    if (json_is_object(json)) {
        Value *items = jinja_allocate(j, 2 * json_object_size(json) * sizeof *items), *at = items;
        const char *key;
        const json_t *member;
        json_object_foreach ((json_t *)json, key, member) {
            *at++ = jinja_string(j, key, strlen(key), origin);
            *at++ = jinja_from_json(j, member, origin);
        }
        return jinja_dict(items, json_object_size(json));
    }
    return json_is_integer(json)   ? value_int(json_integer_value(json))
           : json_is_real(json)    ? value_float(json_real_value(json))
           : json_is_boolean(json) ? value_bool(json_is_true(json))
                                   : NONE;
}

// Python compares an integer with a float exactly, and a long double holds either one exactly.
static long double exact_number(Value number) {
    return number.kind == KIND_FLOAT ? number.real : (long double)number.integer;
}

static bool contents_equal(Jinja *j, Value a, Value b) {
    bool equal = a.size == b.size;
    jinja_enter(j, 1);
    for (size_t i = 0; equal && i < a.size; i++) {
        const Value *other = a.kind == KIND_DICT ? dict_find(j, b, a.items[2 * i]) : &b.items[i];
        equal = other && values_equal(j, a.items[a.kind == KIND_DICT ? 2 * i + 1 : i], *other);
    }
    jinja_leave(j, 1);
    return equal;
}

bool values_equal(Jinja *j, Value a, Value b) {
    jinja_spend(j, 1 + (size_t)a.size / 64);
    if (a.kind == KIND_STRING)
        return b.kind == KIND_STRING && strings_equal(a, b);
    if (value_is_number(a) && value_is_number(b))
        return value_is_integer(a) && value_is_integer(b) ? a.integer == b.integer
                                                          : exact_number(a) == exact_number(b);
    if (a.kind != b.kind || a.kind <= KIND_NONE)
        return a.kind == b.kind;
    if (a.kind == KIND_VIEW)
        jinja_fail(j, "comparing dict views is not supported");
    if (a.kind == KIND_FUNCTION)
        jinja_fail(j, "comparing functions is not supported");
    return a.kind <= KIND_DICT ? contents_equal(j, a, b) : a.object == b.object;
}

int values_compare(Jinja *j, Value a, Value b) {
    const size_t shared = a.size < b.size ? a.size : b.size;
    jinja_spend(j, 1 + shared / 64);
    if (value_is_integer(a) && value_is_integer(b))
        return (a.integer > b.integer) - (a.integer < b.integer);
    if (value_is_number(a) && value_is_number(b)) {
        if (isunordered(value_real(a), value_real(b)))
            jinja_fail(j, "comparing the order of NaN is not supported");
        return (exact_number(a) > exact_number(b)) - (exact_number(a) < exact_number(b));
    }
    if (a.kind != b.kind || a.kind < KIND_STRING || a.kind > KIND_TUPLE)
        jinja_fail(j, "cannot compare %s with %s", value_type_name(a), value_type_name(b));
    int order = a.kind == KIND_STRING && shared ? memcmp(a.bytes, b.bytes, shared) : 0;
    jinja_enter(j, 1);
    for (size_t i = 0; a.kind != KIND_STRING && !order && i < shared; i++)
        if (!values_equal(j, a.items[i], b.items[i]))
            order = values_compare(j, a.items[i], b.items[i]);
    jinja_leave(j, 1);
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

size_t str_length(Jinja *j, Value string) {
    size_t length = 0;
    jinja_spend(j, (size_t)string.size / 16);
    for (size_t i = 0, size = string.size; i < size; i++)
        length += (string.bytes[i] & 0xC0) != 0x80;
    return length;
}

size_t value_length(Jinja *j, Value v) {
    if (v.kind == KIND_STRING)
        return str_length(j, v);
    if (v.kind != KIND_UNDEFINED && (v.kind < KIND_LIST || v.kind > KIND_DICT))
        value_refuse(j, "take the length of", v);
    return v.kind == KIND_UNDEFINED ? 0 : v.size;
}

Value value_items(Jinja *j, Value v) {
    if (v.kind >= KIND_LIST && v.kind <= KIND_VIEW)
        return jinja_list(v.items, v.size);
    if (v.kind == KIND_GENERATOR) {
        const Value rest = *(Value *)v.object;
        if (rest.kind == KIND_NONE)
            jinja_fail(j, "sharing a generator between loops or filters is not supported");
        ((Value *)v.object)->size = 0;
        return rest;
    }
    if (v.kind != KIND_UNDEFINED && v.kind != KIND_STRING && v.kind != KIND_DICT)
        value_refuse(j, "loop over", v);
    v.is_markup = false; // a loop over markup gives plain strings
    const size_t count = value_length(j, v);
    Value *items = jinja_allocate(j, count * sizeof *items);
    for (size_t i = 0, at = 0; i < count; at += items[i++].size)
        items[i] = v.kind == KIND_DICT ? v.items[2 * i]
                                       : str_part(v, at, at + utf8_size((uint8_t)v.bytes[at]));
    return jinja_list(items, count);
}

Value value_items_lazily(Jinja *j, Value v) {
    const Value items = value_items(j, v);
    if (v.kind == KIND_GENERATOR)
        *(Value *)v.object = NONE;
    return items;
}

void generator_finish(Value v) {
    if (v.kind == KIND_GENERATOR)
        *(Value *)v.object = jinja_list(NULL, 0);
}

Value value_generator(Jinja *j, Value list) {
    return value_object(KIND_GENERATOR, jinja_copy(j, &list, sizeof list));
}

Value value_pair(Jinja *j, Value first, Value second) {
    const Value both[] = {first, second};
    return value_sized(KIND_TUPLE, jinja_copy(j, both, sizeof both), 2);
}

void list_append(Jinja *j, ListBuilder *list, Value item) {
    list->items = jinja_grow(j, list->items, list->count, sizeof item);
    list->items[list->count++] = item;
}

const Value *dict_find(Jinja *j, Value dict, Value key) {
    if (key.kind == KIND_LIST || key.kind == KIND_DICT)
        value_refuse(j, "make a key of", key);
    jinja_spend(j, dict.size * (1 + (size_t)key.size / 64) / 4);
    for (size_t i = 0; i < dict.size; i++) {
        const Value own = dict.items[2 * i];
        if (key.kind == KIND_STRING ? own.kind == KIND_STRING && strings_equal(own, key)
                                    : values_equal(j, own, key))
            return &dict.items[2 * i + 1];
    }
    return NULL;
}

void dict_put(Jinja *j, DictBuilder *dict, Value key, Value value) {
    const Value *found = dict_find(j, dict_built(*dict), key);
    if (found) {
        *(Value *)found = value;
        return;
    }
    list_append(j, dict, key);
    list_append(j, dict, value);
}

void dict_put_all(Jinja *j, DictBuilder *dict, Value dict_or_pairs) {
    if (dict_or_pairs.kind == KIND_UNDEFINED)
        value_refuse(j, "make a dict of", dict_or_pairs);
    const Value pairs = dict_or_pairs.kind == KIND_DICT ? dict_pairs(j, dict_or_pairs)
                                                        : value_items(j, dict_or_pairs);
    for (size_t i = 0; i < pairs.size; i++) {
        const Value pair = value_items(j, pairs.items[i]);
        if (pair.size != 2)
            jinja_fail(j, "a dict is made of pairs");
        dict_put(j, dict, pair.items[0], pair.items[1]);
    }
}

Value dict_pairs(Jinja *j, Value dict) {
    Value *pairs = jinja_allocate(j, dict.size * sizeof *pairs);
    for (size_t i = 0; i < dict.size; i++)
        pairs[i] = value_sized(KIND_TUPLE, &dict.items[2 * i], 2);
    return jinja_list(pairs, dict.size);
}

// This is a merge sort, and not qsort(), because a failed comparison calls longjmp(), which could
// leak memory that qsort() allocated.
Value list_sorted(Jinja *j, Value items, Value keys, bool is_reversed) {
    const size_t count = items.size;
    size_t *order = jinja_allocate(j, count * sizeof *order),
           *merged = jinja_allocate(j, count * sizeof *merged);
    for (size_t i = 0; i < count; i++)
        order[i] = i;
    for (size_t run = 1; run < count; run *= 2) {
        for (size_t first = 0; first < count; first += 2 * run) {
            const size_t middle = first + run < count ? first + run : count,
                         end = middle + run < count ? middle + run : count;
            for (size_t at = first, left = first, right = middle; at < end; at++) {
                bool takes_right = left == middle;
                if (left < middle && right < end) {
                    const int sign =
                        values_compare(j, keys.items[order[right]], keys.items[order[left]]);
                    takes_right = is_reversed ? sign > 0 : sign < 0;
                }
                merged[at] = order[takes_right ? right++ : left++];
            }
        }
        memcpy(order, merged, count * sizeof *order);
    }
    Value *sorted = jinja_allocate(j, count * sizeof *sorted);
    for (size_t i = 0; i < count; i++)
        sorted[i] = items.items[order[i]];
    return jinja_list(sorted, count);
}
// NOLINTEND(misc-no-recursion)
