#include "data/inputs.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/file.h"
#include "data/cache.h"
#include "data/json_lines.h"
#include "data/stream.h"
#include "data/token_file.h"

enum { MOST_FOLDER_DEPTH = 32 };

// Before any extension that stands for compression.
static bool has_extension(const char *path, const char *extension) {
    const char *dot = strrchr(path, '.');
    const bool compressed = dot && (strcasecmp(dot, ".gz") == 0 || strcasecmp(dot, ".zst") == 0 ||
                                    strcasecmp(dot, ".zstd") == 0);
    const size_t end = compressed ? (size_t)(dot - path) : strlen(path), size = strlen(extension);
    return end > size && strncasecmp(path + end - size, extension, size) == 0;
}

static bool check_readable(const Input *input, const Bytes *head, Error *error) {
    static const char EXPORT[] = "export it as JSON Lines", UNPACK[] = "unpack it first";
    static const struct {
        size_t at;
        const char *magic, *name, *remedy;
    } FOREIGN[] = {
        {0, "PAR1\x15", "a Parquet file", EXPORT},
        {0, "ARROW1", "an Arrow file", EXPORT},
        {0, "\xFF\xFF\xFF\xFF", "an Arrow file", EXPORT},
        {0, "PK\x03\x04", "compressed with zip", UNPACK},
        {0, "\xFD\x37zXZ", "compressed with xz", UNPACK},
        {4, "1AY&SY", "compressed with bzip2", UNPACK},
        {0, "\x04\x22\x4D\x18", "compressed with lz4", UNPACK},
    };
    for (size_t i = 0; i < COUNT_OF(FOREIGN); i++) {
        const size_t at = FOREIGN[i].at;
        if (head->size > at && bytes_start_with(head->data + at, head->size - at, FOREIGN[i].magic))
            return fail_input(error, "%s is %s; %s", input->path, FOREIGN[i].name,
                              FOREIGN[i].remedy);
    }
    return !(input->is_compressed && has_extension(input->path, ".tar")) ||
           fail_input(error, "%s is a compressed archive; %s", input->path, UNPACK);
}

static bool read_head(Input *input, bool checks, Error *error) {
    Bytes head = {0};
    Stream *stream = stream_open(input->path, false, error);
    if (!stream)
        return false;
    input->is_compressed = stream_is_compressed(stream);
    input->size = stream_size(stream);
    const bool ok =
        stream_fill(stream, &head, 1, error) && (!checks || check_readable(input, &head, error));
    stream_close(stream);
    bytes_free(&head);
    return ok;
}

// How a file begins.
typedef struct {
    Bytes text;
    Line line; // the first that is not blank; of one that is no object, perhaps only the start
    int64_t number;
    Line rest;
} Opening;

static bool read_opening(const char *path, Opening *o, Error *error) {
    Stream *stream = stream_open(path, true, error);
    bool ok = stream, found = false;
    while (ok && !found && (ok = stream_fill(stream, &o->text, 2 * o->text.size + 1, error))) {
        o->rest = (Line){o->text.data, o->text.size};
        o->line = (Line){0};
        for (o->number = 0; o->rest.size && !o->line.size; o->number++)
            o->line = line_take(&o->rest);
        found = stream_has_ended(stream) || o->text.size > LONGEST_LINE ||
                (o->line.size && (o->rest.size || *o->line.text != '{'));
    }
    stream_close(stream);
    return ok;
}

// A whole object on the first line, with another after it, is JSON Lines whatever its keys.
static bool classify_opening(const Intake *intake, Opening o, InputKind *kind, Error *error) {
    if (*o.line.text == '[')
        return fail_input(error, "this is a JSON array, but JSON Lines has one object on each "
                                 "line; `jq -c '.[]'` converts it");
    json_t *object = line_parse(o.line, error);
    if (!object)
        return false;
    const bool is_conversation = line_is_conversation(intake, object),
               ok = is_conversation || line_text(intake, object, &(Line){0}, error);
    json_decref(object);
    Line next = {0};
    while (o.rest.size && !next.size)
        next = line_take(&o.rest);
    if (ok || (next.size && *next.text == '{'))
        *kind = is_conversation ? INPUT_CONVERSATIONS : INPUT_DOCUMENTS;
    return ok;
}

// It leaves `kind` alone unless the file is JSON Lines, which it may be even if this fails.
static bool classify_lines(const Intake *intake, const char *path, InputKind *kind, Error *error) {
    Opening opening = {0};
    const bool ok = read_opening(path, &opening, error) &&
                    (opening.line.size || fail_input(error, "%s has only blank lines", path)) &&
                    (classify_opening(intake, opening, kind, error) ||
                     fail_within(error, "%s:%lld", path, (long long)opening.number));
    bytes_free(&opening.text);
    return ok;
}

static bool classify(const Intake *intake, Input *input, bool in_folder, Error *error) {
    const DataFormat format = intake->recipe->data.format;
    const char *path = input->path;
    if (!read_head(input, format != DATA_TEXT, error))
        return false;
    if (format == DATA_TEXT)
        return true;
    // A folder of source code has .json files that are only text.
    const bool is_json = has_extension(path, ".json"),
               must_be_lines = format == DATA_JSONL || has_extension(path, ".jsonl") ||
                               has_extension(path, ".ndjson") || (is_json && !in_folder);
    InputKind kind = INPUT_TEXT;
    const bool is_usable = classify_lines(intake, path, &kind, error);
    if (must_be_lines || (kind != INPUT_TEXT && !has_extension(path, ".txt"))) {
        input->kind = kind;
        return is_usable;
    }
    if (kind != INPUT_TEXT)
        note(intake->notes, "%s is read as plain text; for JSON Lines, set data.format=jsonl",
             path);
    else if (is_json)
        note(intake->notes, "%s is not JSON Lines of documents, so it is read as plain text", path);
    else if (has_extension(path, ".bin"))
        note(intake->notes, "%s has no .idx beside it, so it is read as plain text", path);
    return true;
}

static Input *append(Inputs *inputs, char *path, InputKind kind) {
    inputs->items = grow(inputs->items, inputs->count, sizeof *inputs->items);
    inputs->items[inputs->count] = (Input){path, kind};
    return &inputs->items[inputs->count++];
}

typedef struct {
    Inputs *inputs;
    Intake *intake;
    const char *cache, *output;
    size_t first; // of the inputs that it adds
    bool is_pattern;
    StringList *empty; // the files that were passed over
} Walk;

// Of a dataset, an empty file is damage, which opening it reports.
static bool is_empty(const char *path) {
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode) || status.st_size > 0)
        return false;
    char *prefix = token_file_prefix(path);
    const bool is_alone = !prefix;
    free(prefix);
    return is_alone;
}

// Whether another of its files came before. Names come in order, so only its namesakes lie between.
static bool has_dataset(const Walk *walk, const char *prefix) {
    for (size_t i = walk->inputs->count; i > walk->first; i--) {
        const Input *input = &walk->inputs->items[i - 1];
        if (strncmp(input->path, prefix, strlen(prefix)) != 0)
            break;
        if (input->kind == INPUT_PREPARED && strcmp(input->path, prefix) == 0)
            return true;
    }
    return false;
}

static bool is_moxies_own(const Walk *walk, const char *path) {
    return strcmp(path, walk->intake->recipe->out) == 0 || strcmp(path, walk->cache) == 0 ||
           token_file_is_unfinished(path);
}

static bool add_file(const Walk *walk, const char *path, bool in_folder, Error *error) {
    Inputs *inputs = walk->inputs;
    intake_report(walk->intake, "looking at", path, 0, 0);
    if (in_folder && is_empty(path)) {
        string_list_take(walk->empty, string_copy(path));
        return true;
    }
    char *prefix = token_file_prefix(path);
    const bool is_output = prefix && (in_folder || walk->is_pattern) && walk->output &&
                           strcmp(prefix, walk->output) == 0,
               is_text = walk->intake->recipe->data.format == DATA_TEXT && path_exists(path);
    bool ok = true;
    if (!is_output && (!prefix || is_text))
        ok =
            classify(walk->intake, append(inputs, string_copy(path), INPUT_TEXT), in_folder, error);
    else if (!is_output && !has_dataset(walk, prefix))
        append(inputs, string_copy(prefix), INPUT_PREPARED);
    free(prefix);
    return ok;
}

// NOLINTNEXTLINE(misc-no-recursion): bounded by MOST_FOLDER_DEPTH
static bool add_path(const Walk *walk, const char *path, int depth, Error *error) {
    if (!path_is_folder(path))
        return add_file(walk, path, depth > 0, error);
    if (strcmp(path, walk->cache) == 0) // its entries would be read beside what they came from
        return fail_input(error, "%s is also data.cache; give the cache a folder of its own", path);
    if (depth > MOST_FOLDER_DEPTH)
        return fail_input(error, "folders are nested too deeply, or in a loop, at %s", path);
    StringList names;
    bool ok = folder_list(path, &names, error);
    for (size_t i = 0; ok && i < names.count; i++) {
        char *inner = string_format("%s/%s", path, names.items[i]);
        ok = is_moxies_own(walk, inner) || add_path(walk, inner, depth + 1, error);
        free(inner);
    }
    string_list_free(&names);
    return ok;
}

// No shell expands the pattern in data.path=shards/*.gz.
static bool is_pattern(const char *path) {
    char *prefix = token_file_prefix(path);
    const bool is_name = prefix || path_exists(path);
    free(prefix);
    return !is_name && strpbrk(path, "*?[");
}

// The folders that it starts with are only names, even one such as "data [old]".
static char *escape_folders(const char *pattern) {
    char *folder = string_copy(pattern), *slash;
    do {
        slash = strrchr(folder, '/');
        *(slash ? slash : folder) = '\0';
    } while (*folder && !path_is_folder(folder));
    char *escaped = allocate(2 * strlen(pattern) + 1, 1), *end = escaped;
    for (const char *at = folder; *at; *end++ = *at++) {
        if (strchr("*?[\\", *at))
            *end++ = '\\';
    }
    stpcpy(end, pattern + strlen(folder));
    free(folder);
    return escaped;
}

static bool add_matches(const Walk *walk, const char *pattern, Error *error) {
    char *escaped = escape_folders(pattern);
    glob_t matches;
    bool ok =
        glob(escaped, 0, NULL, &matches) == 0 || fail_input(error, "no file matches %s", pattern);
    free(escaped);
    for (size_t i = 0; ok && i < matches.gl_pathc; i++)
        ok = is_moxies_own(walk, matches.gl_pathv[i]) ||
             add_path(walk, matches.gl_pathv[i], 0, error);
    globfree(&matches);
    return ok;
}

// A README beside a dataset's files would be trained on too.
static void note_stray_text(const Intake *intake, const char *folder, Inputs added) {
    size_t texts = 0;
    const char *first = NULL;
    for (size_t i = 0; i < added.count; i++) {
        if (added.items[i].kind == INPUT_TEXT && !texts++)
            first = added.items[i].path;
    }
    if (texts && texts < added.count)
        note(intake->notes, "%zu of the %zu files in %s %s read as plain text, such as %s", texts,
             added.count, folder, texts > 1 ? "are" : "is", first);
}

bool inputs_add(Inputs *inputs, Intake *intake, const char *path, const char *output,
                Error *error) {
    if (strcmp(path, intake->recipe->out) == 0)
        return fail_input(error, "%s is the run's own folder", path);
    const size_t before = inputs->count;
    char *cache = cache_folder(intake);
    StringList empty = {0};
    const Walk walk = {inputs, intake, cache, output, before, is_pattern(path), &empty};
    const bool ok =
        (walk.is_pattern ? add_matches(&walk, path, error) : add_path(&walk, path, 0, error)) &&
        (inputs->count > before || fail_input(error, "%s has no files with content", path));
    if (ok && empty.count)
        note(intake->notes, "passed over %zu empty file%s in %s, such as %s", empty.count,
             empty.count > 1 ? "s" : "", path, empty.items[0]);
    string_list_free(&empty);
    free(cache);
    if (ok)
        note_stray_text(intake, path, (Inputs){inputs->items + before, inputs->count - before});
    return ok;
}

void inputs_free(Inputs *inputs) {
    for (size_t i = 0; i < inputs->count; i++)
        free(inputs->items[i].path);
    free(inputs->items);
    *inputs = (Inputs){0};
}

bool refuse_mixture(const char *conversations, const char *other, Error *error) {
    return fail_input(error,
                      "%s holds conversations, but %s does not; to train on both, list each in "
                      "data.path and set data.weights",
                      conversations, other);
}

void inputs_note_idle_field(const Intake *intake, bool has_documents) {
    if (intake->recipe->data.field && !has_documents)
        note(intake->notes, "data.field has no effect without raw documents in JSON Lines");
}
