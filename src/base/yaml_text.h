// JSON values as YAML, for files that people read too.
#pragma once

#include <jansson.h>

// One document, with keys in their order. A string reads back as that string, in YAML 1.1 and 1.2.
// The caller frees it.
char *json_to_yaml(const json_t *value);

// libyaml's document, which this frees, as text that the caller frees.
struct yaml_document_s;
char *yaml_document_text(struct yaml_document_s *document);

// YAML 1.1 readers take 1e-05 for a string, but 1.0e-05 for a number. The caller frees it.
char *yaml_spell_real(const char *number);
