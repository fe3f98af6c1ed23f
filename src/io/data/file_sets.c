#include "io/data/file_sets.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "io/data/cache.h"
#include "io/data/columns.h"
#include "io/data/indexed_files.h"
#include "io/data/json_lines.h"
#include "io/data/stream.h"

typedef struct {
    InputFile *input;
    uint64_t key;
    size_t order;
    const InputFile *original; // NULL unless this is a duplicate
} ComparedFile;

static int compare_files(const void *first, const void *second) {
    const ComparedFile *a = first, *b = second;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key)
                            : (a->order > b->order) - (a->order < b->order);
}

static void mark_equal_keys(ComparedFile *files, size_t count) {
    qsort(files, count, sizeof *files, compare_files);
    for (size_t i = 1, first = 0; i < count; i++) {
        if (files[i].key != files[first].key)
            first = i;
        else if (!files[i].original)
            files[i].original = files[first].input;
    }
}

// Hashes a file's device and inode, which all of its names and links share.
static uint64_t identity_of(const ComparedFile *file) {
    const InputFile *input = file->input;
    char *path = input->kind == INPUT_PREPARED ? dataset_file_path(input->path, FILE_BIN)
                                               : string_copy(input->path);
    struct stat s;
    const bool exists = stat(path, &s) == 0;
    free(path);
    if (!exists)
        return file->order;
    const uint64_t metadata[] = {s.st_dev, s.st_ino, (uint64_t)s.st_size, input->head_hash};
    return XXH3_64bits(metadata, sizeof metadata);
}

static bool hash_content(DataContext *context, const void *argument, uint64_t *hash, Error *error) {
    const InputFile *input = argument;
    XXH3_state_t *state = allocated(XXH3_createState());
    XXH3_64bits_reset(state);
    Bytes block = {0};
    InputStream *stream = stream_open(input->path, input->is_encoded, error);
    bool ok = stream;
    while (ok && !stream->has_ended && (ok = stream_fill(stream, &block, 1, error))) {
        XXH3_64bits_update(state, block.data, block.size);
        block.size = 0;
        data_report_progress(context, "comparing", input->path, stream->position, input->size);
    }
    *hash = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    bytes_free(&block);
    stream_close(stream);
    return ok;
}

// Marks files with identical content. A file is read in full only if another starts the same way.
static bool mark_equal_content(ComparedFile *files, size_t count, DataContext *context,
                               Error *error) {
    for (ComparedFile *file = files; file < files + count; file++) {
        const bool is_compared = !file->original && file->input->kind != INPUT_PREPARED;
        file->key = is_compared ? file->input->head_hash : file->order;
    }
    qsort(files, count, sizeof *files, compare_files);
    uint64_t previous = 0;
    for (size_t i = 0; i < count; i++) {
        InputFile *input = files[i].input;
        const uint64_t head = files[i].key;
        const bool is_shared =
            (i && head == previous) || (i + 1 < count && head == files[i + 1].key);
        const CachedValue content = {
            ".hash", {&input->path, 1}, hash_content, input, .variant = 1 + input->is_encoded};
        if (is_shared && !input->is_short &&
            !cache_get_or_compute(context, &content, &files[i].key, error))
            return false;
        previous = head;
    }
    mark_equal_keys(files, count);
    return true;
}

// Reports the duplicates in one set. `files` are that set's files, in order.
static bool report_set(const FileSets *sets, const FileSet *set, const ComparedFile *files,
                       const DataContext *context, Error *error) {
    const ComparedFile *first = NULL;
    size_t count = 0;
    for (const ComparedFile *file = files; file < files + set->inputs.count; file++) {
        if (file->original && !count++)
            first = file;
    }
    if (count == set->inputs.count && first && set < sets->items + sets->training_count)
        return fail_input(error,
                          "data.path: %s has the same content as %s, which is held out or in "
                          "another part of the blend; name it only once",
                          first->input->path, first->original->path);
    if (count == 1)
        note(context->notes, "skipped %s, as it has the same content as %s", first->input->path,
             first->original->path);
    else if (count)
        note(context->notes, "skipped %zu duplicate files; for example, %s is the same as %s",
             count, first->input->path, first->original->path);
    return true;
}

// Returns the sets in the order that decides which copy of a duplicate file is kept: the validation
// sets first, and then the training sets.
static FileSet *set_by_priority(const FileSets *sets, size_t priority) {
    return &sets->items[(sets->training_count + priority) % sets->count];
}

static void remove_duplicates(FileSets *sets) {
    size_t kept = 0;
    for (size_t i = 0; i < sets->count; i++) {
        inputs_remove_skipped(&sets->items[i].inputs);
        if (sets->items[i].inputs.count)
            sets->items[kept++] = sets->items[i];
        else
            inputs_free(&sets->items[i].inputs);
    }
    sets->count = kept;
}

// Among identical files, keeps the first validation file, or else the first file. Fails if that
// leaves a component of the blend empty.
static bool remove_duplicate_files(FileSets *sets, DataContext *context, Error *error) {
    size_t count = 0;
    for (size_t i = 0; i < sets->count; i++)
        count += sets->items[i].inputs.count;
    ComparedFile *files = allocate(count, sizeof *files);
    for (size_t priority = 0, order = 0; priority < sets->count; priority++) {
        const Inputs *inputs = &set_by_priority(sets, priority)->inputs;
        for (size_t i = 0; i < inputs->count; i++, order++) {
            files[order] = (ComparedFile){&inputs->items[i], .order = order};
            files[order].key = identity_of(&files[order]);
            data_report_progress(context, "looking at", inputs->items[i].path, 0, 0);
        }
    }
    mark_equal_keys(files, count);
    bool ok = mark_equal_content(files, count, context, error);
    for (size_t i = 0; i < count; i++) {
        files[i].input->is_skipped = files[i].original != NULL;
        files[i].key = 0; // so that sorting restores the original order
    }
    qsort(files, count, sizeof *files, compare_files);
    for (size_t priority = 0, first = 0; ok && priority < sets->count; priority++) {
        const FileSet *set = set_by_priority(sets, priority);
        ok = report_set(sets, set, files + first, context, error);
        first += set->inputs.count;
    }
    if (ok)
        remove_duplicates(sets);
    free(files);
    return ok;
}

static FileSet *add_set(FileSets *sets, int64_t owner) {
    sets->items = grow(sets->items, sets->count, sizeof *sets->items);
    sets->items[sets->count] = (FileSet){.owner = owner};
    return &sets->items[sets->count++];
}

static bool add_item(FileSets *sets, DataContext *context, size_t item, const char *output,
                     Error *error) {
    const size_t component = sets->training_count > 1 ? item : 0;
    Inputs found = {0};
    const bool ok =
        inputs_add(&found, context, context->recipe->data.path.items[item], output, error);
    for (size_t i = 0; i < found.count; i++) {
        const bool is_held_out = found.items[i].split == SPLIT_VALIDATION;
        if (is_held_out && !sets->items[component].has_validation) {
            add_set(sets, (int64_t)component);
            sets->items[component].has_validation = true;
        }
        found.items[i].item = item;
        inputs_append(&sets->items[is_held_out ? sets->count - 1 : component].inputs,
                      found.items[i]);
    }
    free(found.items);
    return ok || fail_with_context(error, "data.path");
}

// Each item of data.validation_path is its own corpus, so conversations and documents can mix.
static bool add_validation(FileSets *sets, DataContext context, const char *output, Error *error) {
    const StringList *paths = &context.recipe->data.validation_path;
    if (paths->count && data_is_version_1(&context))
        return fail_input(
            error, "data.validation_path needs data.version=2, which only a new run can use");
    context.use = FOR_VALIDATION;
    for (size_t i = 0; i < paths->count; i++) {
        FileSet *set = add_set(sets, sets->training_count > 1 ? -1 : 0);
        if (!inputs_add(&set->inputs, &context, paths->items[i], output, error))
            return fail_with_context(error, "data.validation_path");
    }
    for (size_t i = 0; paths->count && i < sets->training_count; i++)
        sets->items[i].has_validation = true;
    return true;
}

static void note_unused_field(const FileSets *sets, const DataContext *context) {
    for (const FileSet *set = sets->items; set < sets->items + sets->count; set++) {
        for (size_t i = 0; i < set->inputs.count; i++) {
            if (set->inputs.items[i].kind == INPUT_DOCUMENTS)
                return;
        }
    }
    if (context->recipe->data.field)
        note(context->notes, "data.field has no effect without untokenized rows of documents");
}

static bool has_all(const json_t *keys, const StringList *columns) {
    size_t count = 0;
    while (count < columns->count && json_object_get(keys, columns->items[count]))
        count++;
    return count == columns->count;
}

// Adds the keys of a file's rows to `keys`, until it has all of `columns`. JSON rows may differ in
// their keys, so rows after the first are read too, for as long as the `budget` of bytes lasts.
static bool collect_keys(const InputFile *input, const StringList *columns, json_t *keys,
                         int64_t *budget, Error *error) {
    const bool is_json = input->format == ROWS_JSON_LINES || input->format == ROWS_JSON;
    RowReader reader;
    Bytes lines = {0};
    bool ok = rows_open(&reader, input->path, input->format, error), is_done = false;
    while (ok && !is_done && !reader.has_ended &&
           (ok = rows_read(&reader, 1, &lines, &(int64_t){0}, error))) {
        for (StringView rest = {lines.data, lines.size}; rest.size && !is_done;) {
            const StringView line = line_next(&rest);
            // A malformed row is reported when the file is tokenized.
            json_t *row = line.size ? line_parse(line, &(Error){0}) : NULL, *value;
            const char *key;
            json_object_foreach (row, key, value)
                json_object_set_new(keys, key, json_null());
            json_decref(row);
            *budget -= (int64_t)line.size;
            is_done = line.size && (!is_json || *budget <= 0 || has_all(keys, columns));
        }
    }
    rows_close(&reader);
    bytes_free(&lines);
    return ok;
}

static bool fail_missing_column(const char *column, const json_t *keys, Error *error) {
    StringList names = {0};
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)keys, key, value)
        string_list_add(&names, key);
    char *listed = string_list_join(&names, ", ");
    error_set(error, ERROR_INPUT,
              "data.columns names `%s`, but no file has that among its columns (%.300s); correct "
              "the setting or, if only later rows have the column, add it to the first row as null",
              column, listed);
    free(listed);
    string_list_free(&names);
    return false;
}

// Refuses a column of data.columns that no file has. The setting has no effect on data without
// rows. Nor does it on a file in another layout that a run is evaluated on with its own settings.
static bool check_columns(const FileSets *sets, DataContext *context, const StringList *columns,
                          Error *error) {
    json_t *keys = json_object();
    int64_t budget = 32 << 20;
    bool ok = true;
    for (const FileSet *set = sets->items; set < sets->items + sets->count; set++) {
        for (size_t i = 0; ok && i < set->inputs.count && !has_all(keys, columns); i++) {
            const InputFile *input = &set->inputs.items[i];
            data_report_progress(context, "looking at", input->path, 0, 0);
            if (input->kind == INPUT_DOCUMENTS || input->kind == INPUT_CONVERSATIONS)
                ok = collect_keys(input, columns, keys, &budget, error);
        }
    }
    bool applies = json_object_size(keys) && context->use != FOR_EVALUATION;
    for (size_t i = 0; i < columns->count; i++)
        applies |= json_object_get(keys, columns->items[i]) != NULL;
    if (ok && columns->count && !applies)
        note(context->notes, "data.columns has no effect, as no file has any of its columns");
    for (size_t i = 0; ok && applies && i < columns->count; i++)
        ok = json_object_get(keys, columns->items[i]) ||
             fail_missing_column(columns->items[i], keys, error);
    json_decref(keys);
    return ok;
}

static bool find_sets(FileSets *sets, DataContext *context, const StringList *columns,
                      const char *output, Error *error) {
    const DataSettings *data = &context->recipe->data;
    if (data_is_version_1(context) && (columns->count || data->format > DATA_JSONL))
        return fail_input(error, "%s needs data.version=2, which only a new run can use",
                          columns->count ? "data.columns" : "this data.format");
    for (size_t i = 0; i < data->path.count; i++) {
        if (!add_item(sets, context, i, output, error))
            return false;
    }
    if (context->use == FOR_TRAINING && !add_validation(sets, *context, output, error))
        return false;
    note_unused_field(sets, context);
    return data_is_version_1(context) || (check_columns(sets, context, columns, error) &&
                                          remove_duplicate_files(sets, context, error));
}

bool file_sets_find(FileSets *sets, DataContext *context, const char *output, Error *error) {
    const DataSettings *data = &context->recipe->data;
    *sets = (FileSets){.training_count = data->weights.count ? data->weights.count : 1};
    while (sets->count < sets->training_count)
        add_set(sets, -1);
    StringList parts, columns;
    const bool ok = columns_parse(data, &parts, &columns, error) &&
                    find_sets(sets, context, &columns, output, error);
    string_list_free(&parts);
    string_list_free(&columns);
    return ok;
}

void file_sets_free(FileSets *sets) {
    for (size_t i = 0; i < sets->count; i++)
        inputs_free(&sets->items[i].inputs);
    free(sets->items);
    *sets = (FileSets){0};
}
