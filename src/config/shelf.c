#include "config/shelf.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/text.h"

static bool is_file(const char *path) {
    return path_exists(path) && !path_is_folder(path);
}

// What a document names: a file beside it, a shipped one, or a file in the working directory.
// Shipped documents, which have no `child_path`, name only each other.
static char *find_parent(const Shelf *shelf, const char *child_path, const char *name,
                         const ShippedFile **shipped) {
    char *beside = child_path ? path_beside(child_path, name) : NULL;
    *shipped = beside && is_file(beside) ? NULL : shipped_find(shelf->shipped, name);
    if (beside && is_file(beside))
        return beside;
    free(beside);
    return string_copy(name);
}

static bool read_own(const Shelf *shelf, Entries *own, const char *name, const ShippedFile *shipped,
                     Source source, Error *error) {
    if (shipped)
        return entries_add_yaml(own, shipped->text, shipped->name, "", source, error);
    if (!path_exists(name) && !strchr(name, '/')) {
        shipped_report_missing(shelf->shipped, shelf->kind, name, error);
        return false;
    }
    char *text = text_read(name, 1 << 20, error);
    const bool ok = text && entries_add_yaml(own, text, name, "", source, error);
    if (ok && shelf->adapt)
        shelf->adapt(own, name, text);
    free(text);
    return ok;
}

bool shelf_read(const Shelf *shelf, Entries *entries, const char *name, Error *error) {
    const ShippedFile *shipped = is_file(name) ? NULL : shipped_find(shelf->shipped, name);
    char *next = string_copy(name), *named_at = NULL;
    bool ok = true;
    for (Source source = SOURCE_RECIPE; ok && next; source--) {
        Entries own = {0};
        char *path = next;
        next = NULL;
        ok = source > SOURCE_MODEL_CONFIG
                 ? read_own(shelf, &own, path, shipped, source, error)
                 : fail_input(error, "files extend each other in a circle, or over %d deep",
                              MOST_EXTENDS);
        if (!ok && named_at)
            error_prefix(error, "%s: extends", named_at);
        const Entry *extends = ok ? entries_find(&own, "extends") : NULL;
        if (extends && extends->is_list)
            ok = fail_input(error, "%s: extends takes one name, not a list", extends->origin);
        if (entry_scalar(extends)) {
            next = find_parent(shelf, shipped ? NULL : path, entry_scalar(extends), &shipped);
            free(named_at);
            named_at = string_copy(extends->origin);
        }
        entries_absorb(entries, &own, extends);
        free(path);
    }
    free(named_at);
    return ok;
}
