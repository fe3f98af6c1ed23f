#include "hub/model_folder.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"

bool hub_is_name(const char *text) {
    return false;
}

bool model_folder_open(ModelFolder *folder, const char *path_or_name, const Notes *notes,
                       Error *error) {
    *folder = (ModelFolder){path_absolute(path_or_name), path_absolute(path_or_name), notes};
    return path_is_folder(folder->path) || fail_input(error, "%s is not a folder", folder->path);
}

void model_folder_close(ModelFolder *folder) {
    free(folder->path);
    free(folder->name);
    *folder = (ModelFolder){0};
}

bool model_folder_find(ModelFolder *folder, const char *file, char **path, Error *error) {
    if (strchr(file, '/'))
        return fail_input(error, "'%s' is not a file in %s", file, folder->name);
    *path = string_format("%s/%s", folder->path, file);
    if (!path_exists(*path)) {
        free(*path);
        *path = NULL;
    }
    return true;
}
