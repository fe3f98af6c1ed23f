// NOLINTBEGIN(misc-no-recursion): resolve_names() and jinja_enter() bound the nesting
#include "io/jinja/loops.h"

static bool has_item(Jinja *j, Loop *loop, size_t index) {
    // resolve_names() accepts no syntax tree that is deeper than this.
    enum { MAX_CONDITION_HEIGHT = 250 };
    while (index >= loop->items.count && loop->unfiltered.size) {
        if (loop->is_filtering)
            jinja_fail(j, "the condition of a loop reads that loop");
        const Value item = *loop->unfiltered.items;
        loop->unfiltered =
            jinja_list(loop->unfiltered.items + 1, (size_t)loop->unfiltered.size - 1);
        loop->is_filtering = true;
        jinja_enter(j, MAX_CONDITION_HEIGHT);
        target_assign(j, loop->frame, loop->condition->children[0], item);
        if (value_truth(evaluate_node(j, loop->frame, loop->condition->children[1])))
            list_append(j, &loop->items, item);
        jinja_leave(j, MAX_CONDITION_HEIGHT);
        loop->is_filtering = false;
    }
    return index < loop->items.count;
}

// As in Jinja, the `else` block runs if no iteration reached the end of the body. So it also runs
// if every iteration ended with `break` or `continue`.
Flow loop_run(Jinja *j, Frame *frame, const Node *node) {
    const Value iterable = evaluate_node(j, frame, node->children[0]);
    j->line = node->line;
    const Value items = value_items_lazily(j, iterable);
    Loop *loop = jinja_allocate(j, sizeof *loop);
    *loop = node->count > 3
                ? (Loop){.unfiltered = items, .condition = node->children[3], .frame = frame}
                : (Loop){.items = {(Value *)items.items, items.size}};
    const Node *scope = node->children[1];
    bool has_finished_one = false;
    Flow flow = FLOW_NEXT;
    for (size_t i = 0; flow != FLOW_BREAK && has_item(j, loop, i); i++) {
        loop->index = i;
        target_assign(j, frame, scope->children[0], loop->items.items[i]);
        frame->slots[scope->children[1]->place.slot] = value_object(KIND_LOOP, loop);
        flow = statement_run(j, frame, scope);
        has_finished_one |= flow == FLOW_NEXT;
    }
    if (flow != FLOW_BREAK)
        generator_finish(iterable);
    return has_finished_one ? FLOW_NEXT : statement_run(j, frame, node->children[2]);
}

Value loop_attribute(Jinja *j, Loop *loop, Value name) {
    const size_t index = loop->index;
    if (string_is(name, "index0") || string_is(name, "index"))
        return value_int((int64_t)index + string_is(name, "index"));
    if (string_is(name, "first"))
        return value_bool(!index);
    if (string_is(name, "last"))
        return value_bool(!has_item(j, loop, index + 1));
    if (string_is(name, "previtem") && index)
        return loop->items.items[index - 1];
    if (string_is(name, "nextitem") && has_item(j, loop, index + 1))
        return loop->items.items[index + 1];
    if (string_is(name, "depth0") || string_is(name, "depth"))
        return value_int(string_is(name, "depth"));
    if (!string_is(name, "length") && !string_is(name, "revindex") && !string_is(name, "revindex0"))
        return value_undefined(name);
    has_item(j, loop, SIZE_MAX);
    const size_t passed = string_is(name, "length") ? 0 : index + string_is(name, "revindex0");
    return value_int((int64_t)(loop->items.count - passed));
}
// NOLINTEND(misc-no-recursion)
