#include "io/data/file_names.h"

#include <ctype.h>
#include <fnmatch.h>
#include <regex.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/text.h"

static bool is_among(const char *word, size_t size, const char *const *words) {
    for (; *words; words++) {
        if (strlen(*words) == size && strncasecmp(word, *words, size) == 0)
            return true;
    }
    return false;
}

const char *const COMPRESSED_EXTENSIONS[] = {".gz", ".zst", ".zstd", NULL};

bool has_extension(const char *path, const char *extension) {
    const char *dot = strrchr(path, '.');
    const bool compressed = dot && text_is_among_any_case(dot, COMPRESSED_EXTENSIONS);
    const size_t end = compressed ? (size_t)(dot - path) : strlen(path), size = strlen(extension);
    return end > size && strncasecmp(path + end - size, extension, size) == 0;
}

bool has_any_extension(const char *path, const char *const *extensions) {
    while (*extensions && !has_extension(path, *extensions))
        extensions++;
    return *extensions;
}

bool is_metadata(const char *name, bool is_folder) {
    // clang-format off
    static const char *const NAMES[] = {
        "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json",
        "dummy_data.zip", "croissant.json", "md5sums", "sha1sums", "sha256sums", "thumbs.db",
        "desktop.ini", "license-mit", "license-apache", "_metadata", "_common_metadata", NULL};
    static const char *const STEMS[] = {
        "readme", "license", "licence", "copying", "notice", "citation", "changelog", NULL};
    // Logs, editors' backups, private keys and other secrets, and the caches of Dataset.map().
    static const char *const PATTERNS[] = {
        "*.log", "*.log.[0-9]*", "nohup.out", "slurm-*.out",
        "*~", "#*#", "*.bak", "*.orig", "*.swp",
        "*.pem", "*.key", "id_rsa*", "id_ecdsa*", "id_ed25519*",
        "*.env", "credentials", "credentials.json", "service?account*.json",
        "cache-*.arrow"};
    // clang-format on
    static const char *const EXTENSIONS[] = {"", ".md", ".txt", ".rst", ".cff", ".bib", NULL};
    if (is_folder)
        return starts_with(name, "__"); // __MACOSX, __pycache__
    for (size_t i = 0; i < COUNT_OF(PATTERNS); i++) {
        if (fnmatch(PATTERNS[i], name, FNM_CASEFOLD) == 0)
            return true;
    }
    const size_t stem = strcspn(name, ".");
    return text_is_among_any_case(name, NAMES) ||
           (is_among(name, stem, STEMS) && text_is_among_any_case(name + stem, EXTENSIONS));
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
        "(^|[^a-z]|api)(keys?|token|secrets?|passwords?|passwd|credentials?|netrc)([^a-z]|$)";
    static const char KEYS[] =
        "(^|[^a-z0-9])(sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[bp]-|AKIA|AIza)[a-z0-9_-]{16}"
        "|BEGIN [A-Z ]*PRIVATE KEY|://[a-z0-9_.-]+:[^@/ ]+@";
    int64_t size = 0;
    char *text = path_is_file(path) ? file_read(path, MAX_BYTES, &size, &(Error){0}) : NULL;
    const bool found = text && (matches(KEYS, text) || (size <= MAX_BYTES_BY_NAME &&
                                                        matches(NAMES, last_component(path))));
    free(text);
    return found;
}

DataSplit split_from_name(const char *at, const char *end) {
    static const char *const WORDS[SPLIT_COUNT][9] = {
        [SPLIT_TRAIN] = {"train", "training", "trainset"},
        [SPLIT_VALIDATION] = {"validation", "valid", "dev", "val", "devset", "valset", "holdout",
                              "heldout"},
        [SPLIT_TEST] = {"test", "testing", "eval", "evaluation", "testset", "evalset"}};
    DataSplit found = SPLIT_NONE;
    for (size_t size; at < end; at += size + !isalpha((unsigned char)at[size])) {
        size = strcspn(at, "/-._ 0123456789");
        for (size_t i = 1; i < size; i++) // camel case separates words too
            size = islower((unsigned char)at[i - 1]) && isupper((unsigned char)at[i]) ? i : size;
        for (DataSplit split = found + 1; split < SPLIT_COUNT; split++)
            found = is_among(at, size, WORDS[split]) ? split : found;
    }
    return found;
}
