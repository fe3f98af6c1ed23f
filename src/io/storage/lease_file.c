#include "io/storage/lease_file.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/host.h"
#include "base/json.h"

enum { LEASE_VERSION = 1 };

static char *name_of(LeaseFile file) {
    return string_format("v%d-%016llx-%lld-%lldms.json", LEASE_VERSION, file.id, file.beat,
                         file.milliseconds);
}

static char *path_of(const char *folder, LeaseFile file) {
    char *name = name_of(file), *path = string_format("%s/%s", folder, name);
    free(name);
    return path;
}

// 0 if it is no lease's.
static long version_of(const char *name) {
    char *end = NULL;
    const long version = name[0] == 'v' ? strtol(name + 1, &end, 10) : 0;
    return end && *end == '-' ? version : 0;
}

static bool parse_name(const char *name, LeaseFile *file) {
    char *end = strchr(name, '-');
    file->id = strtoull(end + 1, &end, 16);
    file->beat = *end ? strtoll(end + 1, &end, 10) : -1;
    file->milliseconds = *end ? strtoll(end + 1, &end, 10) : -1;
    char *proper = name_of(*file);
    const bool matches = strcmp(proper, name) == 0 && file->milliseconds > 0;
    free(proper);
    return matches;
}

bool lease_files_list(const char *folder, LeaseFiles *files, Error *error) {
    StringList names = {0};
    bool exists;
    bool ok = path_find(folder, &exists, error) &&
              (!exists || folder_list(folder, &names, error) ||
               (error->kind == ERROR_INPUT && !path_exists(folder))); // its last user has just left
    *files = (LeaseFiles){allocate(names.count, sizeof *files->items)};
    for (size_t i = 0; ok && i < names.count; i++) {
        const long version = version_of(names.items[i]);
        if (version > LEASE_VERSION)
            ok = fail_input(error,
                            "%s/%s is the lease of a newer Moxie; remove it if that has ended",
                            folder, names.items[i]);
        else if (version == LEASE_VERSION)
            files->count += parse_name(names.items[i], &files->items[files->count]);
    }
    string_list_free(&names);
    return ok;
}

bool lease_file_write(const char *folder, LeaseFile file, Error *error) {
    const HostName host = host_name();
    json_t *json =
        json_pack("{s:s, s:i, s:o, s:i}", "format", "moxie-lease", "version", LEASE_VERSION, "host",
                  json_from_bytes(host.text, strlen(host.text)), "process", (int)getpid());
    char *text = json_dumps(json, 0), *path = path_of(folder, file);
    AtomicFile out;
    const bool ok = atomic_file_open_in_place(&out, path, error) &&
                    file_write_at(out.fd, path, 0, text, (int64_t)strlen(text), error) &&
                    atomic_file_finish(&out, error);
    atomic_file_close(&out);
    free(path);
    free(text);
    json_decref(json);
    return ok;
}

bool lease_file_remove(const char *folder, LeaseFile file, Error *error) {
    char *name = name_of(file);
    const bool ok = file_remove(folder, name, error);
    free(name);
    return ok;
}

char *lease_file_holder(const char *folder, LeaseFile file) {
    char *path = path_of(folder, file);
    json_t *json = json_object_read(path, 1 << 16, &(Error){0});
    const char *host;
    int process;
    char *holder = json && json_unpack(json, "{s:s, s:i}", "host", &host, "process", &process) == 0
                       ? string_format("process %d on %.72s", process, host)
                       : string_copy("an unknown process");
    for (char *c = holder; *c; c++)
        *c = iscntrl((unsigned char)*c) ? '?' : *c;
    json_decref(json);
    free(path);
    return holder;
}
