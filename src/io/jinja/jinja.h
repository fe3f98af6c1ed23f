// The part of Jinja that chat templates use, in the environment that transformers gives them.
// A template is untrusted: it reaches no file, and its steps, depth and memory are limited.
#pragma once

#include <jansson.h>

#include "base/util.h"

// A compiled template is immutable, so threads may share it.
typedef struct JinjaTemplate JinjaTemplate;

// Returns NULL on failure. The message starts with the line's number.
JinjaTemplate *jinja_compile(const char *text, Error *error);
void jinja_template_free(JinjaTemplate *template);

// Whether the template may read a variable of that name from its caller.
bool jinja_reads(const JinjaTemplate *template, const char *name);

// One thread's state for rendering. It owns the memory of every value.
typedef struct Jinja Jinja;

Jinja *jinja_create(void);
void jinja_free(Jinja *jinja);

// jinja_release() frees the values that were made after jinja_mark(). A zeroed mark frees them all.
typedef struct {
    size_t block, used, total, input;
} JinjaMark;

JinjaMark jinja_mark(const Jinja *jinja);
void jinja_release(Jinja *jinja, JinjaMark mark);
void *jinja_allocate(Jinja *jinja, size_t size) __attribute__((returns_nonnull)); // not zeroed

// Every byte of a string has an origin, which it keeps through every operation. The caller chooses
// the origins of its own strings.
typedef uint8_t JinjaOrigin;
enum { FROM_TEMPLATE = 0 };

// A value fits in two registers. Only io/jinja reads its fields.
typedef struct JinjaValue {
    uint64_t kind : 4;
    uint64_t is_markup : 1; // a string that the filter `safe` or `escape` returned
    uint64_t is_mixed : 1;  // a string whose bytes have several origins
    uint64_t size : 29;     // bytes of a string, items of a list, or pairs of a dict
    uint64_t origin : 29;   // if `is_mixed`, the distance from each byte to its origin
    union {
        int64_t integer;
        double real;
        const char *bytes;
        const struct JinjaValue *items; // a dict's keys and values alternate
        void *object;
    };
} JinjaValue;

enum { JINJA_MAX_SIZE = (1 << 28) - 1 }; // of a string, a list or a dict

// These borrow their arguments. Text must be UTF-8. If the values have more than JINJA_MAX_SIZE
// bytes in all, rendering fails.
JinjaValue jinja_string(Jinja *jinja, const char *bytes, size_t size, JinjaOrigin origin);
JinjaValue jinja_from_json(Jinja *jinja, const json_t *json, JinjaOrigin origin); // NULL is none
JinjaValue jinja_list(const JinjaValue *items, size_t count);
JinjaValue jinja_dict(const JinjaValue *keys_and_values, size_t pairs);

// Concatenates strings.
JinjaValue jinja_join(Jinja *jinja, const JinjaValue *strings, size_t count);

// What a template wrote. It lives as long as a value does.
typedef struct {
    const char *text;
    const JinjaOrigin *origins;
    size_t size;
    const Range *generations; // the bytes of each {% generation %} block that is not in a macro
    size_t generation_count;
} JinjaOutput;

// `variables` is a dict. If a name occurs in it twice, the first value counts.
bool jinja_render(Jinja *jinja, const JinjaTemplate *template, JinjaValue variables,
                  JinjaOutput *output, Error *error);

// Gives the string that the filter `tojson` gives.
bool jinja_to_json(Jinja *jinja, JinjaValue value, JinjaValue *string, Error *error);

bool is_python_space(uint32_t character); // as in str.isspace()
