#include "config/library.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"

// Finds the document `name`, and returns its path or built-in name, which the caller frees. `child`
// is the document whose `extends:` names it, or NULL. A document never resolves to itself among the
// user's own documents, so a user's hardware profile h100 can extend the built-in h100. On entry,
// `*shipped` is the child's built-in file, and on return it is the result's. It is NULL for a
// document that is not built in.
static char *locate(const ConfigLibrary *library, const char *child, const char *name,
                    const ShippedFile **shipped) {
    const bool may_be_file = !*shipped; // built-in documents extend only each other
    char *file = path_beside(child ? child : "", name);
    if (may_be_file && path_is_file(file))
        return file;
    free(file);
    char *own = may_be_file && library->own_file ? library->own_file(name) : NULL;
    if (own && !(child && strcmp(own, child) == 0))
        return own;
    free(own);
    *shipped = shipped_find(library->shipped, name);
    return string_copy(name);
}

static bool read_document(const ConfigLibrary *library, Entries *own, const char *name,
                          const ShippedFile *shipped, Source source, Error *error) {
    if (shipped)
        return entries_add_yaml(own, shipped->text, shipped->name, "", source, error);
    if (library->read_non_document && library->read_non_document(own, name, source))
        return true;
    if (!path_exists(name) && !strchr(name, '/'))
        return shipped_report_missing(library->shipped, library->kind, name, error);
    char *text = text_read(name, 1 << 20, error);
    const bool ok = text && entries_add_yaml(own, text, name, "", source, error);
    if (ok && library->adapt)
        library->adapt(own, name, text);
    free(text);
    return ok;
}

bool config_library_read(const ConfigLibrary *library, Entries *entries, const char *name,
                         Error *error) {
    const ShippedFile *shipped = NULL;
    char *next = locate(library, NULL, name, &shipped), *named_at = NULL;
    bool ok = true;
    for (Source source = SOURCE_RECIPE; ok && next; source--) {
        Entries own = {0};
        char *path = next;
        next = NULL;
        ok = source > SOURCE_MODEL_CONFIG
                 ? read_document(library, &own, path, shipped, source, error)
                 : fail_input(error, "files extend each other in a circle, or over %d deep",
                              MAX_EXTENDS);
        if (!ok && named_at)
            error_prefix(error, "%s: extends", named_at);
        const Entry *extends = ok ? entries_find(&own, "extends") : NULL;
        if (extends && extends->is_list)
            ok = fail_input(error, "%s: extends takes one name, not a list", extends->origin);
        if (extends && entry_scalar(extends)) {
            next = locate(library, path, entry_scalar(extends), &shipped);
            free(named_at);
            named_at = string_copy(extends->origin);
        }
        entries_merge(entries, &own, extends);
        free(path);
    }
    free(named_at);
    return ok;
}
