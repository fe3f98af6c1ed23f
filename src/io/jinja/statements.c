// Runs statements and macros.
// NOLINTBEGIN(misc-no-recursion): resolve_names() and jinja_enter() bound the nesting
#include "io/jinja/loops.h"

void target_assign(Jinja *j, Frame *frame, const Node *target, Value value) {
    if (target->kind == NODE_NAME) {
        frame->slots[target->place.slot] = value;
        return;
    }
    j->line = target->line;
    if (target->kind == NODE_ATTRIBUTE) {
        const Value owner = value_at(j, frame, target->children[0]->place);
        if (owner.kind != KIND_NAMESPACE)
            value_refuse(j, "set an attribute of", owner);
        dict_put(j, owner.object, target->value, value);
        return;
    }
    const Value items = value_items(j, value);
    if (items.size != target->count)
        jinja_fail(j, "cannot unpack %zu values into %zu names", (size_t)items.size, target->count);
    jinja_spend(j, target->count);
    for (size_t i = 0; i < target->count; i++)
        target_assign(j, frame, target->children[i], items.items[i]);
}

// The new frame is zeroed, so that NODE_DEFAULT can tell with is_given() which arguments were
// omitted.
void macro_run(Jinja *j, const Macro *macro, Arguments arguments) {
    const Node *node = macro->node, *scope = node->children[0];
    const size_t size = sizeof(Frame) + (size_t)node->slots * sizeof(Value);
    Frame *frame = memset(jinja_allocate(j, size), 0, size);
    frame->outer = macro->frame;
    size_t used = 0;
    for (size_t i = 0; i + 1 < scope->count; i++) {
        const Node *parameter = scope->children[i];
        const Value *given = i < arguments.positional.size
                                 ? &arguments.positional.items[i]
                                 : dict_find(j, arguments.named, parameter->value);
        if (given)
            frame->slots[parameter->place.slot] = *given;
        used += given != NULL;
    }
    if (used < (size_t)arguments.positional.size + arguments.named.size)
        jinja_fail(j, "the macro '%.*s' does not take these arguments", SHOWN(node->value));
    jinja_enter(j, node->height);
    statement_run(j, frame, scope);
    jinja_leave(j, node->height);
}

static void run_generation(Jinja *j, Frame *frame, const Node *node) {
    const size_t start = j->output.size;
    const bool is_recorded = !j->captures++;
    statement_run(j, frame, node->children[0]);
    j->captures--;
    if (!is_recorded)
        return;
    j->generations = jinja_grow(j, j->generations, j->generation_count, sizeof *j->generations);
    j->generations[j->generation_count++] =
        (Range){(int64_t)start, (int64_t)(j->output.size - start)};
}

// Returns the body of the branch that is taken, or NULL.
static const Node *branch_of(Jinja *j, Frame *frame, const Node *node) {
    size_t i = 0;
    for (; i + 1 < node->count; i += 2)
        if (value_truth(evaluate_node(j, frame, node->children[i])))
            return node->children[i + 1];
    return i < node->count ? node->children[i] : NULL;
}

static void enter_scope(Jinja *j, Frame *frame, const Node *scope) {
    jinja_spend(j, scope->copy_count / 4);
    for (size_t i = 0; i < scope->copy_count; i++) {
        const SlotCopy *copy = &scope->copies[i];
        frame->slots[copy->slot] = copy->from.hops == HOPS_NOWHERE ? value_undefined(copy->name)
                                                                   : value_at(j, frame, copy->from);
    }
}

Flow statement_run(Jinja *j, Frame *frame, const Node *node) {
    Node *const *child = node->children;
    Flow flow = FLOW_NEXT;
    jinja_spend(j, 1);
    switch (node->kind) {
    case NODE_BODY:
        for (size_t i = 0; flow == FLOW_NEXT && i < node->count; i++)
            flow = statement_run(j, frame, child[i]);
        return flow;
    case NODE_OUTPUT:
        evaluate_to_output(j, frame, child[0]);
        return FLOW_NEXT;
    case NODE_IF:
        node = branch_of(j, frame, node);
        return node ? statement_run(j, frame, node) : FLOW_NEXT;
    case NODE_FOR:
        return loop_run(j, frame, node);
    case NODE_SET:
        target_assign(j, frame, child[1], evaluate_node(j, frame, child[0]));
        return FLOW_NEXT;
    case NODE_SCOPE:
        enter_scope(j, frame, node);
        return statement_run(j, frame, child[node->count - 1]);
    case NODE_WITH:
        for (size_t i = 0; i + 1 < node->count; i++)
            target_assign(j, frame, child[node->count - 1]->children[i],
                          evaluate_node(j, frame, child[i]));
        return statement_run(j, frame, child[node->count - 1]);
    case NODE_DEFAULT:
        if (!is_given(frame->slots[child[0]->place.slot]))
            target_assign(j, frame, child[0], evaluate_node(j, frame, child[1]));
        return FLOW_NEXT;
    case NODE_GENERATION:
        run_generation(j, frame, node);
        return FLOW_NEXT;
    default:
        return node->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}
// NOLINTEND(misc-no-recursion)
