#include "io/hub/model_folder.h"

#include <stdlib.h>

#include "base/file.h"
#include "io/hub/download.h"

struct HubModel {
    HubClient client;
    ModelCache cache;
    char *commit;
    Error unreachable_error; // once this is set, no more requests are sent
};

// Resolves the revision to a commit, from the metadata of config.json, which every model has.
static bool resolve(HubModel *hub, const char *text, bool trusts_cache, Error *error) {
    HubClient *client = &hub->client;
    const char *revision = client->name.revision;
    hub->commit = cache_read_ref(&hub->cache, revision);
    if (hub->commit && !cache_has_files(&hub->cache, hub->commit)) { // ignore an empty snapshot
        free(hub->commit);
        hub->commit = NULL;
    }
    if (hub->commit && (trusts_cache || client->environment.offline || is_commit(revision)))
        return true;
    RemoteFile remote;
    const HubResult result =
        client_head(client, revision, "config.json", hub->commit, &remote, error);
    if (result == HUB_ANSWERED && *remote.commit) {
        free(hub->commit);
        hub->commit = string_copy(remote.commit);
        return cache_add_commit(&hub->cache, revision, hub->commit, error);
    }
    if (result == HUB_ANSWERED)
        error_set(error, ERROR_INPUT, "the hub at %s has no such model or commit (HTTP 404)",
                  http_host(client->http));
    if (hub->commit) {
        note(client->notes, "using %s@%s from the cache, since %s", client->name.repository,
             hub->commit, error->message);
        hub->unreachable_error = *error;
        return true;
    }
    const Error cause = *error;
    // If the hub cannot be reached, the name is most likely a mistyped local path, so this is
    // reported as bad input. Under `moxie node`, which sets retry_seconds, it is treated as a
    // network failure.
    const bool is_transient = result == HUB_FAILING || client->environment.retry_seconds > 0;
    error_set(error, is_transient ? cause.kind : ERROR_INPUT,
              "there is no file or folder %s%s, and %s", text,
              result == HUB_UNREACHABLE ? ", the cache has no such model" : "", cause.message);
    return false;
}

static bool open_folder(ModelFolder *folder, const char *text, bool trusts_cache,
                        const Notes *notes, Error *error) {
    *folder = (ModelFolder){.notes = notes};
    if (!hub_is_name(text)) {
        folder->path = path_absolute(text);
        folder->name = string_copy(folder->path);
        return path_is_folder(folder->path) ||
               fail_input(error, "%s is not a folder", folder->path);
    }
    HubModel *hub = folder->hub = allocate(1, sizeof *hub);
    HubClient *client = &hub->client;
    client->notes = notes;
    REQUIRE(hub_name_parse(&client->name, text));
    if (!hub_environment_read(&client->environment, error))
        return false;
    hub->cache = cache_at(client->environment.cache, client->name.repository);
    if (!resolve(hub, text, trusts_cache, error))
        return false;
    folder->path = cache_snapshot(&hub->cache, hub->commit);
    folder->name = string_format("%s@%s", client->name.repository, hub->commit);
    return true;
}

bool model_folder_open(ModelFolder *folder, const char *path_or_name, const Notes *notes,
                       Error *error) {
    return open_folder(folder, path_or_name, false, notes, error);
}

bool model_folder_open_cached(ModelFolder *folder, const char *path_or_name, const Notes *notes,
                              Error *error) {
    return open_folder(folder, path_or_name, true, notes, error);
}

void model_folder_close(ModelFolder *folder) {
    if (folder->hub) {
        client_close(&folder->hub->client);
        cache_free(&folder->hub->cache);
        free(folder->hub->commit);
    }
    free(folder->hub);
    free(folder->path);
    free(folder->name);
    *folder = (ModelFolder){0};
}

// Downloads a file that is not in the cache. Other tools do not always record in the cache which
// files a model lacks. So if the hub has never been reached, an optional file is assumed not to
// exist. If the hub answered earlier and then becomes unreachable, that is an error.
static bool fetch(ModelFolder *folder, const char *file, bool required, const char *path,
                  Error *error) {
    HubModel *hub = folder->hub;
    if (!hub->unreachable_error.kind) {
        RemoteFile remote;
        const HubResult result =
            client_head(&hub->client, hub->commit, file, false, &remote, error);
        if (result == HUB_ANSWERED && remote.known_absent)
            cache_record_absent(&hub->cache, hub->commit, file);
        if (result == HUB_ANSWERED)
            return !remote.exists ||
                   download_file(&hub->client, &hub->cache, file, &remote, path, error);
        if (result != HUB_UNREACHABLE || hub->client.reached)
            return false;
        hub->unreachable_error = *error;
    }
    if (required) {
        error_set(error, hub->unreachable_error.kind, "it is not in the cache, and %s",
                  hub->unreachable_error.message);
        return false;
    }
    note(folder->notes, "assuming that %s has no %s: it is not in the cache, and %s",
         hub->client.name.repository, file, hub->unreachable_error.message);
    folder->guessed = true;
    return true;
}

static bool find(ModelFolder *folder, const char *file, bool required, char **path, Error *error) {
    *path = NULL;
    if (!is_file_name(file))
        return fail_input(error, "'%s' is not a file in %s", file, folder->name);
    const HubModel *hub = folder->hub;
    char *wanted = string_format("%s/%s", folder->path, file);
    const bool ok = !hub || path_exists(wanted) ||
                    cache_knows_absent(&hub->cache, hub->commit, file) ||
                    fetch(folder, file, required, wanted, error) ||
                    fail_with_context(error, "cannot get %s of %s", file, folder->name);
    if (ok && path_exists(wanted))
        *path = wanted;
    else
        free(wanted);
    return ok && (*path || !required || fail_input(error, "%s has no %s", folder->name, file));
}

bool model_folder_find(ModelFolder *folder, const char *file, char **path, Error *error) {
    return find(folder, file, false, path, error);
}

bool model_folder_require(ModelFolder *folder, const char *file, char **path, Error *error) {
    return find(folder, file, true, path, error);
}
