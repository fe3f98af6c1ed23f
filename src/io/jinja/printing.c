// NOLINTBEGIN(misc-no-recursion): jinja_enter() bounds the nesting
#include "io/jinja/printing.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

static void put(Jinja *j, StringBuilder *b, const char *text) {
    str_append_text(j, b, text, FROM_TEMPLATE);
}

// Like Python's repr(), writes the fewest digits that parse back to the same double, and uses an
// exponent only for magnitudes below 1e-4 or from 1e16 up.
static void write_float(Jinja *j, StringBuilder *b, double value, bool is_json) {
    if (!isfinite(value)) {
        put(j, b, value < 0 ? "-" : "");
        put(j, b, isnan(value) ? (is_json ? "NaN" : "nan") : is_json ? "Infinity" : "inf");
        return;
    }
    char text[40];
    int decimals = -1;
    do {
        snprintf(text, sizeof text, "%.*e", ++decimals, value);
        // Above a power of two, doubles are twice as far apart as below it. So the digits that are
        // rounded up may read back exactly even though the nearest digits do not.
        char *last_digit = strchr(text, 'e') - 1;
        if (fabs(frexp(value, &(int){0})) == 0.5 && *last_digit < '9' &&
            fabs(strtod(text, NULL)) < fabs(value))
            ++*last_digit;
    } while (decimals < 16 && strtod(text, NULL) != value);
    jinja_spend(j, 16 * (size_t)decimals);
    const int64_t exponent = strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(text, sizeof text, "%.*f", (int)max_i64(1, decimals - exponent), value);
    put(j, b, text);
}

static void write_scalar(Jinja *j, StringBuilder *b, Value v, bool is_json) {
    static const char *const WORDS[2][3] = {{"False", "True", "None"}, {"false", "true", "null"}};
    char text[24];
    if (v.kind == KIND_FLOAT) {
        write_float(j, b, v.real, is_json);
    } else if (v.kind == KIND_INT) {
        snprintf(text, sizeof text, "%lld", (long long)v.integer);
        put(j, b, text);
    } else {
        put(j, b, WORDS[is_json][v.kind == KIND_NONE ? 2 : v.integer]);
    }
}

static bool is_printable(uint32_t c) {
    const utf8proc_category_t category = utf8proc_category((int32_t)c);
    return c == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

// Writes the escape sequence for `c` to `text`, or nothing if it needs none. `json` is NULL for
// repr().
static void find_escape(uint32_t c, char quote, const JsonStyle *json, char text[static 16]) {
    static const char CONTROLS[] = "\n\r\t\b\f", LETTERS[] = "nrtbf";
    const char *control = c < ' ' ? memchr(CONTROLS, (int)c, json ? 5 : 3) : NULL;
    if (control || c == '\\' || c == (uint32_t)quote)
        snprintf(text, 16, "\\%c", control ? LETTERS[control - CONTROLS] : (char)c);
    else if (!json && !is_printable(c))
        snprintf(text, 16, c < 0x100 ? "\\x%02x" : c < 0x10000 ? "\\u%04x" : "\\U%08x", c);
    else if (json && json->is_ascii && c >= 0x10000)
        snprintf(text, 16, "\\u%04x\\u%04x", (0xD7C0 + (c >> 10)) & 0xFFFF, 0xDC00 + (c & 0x3FF));
    else if (json && (c < ' ' || (json->is_ascii && c > '~')))
        snprintf(text, 16, "\\u%04x", c);
}

static void write_quoted(Jinja *j, StringBuilder *b, Value string, const JsonStyle *json) {
    const bool is_double = json || (memchr(string.bytes, '\'', string.size) &&
                                    !memchr(string.bytes, '"', string.size));
    const char *quote = is_double ? "\"" : "'";
    const uint8_t last_plain = json && !json->is_ascii ? 0xFF : '~';
    jinja_spend(j, (size_t)string.size / 8);
    put(j, b, quote);
    size_t copied = 0;
    for (size_t at = 0; at < string.size;) {
        const size_t first = at;
        const uint8_t byte = (uint8_t)string.bytes[at];
        if (byte >= ' ' && byte <= last_plain && byte != '\\' && byte != (uint8_t)*quote) {
            at++;
            continue;
        }
        char escape[16] = "";
        find_escape(str_next(string, &at), *quote, json, escape);
        if (*escape) {
            str_append(j, b, str_part(string, copied, first));
            str_append_text(j, b, escape, str_origin(string, first));
            copied = at;
        }
    }
    str_append(j, b, str_part(string, copied, string.size));
    put(j, b, quote);
}

static void write_repr(Jinja *j, StringBuilder *b, Value v) {
    jinja_spend(j, 1);
    if (v.kind == KIND_UNDEFINED) {
        put(j, b, "Undefined");
    } else if (v.kind <= KIND_FLOAT) {
        write_scalar(j, b, v, false);
    } else if (v.kind == KIND_STRING) {
        put(j, b, v.is_markup ? "Markup(" : "");
        write_quoted(j, b, v, NULL);
        put(j, b, v.is_markup ? ")" : "");
    } else if (v.kind == KIND_LIST || v.kind == KIND_TUPLE || v.kind == KIND_DICT) {
        const bool is_dict = v.kind == KIND_DICT;
        jinja_enter(j, 1);
        put(j, b, is_dict ? "{" : v.kind == KIND_LIST ? "[" : "(");
        for (size_t i = 0; i < (size_t)v.size << is_dict; i++) {
            put(j, b, is_dict && i % 2 ? ": " : i ? ", " : "");
            write_repr(j, b, v.items[i]);
        }
        put(j, b, is_dict ? "}" : v.kind == KIND_LIST ? "]" : v.size == 1 ? ",)" : ")");
        jinja_leave(j, 1);
    } else {
        jinja_fail(j, "printing %s is not supported", value_type_name(v));
    }
}

Value value_str(Jinja *j, Value v) {
    if (v.kind == KIND_STRING)
        return v;
    StringBuilder b = {0};
    if (v.kind != KIND_UNDEFINED)
        write_repr(j, &b, v);
    return str_built(b);
}

static void start_json_line(Jinja *j, StringBuilder *b, const JsonStyle *style, int level) {
    if (style->indent.kind != KIND_STRING)
        return;
    put(j, b, "\n");
    jinja_spend(j, (size_t)level);
    for (int i = 0; i < level; i++)
        str_append(j, b, style->indent);
}

static void write_json(Jinja *j, StringBuilder *b, Value v, const JsonStyle *style, int level) {
    jinja_spend(j, 1);
    if (v.kind == KIND_STRING) {
        write_quoted(j, b, v, style);
        return;
    }
    if (v.kind >= KIND_NONE && v.kind <= KIND_FLOAT) {
        write_scalar(j, b, v, true);
        return;
    }
    const bool is_dict = v.kind == KIND_DICT;
    if (!is_dict && v.kind != KIND_LIST && v.kind != KIND_TUPLE)
        value_refuse(j, "make JSON of", v);
    Value items = is_dict ? dict_pairs(j, v) : v;
    if (is_dict && style->sorts_keys)
        items = list_sorted(j, items, value_items(j, v), false);
    jinja_enter(j, 1);
    put(j, b, is_dict ? "{" : "[");
    for (size_t i = 0; i < items.size; i++) {
        str_append(j, b, i ? style->item_separator : LITERAL(""));
        start_json_line(j, b, style, level + 1);
        if (is_dict) {
            const Value key = items.items[i].items[0];
            if (key.kind > KIND_STRING)
                value_refuse(j, "make a JSON key of", key);
            write_quoted(j, b, key.kind == KIND_STRING ? key : value_json(j, key, style), style);
            str_append(j, b, style->key_separator);
        }
        write_json(j, b, is_dict ? items.items[i].items[1] : items.items[i], style, level + 1);
    }
    if (items.size)
        start_json_line(j, b, style, level);
    put(j, b, is_dict ? "}" : "]");
    jinja_leave(j, 1);
}

Value value_json(Jinja *j, Value v, const JsonStyle *style) {
    StringBuilder b = {0};
    str_reserve(j, &b, v.kind == KIND_DICT ? 256 : 32);
    write_json(j, &b, v, style, 0);
    return str_built(b);
}

static void replace_with_json(Jinja *j, void *value) {
    *(Value *)value = value_json(j, *(Value *)value, &DEFAULT_JSON_STYLE);
}

bool jinja_to_json(Jinja *j, JinjaValue value, JinjaValue *string, Error *error) {
    *string = value;
    return jinja_try(j, replace_with_json, string, error);
}

Value format_with_percent(Jinja *j, Value format, Value arguments) {
    refuse_markup(j, "formatting", format);
    const Value list = arguments.kind == KIND_TUPLE ? arguments : jinja_list(&arguments, 1);
    StringBuilder b = {0};
    size_t used = 0, copied = 0;
    for (int64_t found; (found = str_find(j, format, LITERAL("%"), copied)) >= 0;) {
        const size_t at = (size_t)found;
        const int conversion = at + 1 < format.size ? format.bytes[at + 1] : ' ';
        str_append(j, &b, str_part(format, copied, at + (conversion == '%')));
        copied = at + 2;
        if (conversion == '%')
            continue;
        if (used == list.size)
            jinja_fail(j, "the format has too few arguments");
        const Value v = list.items[used++];
        if (conversion == 's')
            str_append(j, &b, value_str(j, v));
        else if (conversion == 'r' || conversion == 'd')
            write_repr(j, &b, conversion == 'd' ? value_int(expect_integer(j, v)) : v);
        else
            jinja_fail(j, "the format '%.*s' is not supported", SHOWN(format));
    }
    if (used < list.size)
        jinja_fail(j, "the format has too many arguments");
    str_append(j, &b, str_part(format, copied, format.size));
    return str_built(b);
}

Value format_with_braces(Jinja *j, Value format, Value positional, Value named) {
    refuse_markup(j, "formatting", format);
    StringBuilder b = {0};
    for (size_t at = 0, used = 0; at < format.size; at++) {
        const char byte = format.bytes[at];
        const bool is_brace = byte == '{' || byte == '}';
        if (!is_brace || (at + 1 < format.size && format.bytes[at + 1] == byte)) {
            str_append(j, &b, str_part(format, at, at + 1));
            at += is_brace;
            continue;
        }
        const int64_t end = byte == '{' ? str_find(j, format, LITERAL("}"), at) : -1;
        const Value *v = NULL;
        if (end >= 0) {
            const Value field = str_part(format, at + 1, (size_t)end);
            const size_t index = field.size ? (size_t)(*field.bytes - '0') : used++;
            const bool is_numbered = !field.size || (field.size == 1 && index <= 9);
            v = is_numbered && index < positional.size ? &positional.items[index]
                                                       : dict_find(j, named, field);
        }
        if (!v)
            jinja_fail(j, "the format '%.*s' is not supported, or has too few arguments",
                       SHOWN(format));
        str_append(j, &b, value_str(j, *v));
        at = (size_t)end;
    }
    return str_built(b);
}
// NOLINTEND(misc-no-recursion)
