// Compiles and renders a template.
#include <stdlib.h>

#include "base/text.h"
#include "io/jinja/evaluate.h"

enum { MAX_TEMPLATE_BYTES = 1 << 20 };

static void compile(Jinja *j, void *context) {
    JinjaTemplate *template = context;
    template->root = parse_template(j, template->text);
    resolve_names(j, template);
}

JinjaTemplate *jinja_compile(const char *text, Error *error) {
    JinjaTemplate *template = allocate(1, sizeof *template);
    *template = (JinjaTemplate){jinja_create(), text};
    template->memory->at.input = strlen(text);
    if ((strlen(text) <= MAX_TEMPLATE_BYTES || fail_input(error, "it is longer than 1 MiB")) &&
        (text_is_utf8(text) || fail_input(error, "it is not UTF-8 text")) &&
        jinja_try(template->memory, compile, template, error))
        return template;
    jinja_template_free(template);
    return NULL;
}

void jinja_template_free(JinjaTemplate *template) {
    if (template)
        jinja_free(template->memory);
    free(template);
}

bool jinja_reads(const JinjaTemplate *template, const char *name) {
    for (size_t i = 0; i < template->name_count; i++)
        if (string_is(template->names[i].name, name))
            return true;
    return false;
}

typedef struct {
    const JinjaTemplate *template;
    Value variables;
} RenderRequest;

static void render(Jinja *j, void *context) {
    const RenderRequest *request = context;
    const JinjaTemplate *template = request->template;
    Value *variables = jinja_allocate(j, template->name_count * sizeof *variables);
    for (size_t i = 0; i < template->name_count; i++) {
        const FreeName *wanted = &template->names[i];
        const Value *given = dict_find(j, request->variables, wanted->name);
        variables[i] = given            ? *given
                       : wanted->global ? function_value(j, wanted->global, NONE)
                                        : value_undefined(wanted->name);
    }
    j->variables = variables;
    j->output = (StringBuilder){0};
    j->captures = 0;
    j->generations = NULL;
    j->generation_count = 0;
    str_reserve(j, &j->output, (size_t)min_i64((int64_t)j->at.input + 1024, JINJA_MAX_SIZE));
    macro_run(j, &(Macro){template->root}, (Arguments){0});
}

bool jinja_render(Jinja *j, const JinjaTemplate *template, JinjaValue variables,
                  JinjaOutput *output, Error *error) {
    if (!jinja_try(j, render, &(RenderRequest){template, variables}, error))
        return false;
    *output =
        (JinjaOutput){j->output.bytes, (const JinjaOrigin *)j->output.bytes + j->output.capacity,
                      j->output.size, j->generations, j->generation_count};
    return true;
}
