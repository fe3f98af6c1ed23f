#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "fuzz/fuzz.h"

#define MARK "\n>>> "

static bool stays_inside(const char *path) {
    return *path && *path != '/' && strlen(path) < 100 && !strstr(path, "..") &&
           !path[strspn(path, "abcdefghijklmnopqrstuvwxyz0123456789-_./")];
}

static bool unpack_file(const char *path, const char *bytes, size_t size) {
    if (!stays_inside(path))
        return false;
    char *folder = path_beside(path, ".");
    FILE *file = folder_create(folder, &(Error){0}) ? fopen(path, "wb") : NULL;
    free(folder);
    REQUIRE(!file || (fwrite(bytes, 1, size, file) == size && fclose(file) == 0));
    return file;
}

static void unpack(const char *first, const char *at, const char *end) {
    StringList written = {0};
    for (char *path = string_copy(first); path;) {
        const char *next = memmem(at, (size_t)(end - at), MARK, strlen(MARK));
        const size_t size = (size_t)((next ? next : end) - at);
        if (size && unpack_file(path, at, size))
            string_list_take(&written, path);
        else
            free(path);
        const char *name = next ? next + strlen(MARK) : end,
                   *line_end = memchr(name, '\n', (size_t)(end - name));
        path = line_end ? strndup(name, (size_t)(line_end - name)) : NULL;
        at = line_end ? line_end + 1 : end;
    }
    for (size_t i = 0; i < written.count; i++)
        repair_checksums(written.items[i]);
    string_list_free(&written);
}

bool reader_try(const Reader *reader, const uint8_t *bundle, size_t size, Error *error) {
    char folder[] = "input-XXXXXX";
    REQUIRE(mkdtemp(folder) && chdir(folder) == 0);
    unpack(reader->file, (const char *)bundle, (const char *)bundle + size);
    *error = (Error){0};
    const bool accepted = reader->read(error);
    REQUIRE(accepted || (error->kind != ERROR_NONE && *error->message));
    REQUIRE(chdir("..") == 0);
    tree_remove(folder, "");
    return accepted;
}
