// Checks names against the rules of Kubernetes and Google Cloud.
#pragma once

#include "base/util.h"

typedef enum {
    NAME_SERVICE, // an RFC 1035 label
    NAME_NAMESPACE,
    NAME_OBJECT, // an RFC 1123 subdomain
    NAME_LABEL_KEY,
    NAME_LABEL_VALUE,
    NAME_BUCKET,
    NAME_IMAGE,
    NAME_MOUNT_OPTION,
} NameKind;

enum { MAX_LABEL_LENGTH = 63 };

// Fails if the name is not valid for its kind. A NULL name, from an unset setting, is accepted.
// `key` is the setting that the error message names.
bool gke_check_name(NameKind kind, const char *key, const char *name, Error *error);
bool gke_check_names(NameKind kind, const char *key, const StringList *names, Error *error);
