// The filters, tests, methods and global functions that a template may call.
#pragma once

#include "io/jinja/strings.h"

typedef struct {
    Value positional; // a list
    Value named;      // a dict
} Arguments;

enum { MAX_PARAMETERS = 4 };

// A call of a builtin. `self` is the value that is filtered or tested, or that has the method.
typedef struct {
    Jinja *j;
    Value self;
    Value given[MAX_PARAMETERS]; // by parameter; undefined, with NULL `bytes`, if it was left out
    Arguments arguments;
    int variant;
} BuiltinCall;

typedef struct {
    const char *name;
    Value (*call)(const BuiltinCall *call); // NULL for a Python method that is not supported
    const char *parameters; // their names, between spaces; NULL if it reads `arguments` itself
    int variant;            // tells apart builtins that share a function
    int required;           // how many of the parameters must be given
    unsigned kinds;         // for a method, a bit for each ValueKind that has it
} Builtin;

// Each table ends with a NULL name.
extern const Builtin JINJA_FILTERS[], JINJA_LIST_FILTERS[], JINJA_TESTS[], JINJA_METHODS[],
    JINJA_GLOBALS[];

// These return NULL for an unknown name.
const Builtin *builtin_named(const Builtin *table, Value name);
const Builtin *filter_named(Value name);
const Builtin *method_named(Value name);

// Returns the method of `self` that has the same name as `method`, or NULL.
const Builtin *method_for(const Builtin *method, Value self);

// Stands for the methods that the immutable sandbox hides, such as append().
Value method_that_mutates(const BuiltinCall *call);

Value builtin_call(Jinja *j, const Builtin *builtin, Value self, Arguments arguments);

static inline bool is_given(Value argument) {
    return argument.kind != KIND_UNDEFINED || argument.bytes;
}

static inline Value given_or(Value argument, Value otherwise) {
    return is_given(argument) ? argument : otherwise;
}

// A global function, or a method with the value that it belongs to.
typedef struct {
    const Builtin *builtin;
    Value self;
} BoundBuiltin;

Value function_value(Jinja *j, const Builtin *builtin, Value self);

// Whether the test's result is the bit of `variant` that the value's kind selects.
bool test_only_checks_kind(const Builtin *test);
