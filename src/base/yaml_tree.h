// Reads and writes YAML as a tree of nodes, which keep their line numbers.
#pragma once

#include <jansson.h>

#include "base/util.h"

typedef enum { YAML_KIND_SCALAR, YAML_KIND_LIST, YAML_KIND_MAPPING } YamlKind;

// How a node is written. A scalar is unquoted (YAML_PLAIN), quoted, or a literal block that starts
// with |. A list is written on one line as [a, b] if its style is YAML_FLOW, and otherwise with one
// element per line.
typedef enum { YAML_PLAIN, YAML_QUOTED, YAML_LITERAL, YAML_FLOW } YamlStyle;

typedef struct YamlNode {
    YamlKind kind;
    YamlStyle style;
    char *text;           // NULL unless the node is a scalar
    size_t line;          // the 1-based line number in the parsed text
    struct YamlNode *key; // this node's key if its parent is a mapping; otherwise NULL
    struct YamlNode **items;
    size_t count;
} YamlNode;

// YAML_STRICT refuses anchors, aliases, tags and empty documents, so every value is written out
// where it is used. YAML_NO_LINES leaves line numbers out of messages.
enum { YAML_STRICT = 1, YAML_NO_LINES = 2 };

// Parses a text that holds one mapping. Returns NULL on failure. `name` is for error messages.
YamlNode *yaml_parse(const char *text, const char *name, unsigned flags, Error *error);
bool yaml_is_null(const YamlNode *node);
void yaml_free(YamlNode *node);

// Parses YAML with YAML_STRICT, and returns it as a new JSON object. Repeated keys are refused too.
// Returns NULL on failure.
json_t *yaml_mapping_parse(const char *text, const char *name, Error *error);

// Creates a node. `text` is copied, and must be NULL unless the node is a scalar.
YamlNode *yaml_new(YamlKind kind, YamlStyle style, const char *text);

// Creates a scalar from the text of a floating-point number. It turns 1e-05 into 1.0e-05, because
// YAML 1.1 parsers read 1e-05 as a string.
YamlNode *yaml_new_real(const char *number);

// Appends `child` to a mapping under `key`, or to a list if `key` is NULL. Returns the child.
YamlNode *yaml_append(YamlNode *parent, const char *key, YamlNode *child);

// Serializes the tree as YAML, and frees the tree. The caller frees the returned text.
char *yaml_serialize_and_free(YamlNode *root);

// Returns `value` as YAML, keeping the key order. Every string reads back as that string, in YAML
// 1.1 and 1.2. The caller frees the text.
char *json_to_yaml(const json_t *value);
