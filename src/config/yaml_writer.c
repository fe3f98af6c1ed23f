// Writes settings as YAML. libyaml quotes whatever needs it, so users' text stays text.
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

#include "base/yaml_text.h"
#include "config/setting.h"
#include "config/variables.h"

static int add_text(yaml_document_t *document, const char *text, size_t length,
                    yaml_scalar_style_t style) {
    const int node =
        yaml_document_add_scalar(document, NULL, (const yaml_char_t *)text, (int)length, style);
    REQUIRE(node);
    return node;
}

static int add_item(yaml_document_t *document, const Setting *s, const char *text) {
    const bool is_users = s->kind == SETTING_TEXT || s->kind == SETTING_TEXTS ||
                          s->kind == SETTING_PATH || s->kind == SETTING_PATHS;
    const bool is_real = s->kind == SETTING_REAL || s->kind == SETTING_REALS;
    char *spelt = is_real ? yaml_spell_real(text) : string_copy(text);
    const int node = add_text(document, spelt, strlen(spelt),
                              is_users ? YAML_DOUBLE_QUOTED_SCALAR_STYLE : YAML_PLAIN_SCALAR_STYLE);
    free(spelt);
    return node;
}

static int add_value(yaml_document_t *document, const Setting *s, const void *record) {
    StringList values;
    int node;
    if (setting_values(s, record, &values)) {
        node = yaml_document_add_sequence(document, NULL,
                                          s->kind == SETTING_TEXTS ? YAML_BLOCK_SEQUENCE_STYLE
                                                                   : YAML_FLOW_SEQUENCE_STYLE);
        for (size_t i = 0; i < values.count; i++)
            REQUIRE(yaml_document_append_sequence_item(document, node,
                                                       add_item(document, s, values.items[i])));
    } else {
        node = values.count ? add_item(document, s, values.items[0])
                            : add_text(document, "null", 4, YAML_PLAIN_SCALAR_STYLE);
    }
    string_list_free(&values);
    return node;
}

static void add_pair(yaml_document_t *document, int mapping, const char *key, size_t length,
                     int value) {
    REQUIRE(yaml_document_append_mapping_pair(
        document, mapping, add_text(document, key, length, YAML_PLAIN_SCALAR_STYLE), value));
}

// The mapping called `name` inside `parent`, made if it is new.
static int section(yaml_document_t *document, int parent, const char *name, size_t length) {
    const yaml_node_t *mapping = yaml_document_get_node(document, parent);
    for (const yaml_node_pair_t *pair = mapping->data.mapping.pairs.start;
         pair < mapping->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = yaml_document_get_node(document, pair->key);
        if (key->data.scalar.length == length && memcmp(key->data.scalar.value, name, length) == 0)
            return pair->value;
    }
    const int child = yaml_document_add_mapping(document, NULL, YAML_BLOCK_MAPPING_STYLE);
    add_pair(document, parent, name, length, child);
    return child;
}

static void add_variables(yaml_document_t *document, int parent, const Setting *s,
                          const void *record) {
    StringList variables;
    setting_values(s, record, &variables);
    for (size_t i = 0; i < variables.count; i++) {
        if (variable_is_private(variables.items[i]))
            continue;
        const char *name = variables.items[i], *value = strchr(name, '=') + 1;
        add_pair(document, section(document, parent, s->key, strlen(s->key)), name,
                 (size_t)(value - 1 - name),
                 add_text(document, value, strlen(value), YAML_DOUBLE_QUOTED_SCALAR_STYLE));
    }
    string_list_free(&variables);
}

char *settings_to_yaml(const Setting *table, const void *record,
                       bool (*includes)(const void *record, const Setting *setting)) {
    yaml_document_t document;
    REQUIRE(yaml_document_initialize(&document, NULL, NULL, NULL, 1, 1));
    const int root = yaml_document_add_mapping(&document, NULL, YAML_BLOCK_MAPPING_STYLE);
    for (const Setting *s = table; s->key; s++) {
        if (!includes(record, s))
            continue;
        if (s->kind == SETTING_VARIABLES) {
            add_variables(&document, root, s, record);
            continue;
        }
        int mapping = root;
        const char *key = s->key;
        for (const char *dot; (dot = strchr(key, '.')); key = dot + 1)
            mapping = section(&document, mapping, key, (size_t)(dot - key));
        add_pair(&document, mapping, key, strlen(key), add_value(&document, s, record));
    }
    return yaml_document_text(&document);
}
