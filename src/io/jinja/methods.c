// The methods of Python's str, dict and list, and of Jinja's loop variable.
#include <utf8proc.h>

#include "io/jinja/loops.h"
#include "io/jinja/operators.h"
#include "io/jinja/printing.h"

static Value method_strip(const BuiltinCall *c) {
    return str_strip(c->j, c->self, c->given[0], (StripSides)c->variant);
}

static Value method_split(const BuiltinCall *c) {
    const int64_t limit = expect_integer(c->j, given_or(c->given[1], value_int(-1)));
    return str_split(c->j, c->self, c->given[0], limit, c->variant);
}

static Value method_splitlines(const BuiltinCall *c) {
    return str_split_lines(c->j, c->self, value_truth(c->given[0]));
}

static Value method_case(const BuiltinCall *c) {
    return str_in_case(c->j, c->self, (LetterCase)c->variant);
}

static Value method_has_case(const BuiltinCall *c) {
    return value_bool(str_has_case(c->j, c->self, (LetterCase)c->variant));
}

static bool has_affix(Jinja *j, Value string, Value affix, bool at_end) {
    jinja_spend(j, 1);
    if ((size_t)expect_string(j, affix).size > string.size)
        return false;
    const size_t first = at_end ? (size_t)string.size - affix.size : 0;
    return values_equal(j, str_part(string, first, first + affix.size), affix);
}

static Value method_has_affix(const BuiltinCall *c) {
    const Value affixes = c->given[0].kind == KIND_TUPLE ? c->given[0] : jinja_list(c->given, 1);
    for (size_t i = 0; i < affixes.size; i++)
        if (has_affix(c->j, c->self, affixes.items[i], c->variant))
            return value_bool(true);
    return value_bool(false);
}

static Value method_remove_affix(const BuiltinCall *c) {
    const size_t size = has_affix(c->j, c->self, c->given[0], c->variant) ? c->given[0].size : 0;
    return c->variant ? str_part(c->self, 0, c->self.size - size)
                      : str_part(c->self, size, c->self.size);
}

static Value method_replace(const BuiltinCall *c) {
    refuse_markup(c->j, "replace()", c->self);
    return str_replace(c->j, c->self, expect_string(c->j, c->given[0]),
                       expect_string(c->j, c->given[1]),
                       expect_integer(c->j, given_or(c->given[2], value_int(-1))));
}

enum { FROM_RIGHT = 1, MUST_FIND = 2 };

static Value method_find(const BuiltinCall *c) {
    const Value start = given_or(c->given[1], NONE), wanted = expect_string(c->j, c->given[0]),
                part = value_slice(c->j, c->self, start, given_or(c->given[2], NONE), NONE);
    // Even the empty string is not found if `start` is after `end` or after the end of the string.
    const Value stop = given_or(c->given[2], NONE);
    const int64_t length = part.size ? 0 : (int64_t)str_length(c->j, c->self),
                  first = start.kind == KIND_NONE
                              ? 0
                              : max_i64(0, start.integer + (start.integer < 0 ? length : 0)),
                  last = stop.kind == KIND_NONE
                             ? length
                             : max_i64(0, stop.integer + (stop.integer < 0 ? length : 0));
    const int64_t at = !part.size && first > min_i64(last, length) ? -1
                       : c->variant & FROM_RIGHT ? str_find_last(c->j, part, wanted)
                                                 : str_find(c->j, part, wanted, 0);
    if (at < 0 && c->variant & MUST_FIND)
        jinja_fail(c->j, "the string does not contain '%.*s'", SHOWN(wanted));
    const size_t end = (size_t)(part.bytes - c->self.bytes + max_i64(at, 0));
    return value_int(at < 0 ? -1 : (int64_t)str_length(c->j, str_part(c->self, 0, end)));
}

static Value method_count_text(const BuiltinCall *c) {
    if (!expect_string(c->j, c->given[0]).size)
        return value_int((int64_t)str_length(c->j, c->self) + 1);
    return value_int((int64_t)str_split(c->j, c->self, c->given[0], -1, false).size - 1);
}

static Value method_partition(const BuiltinCall *c) {
    const Value separator = expect_string(c->j, c->given[0]),
                parts = str_split(c->j, c->self, separator, 1, c->variant);
    const Value empty = str_part(c->self, 0, 0);
    Value three[] = {empty, empty, empty};
    if (parts.size == 2) {
        const size_t at = parts.items[0].size;
        three[0] = parts.items[0];
        three[1] = str_part(c->self, at, at + separator.size);
        three[2] = parts.items[1];
    } else {
        three[c->variant ? 2 : 0] = c->self;
    }
    return value_sized(KIND_TUPLE, jinja_copy(c->j, three, sizeof three), 3);
}

static Value method_join(const BuiltinCall *c) {
    refuse_markup(c->j, "join()", c->self);
    const Value items = value_items(c->j, c->given[0]);
    StringBuilder b = {0};
    jinja_spend(c->j, items.size);
    for (size_t i = 0; i < items.size; i++) {
        str_append(c->j, &b, i ? c->self : LITERAL(""));
        str_append(c->j, &b, expect_string(c->j, items.items[i]));
    }
    return str_built(b);
}

static Value method_format(const BuiltinCall *c) {
    return format_with_braces(c->j, c->self, c->arguments.positional, c->arguments.named);
}

enum { SPACES = 1, LETTERS = 2, DIGITS = 4, NUMERALS = 8, IS_ISDIGIT = 16 };

static Value method_is_all(const BuiltinCall *c) {
    jinja_spend(c->j, c->self.size);
    for (size_t at = 0; at < c->self.size;) {
        const uint32_t character = str_next(c->self, &at);
        const utf8proc_category_t category = utf8proc_category((int32_t)character);
        const int class = is_python_space(character)         ? SPACES
                          : category == UTF8PROC_CATEGORY_CN ? 0
                          : category <= UTF8PROC_CATEGORY_LO ? LETTERS
                          : category == UTF8PROC_CATEGORY_ND ? DIGITS
                          : category == UTF8PROC_CATEGORY_NL || category == UTF8PROC_CATEGORY_NO
                              ? NUMERALS
                              : 0;
        // isdigit() is true for ² but not for ½, and utf8proc gives both the same category.
        if (c->variant & IS_ISDIGIT && category == UTF8PROC_CATEGORY_NO)
            jinja_fail(c->j, "isdigit() is not supported on the character U+%04X", character);
        if (!(class & c->variant))
            return value_bool(false);
    }
    return value_bool(c->self.size);
}

static Value method_get(const BuiltinCall *c) {
    const Value *found = dict_find(c->j, c->self, c->given[0]);
    return found ? *found : given_or(c->given[1], NONE);
}

enum { KEYS, VALUES, PAIRS };

static Value method_view(const BuiltinCall *c) {
    Value *items = (Value *)dict_pairs(c->j, c->self).items;
    for (size_t i = 0; c->variant != PAIRS && i < c->self.size; i++)
        items[i] = items[i].items[c->variant];
    return value_sized(KIND_VIEW, items, c->self.size);
}

static Value method_copy(const BuiltinCall *c) {
    if (c->self.kind != KIND_DICT || !c->self.size)
        return c->self;
    // A dict's copy gets its own memory, because the test `sameas` compares dicts by address.
    return jinja_dict(jinja_copy(c->j, c->self.items, 2 * sizeof(Value) * c->self.size),
                      c->self.size);
}

static Value method_count_items(const BuiltinCall *c) {
    int64_t count = 0;
    for (size_t i = 0; i < c->self.size; i++)
        count += values_equal(c->j, c->self.items[i], c->given[0]);
    return value_int(count);
}

static Value method_index(const BuiltinCall *c) {
    for (size_t i = 0; i < c->self.size; i++)
        if (values_equal(c->j, c->self.items[i], c->given[0]))
            return value_int((int64_t)i);
    jinja_fail(c->j, "the list does not contain the item");
}

static Value method_cycle(const BuiltinCall *c) {
    const Value choices = c->arguments.positional;
    if (!choices.size)
        jinja_fail(c->j, "cycle needs an argument");
    return choices.items[((const Loop *)c->self.object)->index % choices.size];
}

Value method_that_mutates(const BuiltinCall *c) {
    jinja_fail(c->j, "a template cannot change a list or a dict");
}

enum {
    OF_STRING = 1 << KIND_STRING,
    OF_LIST = 1 << KIND_LIST,
    OF_SEQUENCE = 1 << KIND_LIST | 1 << KIND_TUPLE | 1 << KIND_RANGE,
    OF_DICT = 1 << KIND_DICT,
    OF_LOOP = 1 << KIND_LOOP,
};

#define MUTATES(name, types) \
    { name, method_that_mutates, .kinds = types }
#define UNSUPPORTED(name, types) \
    { name, .kinds = types }

// Entries with the same name must be adjacent, because method_for() searches only those.
const Builtin JINJA_METHODS[] = {
    {"get", method_get, "key default", 0, 1, OF_DICT},
    {"items", method_view, "", PAIRS, 0, OF_DICT},
    {"keys", method_view, "", KEYS, 0, OF_DICT},
    {"values", method_view, "", VALUES, 0, OF_DICT},
    {"copy", method_copy, "", 0, 0, OF_DICT | OF_LIST},
    {"strip", method_strip, "chars", STRIP_BOTH, 0, OF_STRING},
    {"lstrip", method_strip, "chars", STRIP_LEFT, 0, OF_STRING},
    {"rstrip", method_strip, "chars", STRIP_RIGHT, 0, OF_STRING},
    {"split", method_split, "sep maxsplit", false, 0, OF_STRING},
    {"rsplit", method_split, "sep maxsplit", true, 0, OF_STRING},
    {"splitlines", method_splitlines, "keepends", 0, 0, OF_STRING},
    {"startswith", method_has_affix, "prefix", false, 1, OF_STRING},
    {"endswith", method_has_affix, "suffix", true, 1, OF_STRING},
    {"removeprefix", method_remove_affix, "prefix", false, 1, OF_STRING},
    {"removesuffix", method_remove_affix, "suffix", true, 1, OF_STRING},
    {"replace", method_replace, "old new count", 0, 2, OF_STRING},
    {"lower", method_case, "", CASE_LOWER, 0, OF_STRING},
    {"upper", method_case, "", CASE_UPPER, 0, OF_STRING},
    {"capitalize", method_case, "", CASE_CAPITALIZED, 0, OF_STRING},
    {"title", method_case, "", CASE_TITLE, 0, OF_STRING},
    {"islower", method_has_case, "", CASE_LOWER, 0, OF_STRING},
    {"isupper", method_has_case, "", CASE_UPPER, 0, OF_STRING},
    {"isspace", method_is_all, "", SPACES, 0, OF_STRING},
    {"isalpha", method_is_all, "", LETTERS, 0, OF_STRING},
    {"isdigit", method_is_all, "", DIGITS | IS_ISDIGIT, 0, OF_STRING},
    {"isdecimal", method_is_all, "", DIGITS, 0, OF_STRING},
    {"isalnum", method_is_all, "", LETTERS | DIGITS | NUMERALS, 0, OF_STRING},
    {"find", method_find, "sub start end", 0, 1, OF_STRING},
    {"rfind", method_find, "sub start end", FROM_RIGHT, 1, OF_STRING},
    {"rindex", method_find, "sub start end", FROM_RIGHT | MUST_FIND, 1, OF_STRING},
    {"index", method_find, "sub start end", MUST_FIND, 1, OF_STRING},
    {"index", method_index, "value", 0, 1, OF_SEQUENCE},
    {"count", method_count_text, "sub", 0, 1, OF_STRING},
    {"count", method_count_items, "value", 0, 1, OF_SEQUENCE},
    {"partition", method_partition, "sep", false, 1, OF_STRING},
    {"rpartition", method_partition, "sep", true, 1, OF_STRING},
    {"join", method_join, "iterable", 0, 1, OF_STRING},
    {"format", method_format, NULL, 0, 0, OF_STRING},
    {"cycle", method_cycle, NULL, 0, 0, OF_LOOP},
    // clang-format off
    MUTATES("append", OF_LIST), MUTATES("extend", OF_LIST), MUTATES("insert", OF_LIST),
    MUTATES("remove", OF_LIST), MUTATES("reverse", OF_LIST), MUTATES("sort", OF_LIST),
    MUTATES("pop", OF_LIST | OF_DICT), MUTATES("clear", OF_LIST | OF_DICT),
    MUTATES("popitem", OF_DICT), MUTATES("setdefault", OF_DICT), MUTATES("update", OF_DICT),
    UNSUPPORTED("casefold", OF_STRING), UNSUPPORTED("center", OF_STRING),
    UNSUPPORTED("encode", OF_STRING), UNSUPPORTED("expandtabs", OF_STRING),
    UNSUPPORTED("format_map", OF_STRING), UNSUPPORTED("isascii", OF_STRING),
    UNSUPPORTED("isidentifier", OF_STRING), UNSUPPORTED("isnumeric", OF_STRING),
    UNSUPPORTED("isprintable", OF_STRING), UNSUPPORTED("istitle", OF_STRING),
    UNSUPPORTED("ljust", OF_STRING), UNSUPPORTED("rjust", OF_STRING),
    UNSUPPORTED("swapcase", OF_STRING), UNSUPPORTED("translate", OF_STRING),
    UNSUPPORTED("zfill", OF_STRING), UNSUPPORTED("fromkeys", OF_DICT | 1 << KIND_FUNCTION),
    UNSUPPORTED("changed", OF_LOOP),
    // clang-format on
    {0},
};

const Builtin *method_named(Value name) {
    return builtin_named(JINJA_METHODS, name);
}

const Builtin *method_for(const Builtin *method, Value self) {
    for (const Builtin *m = method; m->name && (m == method || !strcmp(m->name, method->name)); m++)
        if (m->kinds >> self.kind & 1)
            return m;
    return NULL;
}
