// Evaluates expressions and runs statements.
#pragma once

#include "io/jinja/syntax.h"

// The variables of one call of a macro, or of the template itself.
typedef struct Frame {
    struct Frame *outer; // the frame in which the macro was defined
    Value slots[];
} Frame;

typedef struct {
    const Node *node;
    Frame *frame;
} Macro;

static inline Value value_at(const Jinja *j, const Frame *frame, Place place) {
    if (place.hops == HOPS_CALLER)
        return j->variables[place.slot];
    for (; place.hops; place.hops--)
        frame = frame->outer;
    return frame->slots[place.slot];
}

Value evaluate_node(Jinja *j, Frame *frame, const Node *node);

// Appends an expression's value to the output.
void evaluate_to_output(Jinja *j, Frame *frame, const Node *node);

typedef enum { FLOW_NEXT, FLOW_BREAK, FLOW_CONTINUE } Flow;

Flow statement_run(Jinja *j, Frame *frame, const Node *node);
void target_assign(Jinja *j, Frame *frame, const Node *target, Value value);

// Runs a macro and appends its text to the output.
void macro_run(Jinja *j, const Macro *macro, Arguments arguments);
