// Jinja's scoping rules. The template, each iteration of a loop, each macro and each block have a
// scope, but `if` does not. An assignment never changes a variable of an outer scope.
// NOLINTBEGIN(misc-no-recursion): jinja_enter() bounds the nesting
#include "io/jinja/syntax.h"

enum { LEVELS_PER_NODE = 4, ONLY_READ = -1 };

typedef struct {
    Value name;
    int slot; // ONLY_READ if the scope reads the name but never assigns it
} Symbol;

typedef struct Scope {
    struct Scope *outer;
    Node *node, *macro; // `macro` owns the frame that holds the scope's slots
    Symbol *symbols;
    size_t count;
} Scope;

typedef struct {
    Jinja *j;
    JinjaTemplate *template;
} Resolver;

static Symbol *symbol_in(Jinja *j, const Scope *scope, Value name) {
    jinja_spend(j, scope->count);
    for (size_t i = 0; i < scope->count; i++)
        if (strings_equal(scope->symbols[i].name, name))
            return &scope->symbols[i];
    return NULL;
}

static Symbol *mention(Jinja *j, Scope *scope, Value name) {
    Symbol *symbol = symbol_in(j, scope, name);
    if (symbol)
        return symbol;
    scope->symbols = jinja_grow(j, scope->symbols, scope->count, sizeof *scope->symbols);
    scope->symbols[scope->count] = (Symbol){name, ONLY_READ};
    return &scope->symbols[scope->count++];
}

static bool is_mentioned(Jinja *j, const Scope *scope, Value name) {
    return scope && (symbol_in(j, scope, name) || is_mentioned(j, scope->outer, name));
}

// Finds a name in `scope` or further out, as seen from the frame of `macro`.
static Place place_of(const Resolver *r, const Scope *scope, const Node *macro, Value name) {
    for (int hops = 0; scope; scope = scope->outer) {
        hops += scope->macro != macro;
        macro = scope->macro;
        const Symbol *symbol = symbol_in(r->j, scope, name);
        if (symbol && symbol->slot != ONLY_READ)
            return (Place){hops, symbol->slot};
    }
    if (string_is(name, "varargs") || string_is(name, "kwargs") || string_is(name, "caller") ||
        string_is(name, "self"))
        jinja_fail(r->j, "the variable '%.*s' is not supported", SHOWN(name));
    JinjaTemplate *t = r->template;
    size_t index = 0;
    jinja_spend(r->j, t->name_count);
    while (index < t->name_count && !strings_equal(t->names[index].name, name))
        index++;
    if (index == t->name_count) {
        t->names = jinja_grow(r->j, t->names, t->name_count, sizeof *t->names);
        t->names[t->name_count++] = (FreeName){name, builtin_named(JINJA_GLOBALS, name)};
    }
    return (Place){HOPS_CALLER, (int)index};
}

typedef enum { AS_PARAMETER, ALWAYS, IN_A_BRANCH } Assignment;

// Gives a slot to each variable that `target` assigns. When the scope is entered, the slot gets the
// value of the outer variable of that name. As in Jinja, it starts undefined instead if no
// enclosing scope mentions the name, and this scope first mentions it in an assignment outside any
// `if`.
static void declare(const Resolver *r, Scope *scope, const Node *target, Assignment how) {
    if (target->kind == NODE_ATTRIBUTE)
        mention(r->j, scope, target->children[0]->value);
    for (size_t i = 0; target->kind == NODE_TUPLE && i < target->count; i++)
        declare(r, scope, target->children[i], how);
    if (target->kind != NODE_NAME)
        return;
    const bool is_fresh = how == ALWAYS && !is_mentioned(r->j, scope, target->value);
    Symbol *symbol = mention(r->j, scope, target->value);
    if (symbol->slot != ONLY_READ)
        return;
    symbol->slot = scope->macro->slots++;
    if (how == AS_PARAMETER)
        return;
    Node *node = scope->node;
    node->copies = jinja_grow(r->j, node->copies, node->copy_count, sizeof *node->copies);
    node->copies[node->copy_count++] = (SlotCopy){
        symbol->slot,
        is_fresh ? (Place){HOPS_NOWHERE} : place_of(r, scope->outer, scope->macro, target->value),
        target->value};
}

// Lists the names that a scope reads and assigns itself, leaving out the scopes inside it.
static void collect(const Resolver *r, Scope *scope, const Node *node, Assignment how) {
    r->j->line = node->line;
    jinja_enter(r->j, LEVELS_PER_NODE);
    if (node->kind == NODE_NAME) {
        mention(r->j, scope, node->value);
    } else if (node->kind == NODE_SET) {
        collect(r, scope, node->children[0], how);
        declare(r, scope, node->children[1], how);
    } else if (node->kind != NODE_SCOPE) {
        for (size_t i = 0; i < node->count; i++)
            collect(r, scope, node->children[i], node->kind == NODE_IF ? IN_A_BRANCH : how);
    }
    jinja_leave(r->j, LEVELS_PER_NODE);
}

// Resolves the names under `node`, and returns the depth of its subtree. As in Jinja, an unknown
// filter or test is a compile error, except inside an `if`, where it fails only if it runs.
static int resolve(const Resolver *r, Scope *scope, Node *macro, Node *node, bool is_conditional) {
    Scope inner = {scope, node, macro};
    r->j->line = node->line;
    jinja_enter(r->j, LEVELS_PER_NODE);
    if (node->kind == NODE_NAME)
        node->place = place_of(r, scope, macro, node->value);
    if ((node->kind == NODE_FILTER || node->kind == NODE_TEST) && !node->builtin && !is_conditional)
        jinja_fail(r->j, "the %s '%.*s' is not supported",
                   node->kind == NODE_TEST ? "test" : "filter", SHOWN(node->value));
    if (node->kind == NODE_SCOPE) {
        for (size_t i = 0; i + 1 < node->count; i++)
            declare(r, &inner, node->children[i], AS_PARAMETER);
        collect(r, &inner, node->children[node->count - 1], ALWAYS);
        scope = &inner;
    }
    is_conditional |= node->kind == NODE_IF || node->kind == NODE_CONDITIONAL;
    int height = 0;
    for (size_t i = 0; i < node->count; i++) {
        const int own = resolve(r, scope, node->kind == NODE_MACRO ? node : macro,
                                node->children[i], is_conditional);
        height = own > height ? own : height;
    }
    if (node->kind == NODE_MACRO)
        node->height = height;
    jinja_leave(r->j, LEVELS_PER_NODE);
    return node->kind == NODE_MACRO ? 1 : height + 1;
}

void resolve_names(Jinja *j, JinjaTemplate *template) {
    resolve(&(Resolver){j, template}, NULL, template->root, template->root, false);
}
// NOLINTEND(misc-no-recursion)
