// YAML as a JSON value, strictly: what a reader sees in the text is all that there is.
#pragma once

#include <jansson.h>

#include "base/error.h"

// A new reference to its one mapping, or NULL. Repeated keys, anchors, aliases and tags are
// refused. `name` is for messages.
json_t *yaml_mapping_parse(const char *text, const char *name, Error *error);
