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
    Value given[MAX_PARAMETERS]; // the argument for each parameter; see is_given()
    Arguments arguments;
    int variant;
} BuiltinCall;

typedef struct {
    const char *name;
    Value (*call)(const BuiltinCall *call); // NULL for a Python method that is not supported
    const char *parameters; // names separated by spaces; NULL if `call` parses `arguments` itself
    int variant;            // tells apart builtins that share a function
    int required;           // how many of the parameters must be given
    unsigned kinds;         // for a method, a bit for each ValueKind that has it
} Builtin;

// Each table ends with a NULL name.
extern const Builtin JINJA_FILTERS[], JINJA_LIST_FILTERS[], JINJA_TESTS[], JINJA_METHODS[],
    JINJA_GLOBALS[];

// These lookups return NULL for an unknown name.
const Builtin *builtin_named(const Builtin *table, Value name);
const Builtin *filter_named(Value name);
const Builtin *method_named(Value name);

// Returns the method of `self` that has the same name as `method`, or NULL.
const Builtin *method_for(const Builtin *method, Value self);

// The implementation of every method that would change its object, such as append(). It always
// fails, because Jinja's ImmutableSandboxedEnvironment forbids those methods.
Value method_that_mutates(const BuiltinCall *call);

Value builtin_call(Jinja *j, const Builtin *builtin, Value self, Arguments arguments);

// An omitted argument is a zeroed Value. That differs from an undefined variable that was passed as
// an argument, whose `bytes` point to its name.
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

// Whether a test depends only on the type of its value, as `is string` does. The `variant` of such
// a test is a bit mask of the ValueKinds that pass it.
bool test_only_checks_kind(const Builtin *test);
