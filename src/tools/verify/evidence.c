#include "tools/verify/evidence.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/build.h"
#include "base/file.h"
#include "base/host.h"

// A run's metrics take about 300 bytes per step.
enum { MAX_CARD_FILE_BYTES = 4 << 20, MAX_METRICS_BYTES = 512 << 20 };

char *card_file_read(const char *folder, const char *name, Error *error) {
    const int64_t limit = strstr(name, ".jsonl") ? MAX_METRICS_BYTES : MAX_CARD_FILE_BYTES;
    char *path = string_format("%s/%s", folder, name), *text = text_read(path, limit, error);
    free(path);
    if (!text)
        return NULL;
    char *end = text;
    for (const char *c = text; *c; c++) {
        if (c[0] != '\r' || c[1] != '\n')
            *end++ = *c;
    }
    *end = '\0';
    return text;
}

json_t *card_json_read(const char *folder, const char *name, Error *error) {
    return json_object_read_in(folder, name, MAX_CARD_FILE_BYTES, error);
}

bool card_json_write(const char *folder, const char *name, const json_t *object, Error *error) {
    char *json = json_dumps(object, JSON_INDENT(1)), *text = string_format("%s\n", json);
    const bool ok = file_replace_in(folder, name, text, error);
    free(text);
    free(json);
    return ok;
}

Digest text_digest(const char *text) {
    Sha hash = sha256_begin();
    sha_add(&hash, text, strlen(text));
    return sha_digest(hash);
}

json_t *evidence_create(const char *item, const char *card_recipe) {
    return json_pack("{s:i, s:s, s:s, s:s, s:s, s:[], s:{}, s:{}, s:{}}", "version", CARD_VERSION,
                     "item", item, "card_recipe_sha256", text_digest(card_recipe).text, "date",
                     date_now().text, "commit", build_commit(), "commands", "hardware", "observed",
                     "metrics");
}

static char *lines_text(const json_t *lines) {
    char *text = NULL;
    size_t size = 0;
    FILE *stream = allocated(open_memstream(&text, &size));
    for (size_t i = 0; i < json_array_size(lines); i++) {
        const char *key, *separator = "";
        json_t *value;
        fputc('{', stream);
        json_object_foreach (json_array_get(lines, i), key, value) {
            char *text_of_value = value_text(value);
            fprintf(stream, "%s\"%s\": %s", separator, key, text_of_value);
            separator = ", ";
            free(text_of_value);
        }
        fputs("}\n", stream);
    }
    fclose(stream);
    return text;
}

static bool write_listed(const char *folder, const char *name, const char *text, json_t *files,
                         Error *error) {
    put_text(files, name, text_digest(text).text);
    return file_replace_in(folder, name, text, error);
}

static bool write_files(const char *folder, const json_t *evidence, Error *error) {
    json_t *record = json_copy((json_t *)evidence), *files = json_object(), *lines;
    const char *recipe = text_in(evidence, "recipe"), *run;
    bool ok = folder_create(folder, error) &&
              (!*recipe || write_listed(folder, "recipe.yaml", recipe, files, error));
    json_object_foreach (json_object_get(evidence, "metrics"), run, lines) {
        char *name = string_format("%s.jsonl", run), *text = lines_text(lines);
        ok = ok && write_listed(folder, name, text, files, error);
        free(text);
        free(name);
    }
    json_object_del(record, "recipe");
    json_object_del(record, "metrics");
    json_object_set_new(record, "files", files);
    ok = ok && card_json_write(folder, "record.json", record, error);
    json_decref(record);
    return ok;
}

// Replaces the folder `target` with `fresh`. If the file system cannot exchange two names
// atomically, `target` is first renamed to `aside`.
static bool swap_in(const char *fresh, const char *target, const char *aside) {
    if (!path_exists(target))
        return rename(fresh, target) == 0;
    return renameat2(AT_FDCWD, fresh, AT_FDCWD, target, RENAME_EXCHANGE) == 0 ||
           (rename(target, aside) == 0 && rename(fresh, target) == 0);
}

bool evidence_write(const char *folder, const json_t *evidence, Error *error) {
    char *fresh = string_format("%s/.new", folder), *aside = string_format("%s/.old", folder),
         *target = string_format("%s/%s", folder, text_in(evidence, "item"));
    tree_remove(fresh, "");
    tree_remove(aside, "");
    const bool ok = write_files(fresh, evidence, error) &&
                    (swap_in(fresh, target, aside) ||
                     fail_run(error, "cannot write %s: %s", target, strerror(errno)));
    tree_remove(fresh, "");
    if (ok)
        tree_remove(aside, "");
    free(target);
    free(aside);
    free(fresh);
    return ok;
}

static bool parse_lines(json_t *lines, char *text, const char *name, Error *error) {
    for (char *line; (line = strsep(&text, "\n"));) {
        if (*line && json_array_append_new(
                         lines, json_object_parse(line, name, MAX_CARD_FILE_BYTES, error)) != 0)
            return false;
    }
    return true;
}

static bool read_listed(json_t *evidence, const char *folder, const char *name, const char *digest,
                        Error *error) {
    const char *dot = strchr(name, '.');
    const bool is_recipe = strcmp(name, "recipe.yaml") == 0;
    if (strchr(name, '/') || !(is_recipe || (dot && strcmp(dot, ".jsonl") == 0)))
        return fail_input(error, "%s/record.json lists %s, which is neither a recipe nor metrics",
                          folder, name);
    char *text = card_file_read(folder, name, error);
    bool ok = text && (strcmp(text_digest(text).text, digest) == 0 ||
                       fail_input(error, "%s/%s has changed since it was recorded", folder, name));
    if (ok && is_recipe) {
        put_text(evidence, "recipe", text);
    } else if (ok) {
        json_t *lines = json_array();
        char *run = string_format("%.*s", (int)(dot - name), name);
        ok = parse_lines(lines, text, name, error);
        json_object_set_new(json_object_get(evidence, "metrics"), run, lines);
        free(run);
    }
    free(text);
    return ok;
}

static bool check_record(json_t *record, const char *item, Error *error) {
    if (number_in(record, "version") > CARD_VERSION)
        return fail_input(error, "its version needs a newer Moxie");
    json_error_t problem;
    if (json_unpack_ex(record, &problem, JSON_VALIDATE_ONLY,
                       "{s:i, s:s, s:s, s:s, s:s, s:[], s:{}, s:{}, s:{}, s?s, s?s !}", "version",
                       "item", "card_recipe_sha256", "date", "commit", "commands", "hardware",
                       "observed", "files", "not_run", "error") != 0)
        return fail_input(error, "%s", problem.text);
    if (strcmp(text_in(record, "item"), item) != 0)
        return fail_input(error, "it belongs to the item %s", text_in(record, "item"));
    return *text_in(record, "not_run") ||
           (json_array_size(json_object_get(record, "commands")) && *text_in(record, "date") &&
            *text_in(record, "commit") &&
            *text_in(json_object_get(record, "hardware"), "processor")) ||
           fail_input(error, "an item that ran needs its commands, date, commit and hardware");
}

json_t *evidence_read(const char *folder, const char *item, Error *error) {
    char *target = string_format("%s/%s", folder, item);
    json_t *evidence = card_json_read(target, "record.json", error), *digest;
    bool ok = evidence && (check_record(evidence, item, error) ||
                           fail_with_context(error, "%s/record.json", target));
    const char *name;
    json_object_set_new(evidence, "metrics", json_object());
    json_object_foreach (json_object_get(evidence, "files"), name, digest)
        ok = ok && read_listed(evidence, target, name,
                               text_in(json_object_get(evidence, "files"), name), error);
    json_object_del(evidence, "files");
    free(target);
    if (!ok)
        json_decref(evidence);
    return ok ? evidence : NULL;
}
