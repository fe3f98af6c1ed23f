// Python's values and their basic operations, as Jinja's sandbox shows them to a template.
#pragma once

#include <string.h>

#include "io/jinja/runtime.h"

typedef enum {
    KIND_UNDEFINED, // `bytes` is the name of the missing variable or attribute
    KIND_NONE,
    KIND_BOOL,
    KIND_INT,
    KIND_FLOAT,
    KIND_STRING,
    KIND_LIST,
    KIND_TUPLE,
    KIND_RANGE,
    KIND_VIEW, // a dict's keys(), values() or items()
    KIND_DICT,
    KIND_GENERATOR, // `object` is a list of the items that have not been taken yet
    KIND_NAMESPACE, // `object` is a DictBuilder
    KIND_LOOP,
    KIND_MACRO,
    KIND_FUNCTION
} ValueKind;

#define NONE ((Value){.kind = KIND_NONE})
#define LITERAL(text) ((Value){.kind = KIND_STRING, .size = sizeof(text) - 1, .bytes = text})

// The arguments of "%.*s" for a string, cut to a length that suits a message.
#define SHOWN(string) (int)((string).size < 300 ? (string).size : 300), (string).bytes

static inline Value value_sized(ValueKind kind, const void *data, size_t size) {
    return (Value){.kind = kind & 15, .size = size & JINJA_MAX_SIZE, .bytes = data};
}

static inline Value value_object(ValueKind kind, void *object) {
    return (Value){.kind = kind & 15, .object = object};
}

static inline Value value_bool(bool truth) {
    return (Value){.kind = KIND_BOOL, .integer = truth};
}

static inline Value value_int(int64_t integer) {
    return (Value){.kind = KIND_INT, .integer = integer};
}

static inline Value value_float(double real) {
    return (Value){.kind = KIND_FLOAT, .real = real};
}

static inline Value value_undefined(Value name) {
    return name.kind == KIND_STRING ? value_sized(KIND_UNDEFINED, name.bytes, name.size)
                                    : value_sized(KIND_UNDEFINED, "", 0);
}

static inline bool value_is_integer(Value v) {
    return v.kind == KIND_BOOL || v.kind == KIND_INT;
}

static inline bool value_is_number(Value v) {
    return v.kind >= KIND_BOOL && v.kind <= KIND_FLOAT;
}

static inline double value_real(Value number) {
    return number.kind == KIND_FLOAT ? number.real : (double)number.integer;
}

static inline bool value_truth(Value v) {
    if (v.kind <= KIND_FLOAT)
        return v.kind == KIND_FLOAT ? v.real != 0 : v.kind >= KIND_BOOL && v.integer;
    return v.kind > KIND_DICT || v.size;
}

static inline bool strings_equal(Value a, Value b) {
    return a.size == b.size &&
           (!a.size || (*a.bytes == *b.bytes && memcmp(a.bytes, b.bytes, a.size) == 0));
}

static inline bool string_is(Value string, const char *text) {
    return strings_equal(string, value_sized(KIND_STRING, text, strlen(text)));
}

static inline Value str_with_origin(const char *bytes, size_t size, JinjaOrigin origin) {
    Value string = value_sized(KIND_STRING, bytes, size);
    string.origin = origin;
    return string;
}

static inline Value str_part(Value string, size_t first, size_t end) {
    string.bytes += first;
    string.size = (end - first) & JINJA_MAX_SIZE;
    return string;
}

size_t str_length(Jinja *j, Value string); // in characters

static inline Value str_with_markup(Value string, bool is_markup) {
    string.is_markup = is_markup;
    return string;
}

// Python's Markup class escapes the arguments of formatting, join() and replace(). That is not
// implemented, so those operations call this, which fails if `string` is markup.
void refuse_markup(Jinja *j, const char *operation, Value string);

const char *value_type_name(Value v);

// Fails with "cannot ACTION TYPE", or with the missing name if the value is undefined.
__attribute__((noreturn)) void value_refuse(Jinja *j, const char *action, Value v);

// These functions fail unless the value has the type in their name.
int64_t expect_integer(Jinja *j, Value v);
Value expect_string(Jinja *j, Value v);

bool values_equal(Jinja *j, Value a, Value b);
int values_compare(Jinja *j, Value a, Value b); // negative, 0 or positive
size_t value_length(Jinja *j, Value v);

// Like Python's list(v). A generator is empty afterward.
Value value_items(Jinja *j, Value v);

// Like value_items(), for a loop or a filter that in Python takes a generator's items one at a
// time. Here it takes them all at once, so any other use of the generator could see different
// items than in Python. Such a use fails, until generator_finish() marks the generator as empty.
Value value_items_lazily(Jinja *j, Value v);
void generator_finish(Value v); // does nothing to other kinds of value

Value value_generator(Jinja *j, Value list);
Value value_pair(Jinja *j, Value first, Value second);

// A list or a dict that is being built. A zeroed builder is empty.
typedef struct {
    Value *items;
    size_t count;
} ListBuilder, DictBuilder;

void list_append(Jinja *j, ListBuilder *list, Value item);
void dict_put(Jinja *j, DictBuilder *dict, Value key, Value value);
void dict_put_all(Jinja *j, DictBuilder *dict, Value dict_or_pairs);

static inline Value list_built(ListBuilder list) {
    return value_sized(KIND_LIST, list.items, list.count);
}

static inline Value dict_built(DictBuilder dict) {
    return value_sized(KIND_DICT, dict.items, dict.count / 2);
}

const Value *dict_find(Jinja *j, Value dict, Value key); // NULL if the key is missing
Value dict_pairs(Jinja *j, Value dict);                  // a list of tuples

// Sorts `items` by `keys`, which is a list of the same length. The sort is stable.
Value list_sorted(Jinja *j, Value items, Value keys, bool is_reversed);
