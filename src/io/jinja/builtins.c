// Calls builtins, and defines the global functions.
#include "io/jinja/builtins.h"

#include <time.h>

#include "io/jinja/printing.h"

const Builtin *builtin_named(const Builtin *table, Value name) {
    for (; name.size && table->name; table++)
        if (*table->name == *name.bytes && string_is(name, table->name))
            return table;
    return NULL;
}

const Builtin *filter_named(Value name) {
    const Builtin *filter = builtin_named(JINJA_FILTERS, name);
    return filter ? filter : builtin_named(JINJA_LIST_FILTERS, name);
}

Value function_value(Jinja *j, const Builtin *builtin, Value self) {
    const BoundBuiltin bound = {builtin, self};
    return value_object(KIND_FUNCTION, jinja_copy(j, &bound, sizeof bound));
}

static void bind_arguments(const Builtin *builtin, BuiltinCall *call) {
    const Arguments arguments = call->arguments;
    size_t used = 0, index = 0;
    for (const char *at = builtin->parameters; *at; at += *at == ' ', index++) {
        const Value name = value_sized(KIND_STRING, at, strcspn(at, " "));
        const Value *found = index < arguments.positional.size
                                 ? &arguments.positional.items[index]
                                 : dict_find(call->j, arguments.named, name);
        if (!found && (int)index < builtin->required)
            jinja_fail(call->j, "%s needs the argument '%.*s'", builtin->name, SHOWN(name));
        if (found)
            call->given[index] = *found;
        used += found != NULL;
        at += name.size;
    }
    if (used < (size_t)arguments.positional.size + arguments.named.size)
        jinja_fail(call->j, "%s has an argument that is not supported; it takes (%s)",
                   builtin->name, builtin->parameters);
}

Value builtin_call(Jinja *j, const Builtin *builtin, Value self, Arguments arguments) {
    BuiltinCall call = {j, self, .arguments = arguments, .variant = builtin->variant};
    if (!builtin->call)
        jinja_fail(j, "the method '%s' is not supported", builtin->name);
    if (builtin->parameters &&
        (builtin->required || arguments.positional.size || arguments.named.size))
        bind_arguments(builtin, &call);
    jinja_spend(j, 2);
    return builtin->call(&call);
}

static Value global_range(const BuiltinCall *c) {
    enum { MAX_RANGE = 100000 }; // the limit of Jinja's sandbox
    const bool has_start = is_given(c->given[1]);
    const int64_t start = has_start ? expect_integer(c->j, c->given[0]) : 0,
                  stop = expect_integer(c->j, c->given[has_start]),
                  step = expect_integer(c->j, given_or(c->given[2], value_int(1)));
    if (!step)
        jinja_fail(c->j, "the step of a range cannot be zero");
    const __int128 count = ((__int128)stop - start + step - (step > 0 ? 1 : -1)) / step;
    if (count > MAX_RANGE)
        jinja_fail(c->j, "a range cannot have more than %d items", MAX_RANGE);
    const size_t size = count > 0 ? (size_t)count : 0;
    Value *items = jinja_allocate(c->j, size * sizeof *items);
    for (size_t i = 0; i < size; i++)
        items[i] = value_int((int64_t)(start + (__int128)i * step));
    return value_sized(KIND_RANGE, items, size);
}

static Value global_dict(const BuiltinCall *c) {
    const Value positional = c->arguments.positional, named = c->arguments.named;
    DictBuilder dict = {0};
    if (positional.size > 1)
        jinja_fail(c->j, "a dict or a namespace takes at most one positional argument");
    if (positional.size)
        dict_put_all(c->j, &dict, positional.items[0]);
    for (size_t i = 0; i < named.size; i++)
        dict_put(c->j, &dict, named.items[2 * i], named.items[2 * i + 1]);
    return c->variant == KIND_DICT
               ? dict_built(dict)
               : value_object(KIND_NAMESPACE, jinja_copy(c->j, &dict, sizeof dict));
}

static Value global_raise_exception(const BuiltinCall *c) {
    const Value message = value_str(c->j, c->given[0]);
    jinja_fail(c->j, "%.*s", SHOWN(message));
}

// The date is fixed, so that the same data always gives the same tokens.
static Value global_strftime_now(const BuiltinCall *c) {
    static const struct tm NOW = {
        .tm_year = 2026 - 1900, .tm_mday = 1, .tm_wday = 4, .tm_zone = ""};
    const Value format = expect_string(c->j, c->given[0]);
    StringBuilder b = {0};
    for (size_t at = 0; at < format.size; at++) {
        if (format.bytes[at] != '%') {
            str_append(c->j, &b, str_part(format, at, at + 1));
            continue;
        }
        const size_t size = at + 1 < format.size && format.bytes[at + 1] == '-' ? 3 : 2;
        char directive[4] = "", text[64];
        if (at + size <= format.size)
            memcpy(directive, format.bytes + at, size);
        if (!directive[size - 1] || !strchr("aAbBcdDeFHIjmMpRSTuUwWxXyY%", directive[size - 1]))
            jinja_fail(c->j, "the date format '%.*s' is not supported", SHOWN(format));
        text[strftime(text, sizeof text, directive, &NOW)] = '\0';
        str_append_text(c->j, &b, text, FROM_TEMPLATE);
        at += size - 1;
    }
    return str_built(b);
}

static Value global_unsupported(const BuiltinCall *c) {
    jinja_fail(c->j, "the functions cycler, joiner and lipsum are not supported");
}

const Builtin JINJA_GLOBALS[] = {
    {"range", global_range, "start stop step", .required = 1},
    {"dict", global_dict, NULL, KIND_DICT},
    {"namespace", global_dict, NULL, KIND_NAMESPACE},
    {"raise_exception", global_raise_exception, "message", .required = 1},
    {"strftime_now", global_strftime_now, "format", .required = 1},
    {"cycler", global_unsupported},
    {"joiner", global_unsupported},
    {"lipsum", global_unsupported},
    {0},
};
