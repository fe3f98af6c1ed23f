#include "io/data/inputs.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/text.h"
#include "config/stored_run.h"
#include "io/data/cache.h"
#include "io/data/dataset_card.h"
#include "io/data/indexed_files.h"
#include "io/storage/report_file.h"

enum { MAX_FOLDER_DEPTH = 32 };

void inputs_append(Inputs *inputs, InputFile input) {
    inputs->items = grow(inputs->items, inputs->count, sizeof *inputs->items);
    inputs->items[inputs->count++] = input;
}

void inputs_remove_skipped(Inputs *inputs) {
    size_t kept = 0;
    for (size_t i = 0; i < inputs->count; i++) {
        if (inputs->items[i].is_skipped)
            free(inputs->items[i].path);
        else
            inputs->items[kept++] = inputs->items[i];
    }
    inputs->count = kept;
}

// Counts the files that were skipped for one reason, so that a single note covers them all.
typedef struct {
    size_t count;
    char *first;
} SkippedFiles;

static void record_skipped(SkippedFiles *files, const char *path) {
    if (!files->count++)
        files->first = string_copy(path);
}

static void note_skipped(const DataContext *context, SkippedFiles *files, const char *reason) {
    if (files->count == 1)
        note(context->notes, "skipped %s, as %s", files->first, reason);
    else if (files->count)
        note(context->notes, "skipped %s and %zu more, as %s", files->first, files->count - 1,
             reason);
    free(files->first);
}

typedef struct {
    DataContext *context;
    const char *path; // the file, folder or pattern
    const char *cache, *output;
    bool is_pattern;
    bool takes_all_names; // the pattern ends in /*, so it is filtered like a folder
    size_t root_size;     // split names are looked for only after this many bytes of a path
    Inputs found;
    SkippedFiles empty, metadata, secrets, undeclared;
} FileWalk;

static bool is_of_dataset(const char *path) {
    char *prefix = dataset_file_prefix(path);
    const bool found = prefix;
    free(prefix);
    return found;
}

// An empty file of an indexed dataset is not skipped, so that opening it reports the damage.
static bool is_empty(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) && !status.st_size &&
           !is_of_dataset(path);
}

// Whether the dataset was already found. Names are sorted, so only the last few need checking.
static bool has_dataset(const FileWalk *walk, const char *prefix) {
    for (size_t i = walk->found.count; i > 0; i--) {
        const InputFile *input = &walk->found.items[i - 1];
        if (strncmp(input->path, prefix, strlen(prefix)) != 0)
            break;
        if (input->kind == INPUT_PREPARED && strcmp(input->path, prefix) == 0)
            return true;
    }
    return false;
}

static bool is_written_by_moxie(const FileWalk *walk, const char *path) {
    return strcmp(path, walk->context->recipe->out) == 0 || strcmp(path, walk->cache) == 0 ||
           dataset_file_is_temporary(path) ||
           (!data_is_version_1(walk->context) &&
            (ends_with(path, ".html") ? file_is_report(path) : folder_has_run_recipe(path)));
}

static void add_file(FileWalk *walk, const char *path, bool in_folder) {
    data_report_progress(walk->context, "looking at", path, 0, 0);
    if (in_folder && is_empty(path)) {
        record_skipped(&walk->empty, path);
        return;
    }
    char *prefix = dataset_file_prefix(path);
    const bool is_found = in_folder || walk->is_pattern,
               is_output = prefix && is_found && walk->output && strcmp(prefix, walk->output) == 0,
               is_text = walk->context->recipe->data.format == DATA_TEXT && path_exists(path);
    if (is_found && !prefix && !data_is_version_1(walk->context) && is_secret(path))
        record_skipped(&walk->secrets, path);
    else if (!is_output && (!prefix || is_text))
        inputs_append(&walk->found,
                      (InputFile){string_copy(path), INPUT_TEXT, .in_folder = in_folder});
    else if (!is_output && !has_dataset(walk, prefix))
        inputs_append(&walk->found, (InputFile){string_copy(prefix), INPUT_PREPARED});
    free(prefix);
}

// Applies a folder's dataset card to the files that were found in it, which start at `first`.
static bool apply_card(FileWalk *walk, const char *folder, size_t first, Error *error) {
    if (data_is_version_1(walk->context) || first == walk->found.count)
        return true;
    Inputs files = {walk->found.items + first, walk->found.count - first};
    if (!dataset_card_apply(folder, files.items, files.count, walk->context->use, error))
        return false;
    // A dataset within a folder such as test/ stays held out, whatever its card calls its splits.
    const char *end = folder + strlen(folder);
    const DataSplit of_folder = split_from_name(folder + walk->root_size, end);
    for (InputFile *input = files.items; input < files.items + files.count; input++) {
        if (input->is_skipped)
            record_skipped(&walk->undeclared, input->path);
        else if (input->is_declared && of_folder > input->split)
            input->split = of_folder;
    }
    inputs_remove_skipped(&files);
    walk->found.count = first + files.count;
    return true;
}

// NOLINTNEXTLINE(misc-no-recursion): bounded by MAX_FOLDER_DEPTH
static bool add_path(FileWalk *walk, const char *path, int depth, Error *error) {
    const bool is_folder = path_is_folder(path);
    if ((depth > 0 || walk->takes_all_names) && !data_is_version_1(walk->context) &&
        is_metadata(last_component(path), is_folder)) {
        record_skipped(&walk->metadata, path);
        return true;
    }
    if (!is_folder) {
        add_file(walk, path, depth > 0);
        return true;
    }
    if (strcmp(path, walk->cache) == 0) // its entries would duplicate their sources
        return fail_input(error, "%s is also data.cache; give the cache a folder of its own", path);
    if (depth > MAX_FOLDER_DEPTH)
        return fail_input(error, "folders are nested too deeply, or in a loop, at %s", path);
    const size_t first = walk->found.count;
    StringList names;
    bool ok = folder_list(path, &names, error);
    for (size_t i = 0; ok && i < names.count; i++) {
        char *inner = string_format("%s/%s", path, names.items[i]);
        ok = is_written_by_moxie(walk, inner) || add_path(walk, inner, depth + 1, error);
        free(inner);
    }
    string_list_free(&names);
    return ok && apply_card(walk, path, first, error);
}

// Shells do not expand the pattern in data.path=shards/*.gz, so Moxie does.
static bool is_pattern(const char *path) {
    return strpbrk(path, "*?[") && !path_exists(path) && !is_of_dataset(path);
}

// Returns the existing folder that a pattern starts with. Its name is matched literally, so that a
// pattern such as "data [old]/*" works.
static char *leading_folders(const char *pattern) {
    char *folder = string_copy(pattern), *slash;
    do {
        slash = strrchr(folder, '/');
        *(slash ? slash : folder) = '\0';
    } while (*folder && !path_is_folder(folder));
    return folder;
}

static char *escape_folders(const char *pattern, const char *folder) {
    char *escaped = allocate(2 * strlen(pattern) + 1, 1), *end = escaped;
    for (const char *at = folder; *at; *end++ = *at++) {
        if (strchr("*?[\\", *at))
            *end++ = '\\';
    }
    stpcpy(end, pattern + strlen(folder));
    return escaped;
}

static bool add_matches(FileWalk *walk, const char *pattern, Error *error) {
    char *folder = leading_folders(pattern), *escaped = escape_folders(pattern, folder);
    walk->root_size = strlen(folder);
    walk->takes_all_names = strcmp(last_component(pattern), "*") == 0;
    free(folder);
    glob_t matches;
    bool ok =
        glob(escaped, 0, NULL, &matches) == 0 || fail_input(error, "no file matches %s", pattern);
    free(escaped);
    for (size_t i = 0; ok && i < matches.gl_pathc; i++)
        ok = is_written_by_moxie(walk, matches.gl_pathv[i]) ||
             add_path(walk, matches.gl_pathv[i], 0, error);
    globfree(&matches);
    return ok;
}

typedef enum { TYPE_OTHER, TYPE_JSON, TYPE_TEXT, TYPE_TABLE, TYPE_TOKENS } FileType;

// Only data files can belong to a split, so test_parser.c is not mistaken for a test split.
static FileType data_type(const InputFile *input) {
    static const char *const EXTENSIONS[][6] = {
        [TYPE_JSON] = {".jsonl", ".ndjson", ".json"},
        [TYPE_TEXT] = {".txt", ".text", ".md", ".raw", ".tokens"},
        [TYPE_TABLE] = {".csv", ".tsv", ".arrow", ".parquet"},
        [TYPE_TOKENS] = {".bin"}};
    if (input->kind == INPUT_PREPARED)
        return TYPE_TOKENS;
    for (FileType type = TYPE_JSON; type < COUNT_OF(EXTENSIONS); type++) {
        if (has_any_extension(input->path, EXTENSIONS[type]))
            return type;
    }
    // A name with no extension is text, as is one whose extension is a split, like wiki.valid.
    const char *dot = strrchr(last_component(input->path), '.');
    return !dot || text_is_among_any_case(dot, COMPRESSED_EXTENSIONS) ||
                   split_from_name(dot, dot + strlen(dot))
               ? TYPE_TEXT
               : TYPE_OTHER;
}

// Skips a folder's scripts, config files and images if data files make up over half of its bytes,
// not counting the images. In any other folder, such as one of source code, nothing is skipped.
static void skip_scripts(Inputs *found, const DataContext *context) {
    static const char *const EXTENSIONS[] = {".py",  ".ipynb", ".sh",  ".sbatch", ".yaml",
                                             ".yml", ".toml",  ".cfg", ".ini",    NULL};
    static const char *const IMAGES[] = {".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", NULL};
    int64_t balance = 0; // bytes of data files minus bytes of other files
    for (const InputFile *input = found->items; input < found->items + found->count; input++) {
        struct stat status;
        if (!has_any_extension(input->path, IMAGES) && stat(input->path, &status) == 0)
            balance += data_type(input) == TYPE_OTHER ? -status.st_size : status.st_size;
    }
    SkippedFiles scripts = {0}, images = {0};
    for (InputFile *input = found->items; input < found->items + found->count; input++) {
        const bool is_image = has_any_extension(input->path, IMAGES);
        input->is_skipped = balance > 0 && (is_image || has_any_extension(input->path, EXTENSIONS));
        if (input->is_skipped)
            record_skipped(is_image ? &images : &scripts, input->path);
    }
    inputs_remove_skipped(found);
    note_skipped(context, &scripts, "scripts and config files in a data folder are not read");
    note_skipped(context, &images, "images in a data folder are not read");
}

// A split name in the folder's path takes precedence over a split name in the file's name.
static DataSplit split_of(const InputFile *input, size_t root_size) {
    const char *path = input->path + root_size, *name = last_component(path);
    const DataSplit of_folder = split_from_name(path, name);
    return of_folder ? of_folder : split_from_name(name, name + strlen(name));
}

// Fails if there is nothing to train on, or if apparent training data would be skipped. As in
// Hugging Face's datasets, files without a split name are skipped when there is a train split.
static bool check_trainable(const FileWalk *walk, const size_t *counts, Error *error) {
    enum { MAX_OTHERS_PER_SPLIT_FILE = 4 };
    const Inputs *found = &walk->found;
    if (!counts[SPLIT_TRAIN])
        return counts[SPLIT_NONE] ||
               fail_input(error,
                          "%s has only validation and test files, such as %s; to train on one, "
                          "name it in data.path",
                          walk->path, found->items->path);
    const bool are_many =
        counts[SPLIT_NONE] > MAX_OTHERS_PER_SPLIT_FILE * (found->count - counts[SPLIT_NONE]);
    const InputFile *train = found->items;
    while (train->split != SPLIT_TRAIN)
        train++;
    for (const InputFile *input = found->items; input < found->items + found->count; input++) {
        if (!input->split && (are_many || data_type(input) == data_type(train)))
            return fail_input(
                error,
                "%s has files that are named for splits, such as %s, but %s belongs to no split; "
                "name the files in data.path and data.validation_path, or "
                "give %s/* to train on them all",
                walk->path, train->path, input->path, walk->path);
    }
    return true;
}

// Returns a bit mask of the splits to read. `counts` has the number of files in each split, and
// `has_others` says whether to read the files that belong to no split.
static unsigned wanted_splits(const DataContext *context, const size_t *counts, bool has_others) {
    if (context->use == FOR_EVALUATION)
        return 1U << (counts[SPLIT_TEST] ? SPLIT_TEST : SPLIT_VALIDATION);
    if (context->use == FOR_VALIDATION)
        return 1U << (counts[SPLIT_VALIDATION] ? SPLIT_VALIDATION : SPLIT_TEST) |
               (unsigned)has_others << SPLIT_NONE;
    return 1U << SPLIT_TRAIN | (unsigned)has_others << SPLIT_NONE |
           (unsigned)!context->recipe->data.validation_path.count << SPLIT_VALIDATION;
}

static void keep_splits(Inputs *found, const DataContext *context, unsigned wanted) {
    static const char *const REASONS[SPLIT_COUNT] = {
        "the folder has splits, and files outside them are not read",
        "a train split is not held out",
        "data.validation_path takes the place of a validation split",
        "a test split is kept for `moxie eval`"};
    SkippedFiles skipped[SPLIT_COUNT] = {0};
    for (InputFile *input = found->items; input < found->items + found->count; input++) {
        input->is_skipped = !(wanted >> input->split & 1);
        if (input->is_skipped)
            record_skipped(&skipped[input->split], input->path);
    }
    inputs_remove_skipped(found);
    for (DataSplit split = 0; split < SPLIT_COUNT; split++)
        note_skipped(context, &skipped[split],
                     context->use == FOR_EVALUATION ? "only a folder's held-out split is evaluated"
                                                    : REASONS[split]);
}

// Sets the split of each file found, and removes the splits that are not needed.
static bool select_splits(FileWalk *walk, Error *error) {
    const DataContext *context = walk->context;
    Inputs *found = &walk->found;
    size_t counts[SPLIT_COUNT] = {0};
    bool has_declared = false;
    for (InputFile *input = found->items; input < found->items + found->count; input++) {
        if (!input->is_declared && data_type(input) != TYPE_OTHER)
            input->split = split_of(input, walk->root_size);
        has_declared |= input->is_declared && input->split > SPLIT_TRAIN;
        counts[input->split]++;
    }
    // A pattern's matches are filtered by split only if all have split names and one is `train`,
    // or if a matched folder has a card that declares a held-out split.
    const bool has_held_out = counts[SPLIT_VALIDATION] || counts[SPLIT_TEST],
               uses_all_matches = walk->is_pattern && !has_declared &&
                                  (!counts[SPLIT_TRAIN] || counts[SPLIT_NONE]);
    const bool ignores_splits = !has_held_out || uses_all_matches ||
                                (context->use == FOR_EVALUATION && !counts[SPLIT_TRAIN]);
    if (!ignores_splits && context->use == FOR_TRAINING && !check_trainable(walk, counts, error))
        return false;
    if (!ignores_splits)
        keep_splits(found, context, wanted_splits(context, counts, !counts[SPLIT_TRAIN]));
    for (size_t i = 0; (ignores_splits || context->use == FOR_EVALUATION) && i < found->count; i++)
        found->items[i].split = SPLIT_NONE;
    for (size_t i = 0; context->use == FOR_TRAINING && i < found->count; i++) {
        if (found->items[i].split == SPLIT_VALIDATION) {
            note(context->notes,
                 "held out %zu file%s named for validation, such as %s; to train on one, name it "
                 "in data.path",
                 counts[SPLIT_VALIDATION], counts[SPLIT_VALIDATION] > 1 ? "s" : "",
                 found->items[i].path);
            break;
        }
    }
    return true;
}

static bool classify_all(FileWalk *walk, Error *error) {
    for (size_t i = 0; i < walk->found.count; i++) {
        InputFile *input = &walk->found.items[i];
        data_report_progress(walk->context, "looking at", input->path, 0, 0);
        if (input->kind != INPUT_PREPARED && !input_classify(walk->context, input, error))
            return false;
    }
    SkippedFiles tables = {0};
    for (size_t i = 0; i < walk->found.count; i++) {
        if (walk->found.items[i].is_skipped)
            record_skipped(&tables, walk->found.items[i].path);
    }
    inputs_remove_skipped(&walk->found);
    note_skipped(walk->context, &tables, "a table without rows is not data");
    return walk->found.count || fail_input(error, "%s has no files with content", walk->path);
}

static void note_plain_text_files(const DataContext *context, const char *folder, Inputs added) {
    size_t texts = 0;
    const char *first = NULL;
    for (size_t i = 0; i < added.count; i++) {
        if (added.items[i].kind == INPUT_TEXT && !texts++)
            first = added.items[i].path;
    }
    if (texts && texts < added.count)
        note(context->notes, "%zu of the %zu files in %s %s read as plain text, such as %s", texts,
             added.count, folder, texts > 1 ? "are" : "is", first);
}

bool inputs_add(Inputs *inputs, DataContext *context, const char *path, const char *output,
                Error *error) {
    if (strcmp(path, context->recipe->out) == 0)
        return fail_input(error, "%s is the run's own folder", path);
    char *cache = cache_folder(context);
    FileWalk walk = {context, path, cache, output, is_pattern(path), .root_size = strlen(path)};
    const bool has_splits =
        (walk.is_pattern || path_is_folder(path)) && !data_is_version_1(context);
    bool ok = walk.is_pattern ? add_matches(&walk, path, error) : add_path(&walk, path, 0, error);
    note_skipped(context, &walk.empty, "empty files are not data");
    note_skipped(context, &walk.metadata,
                 "READMEs, licenses, metadata, logs, backups and key files are not data");
    note_skipped(context, &walk.secrets,
                 "it seems to hold a key or a password; name it in data.path to train on it");
    note_skipped(
        context, &walk.undeclared,
        "only the train, validation and test splits of a dataset card's default config are read");
    if (has_splits && !walk.is_pattern && context->recipe->data.format != DATA_TEXT)
        skip_scripts(&walk.found, context);
    ok = ok && (walk.found.count || fail_input(error, "%s has no files with content", path)) &&
         (!has_splits || select_splits(&walk, error)) && classify_all(&walk, error);
    if (ok)
        note_plain_text_files(context, path, walk.found);
    for (size_t i = 0; i < walk.found.count; i++)
        inputs_append(inputs, walk.found.items[i]);
    free(walk.found.items);
    free(cache);
    return ok;
}

void inputs_free(Inputs *inputs) {
    for (size_t i = 0; i < inputs->count; i++)
        free(inputs->items[i].path);
    free(inputs->items);
    *inputs = (Inputs){0};
}

bool fail_mixed_inputs(const char *conversations, const char *other, Error *error) {
    return fail_input(error,
                      "%s holds conversations, but %s does not; to train on both, list each in "
                      "data.path and set data.weights",
                      conversations, other);
}
