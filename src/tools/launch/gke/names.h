// The rules that Kubernetes and Google Cloud have for names.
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

// NULL is no name, and passes. `key` is the setting's, for the message.
bool gke_check_name(NameKind kind, const char *key, const char *name, Error *error);
bool gke_check_names(NameKind kind, const char *key, const StringList *names, Error *error);
