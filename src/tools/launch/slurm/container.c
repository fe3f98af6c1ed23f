#include "tools/launch/slurm/container.h"

#include <ctype.h>
#include <glob.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/text.h"
#include "config/variables.h"
#include "io/data/cache.h"
#include "io/hub/environment.h"
#include "io/hub/peft_folder.h"
#include "tools/launch/launch.h"

#define SAFE_SYMBOLS "/._-+=@%~"

// Returns the length of the longest prefix of `text` that has only letters, digits, non-ASCII bytes
// and `symbols`. Other characters are unsafe in a mount path. Pyxis and Apptainer split their mount
// lists at commas and colons. Pyxis also writes the paths into an fstab, and some versions write
// them into a shell script.
static size_t safe_length(const char *text, const char *symbols) {
    const unsigned char *c = (const unsigned char *)text;
    while (*c && (*c >= 0x80 || isalnum(*c) || strchr(symbols, *c)))
        c++;
    return (size_t)((const char *)c - text);
}

// Returns the longest leading part of an absolute path that can be mounted, which may be empty. For
// a glob pattern, this is the folder before the first wildcard. The caller frees it.
static char *mountable_part(const char *path) {
    size_t length = safe_length(path, SAFE_SYMBOLS);
    while (path[length] && path[length] != '/')
        length--;
    while (length && path[length - 1] == '/')
        length--;
    return string_format("%.*s", (int)length, path);
}

// Adds the folder to `needed`, the list of folders to mount, unless a listed folder already
// contains it. `key` is the setting that an error message names.
static bool mount_folder(StringList *needed, const char *key, const char *path, Error *error) {
    for (size_t i = 0; i < needed->count; i++) {
        if (path_is_within(path, needed->items[i]))
            return true;
    }
    char *part = mountable_part(path);
    string_list_take(needed, part);
    return *part || fail_input(error,
                               "%s: %s cannot be mounted in a container; put it below a folder "
                               "whose path has only letters, digits and %s",
                               key, path, SAFE_SYMBOLS);
}

// Mounts a folder, or the folder that contains a file, because the file may need others next to it.
// For a path in a snapshot of the Hugging Face cache (CACHE/models--ORG--NAME/snapshots/...), it
// mounts the whole cache. A snapshot's files are links into the repository's blobs/ folder, where
// large files are in turn links into a blobs/ folder that the whole cache shares.
static bool mount_path(StringList *needed, const char *key, const char *path, Error *error) {
    const char *end = strstr(path, "/snapshots/");
    if (end && end > path) {
        const char *repository = memrchr(path, '/', (size_t)(end - path));
        if (repository > path && memmem(repository, (size_t)(end - repository), "--", 2))
            end = repository;
    } else {
        end = path_is_folder(path) ? path : strrchr(path, '/');
    }
    char *folder = end == path ? string_copy(path) : string_format("%.*s", (int)(end - path), path);
    const bool ok = mount_folder(needed, key, folder, error);
    free(folder);
    return ok;
}

// Returns the direct target of a symbolic link, or NULL if the path is not a link. The caller frees
// it.
static char *link_target(const char *path) {
    char target[PATH_MAX] = "";
    if (readlink(path, target, sizeof target - 1) <= 0)
        return NULL;
    if (*target == '/')
        return string_copy(target);
    char *whole = path_beside(path, target), *beside = path_beside(whole, "."),
         *folder = path_absolute(beside);
    char *plain = ends_with(whole, "/") || ends_with(whole, ".")
                      ? path_absolute(whole)
                      : string_format("%s/%s", folder, last_component(whole));
    free(folder);
    free(beside);
    free(whole);
    return plain;
}

// Mounts the targets of all symbolic links at or below `path`. A link works in a container only if
// every link in its chain is mounted. `depth` counts the links followed and the folders entered.
// NOLINTNEXTLINE(misc-no-recursion): bounded by MAX_DEPTH
static bool mount_links(StringList *needed, const char *key, const char *path, int depth,
                        Error *error) {
    enum { MAX_DEPTH = 12 };
    if (depth == MAX_DEPTH || !path_exists(path))
        return true;
    char *target = link_target(path);
    StringList names = {0};
    bool ok = !target || (mount_path(needed, key, target, error) &&
                          mount_links(needed, key, target, depth + 1, error));
    if (!target && path_is_folder(path))
        folder_list(path, &names, &(Error){0}); // the ranks report an unreadable folder later
    for (size_t i = 0; ok && i < names.count; i++) {
        char *inner = string_format("%s/%s", path, names.items[i]);
        ok = mount_links(needed, key, inner, depth + 1, error);
        free(inner);
    }
    string_list_free(&names);
    free(target);
    return ok;
}

// Mounts an input file or folder, and the targets of its links. The path may also be a glob
// pattern, or the common prefix of a Megatron dataset's .bin and .idx files.
static bool mount_input(StringList *needed, const char *key, const char *path, Error *error) {
    if (!path || *path != '/')
        return true;
    bool ok = mount_path(needed, key, path, error) && mount_links(needed, key, path, 0, error);
    if (!ok || path_exists(path))
        return ok;
    char *pattern = string_format("%s{,.bin,.idx}", path);
    glob_t matches = {0};
    glob(pattern, GLOB_BRACE, NULL, &matches);
    for (size_t i = 0; ok && i < matches.gl_pathc; i++)
        ok = mount_links(needed, key, matches.gl_pathv[i], 0, error);
    globfree(&matches);
    free(pattern);
    return ok;
}

// Mounts a folder that may not exist yet, and has the script create it first.
static bool mount_new_folder(Container *container, StringList *needed, const char *key,
                             const char *path, Error *error) {
    string_list_add(&container->folders, path);
    return mount_folder(needed, key, path, error);
}

// If `weights` is a local folder with only a PEFT adapter, returns the path or hub name of its base
// model, which the caller frees. Otherwise returns NULL. The ranks report an unreadable adapter.
static char *adapter_base(const char *weights) {
    ModelFolder folder = {0};
    PeftFolder peft = {0};
    Error unused;
    if (weights && path_is_folder(weights) && model_folder_open(&folder, weights, NULL, &unused))
        peft_folder_read(&peft, &folder, &unused);
    char *base = peft.base ? string_copy(peft.base) : NULL;
    peft_folder_free(&peft);
    model_folder_close(&folder);
    return base;
}

bool job_uses_hub(const Recipe *recipe) {
    char *base = adapter_base(recipe->model_weights);
    const bool uses_hub = (recipe->model_weights && hub_is_name(recipe->model_weights)) ||
                          (recipe->data.tokenizer && hub_is_name(recipe->data.tokenizer)) ||
                          (base && hub_is_name(base));
    free(base);
    return uses_hub;
}

static bool mount_hub_cache(Container *container, StringList *needed, const Recipe *recipe,
                            Error *error) {
    const char *given = variables_find(&recipe->env, "HF_HUB_CACHE");
    given = given ? given : variables_find(&recipe->env, "HF_HOME");
    if (given)
        return *given != '/' || mount_new_folder(container, needed, "env", given, error);
    HubEnvironment hub;
    bool ok = hub_environment_read(&hub, error);
    // If the cache is HF_HOME/hub, mount all of HF_HOME, which also holds the user's token file.
    const bool is_in_home = ends_with(hub.cache, "/hub");
    if (is_in_home)
        *strrchr(hub.cache, '/') = '\0';
    container->variable =
        string_format("%s=%s", is_in_home ? "HF_HOME" : "HF_HUB_CACHE", hub.cache);
    ok = ok && mount_new_folder(container, needed, "the Hugging Face cache", hub.cache, error);
    hub_environment_free(&hub);
    return ok;
}

static bool find_needed_folders(Container *container, StringList *needed, Recipe *recipe,
                                Error *error) {
    DataSettings *data = &recipe->data;
    char *base = adapter_base(recipe->model_weights);
    bool ok = mount_folder(needed, "out", recipe->out, error) &&
              mount_input(needed, "model.weights", recipe->model_weights, error) &&
              mount_input(needed, "the adapter's base model", base, error) &&
              mount_input(needed, "data.tokenizer", data->tokenizer, error) &&
              (!job_uses_hub(recipe) || mount_hub_cache(container, needed, recipe, error));
    free(base);
    if (!ok || data->mock || !data->path.count)
        return ok;
    for (size_t i = 0; ok && i < data->path.count; i++)
        ok = mount_input(needed, "data.path", data->path.items[i], error);
    for (size_t i = 0; ok && i < data->validation_path.count; i++)
        ok = mount_input(needed, "data.validation_path", data->validation_path.items[i], error);
    if (!data->cache)
        data->cache = cache_folder(&(DataContext){.recipe = recipe});
    return ok && mount_new_folder(container, needed, "data.cache", data->cache, error);
}

// Returns whether a parent folder, or an earlier copy of the same path, is in the list.
static bool is_covered(const StringList *needed, size_t index) {
    const char *path = needed->items[index];
    for (size_t i = 0; i < needed->count; i++) {
        const char *other = needed->items[i];
        if (path_is_within(path, other) && (path[strlen(other)] || i < index))
            return true;
    }
    return false;
}

static bool add_user_mount(StringList *mounts, const char *mount, Error *error) {
    const size_t outside = safe_length(mount, SAFE_SYMBOLS);
    const char *inside = mount[outside] == ':' ? mount + outside + 1 : mount;
    const char *rest = inside + safe_length(inside, SAFE_SYMBOLS);
    if (*mount != '/' || *inside != '/' || (*rest && strcmp(rest, ":ro") != 0))
        return fail_input(error,
                          "slurm.mounts: '%s' is not PATH, OUTSIDE:INSIDE or OUTSIDE:INSIDE:ro, "
                          "with absolute paths of letters, digits and %s",
                          mount, SAFE_SYMBOLS);
    string_list_take(mounts, string_format("%.*s:%s", (int)outside, mount, inside));
    return true;
}

static bool find_mounts(Container *container, StringList *mounts, Recipe *recipe, Error *error) {
    StringList needed = {0};
    bool ok = find_needed_folders(container, &needed, recipe, error);
    for (size_t i = 0; ok && i < needed.count; i++) {
        if (!is_covered(&needed, i))
            string_list_take(mounts, string_format("%s:%s", needed.items[i], needed.items[i]));
    }
    for (size_t i = 0; ok && i < recipe->slurm.mounts.count; i++)
        ok = add_user_mount(mounts, recipe->slurm.mounts.items[i], error);
    string_list_free(&needed);
    return ok;
}

// Converts a Docker image name to Enroot's syntax, in which REGISTRY/NAME is written REGISTRY#NAME.
// Enroot does not recognize docker.io as the name of Docker Hub, its default registry, so that
// prefix is removed.
static char *enroot_reference(const char *image) {
    image += starts_with(image, "docker://") ? strlen("docker://") : 0;
    if (starts_with(image, "docker.io/"))
        return string_copy(image + strlen("docker.io/"));
    char *reference = string_copy(image);
    const size_t first = strcspn(image, "/");
    if (image[first] && !strchr(image, '#') &&
        (strcspn(image, ".:") < first || starts_with(image, "localhost/")))
        reference[first] = '#';
    return reference;
}

static char *image_argument(const char *image, Containers tool) {
    const bool has_scheme = strstr(image, "://");
    if (!has_scheme && (strchr("/.~", *image) || ends_with(image, ".sif") ||
                        ends_with(image, ".sqsh") || ends_with(image, ".squashfs")))
        return path_absolute(image);
    if (tool == CONTAINERS_PYXIS)
        return enroot_reference(image);
    return string_format("%s%s", has_scheme ? "" : "docker://", image);
}

static void add_words(StringList *words, Containers tool, const char *image, const char *mounts,
                      bool on_gpus) {
    if (tool == CONTAINERS_PYXIS) {
        string_list_take(words, string_format("--container-image=%s", image));
        string_list_take(words, string_format("--container-mounts=%s", mounts));
        string_list_add(words, "--no-container-mount-home");
        string_list_add(words, "--no-container-entrypoint");
        return;
    }
    string_list_add(words, "apptainer");
    string_list_add(words, "exec");
    string_list_add(words, "--no-eval"); // keeps a shell from expanding variables' values
    if (on_gpus)
        string_list_add(words, "--nv");
    string_list_take(words, string_format("--bind=%s", mounts));
    string_list_add(words, image);
}

bool container_open(Container *container, Recipe *recipe, Error *error) {
    *container = (Container){0};
    const char *given = recipe->launch.image;
    if (!given)
        return true;
    const Containers tool =
        ends_with(given, ".sif") && !recipe_set_explicitly(recipe, "slurm.containers")
            ? CONTAINERS_APPTAINER
            : recipe->slurm.containers;
    container->uses_pyxis = tool == CONTAINERS_PYXIS;
    char *image = image_argument(given, tool);
    StringList mounts = {0};
    const bool ok = ((*given != '-' && !image[safe_length(image, SAFE_SYMBOLS ":#")]) ||
                     fail_input(error,
                                "launch.image: '%s' is not an image name or path made of "
                                "letters, digits and %s:#",
                                given, SAFE_SYMBOLS)) &&
                    find_mounts(container, &mounts, recipe, error);
    char *list = string_list_join(&mounts, ",");
    add_words(&container->words, tool, image, list, recipe->train.device == DEVICE_CUDA);
    free(list);
    string_list_free(&mounts);
    free(image);
    return ok;
}

void container_free(Container *container) {
    string_list_free(&container->words);
    string_list_free(&container->folders);
    free(container->variable);
}
