#include "tools/verify/yaml_value.h"

#include <string.h>
#include <strings.h>
#include <yaml.h>

enum { MAX_NESTING = 16 };

typedef struct {
    yaml_parser_t parser;
    yaml_event_t event;
    const char *name;
    Error *error;
} Reader;

static json_t *refuse(const Reader *r, const char *problem, const char *subject) {
    error_set(r->error, ERROR_INPUT, "%s:%zu: %s%s", r->name, r->event.start_mark.line + 1, problem,
              subject);
    return NULL;
}

static bool advance(Reader *r) {
    yaml_event_delete(&r->event);
    if (yaml_parser_parse(&r->parser, &r->event))
        return true;
    if (r->parser.error == YAML_MEMORY_ERROR)
        memory_ran_out();
    return fail_input(r->error, "%s:%zu: invalid YAML: %s", r->name,
                      r->parser.problem_mark.line + 1, r->parser.problem);
}

static bool is_marked(const yaml_event_t *e) {
    switch (e->type) {
    case YAML_SCALAR_EVENT:
        return e->data.scalar.anchor || e->data.scalar.tag;
    case YAML_SEQUENCE_START_EVENT:
        return e->data.sequence_start.anchor || e->data.sequence_start.tag;
    case YAML_MAPPING_START_EVENT:
        return e->data.mapping_start.anchor || e->data.mapping_start.tag;
    default:
        return true;
    }
}

static json_t *read_scalar(const Reader *r) {
    const char *text = (const char *)r->event.data.scalar.value;
    json_t *value = NULL;
    if (r->event.data.scalar.style == YAML_PLAIN_SCALAR_STYLE) {
        if (!*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0)
            return json_null();
        if (strcasecmp(text, "true") == 0 || strcasecmp(text, "false") == 0)
            return json_boolean(strcasecmp(text, "true") == 0);
        value = json_loads(text, JSON_DECODE_ANY, NULL); // a number, if anything
    }
    if (!value && strlen(text) == r->event.data.scalar.length)
        value = json_string(text);
    return value ? value : refuse(r, "this is not text", "");
}

static json_t *read_node(Reader *r, int depth);

// NOLINTNEXTLINE(misc-no-recursion): bounded by MAX_NESTING
static bool read_pair(Reader *r, json_t *mapping, int depth) {
    json_t *name = read_node(r, depth), *value = NULL;
    const char *key = json_string_value(name);
    if (name && !key)
        refuse(r, "a key must be text", "");
    else if (key && json_object_get(mapping, key))
        refuse(r, "this key is repeated: ", key);
    else if (key && advance(r))
        value = read_node(r, depth);
    if (value)
        json_object_set_new(mapping, key, value);
    json_decref(name);
    return value;
}

// NOLINTNEXTLINE(misc-no-recursion)
static json_t *read_node(Reader *r, int depth) {
    if (is_marked(&r->event))
        return refuse(r, "a card has no anchors, aliases or tags", "");
    if (r->event.type == YAML_SCALAR_EVENT)
        return read_scalar(r);
    if (depth > MAX_NESTING)
        return refuse(r, "this is nested too deeply", "");
    const bool is_list = r->event.type == YAML_SEQUENCE_START_EVENT;
    json_t *node = is_list ? json_array() : json_object();
    while (advance(r)) {
        if (r->event.type == (is_list ? YAML_SEQUENCE_END_EVENT : YAML_MAPPING_END_EVENT))
            return node;
        if (is_list ? json_array_append_new(node, read_node(r, depth + 1)) != 0
                    : !read_pair(r, node, depth + 1))
            break;
    }
    json_decref(node);
    return NULL;
}

static bool advance_by(Reader *r, int events) {
    while (events > 0 && advance(r))
        events--;
    return events == 0;
}

json_t *yaml_mapping_parse(const char *text, const char *name, Error *error) {
    Reader r = {.name = name, .error = error};
    REQUIRE(yaml_parser_initialize(&r.parser));
    yaml_parser_set_input_string(&r.parser, (const unsigned char *)text, strlen(text));
    json_t *root = NULL;
    if (advance_by(&r, 3)) // past the starts of the stream and the document
        root = r.event.type == YAML_MAPPING_START_EVENT
                   ? read_node(&r, 0)
                   : refuse(&r, "expected lines of `key: value`", "");
    if (root && !(advance_by(&r, 2) && (r.event.type == YAML_STREAM_END_EVENT ||
                                        refuse(&r, "there is a second YAML document", "")))) {
        json_decref(root);
        root = NULL;
    }
    yaml_event_delete(&r.event);
    yaml_parser_delete(&r.parser);
    return root;
}
