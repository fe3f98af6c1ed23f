#include "config/variables.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"

#define LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
#define DIGITS "0123456789"

// By its last word, so that TOKENS_PER_CHUNK and HF_TOKEN_PATH are not taken for secrets.
bool is_secret_name(const char *name) {
    static const char *const ENDS[] = {"TOKEN",      "SECRET", "PASSWORD", "PASSWD",
                                       "PASSPHRASE", "KEY",    "APIKEY",   "JWT"};
    const char *word = strrchr(name, '_') ? strrchr(name, '_') + 1 : name;
    for (size_t i = 0; i < COUNT_OF(ENDS); i++) {
        if (strcasecmp(word, ENDS[i]) == 0)
            return true;
    }
    return false;
}

// Over HTTP a lone user's name is a token too.
bool is_secret_value(const char *value) {
    for (const char *start = value; (start = strstr(start, "hf_")); start++) {
        if (strspn(start + 3, LETTERS DIGITS) >= 30)
            return true;
    }
    const char *authority = strstr(value, "://");
    if (!authority)
        return false;
    authority += 3;
    const char *at = memrchr(authority, '@', strcspn(authority, "/"));
    return at && (strcasestr(value, "http") || memchr(authority, ':', (size_t)(at - authority)));
}

static bool is_a_ranks_own(const char *name) {
    static const char *const NAMES[] = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR",
                                        "MASTER_PORT"};
    for (size_t i = 0; i < COUNT_OF(NAMES); i++) {
        if (strcmp(name, NAMES[i]) == 0)
            return true;
    }
    return false;
}

static bool check_variable(const Entry *entry, const char *name, Error *error) {
    const char *value = entry_scalar(entry);
    if (!*name || strchr(DIGITS, *name) || name[strspn(name, LETTERS DIGITS "_")])
        return fail_input(error, "a variable's name has only letters, digits and _, and starts "
                                 "with no digit");
    if (entry->is_list)
        return fail_input(error, "expected one value, not a list");
    if (!value)
        return true;
    if (is_secret_name(name) || is_secret_value(value))
        return fail_input(error, "this looks like a secret, and a recipe is copied into manifests "
                                 "and checkpoints; export it in your shell, or use gke.secret");
    if (is_a_ranks_own(name))
        return fail_input(error, "the launcher sets this for each rank");
    return text_is_utf8(value) || fail_input(error, "the value is not valid UTF-8");
}

typedef struct {
    const char *name; // which, unlike a key, has a letter case
    const Entry *entry;
} Mention;

// The one that wins comes last among those of its name.
static int compare_mentions(const void *first, const void *second) {
    const Mention *a = first, *b = second;
    const int by_name = strcmp(a->name, b->name);
    if (by_name || a->entry->source != b->entry->source)
        return by_name ? by_name : (int)a->entry->source - (int)b->entry->source;
    return (a->entry > b->entry) - (a->entry < b->entry);
}

bool variables_read(StringList *variables, const Entries *entries, const char *section,
                    Error *error) {
    Mention *mentions = allocate(entries->count, sizeof *mentions);
    size_t count = 0;
    bool ok = true;
    for (const Entry *e = entries->items; ok && e < entries->items + entries->count; e++) {
        const char *name = name_in_section(e->key, section);
        if (name) {
            mentions[count++] = (Mention){name, e};
            ok = check_variable(e, name, error) || fail_within(error, "%s: %s", e->origin, e->key);
        } else if (is_same_key(e->key, section) && e->values.count) {
            ok = fail_input(error,
                            "%s: %s is a section; write %s.NAME=VALUE, or `NAME: VALUE` in it",
                            e->origin, section, section);
        }
    }
    qsort(mentions, count, sizeof *mentions, compare_mentions);
    for (size_t i = 0; ok && i < count; i++) {
        const char *value = entry_scalar(mentions[i].entry);
        if (value && (i + 1 == count || strcmp(mentions[i].name, mentions[i + 1].name) != 0))
            string_list_take(variables, string_format("%s=%s", mentions[i].name, value));
    }
    free(mentions);
    return ok;
}

const char *variables_find(const StringList *variables, const char *name) {
    const size_t length = strlen(name);
    for (size_t i = 0; i < variables->count; i++) {
        if (strncmp(variables->items[i], name, length) == 0 && variables->items[i][length] == '=')
            return variables->items[i] + length + 1;
    }
    return NULL;
}
