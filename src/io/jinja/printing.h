// Turns values into text, as Python's str(), repr(), json.dumps() and string formatting do.
#pragma once

#include "io/jinja/strings.h"

Value value_str(Jinja *j, Value v);

typedef struct {
    Value item_separator, key_separator;
    Value indent; // a string, or none for a single line
    bool is_ascii, sorts_keys;
} JsonStyle;

#define DEFAULT_JSON_STYLE ((JsonStyle){LITERAL(", "), LITERAL(": "), NONE})

Value value_json(Jinja *j, Value v, const JsonStyle *style);

// Computes `format % arguments`, and supports only the conversions %s, %r, %d and %%.
Value format_with_percent(Jinja *j, Value format, Value arguments);

// Computes `format.format(*positional, **named)`, with the fields {}, {0} and {name}.
Value format_with_braces(Jinja *j, Value format, Value positional, Value named);
