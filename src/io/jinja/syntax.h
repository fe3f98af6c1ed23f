// The syntax tree of a template.
#pragma once

#include "io/jinja/operators.h"

// Each comment lists the node's children. A target is the left side of an assignment. A scope is a
// NODE_SCOPE: a part of the template that has its own variables (see scopes.c).
typedef enum {
    NODE_CONSTANT,
    NODE_NAME,
    NODE_LIST,
    NODE_TUPLE,
    NODE_DICT,        // keys and values, which alternate
    NODE_ATTRIBUTE,   // the object
    NODE_ITEM,        // the object and the key
    NODE_SLICE,       // the object, start, stop and step
    NODE_CALL,        // the function, then the arguments
    NODE_FILTER,      // the value, then the arguments
    NODE_TEST,        // the value, then the arguments
    NODE_KEYWORD,     // the value of `name=value` in a call
    NODE_SPREAD,      // the value of *list, or of **dict if `operation` is OPERATOR_POWER
    NODE_NOT,         // the operand
    NODE_AND,         // two operands
    NODE_OR,          // two operands
    NODE_BINARY,      // two operands
    NODE_SUM,         // the operands of a + b + c
    NODE_CONCAT,      // the operands of a ~ b ~ c
    NODE_COMPARISONS, // for a < b < c: the first operand, then a NODE_BINARY around each other one
    NODE_CONDITIONAL, // for `a if b else c`: a, b and c
    NODE_CAPTURE,     // the scope of a `set` or `filter` block, whose output becomes the value

    NODE_BODY,       // statements
    NODE_SCOPE,      // targets for the scope's parameters, then a body or an expression
    NODE_OUTPUT,     // an expression
    NODE_IF,         // conditions and bodies, which alternate, then perhaps a body for `else`
    NODE_FOR,        // the iterable, then scopes for the body, `else` and the optional `if`
    NODE_SET,        // the value and the target
    NODE_WITH,       // values, then a scope that has a parameter for each
    NODE_MACRO,      // a scope, whose body starts with one NODE_DEFAULT for each parameter
    NODE_DEFAULT,    // a macro's parameter and its default
    NODE_GENERATION, // a scope
    NODE_BREAK,
    NODE_CONTINUE,
} NodeKind;

// Where a variable is stored. Each macro call has a frame, which is an array of slots. `hops` is
// the number of Frame.outer links to follow from the current frame. HOPS_CALLER means an input of
// jinja_render(), and `slot` then indexes JinjaTemplate.names. HOPS_NOWHERE means undefined.
typedef struct {
    int hops, slot;
} Place;

enum { HOPS_CALLER = -1, HOPS_NOWHERE = -2 };

// A scope has its own copy of each variable that it assigns. On entry, the copy in `slot` is
// initialized from the outer variable of the same name, which is at `from`.
typedef struct {
    int slot;
    Place from;
    Value name;
} SlotCopy;

typedef struct Node {
    NodeKind kind;
    int line;
    size_t count;
    struct Node **children;
    Value value; // a constant, or the name of a variable, attribute, filter, test or argument
    union {
        Operator operation;
        Place place;            // of a name
        const Builtin *builtin; // of a filter, a test or an attribute; NULL if there is none
        struct {
            SlotCopy *copies;
            size_t copy_count;
        }; // of a scope
        struct {
            int slots, height;
        }; // of a macro: the number of slots in its frame, and the depth of its syntax tree
    };
} Node;

// A name that the template may read without having assigned it, such as `messages`.
typedef struct {
    Value name;
    const Builtin *global; // what the name means if the caller does not define it, or NULL
} FreeName;

struct JinjaTemplate {
    Jinja *memory;
    const char *text; // only while compiling
    Node *root;       // a macro without parameters
    FreeName *names;
    size_t name_count;
};

Node *parse_template(Jinja *j, const char *text);

// Sets the Place of each name in the tree, by Jinja's scoping rules, and fills template->names.
void resolve_names(Jinja *j, JinjaTemplate *template);
