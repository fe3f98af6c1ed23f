// The filters of lists and dicts.
#include "io/jinja/operators.h"
#include "io/jinja/printing.h"

// Looks up a filter's `attribute` argument in `item`. `path` is an index, or a dotted name such as
// "function.name", in which a number is an index. If `path` is none or omitted, the result is
// `item`. If `fallback` is not none, it replaces any part of the path that is missing.
static Value follow(Jinja *j, Value item, Value path, Value fallback) {
    if (path.kind == KIND_NONE || !is_given(path))
        return item;
    const bool is_text = path.kind == KIND_STRING;
    const Value names =
        is_text ? str_split(j, path, LITERAL("."), -1, false) : jinja_list(&path, 1);
    for (size_t i = 0; i < names.size; i++) {
        const Value name = names.items[i];
        int64_t index = is_text && name.size && name.size < 10 ? 0 : -1;
        for (size_t at = 0; index >= 0 && at < name.size; at++)
            index = name.bytes[at] >= '0' && name.bytes[at] <= '9'
                        ? 10 * index + name.bytes[at] - '0'
                        : -1;
        item = value_item(j, item, index < 0 ? name : value_int(index));
        item = item.kind == KIND_UNDEFINED && fallback.kind != KIND_NONE ? fallback : item;
    }
    return item;
}

static Value keys_of(Jinja *j, Value items, Value path, bool is_case_sensitive) {
    Value *keys = jinja_allocate(j, items.size * sizeof *keys);
    for (size_t i = 0; i < items.size; i++) {
        keys[i] = follow(j, items.items[i], path, NONE);
        if (!is_case_sensitive && keys[i].kind == KIND_STRING)
            keys[i] = str_in_case(j, keys[i], CASE_LOWER);
    }
    return jinja_list(keys, items.size);
}

static Value filter_length(const BuiltinCall *c) {
    return value_int((int64_t)value_length(c->j, c->self));
}

static Value filter_list(const BuiltinCall *c) {
    return value_items(c->j, c->self);
}

static Value filter_first(const BuiltinCall *c) {
    const Value items = value_items(c->j, c->self);
    if (items.size && c->self.kind == KIND_GENERATOR)
        *(Value *)c->self.object = jinja_list(items.items + 1, (size_t)items.size - 1);
    return items.size ? items.items[0] : value_undefined(NONE);
}

static Value filter_last(const BuiltinCall *c) {
    const size_t length = value_length(c->j, c->self);
    if (c->self.kind == KIND_STRING)
        return value_item(c->j, c->self, value_int(-1));
    return length ? value_items(c->j, c->self).items[length - 1] : value_undefined(NONE);
}

static Value filter_reverse(const BuiltinCall *c) {
    const bool is_string = c->self.kind == KIND_STRING;
    const Value reversed = value_slice(c->j, is_string ? c->self : value_items(c->j, c->self), NONE,
                                       NONE, value_int(-1));
    return is_string || c->self.kind == KIND_GENERATOR ? reversed : value_generator(c->j, reversed);
}

static Value filter_join(const BuiltinCall *c) {
    const Value items = keys_of(c->j, value_items(c->j, c->self), c->given[1], true),
                separator = value_str(c->j, c->given[0]);
    StringBuilder b = {0};
    for (size_t i = 0; i < items.size; i++) {
        str_append(c->j, &b, i ? separator : LITERAL(""));
        str_append(c->j, &b, value_str(c->j, items.items[i]));
    }
    return str_built(b);
}

static Value filter_items(const BuiltinCall *c) {
    if (c->self.kind != KIND_DICT && c->self.kind != KIND_UNDEFINED)
        value_refuse(c->j, "take the items of", c->self);
    return value_generator(c->j, c->self.kind == KIND_DICT ? dict_pairs(c->j, c->self)
                                                           : jinja_list(NULL, 0));
}

static Value filter_dictsort(const BuiltinCall *c) {
    if (c->self.kind != KIND_DICT)
        value_refuse(c->j, "take the items of", c->self);
    const Value pairs = dict_pairs(c->j, c->self),
                by = expect_string(c->j, given_or(c->given[1], LITERAL("key")));
    const Value keys =
        keys_of(c->j, pairs, value_int(string_is(by, "value")), value_truth(c->given[0]));
    return list_sorted(c->j, pairs, keys, value_truth(c->given[2]));
}

static Value filter_sort(const BuiltinCall *c) {
    Value items = value_items(c->j, c->self);
    const Value paths = c->given[2].kind == KIND_STRING
                            ? str_split(c->j, c->given[2], LITERAL(","), -1, false)
                            : jinja_list(&c->given[2], 1);
    // The sort is stable, so sorting by the last attribute first gives the first one priority.
    for (size_t i = paths.size; i--;)
        items =
            list_sorted(c->j, items, keys_of(c->j, items, paths.items[i], value_truth(c->given[1])),
                        value_truth(c->given[0]));
    return items;
}

static Value filter_unique(const BuiltinCall *c) {
    const Value items = value_items_lazily(c->j, c->self),
                keys = keys_of(c->j, items, c->given[1], value_truth(c->given[0]));
    DictBuilder seen = {0};
    ListBuilder kept = {0};
    for (size_t i = 0; i < items.size; i++) {
        dict_put(c->j, &seen, keys.items[i], NONE);
        if (dict_built(seen).size > kept.count)
            list_append(c->j, &kept, items.items[i]);
    }
    return value_generator(c->j, list_built(kept));
}

static Value filter_extreme(const BuiltinCall *c) {
    const Value items = value_items(c->j, c->self),
                keys = keys_of(c->j, items, c->given[1], value_truth(c->given[0]));
    return items.size ? list_sorted(c->j, items, keys, c->variant).items[0] : value_undefined(NONE);
}

static Value filter_sum(const BuiltinCall *c) {
    const Value items = keys_of(c->j, value_items(c->j, c->self), c->given[0], true);
    Value sum = given_or(c->given[1], value_int(0));
    for (size_t i = 0; i < items.size; i++)
        sum = operator_apply(c->j, OPERATOR_ADD, sum, items.items[i]);
    return sum;
}

// Removes and returns the first positional argument.
static Value shift(Jinja *j, Arguments *arguments) {
    const Value all = arguments->positional;
    if (!all.size)
        jinja_fail(j, "the filter needs another argument");
    arguments->positional = jinja_list(all.items + 1, (size_t)all.size - 1);
    return all.items[0];
}

static const Builtin *shift_builtin(Jinja *j, Arguments *arguments, bool is_test) {
    const Value name = expect_string(j, shift(j, arguments));
    const Builtin *found = is_test ? builtin_named(JINJA_TESTS, name) : filter_named(name);
    if (!found)
        jinja_fail(j, "the %s '%.*s' is not supported", is_test ? "test" : "filter", SHOWN(name));
    return found;
}

// As in Jinja, map and select treat any false value, such as none, as an empty list.
static Value items_if_any(const BuiltinCall *c) {
    return value_truth(c->self) ? value_items_lazily(c->j, c->self) : jinja_list(NULL, 0);
}

static Value filter_map(const BuiltinCall *c) {
    Arguments rest = c->arguments;
    const Value items = items_if_any(c),
                *path =
                    rest.positional.size ? NULL : dict_find(c->j, rest.named, LITERAL("attribute")),
                *fallback = dict_find(c->j, rest.named, LITERAL("default"));
    const Builtin *filter = path ? NULL : shift_builtin(c->j, &rest, false);
    Value *mapped = jinja_allocate(c->j, items.size * sizeof *mapped);
    jinja_enter(c->j, 2);
    for (size_t i = 0; i < items.size; i++) {
        mapped[i] = path ? follow(c->j, items.items[i], *path, fallback ? *fallback : NONE)
                         : builtin_call(c->j, filter, items.items[i], rest);
    }
    jinja_leave(c->j, 2);
    return value_generator(c->j, jinja_list(mapped, items.size));
}

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static Value filter_select(const BuiltinCall *c) {
    Arguments rest = c->arguments;
    const Value items = items_if_any(c),
                path = c->variant & BY_ATTRIBUTE ? shift(c->j, &rest) : NONE;
    const Builtin *test = rest.positional.size ? shift_builtin(c->j, &rest, true) : NULL;
    ListBuilder kept = {0};
    jinja_spend(c->j, items.size);
    for (size_t i = 0; i < items.size; i++) {
        const Value v = follow(c->j, items.items[i], path, NONE);
        if (value_truth(test ? builtin_call(c->j, test, v, rest) : v) != (c->variant & REJECTS))
            list_append(c->j, &kept, items.items[i]);
    }
    return value_generator(c->j, list_built(kept));
}

const Builtin JINJA_LIST_FILTERS[] = {
    {"length", filter_length, ""},
    {"count", filter_length, ""},
    {"list", filter_list, ""},
    {"first", filter_first, ""},
    {"last", filter_last, ""},
    {"reverse", filter_reverse, ""},
    {"join", filter_join, "d attribute"},
    {"items", filter_items, ""},
    {"dictsort", filter_dictsort, "case_sensitive by reverse"},
    {"sort", filter_sort, "reverse case_sensitive attribute"},
    {"unique", filter_unique, "case_sensitive attribute"},
    {"min", filter_extreme, "case_sensitive attribute", false},
    {"max", filter_extreme, "case_sensitive attribute", true},
    {"sum", filter_sum, "attribute start"},
    {"map", filter_map},
    {"select", filter_select, NULL, 0},
    {"reject", filter_select, NULL, REJECTS},
    {"selectattr", filter_select, NULL, BY_ATTRIBUTE},
    {"rejectattr", filter_select, NULL, BY_ATTRIBUTE | REJECTS},
    {0},
};
