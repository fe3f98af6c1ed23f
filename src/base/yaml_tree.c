#include "base/yaml_tree.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <yaml.h>

#include "base/text.h"

// NOLINTBEGIN(misc-no-recursion): parsed trees are at most MAX_NESTING deep; Moxie builds the rest
enum { MAX_NESTING = 16, MAX_ANCHORS = 256, MAX_ALIASED_BYTES = 1 << 20 };

YamlNode *yaml_new(YamlKind kind, YamlStyle style, const char *text) {
    YamlNode *node = allocate(1, sizeof *node);
    *node = (YamlNode){kind, style, text ? string_copy(text) : NULL};
    return node;
}

// Creates a scalar for a string. libyaml adds quotes only where YAML's syntax needs them, so a
// string such as "yes" or "1.5" would be read back as a boolean or a number. To prevent that, this
// quotes every string that is such a keyword or does not start with a letter or a slash.
static YamlNode *new_string(const char *text) {
    static const char *const WORDS[] = {"y",   "n",    "yes",   "no",   "on",
                                        "off", "true", "false", "null", NULL};
    // Setting the bit 0x20, which is ' ', converts an ASCII letter to lower case.
    const bool is_letter = (*text | ' ') >= 'a' && (*text | ' ') <= 'z',
               is_plain = (is_letter || *text == '/') && !text_is_among_any_case(text, WORDS);
    // YAML readers differ on whether these characters end a line.
    const bool has_odd_breaks = strchr(text, '\r') || strstr(text, "\xC2\x85") ||
                                strstr(text, "\u2028") || strstr(text, "\u2029");
    const YamlStyle style = has_odd_breaks       ? YAML_QUOTED
                            : strchr(text, '\n') ? YAML_LITERAL
                            : is_plain           ? YAML_PLAIN
                                                 : YAML_QUOTED;
    return yaml_new(YAML_KIND_SCALAR, style, text);
}

YamlNode *yaml_new_real(const char *number) {
    const size_t mantissa = strcspn(number, "e");
    const char *point = number[mantissa] && !strchr(number, '.') ? ".0" : "";
    YamlNode *node = yaml_new(YAML_KIND_SCALAR, YAML_PLAIN, NULL);
    node->text = string_format("%.*s%s%s", (int)mantissa, number, point, number + mantissa);
    return node;
}

YamlNode *yaml_append(YamlNode *parent, const char *key, YamlNode *child) {
    if (key)
        child->key = new_string(key);
    parent->items = grow(parent->items, parent->count, sizeof(YamlNode *));
    return parent->items[parent->count++] = child;
}

void yaml_free(YamlNode *node) {
    if (!node)
        return;
    for (size_t i = 0; i < node->count; i++)
        yaml_free(node->items[i]);
    yaml_free(node->key);
    free(node->items);
    free(node->text);
    free(node);
}

bool yaml_is_null(const YamlNode *node) {
    return node->text && node->style == YAML_PLAIN &&
           (!*node->text || strcmp(node->text, "~") == 0 || strcasecmp(node->text, "null") == 0);
}

typedef struct {
    yaml_parser_t parser;
    yaml_event_t event;
    YamlNode *anchors; // a mapping from each anchor's name to its scalar
    size_t aliased_bytes;
    const char *name;
    unsigned flags;
    Error *error;
} YamlReader;

static bool refuse_at(const YamlReader *r, yaml_mark_t mark, const char *problem,
                      const char *detail) {
    return r->flags & YAML_NO_LINES
               ? fail_input(r->error, "%s: %s%s", r->name, problem, detail)
               : fail_input(r->error, "%s:%zu: %s%s", r->name, mark.line + 1, problem, detail);
}

static bool refuse(const YamlReader *r, const char *problem) {
    return refuse_at(r, r->event.start_mark, problem, "");
}

static bool advance(YamlReader *r) {
    yaml_event_delete(&r->event);
    const yaml_parser_t *parser = &r->parser;
    if (yaml_parser_parse(&r->parser, &r->event))
        return true;
    if (parser->error == YAML_MEMORY_ERROR)
        memory_ran_out();
    if (parser->error == YAML_READER_ERROR)
        return fail_input(r->error, "%s is not UTF-8 or UTF-16 text: %s", r->name, parser->problem);
    const bool tab =
        parser->buffer.pointer < parser->buffer.last && *parser->buffer.pointer == '\t';
    return refuse_at(r, parser->problem_mark,
                     "invalid YAML: ", tab ? "indent with spaces, not tabs" : parser->problem);
}

static bool has_anchor_or_tag(const yaml_event_t *e) {
    switch (e->type) {
    case YAML_SCALAR_EVENT:
        return e->data.scalar.anchor || e->data.scalar.tag;
    case YAML_SEQUENCE_START_EVENT:
        return e->data.sequence_start.anchor || e->data.sequence_start.tag;
    case YAML_MAPPING_START_EVENT:
        return e->data.mapping_start.anchor || e->data.mapping_start.tag;
    default:
        return true; // an alias
    }
}

static bool read_alias(YamlReader *r, YamlNode *node) {
    for (size_t i = r->anchors->count; i-- > 0;) {
        const YamlNode *anchored = r->anchors->items[i];
        if (strcmp(anchored->key->text, (const char *)r->event.data.alias.anchor) != 0)
            continue;
        node->style = anchored->style;
        node->text = string_copy(anchored->text);
        return (r->aliased_bytes += strlen(node->text) + 1) <= MAX_ALIASED_BYTES ||
               refuse(r, "the aliases expand to over 1 MiB");
    }
    return refuse(r, "an alias must refer to a single value anchored above it");
}

static bool read_scalar(YamlReader *r, YamlNode *node) {
    const char *anchor = (const char *)r->event.data.scalar.anchor;
    node->style = r->event.data.scalar.style == YAML_PLAIN_SCALAR_STYLE ? YAML_PLAIN : YAML_QUOTED;
    node->text = string_copy((const char *)r->event.data.scalar.value);
    if (strlen(node->text) != r->event.data.scalar.length)
        return refuse(r, "this is not text: it has a zero byte");
    if (anchor)
        yaml_append(r->anchors, anchor, yaml_new(YAML_KIND_SCALAR, node->style, node->text));
    return r->anchors->count <= MAX_ANCHORS || refuse(r, "there are too many anchors");
}

// Fills in `node`, which starts as zeros, from the current event and the events inside it.
static bool read_node(YamlReader *r, YamlNode *node, int depth) {
    const yaml_event_type_t type = r->event.type;
    node->line = r->event.start_mark.line + 1;
    if (r->flags & YAML_STRICT && has_anchor_or_tag(&r->event))
        return refuse(r, "this file may have no anchors, aliases or tags");
    if (type == YAML_ALIAS_EVENT || type == YAML_SCALAR_EVENT)
        return type == YAML_ALIAS_EVENT ? read_alias(r, node) : read_scalar(r, node);
    if (depth > MAX_NESTING)
        return refuse(r, "this is nested too deeply");
    node->kind = type == YAML_SEQUENCE_START_EVENT ? YAML_KIND_LIST : YAML_KIND_MAPPING;
    while (advance(r)) {
        if (r->event.type == YAML_SEQUENCE_END_EVENT || r->event.type == YAML_MAPPING_END_EVENT)
            return true;
        YamlNode *item = yaml_append(node, NULL, allocate(1, sizeof *item));
        if (node->kind == YAML_KIND_MAPPING) {
            if (r->event.type != YAML_SCALAR_EVENT)
                return refuse(r, "a key must be plain text");
            item->key = allocate(1, sizeof *item);
            if (!read_node(r, item->key, depth) || !advance(r))
                return false;
        }
        if (!read_node(r, item, depth + 1))
            return false;
    }
    return false;
}

// Reads the whole input, which must hold exactly one mapping, into `root`.
static bool read_stream(YamlReader *r, YamlNode *root) {
    while (advance(r)) {
        const yaml_event_type_t type = r->event.type;
        const bool found = root->kind == YAML_KIND_MAPPING;
        if (type == YAML_STREAM_END_EVENT)
            return found || fail_input(r->error, "%s holds no settings", r->name);
        if (type == YAML_STREAM_START_EVENT || type == YAML_DOCUMENT_START_EVENT ||
            type == YAML_DOCUMENT_END_EVENT)
            continue;
        const bool is_empty = type == YAML_SCALAR_EVENT &&
                              r->event.data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
                              yaml_is_null(&(YamlNode){.text = (char *)r->event.data.scalar.value});
        if (is_empty && !(r->flags & YAML_STRICT))
            continue;
        if (found)
            return refuse(r, "there is a second YAML document; a file may hold only one");
        if (type != YAML_MAPPING_START_EVENT)
            return refuse(r, "expected lines of `key: value`, with a space after the colon");
        if (!read_node(r, root, 0))
            return false;
    }
    return false;
}

YamlNode *yaml_parse(const char *text, const char *name, unsigned flags, Error *error) {
    YamlReader r = {.anchors = yaml_new(YAML_KIND_MAPPING, YAML_PLAIN, NULL),
                    .name = name,
                    .flags = flags,
                    .error = error};
    REQUIRE(yaml_parser_initialize(&r.parser));
    yaml_parser_set_input_string(&r.parser, (const unsigned char *)text, strlen(text));
    YamlNode *root = allocate(1, sizeof *root);
    if (!read_stream(&r, root)) {
        yaml_free(root);
        root = NULL;
    }
    yaml_event_delete(&r.event);
    yaml_parser_delete(&r.parser);
    yaml_free(r.anchors);
    return root;
}

static json_t *scalar_to_json(const YamlNode *node) {
    if (node->style != YAML_PLAIN)
        return json_string(node->text);
    if (yaml_is_null(node))
        return json_null();
    if (strcasecmp(node->text, "true") == 0 || strcasecmp(node->text, "false") == 0)
        return json_boolean(strcasecmp(node->text, "true") == 0);
    json_t *number = json_loads(node->text, JSON_DECODE_ANY, NULL);
    return number ? number : json_string(node->text);
}

static bool check_key(const YamlNode *key, const json_t *object, const char *name, Error *error) {
    json_t *value = scalar_to_json(key);
    const bool is_text = json_is_string(value);
    json_decref(value);
    if (!is_text)
        return fail_input(error, "%s:%zu: a key must be text", name, key->line);
    return !json_object_get(object, key->text) ||
           fail_input(error, "%s:%zu: this key is repeated: %s", name, key->line, key->text);
}

static json_t *node_to_json(const YamlNode *node, const char *name, Error *error) {
    if (node->kind == YAML_KIND_SCALAR)
        return allocated(scalar_to_json(node)); // libyaml has checked the UTF-8
    json_t *json = node->kind == YAML_KIND_LIST ? json_array() : json_object();
    for (size_t i = 0; i < node->count; i++) {
        const YamlNode *item = node->items[i], *key = item->key;
        json_t *value =
            !key || check_key(key, json, name, error) ? node_to_json(item, name, error) : NULL;
        if (!value) {
            json_decref(json);
            return NULL;
        }
        if (key)
            json_object_set_new(json, key->text, value);
        else
            json_array_append_new(json, value);
    }
    return json;
}

json_t *yaml_mapping_parse(const char *text, const char *name, Error *error) {
    YamlNode *root = yaml_parse(text, name, YAML_STRICT, error);
    json_t *json = root ? node_to_json(root, name, error) : NULL;
    yaml_free(root);
    return json;
}

static int add_to_document(yaml_document_t *document, const YamlNode *node) {
    static const yaml_scalar_style_t STYLES[] = {[YAML_PLAIN] = YAML_PLAIN_SCALAR_STYLE,
                                                 [YAML_QUOTED] = YAML_DOUBLE_QUOTED_SCALAR_STYLE,
                                                 [YAML_LITERAL] = YAML_LITERAL_SCALAR_STYLE};
    const yaml_sequence_style_t list_style =
        node->style == YAML_FLOW ? YAML_FLOW_SEQUENCE_STYLE : YAML_BLOCK_SEQUENCE_STYLE;
    const int id = node->kind == YAML_KIND_SCALAR
                       ? yaml_document_add_scalar(document, NULL, (const yaml_char_t *)node->text,
                                                  -1, STYLES[node->style])
                   : node->kind == YAML_KIND_LIST
                       ? yaml_document_add_sequence(document, NULL, list_style)
                       : yaml_document_add_mapping(document, NULL, YAML_BLOCK_MAPPING_STYLE);
    REQUIRE(id);
    for (size_t i = 0; i < node->count; i++) {
        const YamlNode *key = node->items[i]->key;
        const int item = add_to_document(document, node->items[i]);
        REQUIRE(key ? yaml_document_append_mapping_pair(document, id,
                                                        add_to_document(document, key), item)
                    : yaml_document_append_sequence_item(document, id, item));
    }
    return id;
}

char *yaml_serialize_and_free(YamlNode *root) {
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    yaml_emitter_t emitter;
    yaml_document_t document;
    REQUIRE(stream && yaml_emitter_initialize(&emitter) &&
            yaml_document_initialize(&document, NULL, NULL, NULL, 1, 1));
    add_to_document(&document, root);
    yaml_free(root);
    yaml_emitter_set_output_file(&emitter, stream);
    yaml_emitter_set_unicode(&emitter, 1);
    yaml_emitter_set_width(&emitter, -1);
    REQUIRE(yaml_emitter_dump(&emitter, &document) && yaml_emitter_close(&emitter));
    yaml_emitter_delete(&emitter);
    fclose(stream);
    return text;
}

static YamlNode *node_from_json(const json_t *value) {
    REQUIRE(value);
    if (json_is_string(value))
        return new_string(json_string_value(value));
    if (json_is_real(value))
        return yaml_new_real(format_real(json_real_value(value)).text);
    YamlNode *node = yaml_new(YAML_KIND_SCALAR, YAML_PLAIN, NULL);
    json_t *item;
    if (json_is_object(value)) {
        node->kind = YAML_KIND_MAPPING;
        const char *key;
        json_object_foreach ((json_t *)value, key, item)
            yaml_append(node, key, node_from_json(item));
    } else if (json_is_array(value)) {
        node->kind = YAML_KIND_LIST;
        node->style = json_is_number(json_array_get(value, 0)) ? YAML_FLOW : YAML_PLAIN;
        size_t i;
        json_array_foreach (value, i, item)
            yaml_append(node, NULL, node_from_json(item));
    } else {
        node->text = allocated(json_dumps(value, JSON_ENCODE_ANY));
    }
    return node;
}

char *json_to_yaml(const json_t *value) {
    return yaml_serialize_and_free(node_from_json(value));
}
// NOLINTEND(misc-no-recursion)
