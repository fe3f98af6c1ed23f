#include "io/data/dataset_card.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/text.h"
#include "base/yaml_tree.h"

static const char *next_line(const char *line) {
    line += strcspn(line, "\n");
    return line + (*line == '\n');
}

static bool is_header_fence(const char *line) {
    return starts_with(line, "---") && strchr("\r\n", line[3 + strspn(line + 3, " \t")]);
}

// Returns the top-level `configs` entry of the YAML, or NULL. The lines before it are left blank,
// so that line numbers stay right. The rest of a card is left out, because it often has aliases
// and deep nesting, which yaml_parse() refuses.
static char *configs_entry(const char *text, bool is_markdown) {
    const char *start = is_markdown ? text + strspn(text, " \t\r\n") : text;
    if (is_markdown && !is_header_fence(start))
        return NULL;
    while (*start && !starts_with(start, "configs:") && !starts_with(start, "\"configs\":") &&
           !starts_with(start, "'configs':")) {
        start = next_line(start);
        if (is_header_fence(start))
            return NULL;
    }
    if (!*start)
        return NULL;
    const char *end = next_line(start);
    while (*end && strchr(" \t\r\n#-]", *end) && !is_header_fence(end))
        end = next_line(end);
    Bytes entry = {0};
    for (const char *line = text; line < start; line = next_line(line))
        bytes_append(&entry, "\n", 1);
    bytes_append(&entry, start, (size_t)(end - start));
    bytes_append(&entry, "", 1);
    return entry.data;
}

// Leaves `root` NULL if the file is absent or has no `configs`.
static bool read_configs(const char *path, YamlNode **root, Error *error) {
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode) || !status.st_size)
        return true;
    char *text = text_read(path, 64 << 20, error);
    char *entry = text ? configs_entry(text, ends_with(path, ".md")) : NULL;
    *root = entry ? yaml_parse(entry, path, 0, error) : NULL;
    const bool ok = text && (!entry || *root);
    free(entry);
    free(text);
    return ok;
}

static const YamlNode *member(const YamlNode *node, const char *key) {
    for (size_t i = 0; node->kind == YAML_KIND_MAPPING && i < node->count; i++) {
        if (strcmp(node->items[i]->key->text, key) == 0 && !yaml_is_null(node->items[i]))
            return node->items[i];
    }
    return NULL;
}

static const char *member_text(const YamlNode *node, const char *key) {
    const YamlNode *value = member(node, key);
    return value ? value->text : NULL;
}

// These two treat a value that is not a list as a list of one item.
static size_t item_count(const YamlNode *node) {
    return node->kind == YAML_KIND_LIST ? node->count : 1;
}

static const YamlNode *item_at(const YamlNode *node, size_t i) {
    return node->kind == YAML_KIND_LIST ? node->items[i] : node;
}

typedef struct {
    const char *folder, *path; // `path` is the card's own
    const char *data_dir;
    InputFile *files;
    size_t file_count;
    StringList *components; // of each file's path within the folder
    InputUse use;
    Error *error;
} Card;

// Leaves `chosen` NULL for an old card, which lists only the names of its configs.
static bool choose_config(const Card *card, const YamlNode *configs, const YamlNode **chosen) {
    static const char *const TRUE_WORDS[] = {"true", "yes", "on", "1", NULL};
    if (configs->kind == YAML_KIND_MAPPING)
        return fail_input(card->error, "%s: `configs` must be a list", card->path);
    StringList names = {0};
    size_t defaults = 0;
    for (size_t i = 0; i < configs->count; i++) {
        const YamlNode *config = configs->items[i];
        if (config->text)
            continue;
        const char *name = member_text(config, "config_name"),
                   *flag = member_text(config, "default");
        string_list_add(&names, name ? name : "default");
        if (configs->count == 1 || strcmp(names.items[names.count - 1], "default") == 0 ||
            (flag && text_is_among_any_case(flag, TRUE_WORDS))) {
            *chosen = config;
            defaults++;
        }
    }
    char *listed = string_list_join(&names, ", ");
    const bool ok = !names.count || defaults == 1 ||
                    fail_input(card->error,
                               "%s declares several configs (%.300s), and %s the default; give "
                               "exactly one of them `default: true`",
                               card->path, listed, defaults ? "more than one is" : "none is");
    free(listed);
    string_list_free(&names);
    return ok;
}

// In a pattern, a component that starts with ** becomes two: ** itself, and a pattern for a name.
static void add_components(StringList *components, const char *path, bool is_pattern) {
    for (size_t size; *path; path += size + (path[size] == '/')) {
        size = strcspn(path, "/");
        const bool is_recursive = is_pattern && starts_with(path, "**");
        if (is_recursive)
            string_list_add(components, "**");
        if (is_recursive && (size > 2 || !path[size]))
            string_list_take(components, string_format("*%.*s", (int)size - 2, path + 2));
        if (!is_recursive && size > (*path == '.'))
            string_list_take(components, allocated(strndup(path, size)));
    }
}

// A ** matches any number of folders. After a mismatch, the latest ** takes one more folder.
static bool matches(const StringList *pattern, const StringList *path) {
    size_t p = 0, after_stars = 0, retry = 0;
    for (size_t at = 0; at < path->count;) {
        if (p < pattern->count && strcmp(pattern->items[p], "**") == 0)
            after_stars = ++p, retry = at;
        else if (p < pattern->count && !fnmatch(pattern->items[p], path->items[at], FNM_NOESCAPE))
            p++, at++;
        else if (after_stars)
            p = after_stars, at = ++retry;
        else
            return false;
    }
    return p == pattern->count;
}

// Keeps the files that match, and returns how many do. A file in two splits goes to the held-out
// one. If `split` is NULL, the files' names will decide their splits.
static size_t keep_matches(const Card *card, const char *pattern, const DataSplit *split) {
    StringList components = {0};
    add_components(&components, card->data_dir, false);
    add_components(&components, pattern, true);
    size_t count = 0;
    for (size_t i = 0; i < card->file_count; i++) {
        InputFile *input = &card->files[i];
        if (!matches(&components, &card->components[i]))
            continue;
        count++;
        input->is_skipped = false;
        input->is_declared |= split != NULL;
        if (split && *split > input->split)
            input->split = *split;
    }
    string_list_free(&components);
    return count;
}

// A download may leave out the splits that it does not need, so only the others must be complete.
static bool keep_split(const Card *card, const char *name, const YamlNode *patterns) {
    const DataSplit split = split_from_name(name, name + strlen(name));
    const bool is_needed = card->use == FOR_TRAINING ? split <= SPLIT_TRAIN : split > SPLIT_TRAIN;
    size_t count = 0;
    for (size_t i = 0; i < item_count(patterns); i++) {
        const char *pattern = item_at(patterns, i)->text;
        if (!pattern)
            return fail_input(card->error, "%s:%zu: expected a path or a pattern", card->path,
                              item_at(patterns, i)->line);
        const size_t found = keep_matches(card, pattern, &split);
        count += found;
        const bool is_last = i + 1 == item_count(patterns);
        if (is_needed && !found && (!strpbrk(pattern, "*?[") || (is_last && !count)))
            return fail_input(card->error,
                              "%s puts %s in the split `%s`, but no data file matches it; download "
                              "that split",
                              card->path, pattern, name);
    }
    return true;
}

static bool keep_declared(const Card *card, const YamlNode *data_files) {
    if (!data_files) {
        keep_matches(card, "**", NULL);
        return true;
    }
    const size_t count = item_count(data_files);
    if (!count || item_at(data_files, 0)->text)
        return keep_split(card, "train", data_files);
    bool has_train = false;
    for (size_t i = 0; i < count; i++) {
        const YamlNode *item = item_at(data_files, i);
        const char *name = member_text(item, "split");
        if (!name || !member(item, "path"))
            return fail_input(card->error,
                              "%s:%zu: each item of `data_files` needs a `split` and "
                              "a `path`",
                              card->path, item->line);
        has_train |= split_from_name(name, name + strlen(name)) == SPLIT_TRAIN;
    }
    for (size_t i = 0; i < count; i++) {
        const char *name = member_text(item_at(data_files, i), "split");
        const bool is_other = !split_from_name(name, name + strlen(name));
        if (is_other && !has_train && count > 1 && card->use == FOR_TRAINING)
            return fail_input(card->error,
                              "%s declares several splits, such as `%s`, but no train split; "
                              "rename one of them `train`",
                              card->path, name);
        if (!(is_other && has_train) &&
            !keep_split(card, name, member(item_at(data_files, i), "path")))
            return false;
    }
    return true;
}

static bool apply_config(Card *card, const YamlNode *config) {
    const char *data_dir = member_text(config, "data_dir");
    card->data_dir = data_dir ? data_dir : "";
    card->components = allocate(card->file_count, sizeof *card->components);
    for (size_t i = 0; i < card->file_count; i++) {
        InputFile *input = &card->files[i];
        char *path = string_format("%s%s", input->path + strlen(card->folder),
                                   input->kind == INPUT_PREPARED ? ".bin" : "");
        add_components(&card->components[i], path, false);
        free(path);
        input->is_skipped = true;
    }
    const bool ok = keep_declared(card, member(config, "data_files"));
    for (size_t i = 0; i < card->file_count; i++)
        string_list_free(&card->components[i]);
    free(card->components);
    return ok;
}

bool dataset_card_apply(const char *folder, InputFile *files, size_t count, InputUse use,
                        Error *error) {
    // The `configs` of .huggingface.yaml take the place of those of README.md.
    static const char *const NAMES[] = {".huggingface.yaml", "README.md"};
    YamlNode *root = NULL;
    bool ok = true;
    for (size_t i = 0; ok && !root && i < COUNT_OF(NAMES); i++) {
        char *path = string_format("%s/%s", folder, NAMES[i]);
        Card card = {folder, path, .files = files, .file_count = count, .use = use, .error = error};
        ok = read_configs(path, &root, error);
        const YamlNode *configs = root ? member(root, "configs") : NULL, *config = NULL;
        if (configs)
            ok = choose_config(&card, configs, &config) && (!config || apply_config(&card, config));
        free(path);
    }
    yaml_free(root);
    if (ok)
        return true;
    const Error cause = *error;
    error_set(
        error, cause.kind,
        "%s. To bypass the dataset card, name the files in data.path and data.validation_path",
        cause.message);
    return false;
}
