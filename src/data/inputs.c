#include "data/inputs.h"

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

// The first that is not blank. Of one that is no object it may give only the start.
static bool read_first_line(const char *path, Bytes *text, Line *line, int64_t *number,
                            Error *error) {
    Stream *stream = stream_open(path, true, error);
    bool ok = stream, found = false;
    while (ok && !found && (ok = stream_fill(stream, text, 2 * text->size + 1, error))) {
        Line rest = {text->data, text->size};
        *line = (Line){0};
        for (*number = 0; rest.size && !line->size; ++*number)
            *line = line_take(&rest);
        found = stream_has_ended(stream) || text->size > LONGEST_LINE ||
                (line->size && (rest.size || *line->text != '{'));
    }
    stream_close(stream);
    return ok;
}

static bool classify_line(const Intake *intake, Line line, InputKind *kind, Error *error) {
    if (*line.text == '[')
        return fail_input(error, "this is a JSON array, but JSON Lines has one object on each "
                                 "line; `jq -c '.[]'` converts it");
    json_t *object = line_parse(line, error);
    *kind = object && line_is_conversation(intake, object) ? INPUT_CONVERSATIONS : INPUT_DOCUMENTS;
    const bool ok =
        object && (*kind == INPUT_CONVERSATIONS || line_text(intake, object, &(Line){0}, error));
    json_decref(object);
    return ok;
}

// The first line decides.
static bool classify_lines(const Intake *intake, const char *path, InputKind *kind, Error *error) {
    Bytes text = {0};
    Line line;
    int64_t number;
    const bool ok = read_first_line(path, &text, &line, &number, error) &&
                    (line.size || fail_input(error, "%s has only blank lines", path)) &&
                    (classify_line(intake, line, kind, error) ||
                     fail_within(error, "%s:%lld", path, (long long)number));
    bytes_free(&text);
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
    const bool is_json = has_extension(path, ".json");
    if (format == DATA_JSONL || has_extension(path, ".jsonl") || has_extension(path, ".ndjson") ||
        (is_json && !in_folder))
        return classify_lines(intake, path, &input->kind, error);
    InputKind kind;
    const bool has_lines = classify_lines(intake, path, &kind, &(Error){0});
    if (has_lines && !has_extension(path, ".txt"))
        input->kind = kind;
    else if (has_lines)
        note(intake->notes, "%s is read as plain text; for JSON Lines, set data.format=jsonl",
             path);
    else if (is_json)
        note(intake->notes, "%s is not JSON Lines of documents, so it is read as plain text", path);
    else if (has_extension(path, ".bin"))
        note(intake->notes, "%s has no .idx beside it, so it is read as plain text", path);
    return true;
}

static Input *append(Inputs *inputs, char *path, InputKind kind) {
    if ((inputs->count & (inputs->count - 1)) == 0) // room doubles at each power of two
        inputs->items = reallocate(inputs->items, 2 * inputs->count, sizeof *inputs->items);
    inputs->items[inputs->count] = (Input){path, kind};
    return &inputs->items[inputs->count++];
}

typedef struct {
    Inputs *inputs;
    Intake *intake;
    const char *cache, *output;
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

static bool add_file(const Walk *walk, const char *path, bool in_folder, Error *error) {
    Inputs *inputs = walk->inputs;
    intake_report(walk->intake, "looking at", path, 0, 0);
    if (in_folder && is_empty(path)) {
        string_list_take(walk->empty, string_copy(path));
        return true;
    }
    const bool is_text = walk->intake->recipe->data.format == DATA_TEXT && path_exists(path);
    char *prefix = is_text ? NULL : token_file_prefix(path);
    if (!prefix)
        return classify(walk->intake, append(inputs, string_copy(path), INPUT_TEXT), in_folder,
                        error);
    // A dataset in a folder comes once, in the place of its .bin.
    if (in_folder && (strcmp(path + strlen(prefix), ".bin") != 0 ||
                      (walk->output && strcmp(prefix, walk->output) == 0)))
        free(prefix);
    else
        append(inputs, prefix, INPUT_PREPARED);
    return true;
}

// NOLINTNEXTLINE(misc-no-recursion): bounded by MOST_FOLDER_DEPTH
static bool add_path(const Walk *walk, const char *path, int depth, Error *error) {
    if (!path_is_folder(path))
        return add_file(walk, path, depth > 0, error);
    if (depth > MOST_FOLDER_DEPTH)
        return fail_input(error, "folders are nested too deeply, or in a loop, at %s", path);
    StringList names;
    bool ok = folder_list(path, &names, error);
    for (size_t i = 0; ok && i < names.count; i++) {
        char *inner = string_format("%s/%s", path, names.items[i]);
        ok = strcmp(inner, walk->intake->recipe->out) == 0 || strcmp(inner, walk->cache) == 0 ||
             token_file_is_unfinished(inner) || add_path(walk, inner, depth + 1, error);
        free(inner);
    }
    string_list_free(&names);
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
    const bool ok = add_path(&(Walk){inputs, intake, cache, output, &empty}, path, 0, error) &&
                    (inputs->count > before ||
                     fail_input(error, "the folder %s has no files with content", path));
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
