// The filters of strings and numbers.
#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "io/jinja/operators.h"
#include "io/jinja/printing.h"

static Value filter_default(const BuiltinCall *c) {
    const bool is_missing =
        c->self.kind == KIND_UNDEFINED || (value_truth(c->given[1]) && !value_truth(c->self));
    return is_missing ? given_or(c->given[0], LITERAL("")) : c->self;
}

static Value filter_string(const BuiltinCall *c) {
    Value string = value_str(c->j, c->self);
    string.is_markup = string.is_markup || c->variant;
    return string;
}

static Value filter_escape(const BuiltinCall *c) {
    return str_escape(c->j, value_str(c->j, c->self));
}

static Value filter_trim(const BuiltinCall *c) {
    return str_strip(c->j, value_str(c->j, c->self), c->given[0], STRIP_BOTH);
}

static Value filter_case(const BuiltinCall *c) {
    return str_in_case(c->j, value_str(c->j, c->self), (LetterCase)c->variant);
}

static bool separates_words(uint32_t c) {
    return is_python_space(c) || (c && c < 0x80 && strchr("-({[<", (int)c));
}

// Unlike str.title(), this starts a word only after white space, a hyphen or an opening bracket.
static Value filter_title(const BuiltinCall *c) {
    const Value string = value_str(c->j, c->self);
    StringBuilder b = {0};
    for (size_t at = 0; at < string.size;) {
        const size_t first = at;
        const bool is_word = !separates_words(str_next(string, &at));
        const size_t second = at;
        for (size_t next = at;
             is_word && at < string.size && !separates_words(str_next(string, &next));)
            at = next;
        str_append(c->j, &b, str_in_case(c->j, str_part(string, first, second), CASE_UPPER));
        str_append(c->j, &b, str_in_case(c->j, str_part(string, second, at), CASE_LOWER));
    }
    return str_built(b);
}

static Value filter_replace(const BuiltinCall *c) {
    Value replaced = str_replace(
        c->j, value_str(c->j, c->self), value_str(c->j, c->given[0]), value_str(c->j, c->given[1]),
        c->given[2].kind <= KIND_NONE ? -1 : expect_integer(c->j, c->given[2]));
    replaced.is_markup = false;
    return replaced;
}

static Value indentation(Jinja *j, Value width) {
    return width.kind == KIND_STRING ? width
                                     : operator_apply(j, OPERATOR_MULTIPLY, LITERAL(" "), width);
}

static Value filter_indent(const BuiltinCall *c) {
    // As in Jinja, the added newline keeps a last empty line, and every line end becomes LF.
    const Value indent = indentation(c->j, given_or(c->given[0], value_int(4))),
                pieces[] = {expect_string(c->j, c->self), LITERAL("\n")},
                text = jinja_join(c->j, pieces, 2), lines = str_split_lines(c->j, text, false);
    refuse_markup(c->j, "indent", indent);
    StringBuilder b = {0};
    for (size_t i = 0; i < lines.size; i++) {
        if (i) {
            const Value previous = lines.items[i - 1];
            str_append_text(c->j, &b, "\n", str_origin(previous, previous.size));
        }
        if (i ? lines.items[i].size || value_truth(c->given[2]) : value_truth(c->given[1]))
            str_append(c->j, &b, indent);
        str_append(c->j, &b, lines.items[i]);
    }
    return str_with_markup(str_built(b), c->self.is_markup);
}

static Value filter_format(const BuiltinCall *c) {
    const Value given = c->arguments.positional;
    if (c->arguments.named.size)
        jinja_fail(c->j, "the filter 'format' with named arguments is not supported");
    return format_with_percent(c->j, value_str(c->j, c->self),
                               value_sized(KIND_TUPLE, given.items, given.size));
}

// transformers replaces Jinja's filter with json.dumps(), which does not escape HTML.
static Value filter_tojson(const BuiltinCall *c) {
    JsonStyle style = DEFAULT_JSON_STYLE;
    style.is_ascii = value_truth(c->given[0]);
    style.sorts_keys = value_truth(c->given[3]);
    if (c->given[1].kind > KIND_NONE) {
        style.indent = indentation(c->j, c->given[1]);
        style.item_separator = LITERAL(",");
    }
    if (c->given[2].kind > KIND_NONE) {
        const Value separators = value_items(c->j, c->given[2]);
        if (separators.size != 2)
            jinja_fail(c->j, "tojson needs two separators");
        style.item_separator = expect_string(c->j, separators.items[0]);
        style.key_separator = expect_string(c->j, separators.items[1]);
    }
    return value_json(c->j, c->self, &style);
}

// Returns the number that Python reads from a string, or none.
static Value parse_number(Jinja *j, Value string) {
    string = str_strip(j, string, NONE, STRIP_BOTH);
    for (size_t at = 0; at < string.size;) {
        const uint32_t c = str_next(string, &at);
        if (c >= 0x80 && utf8proc_category((int32_t)c) == UTF8PROC_CATEGORY_ND)
            jinja_fail(j, "reading a number from digits other than 0 to 9 is not supported");
    }
    char *text = jinja_allocate(j, (size_t)string.size + 1), *end = text, *parsed;
    for (size_t i = 0; i < string.size; i++) {
        const bool groups_digits = string.bytes[i] == '_' && i && i + 1 < string.size &&
                                   isdigit((uint8_t)string.bytes[i - 1]) &&
                                   isdigit((uint8_t)string.bytes[i + 1]);
        if (!groups_digits)
            *end++ = string.bytes[i];
    }
    *end = '\0';
    if (end == text || strpbrk(text, "xX("))
        return NONE;
    errno = 0;
    const int64_t integer = strtoll(text, &parsed, 10);
    if (parsed == end && !errno)
        return value_int(integer);
    const double real = strtod(text, &parsed);
    return parsed == end ? value_float(real) : NONE;
}

static Value filter_number(const BuiltinCall *c) {
    if (c->self.kind == KIND_UNDEFINED)
        value_refuse(c->j, "make a number of", c->self);
    const Value v = c->self.kind == KIND_STRING ? parse_number(c->j, c->self) : c->self;
    if (c->variant == KIND_FLOAT)
        return value_is_number(v) ? value_float(value_real(v))
                                  : given_or(c->given[0], value_float(0));
    if (!value_is_number(v) || !isfinite(value_real(v)))
        return given_or(c->given[0], value_int(0));
    if (v.kind == KIND_FLOAT && fabs(v.real) >= 0x1p63)
        jinja_fail(c->j, "integers of more than 64 bits are not supported");
    return value_int(v.kind == KIND_FLOAT ? (int64_t)v.real : v.integer);
}

static Value filter_abs(const BuiltinCall *c) {
    if (c->self.kind == KIND_FLOAT)
        return value_float(fabs(c->self.real));
    return operator_apply(c->j, OPERATOR_MULTIPLY, c->self,
                          value_int(expect_integer(c->j, c->self) < 0 ? -1 : 1));
}

static Value filter_round(const BuiltinCall *c) {
    const int64_t digits = expect_integer(c->j, given_or(c->given[0], value_int(0)));
    if (digits < 0 || digits > 20)
        jinja_fail(c->j, "rounding to %lld digits is not supported", (long long)digits);
    if (c->self.kind != KIND_FLOAT)
        return value_int(expect_integer(c->j, c->self));
    char text[400];
    jinja_spend(c->j, 64);
    snprintf(text, sizeof text, "%.*f", (int)digits, c->self.real);
    return value_float(strtod(text, NULL));
}

const Builtin JINJA_FILTERS[] = {
    {"default", filter_default, "default_value boolean"},
    {"d", filter_default, "default_value boolean"},
    {"string", filter_string, "", false},
    {"safe", filter_string, "", true},
    {"escape", filter_escape, ""},
    {"e", filter_escape, ""},
    {"trim", filter_trim, "chars"},
    {"lower", filter_case, "", CASE_LOWER},
    {"upper", filter_case, "", CASE_UPPER},
    {"capitalize", filter_case, "", CASE_CAPITALIZED},
    {"title", filter_title, ""},
    {"replace", filter_replace, "old new count", 0, 2},
    {"indent", filter_indent, "width first blank"},
    {"format", filter_format},
    {"tojson", filter_tojson, "ensure_ascii indent separators sort_keys"},
    {"int", filter_number, "default", KIND_INT},
    {"float", filter_number, "default", KIND_FLOAT},
    {"abs", filter_abs, ""},
    {"round", filter_round, "precision"},
    {0},
};
