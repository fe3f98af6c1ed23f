#include "base/yaml_text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <yaml.h>

#include "base/text.h"

static int add_scalar(yaml_document_t *document, const char *text, yaml_scalar_style_t style) {
    const int node = yaml_document_add_scalar(document, NULL, (const yaml_char_t *)text, -1, style);
    REQUIRE(node);
    return node;
}

// libyaml sees to the syntax, but not to what a reader would take for another type.
static bool may_be_bare(const char *text) {
    static const char *const WORDS[] = {"y",   "n",    "yes",   "no",  "on",
                                        "off", "true", "false", "null"};
    for (size_t i = 0; i < COUNT_OF(WORDS); i++) {
        if (strcasecmp(text, WORDS[i]) == 0)
            return false;
    }
    return ((*text | ' ') >= 'a' && (*text | ' ') <= 'z') || *text == '/';
}

static int add_string(yaml_document_t *document, const char *text) {
    // Readers differ on whether these end a line.
    const bool has_odd_breaks = strchr(text, '\r') || strstr(text, "\xC2\x85") ||
                                strstr(text, "\u2028") || strstr(text, "\u2029");
    const yaml_scalar_style_t style = has_odd_breaks       ? YAML_DOUBLE_QUOTED_SCALAR_STYLE
                                      : strchr(text, '\n') ? YAML_LITERAL_SCALAR_STYLE
                                      : may_be_bare(text)  ? YAML_PLAIN_SCALAR_STYLE
                                                           : YAML_DOUBLE_QUOTED_SCALAR_STYLE;
    return add_scalar(document, text, style);
}

char *yaml_spell_real(const char *number) {
    const size_t mantissa = strcspn(number, "e");
    return number[mantissa] && !strchr(number, '.')
               ? string_format("%.*s.0%s", (int)mantissa, number, number + mantissa)
               : string_copy(number);
}

static int add_bare(yaml_document_t *document, const json_t *value) {
    char *text = json_is_real(value) ? yaml_spell_real(format_real(json_real_value(value)).text)
                                     : json_dumps(value, JSON_ENCODE_ANY);
    REQUIRE(text);
    const int node = add_scalar(document, text, YAML_PLAIN_SCALAR_STYLE);
    free(text);
    return node;
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as our own documents
static int add_node(yaml_document_t *document, const json_t *value) {
    REQUIRE(value);
    json_t *item;
    if (json_is_object(value)) {
        const int node = yaml_document_add_mapping(document, NULL, YAML_BLOCK_MAPPING_STYLE);
        const char *key;
        json_object_foreach ((json_t *)value, key, item) {
            const int name = add_string(document, key);
            REQUIRE(
                yaml_document_append_mapping_pair(document, node, name, add_node(document, item)));
        }
        return node;
    }
    if (json_is_array(value)) {
        const int node = yaml_document_add_sequence(document, NULL,
                                                    json_is_number(json_array_get(value, 0))
                                                        ? YAML_FLOW_SEQUENCE_STYLE
                                                        : YAML_BLOCK_SEQUENCE_STYLE);
        size_t i;
        json_array_foreach (value, i, item)
            REQUIRE(yaml_document_append_sequence_item(document, node, add_node(document, item)));
        return node;
    }
    return json_is_string(value) ? add_string(document, json_string_value(value))
                                 : add_bare(document, value);
}

char *yaml_document_text(yaml_document_t *document) {
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    yaml_emitter_t emitter;
    REQUIRE(stream && yaml_emitter_initialize(&emitter));
    yaml_emitter_set_output_file(&emitter, stream);
    yaml_emitter_set_unicode(&emitter, 1);
    yaml_emitter_set_width(&emitter, -1);
    REQUIRE(yaml_emitter_dump(&emitter, document) && yaml_emitter_close(&emitter));
    yaml_emitter_delete(&emitter);
    fclose(stream);
    return text;
}

char *json_to_yaml(const json_t *value) {
    yaml_document_t document;
    REQUIRE(yaml_document_initialize(&document, NULL, NULL, NULL, 1, 1));
    add_node(&document, value);
    return yaml_document_text(&document);
}
