#include "tools/verify/files.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/text.h"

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

bool card_file_write(const char *folder, const char *name, const char *text, Error *error) {
    char *path = string_format("%s/%s", folder, name);
    const bool ok = file_replace(path, text, error);
    free(path);
    return ok;
}

json_t *card_json_read(const char *folder, const char *name, Error *error) {
    char *path = string_format("%s/%s", folder, name);
    json_t *object = json_object_read(path, MAX_CARD_FILE_BYTES, error);
    free(path);
    return object;
}

bool card_json_write(const char *folder, const char *name, const json_t *object, Error *error) {
    char *json = json_dumps(object, JSON_INDENT(1)), *text = string_format("%s\n", json);
    const bool ok = card_file_write(folder, name, text, error);
    free(text);
    free(json);
    return ok;
}
