#include "io/data/split_names.h"

#include <ctype.h>
#include <fnmatch.h>
#include <regex.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/text.h"
#include "io/data/classify.h"

static bool is_among(const char *word, size_t size, const char *const *words) {
    for (; *words; words++) {
        if (strlen(*words) == size && strncasecmp(word, *words, size) == 0)
            return true;
    }
    return false;
}

bool is_metadata(const char *name, bool is_folder) {
    // clang-format off
    static const char *const NAMES[] = {
        "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json",
        "dummy_data.zip", "croissant.json", "md5sums", "sha1sums", "sha256sums", "thumbs.db",
        "desktop.ini", "license-mit", "license-apache", NULL};
    static const char *const STEMS[] = {
        "readme", "license", "licence", "copying", "notice", "citation", "changelog", NULL};
    // clang-format on
    // Logs, editors' backups, private keys and other secrets.
    static const char *const STRAYS[] = {"*.log",
                                         "*.log.[0-9]*",
                                         "nohup.out",
                                         "slurm-*.out",
                                         "*~",
                                         "#*#",
                                         "*.bak",
                                         "*.orig",
                                         "*.swp",
                                         "*.pem",
                                         "*.key",
                                         "id_rsa*",
                                         "id_ecdsa*",
                                         "id_ed25519*",
                                         "*.env",
                                         "credentials",
                                         "credentials.json",
                                         "service?account*.json"};
    static const char *const EXTENSIONS[] = {"", ".md", ".txt", ".rst", ".cff", ".bib", NULL};
    if (is_folder)
        return starts_with(name, "__"); // __MACOSX, __pycache__
    for (size_t i = 0; i < COUNT_OF(STRAYS); i++) {
        if (fnmatch(STRAYS[i], name, FNM_CASEFOLD) == 0)
            return true;
    }
    const size_t stem = strcspn(name, ".");
    return is_among(name, strlen(name), NAMES) ||
           (is_among(name, stem, STEMS) && is_among(name + stem, strlen(name + stem), EXTENSIONS));
}

static bool matches(const char *pattern, const char *text) {
    regex_t compiled;
    if (regcomp(&compiled, pattern, REG_EXTENDED | REG_ICASE | REG_NOSUB) != 0)
        memory_ran_out();
    const bool found = regexec(&compiled, text, 0, NULL, 0) == 0;
    regfree(&compiled);
    return found;
}

bool is_secret(const char *path) {
    enum { MAX_BYTES = 4096, MAX_BYTES_BY_NAME = 512 };
    static const char NAMES[] =
        "(^|[^a-z]|api)(keys?|token|secrets?|passwords?|passwd|credentials?)([^a-z]|$)",
                      KEYS[] = "(^|[^a-z0-9])(sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[bp]-|AKIA|"
                               "AIza)[a-z0-9_-]{16}|BEGIN [A-Z ]*PRIVATE KEY";
    int64_t size = 0;
    char *text = path_is_file(path) ? file_read(path, MAX_BYTES, &size, &(Error){0}) : NULL;
    const bool found = text && (matches(KEYS, text) || (size <= MAX_BYTES_BY_NAME &&
                                                        matches(NAMES, last_component(path))));
    free(text);
    return found;
}

DataSplit split_of_words(const char *at, const char *end) {
    static const char *const WORDS[SPLIT_COUNT][9] = {
        [SPLIT_TRAIN] = {"train", "training", "trainset"},
        [SPLIT_VALIDATION] = {"validation", "valid", "dev", "val", "devset", "valset", "holdout",
                              "heldout"},
        [SPLIT_TEST] = {"test", "testing", "eval", "evaluation", "testset", "evalset"}};
    DataSplit found = SPLIT_NONE;
    for (size_t size; at < end; at += size + !isalpha((unsigned char)at[size])) {
        size = strcspn(at, "/-._ 0123456789");
        for (size_t i = 1; i < size; i++) // as in TestData
            size = islower((unsigned char)at[i - 1]) && isupper((unsigned char)at[i]) ? i : size;
        for (DataSplit split = found + 1; split < SPLIT_COUNT; split++)
            found = is_among(at, size, WORDS[split]) ? split : found;
    }
    return found;
}

typedef enum { TYPE_OTHER, TYPE_JSON, TYPE_TEXT, TYPE_TABLE, TYPE_TOKENS } FileType;

// Only the types that datasets come in have splits, so that test_parser.c has none.
static FileType data_type(const Input *input) {
    static const char *const EXTENSIONS[][6] = {
        [TYPE_JSON] = {".jsonl", ".ndjson", ".json"},
        [TYPE_TEXT] = {".txt", ".text", ".md", ".raw", ".tokens"},
        [TYPE_TABLE] = {".csv", ".tsv", ".arrow", ".parquet"},
        [TYPE_TOKENS] = {".bin"}};
    if (input->kind == INPUT_PREPARED)
        return TYPE_TOKENS;
    for (FileType type = TYPE_JSON; type < COUNT_OF(EXTENSIONS); type++) {
        for (const char *const *extension = EXTENSIONS[type]; *extension; extension++) {
            if (has_extension(input->path, *extension))
                return type;
        }
    }
    // The name may have no extension, or its split for one, as wiki.valid does.
    const char *dot = strrchr(last_component(input->path), '.');
    return !dot || strcasecmp(dot, ".gz") == 0 || strcasecmp(dot, ".zst") == 0 ||
                   split_of_words(dot, dot + strlen(dot))
               ? TYPE_TEXT
               : TYPE_OTHER;
}

static bool is_script(const Input *input) {
    static const char *const EXTENSIONS[] = {".py",  ".ipynb", ".sh",  ".sbatch", ".yaml",
                                             ".yml", ".toml",  ".cfg", ".ini"};
    for (size_t i = 0; i < COUNT_OF(EXTENSIONS); i++) {
        if (has_extension(input->path, EXTENSIONS[i]))
            return true;
    }
    return false;
}

void pass_over_scripts(Inputs *found, const DataContext *data_context) {
    int64_t balance = 0; // the bytes of data over those of other files
    for (const Input *input = found->items; input < found->items + found->count; input++) {
        struct stat status;
        if (stat(input->path, &status) == 0)
            balance += data_type(input) == TYPE_OTHER ? -status.st_size : status.st_size;
    }
    PassedOver scripts = {0};
    size_t kept = 0;
    for (size_t i = 0; i < found->count; i++) {
        const Input input = found->items[i];
        if (balance > 0 && is_script(&input)) {
            pass_over(&scripts, input.path);
            free(input.path);
        } else {
            found->items[kept++] = input;
        }
    }
    found->count = kept;
    note_passed_over(data_context, &scripts, "scripts and settings beside data are no data");
}

// A folder's name counts before a file's.
static DataSplit split_of(const Input *input, size_t root_size) {
    const char *path = input->path + root_size, *name = last_component(path);
    const DataSplit of_folder = split_of_words(path, name);
    return of_folder ? of_folder : split_of_words(name, name + strlen(name));
}

// Beside named splits, a file without one is left out, as `datasets` does. That is refused if it
// could be data that was meant to be trained on.
static bool check_unnamed(const Inputs *found, const size_t *counts, Search search, Error *error) {
    enum { MAX_OTHERS_A_SPLIT_FILE = 4 };
    const bool are_many =
        counts[SPLIT_NONE] > MAX_OTHERS_A_SPLIT_FILE * (found->count - counts[SPLIT_NONE]);
    const Input *train = found->items;
    while (train->split != SPLIT_TRAIN)
        train++;
    for (const Input *input = found->items; input < found->items + found->count; input++) {
        if (!input->split && (are_many || data_type(input) == data_type(train)))
            return fail_input(error,
                              "%s has files that are named for splits, such as %s, but %s is of no "
                              "split; name the files in data.path and data.validation_path, or "
                              "give %s/* to train on them all",
                              search.path, train->path, input->path, search.path);
    }
    return true;
}

// The splits that are wanted, as a bit for each.
static unsigned wanted_splits(const DataContext *data_context, const size_t *counts,
                              bool has_others) {
    if (data_context->use == FOR_EVALUATION)
        return 1U << (counts[SPLIT_TEST] ? SPLIT_TEST : SPLIT_VALIDATION);
    if (data_context->use == FOR_VALIDATION)
        return 1U << (counts[SPLIT_VALIDATION] ? SPLIT_VALIDATION : SPLIT_TEST) |
               (unsigned)has_others << SPLIT_NONE;
    return 1U << SPLIT_TRAIN | (unsigned)has_others << SPLIT_NONE |
           (unsigned)!data_context->recipe->data.validation_path.count << SPLIT_VALIDATION;
}

static void keep_splits(Inputs *found, const DataContext *data_context, unsigned wanted) {
    static const char *const REASONS[SPLIT_COUNT] = {
        "the folder has splits, and only their files are read", "a train split is not held out",
        "data.validation_path takes the place of a validation split",
        "a test split is kept for `moxie eval`"};
    PassedOver passed[SPLIT_COUNT] = {0};
    size_t kept = 0;
    for (size_t i = 0; i < found->count; i++) {
        const Input input = found->items[i];
        if (wanted >> input.split & 1) {
            found->items[kept++] = input;
        } else {
            pass_over(&passed[input.split], input.path);
            free(input.path);
        }
    }
    found->count = kept;
    for (DataSplit split = 0; split < SPLIT_COUNT; split++)
        note_passed_over(data_context, &passed[split],
                         data_context->use == FOR_EVALUATION
                             ? "only a folder's held-out split is evaluated"
                             : REASONS[split]);
}

bool select_splits(Inputs *found, const DataContext *data_context, Search search, Error *error) {
    size_t counts[SPLIT_COUNT] = {0};
    for (Input *input = found->items; input < found->items + found->count; input++) {
        input->split =
            data_type(input) == TYPE_OTHER ? SPLIT_NONE : split_of(input, search.root_size);
        counts[input->split]++;
    }
    // A pattern is a choice of files already, unless it has only caught a whole set of splits.
    const bool has_held_out = counts[SPLIT_VALIDATION] || counts[SPLIT_TEST],
               is_choice = search.is_pattern && (!counts[SPLIT_TRAIN] || counts[SPLIT_NONE]);
    if (!has_held_out || is_choice ||
        (data_context->use == FOR_EVALUATION && !counts[SPLIT_TRAIN])) {
        for (size_t i = 0; i < found->count; i++)
            found->items[i].split = SPLIT_NONE;
        return true;
    }
    if (data_context->use == FOR_TRAINING && !counts[SPLIT_TRAIN] && !counts[SPLIT_NONE])
        return fail_input(error,
                          "%s has only validation and test files, such as %s; to train on one, "
                          "name it in data.path",
                          search.path, found->items->path);
    if (data_context->use == FOR_TRAINING && counts[SPLIT_TRAIN] &&
        !check_unnamed(found, counts, search, error))
        return false;
    keep_splits(found, data_context, wanted_splits(data_context, counts, !counts[SPLIT_TRAIN]));
    if (data_context->use == FOR_EVALUATION) { // it reads them as one
        for (size_t i = 0; i < found->count; i++)
            found->items[i].split = SPLIT_NONE;
    }
    for (size_t i = 0; data_context->use == FOR_TRAINING && i < found->count; i++) {
        if (found->items[i].split == SPLIT_VALIDATION) {
            note(data_context->notes,
                 "held out %zu file%s named for validation, such as %s; to train on one, name it "
                 "in data.path",
                 counts[SPLIT_VALIDATION], counts[SPLIT_VALIDATION] > 1 ? "s" : "",
                 found->items[i].path);
            break;
        }
    }
    return true;
}
