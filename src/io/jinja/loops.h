// The `for` statement and its variable `loop`.
#pragma once

#include "io/jinja/evaluate.h"

// As in Jinja, a loop's condition runs on an item only once the loop needs that item.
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
