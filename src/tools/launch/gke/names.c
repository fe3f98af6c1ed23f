#include "tools/launch/gke/names.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"
#define LOWER "abcdefghijklmnopqrstuvwxyz"
#define ANY_CASE LOWER "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define PLAIN_ENDS ", with a letter or digit at each end"

typedef struct {
    size_t min_length, max_length;
    const char *characters, *description;
} NameRule;

static const NameRule RULES[] = {
    [NAME_SERVICE] = {1, MAX_LABEL_LENGTH, LOWER DIGITS "-",
                      "lower-case letters, digits and '-', with a letter first and no '-' last"},
    [NAME_NAMESPACE] = {1, MAX_LABEL_LENGTH, LOWER DIGITS "-",
                        "lower-case letters, digits and '-'" PLAIN_ENDS},
    [NAME_OBJECT] = {1, 253, LOWER DIGITS "-.",
                     "lower-case letters, digits, '-' and '.'" PLAIN_ENDS " and beside each '.'"},
    [NAME_LABEL_KEY] = {1, MAX_LABEL_LENGTH, ANY_CASE DIGITS "-_.",
                        "letters, digits, '-', '_' and '.'" PLAIN_ENDS
                        "; it may have a DNS prefix, such as example.com/"},
    [NAME_LABEL_VALUE] = {1, MAX_LABEL_LENGTH, ANY_CASE DIGITS "-_.",
                          "letters, digits, '-', '_' and '.'" PLAIN_ENDS},
    [NAME_BUCKET] = {3, 222, LOWER DIGITS "-_.",
                     "lower-case letters, digits, '-', '_' and '.'" PLAIN_ENDS
                     "; give only the bucket's name, and set the folder with `out`"},
    [NAME_IMAGE] = {1, 512, ANY_CASE DIGITS "-_./:@",
                    "letters, digits and any of -_./:@" PLAIN_ENDS},
    // The CSI driver splits its options at commas, so a comma would start another option.
    [NAME_MOUNT_OPTION] = {1, 512, ANY_CASE DIGITS "-_./:=",
                           "letters, digits and any of -_./:=" PLAIN_ENDS},
};

static bool follows_rule(NameKind kind, const char *name) {
    const NameRule *rule = &RULES[kind];
    const size_t length = strlen(name);
    if (length < rule->min_length || length > rule->max_length ||
        name[strspn(name, rule->characters)] || !isalnum((unsigned char)name[0]) ||
        !isalnum((unsigned char)name[length - 1]))
        return false;
    if (kind == NAME_OBJECT)
        return !strstr(name, "..") && !strstr(name, ".-") && !strstr(name, "-.");
    return kind != NAME_SERVICE || strchr(LOWER, *name);
}

static bool is_valid(NameKind kind, const char *name) {
    const char *slash = kind == NAME_LABEL_KEY ? strchr(name, '/') : NULL;
    if (!slash)
        return follows_rule(kind, name);
    char *domain = string_format("%.*s", (int)(slash - name), name);
    const bool ok = follows_rule(NAME_OBJECT, domain) && follows_rule(kind, slash + 1);
    free(domain);
    return ok;
}

bool gke_check_name(NameKind kind, const char *key, const char *name, Error *error) {
    const NameRule *rule = &RULES[kind];
    return !name || is_valid(kind, name) ||
           fail_input(error, "%s: '%.300s' must be %zu to %zu %s", key, name, rule->min_length,
                      rule->max_length, rule->description);
}

bool gke_check_names(NameKind kind, const char *key, const StringList *names, Error *error) {
    for (size_t i = 0; i < names->count; i++) {
        if (!gke_check_name(kind, key, names->items[i], error))
            return false;
    }
    return true;
}
