// An interpreter for the subset of Jinja that chat templates use. It behaves like the sandboxed
// Jinja environment in transformers' apply_chat_template(). Templates are untrusted, so they cannot
// read files, and their running time, nesting depth and memory are limited.
#pragma once

#include <jansson.h>

#include "base/util.h"

// A compiled template is immutable, so threads may share it.
typedef struct JinjaTemplate JinjaTemplate;

// Returns NULL on failure. The message for a syntax error starts with its line number.
JinjaTemplate *jinja_compile(const char *text, Error *error);
void jinja_template_free(JinjaTemplate *template);

// Whether the template refers to an input variable of that name, even in a branch that never runs.
bool jinja_reads(const JinjaTemplate *template, const char *name);

// One thread's state for rendering. It has an arena (a bump allocator) that holds the values.
typedef struct Jinja Jinja;

Jinja *jinja_create(void);
void jinja_free(Jinja *jinja);

// A position in the arena. jinja_release() frees the values that were made after the call of
// jinja_mark() that returned the position. A zeroed mark frees all values.
typedef struct {
    size_t block; // how many blocks are in use
    size_t used;  // the bytes allocated in the last of those blocks
    size_t total; // the bytes allocated in all blocks
    size_t input; // the size in bytes of the caller's values, which sets the limits
} JinjaMark;

JinjaMark jinja_mark(const Jinja *jinja);
void jinja_release(Jinja *jinja, JinjaMark mark);
void *jinja_allocate(Jinja *jinja, size_t size) __attribute__((returns_nonnull)); // not zeroed

// Every byte of a string has an origin: a label that says where the byte came from, such as the
// template or a certain message. The caller chooses the labels for the strings that it passes in,
// and finds them again in the output. A byte keeps its origin when it is copied, escaped or changed
// in case. Numbers, booleans and none have no origin, so they print as FROM_TEMPLATE.
typedef uint8_t JinjaOrigin;
enum { FROM_TEMPLATE = 0 };

// A Python value. It has 16 bytes, so that it is passed in two registers. Only io/jinja reads its
// fields. If all bytes of a string have the same origin, `origin` is that origin. Otherwise
// `is_mixed` is set, and the origin of bytes[i] is stored at bytes[origin + i].
typedef struct JinjaValue {
    uint64_t kind : 4;
    uint64_t is_markup : 1; // a string that the filter `safe` or `escape` returned
    uint64_t is_mixed : 1;  // a string that stores an origin for each byte
    uint64_t size : 29;     // bytes of a string, items of a list, or pairs of a dict
    uint64_t origin : 29;
    union {
        int64_t integer;
        double real;
        const char *bytes;
        const struct JinjaValue *items; // a dict's keys and values alternate
        void *object;
    };
} JinjaValue;

enum { JINJA_MAX_SIZE = (1 << 28) - 1 }; // of a string, a list or a dict

// These functions make values without copying their arguments, which must outlive the values. Text
// must be UTF-8. If the values have more than JINJA_MAX_SIZE bytes in all, rendering fails.
JinjaValue jinja_string(Jinja *jinja, const char *bytes, size_t size, JinjaOrigin origin);
JinjaValue jinja_from_json(Jinja *jinja, const json_t *json, JinjaOrigin origin); // NULL gives None
JinjaValue jinja_list(const JinjaValue *items, size_t count);
JinjaValue jinja_dict(const JinjaValue *keys_and_values, size_t pairs);

// Concatenates strings.
JinjaValue jinja_join(Jinja *jinja, const JinjaValue *strings, size_t count);

// The rendered text. It is in the arena, so jinja_release() frees it. `generations` has the byte
// range of each {% generation %} block, except those in a macro or in a `set`, `filter` or other
// `generation` block.
typedef struct {
    const char *text;
    const JinjaOrigin *origins;
    size_t size;
    const Range *generations;
    size_t generation_count;
} JinjaOutput;

// `variables` is a dict. If a name occurs in it twice, the first value is used.
bool jinja_render(Jinja *jinja, const JinjaTemplate *template, JinjaValue variables,
                  JinjaOutput *output, Error *error);

// Converts `value` to a JSON string, as the filter `tojson` does with no arguments.
bool jinja_to_json(Jinja *jinja, JinjaValue value, JinjaValue *string, Error *error);

bool is_python_space(uint32_t character); // as in str.isspace()
