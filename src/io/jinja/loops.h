// The `for` statement and its variable `loop`.
#pragma once

#include "io/jinja/evaluate.h"

// A loop may have a condition, as in `for x in xs if x.ok`. As in Jinja, the condition is evaluated
// for an item only when the loop reaches that item or looks ahead to it, as `loop.last` does.
typedef struct {
    ListBuilder items; // those that have passed the condition
    size_t index;
    Value unfiltered; // a list of the items that the condition has not seen
    const Node *condition;
    Frame *frame;
    bool is_filtering;
} Loop;

Flow loop_run(Jinja *j, Frame *frame, const Node *node);
Value loop_attribute(Jinja *j, Loop *loop, Value name);
