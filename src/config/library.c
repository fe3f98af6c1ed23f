#include "config/library.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/text.h"

// Leaves `*shipped` NULL unless it is one. `child` is the path of the file that extends it, or
// NULL; that file is passed over, so that a user's h100 can extend the shipped one.
static char *locate(const Shelf *shelf, const char *child, const char *name,
                    const ShippedFile **shipped) {
    char *file = path_beside(child ? child : "", name);
    *shipped = NULL;
    if (path_is_file(file))
        return file;
    free(file);
    char *own = shelf->own_file ? shelf->own_file(name) : NULL;
    if (own && !(child && strcmp(own, child) == 0))
        return own;
    free(own);
    *shipped = shipped_find(shelf->shipped, name);
    return string_copy(name);
}

// Shipped documents extend only each other.
static char *locate_parent(const Shelf *shelf, const char *child, const char *name,
                           const ShippedFile **shipped) {
    if (!*shipped)
        return locate(shelf, child, name, shipped);
    *shipped = shipped_find(shelf->shipped, name);
    return string_copy(name);
}

static bool read_own(const Shelf *shelf, Entries *own, const char *name, const ShippedFile *shipped,
                     Source source, Error *error) {
    if (shipped)
        return entries_add_yaml(own, shipped->text, shipped->name, "", source, error);
    if (shelf->stand_in && shelf->stand_in(own, name, source))
        return true;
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
    const ShippedFile *shipped;
    char *next = locate(shelf, NULL, name, &shipped), *named_at = NULL;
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
        if (extends && entry_scalar(extends)) {
            next = locate_parent(shelf, path, entry_scalar(extends), &shipped);
            free(named_at);
            named_at = string_copy(extends->origin);
        }
        entries_absorb(entries, &own, extends);
        free(path);
    }
    free(named_at);
    return ok;
}
