#include "io/data/file_sets.h"

#include <stdlib.h>

#include "io/data/duplicates.h"

static FileSet *add_set(FileSets *sets, int64_t owner) {
    sets->items = grow(sets->items, sets->count, sizeof *sets->items);
    sets->items[sets->count] = (FileSet){.owner = owner};
    return &sets->items[sets->count++];
}

static bool add_item(FileSets *sets, DataContext *data_context, size_t item, const char *output,
                     Error *error) {
    const size_t part = sets->training_count > 1 ? item : 0;
    Inputs found = {0};
    const bool ok = inputs_add(&found, data_context, data_context->recipe->data.path.items[item],
                               output, error);
    for (size_t i = 0; i < found.count; i++) {
        const bool is_held_out = found.items[i].split == SPLIT_VALIDATION;
        if (is_held_out && !sets->items[part].has_validation) {
            add_set(sets, (int64_t)part);
            sets->items[part].has_validation = true;
        }
        found.items[i].item = item;
        inputs_take(&sets->items[is_held_out ? sets->count - 1 : part].inputs, found.items[i]);
    }
    free(found.items);
    return ok || fail_within(error, "data.path");
}

// Each item is a corpus of its own, so that one may have conversations and another documents.
static bool add_validation(FileSets *sets, DataContext data_context, const char *output,
                           Error *error) {
    const StringList *paths = &data_context.recipe->data.validation_path;
    if (paths->count && data_is_version_1(&data_context))
        return fail_input(error, "data.validation_path needs data.version=2, and so a new run");
    data_context.use = FOR_VALIDATION;
    for (size_t i = 0; i < paths->count; i++) {
        FileSet *set = add_set(sets, sets->training_count > 1 ? -1 : 0);
        if (!inputs_add(&set->inputs, &data_context, paths->items[i], output, error))
            return fail_within(error, "data.validation_path");
    }
    for (size_t i = 0; paths->count && i < sets->training_count; i++)
        sets->items[i].has_validation = true;
    return true;
}

static void note_idle_field(const FileSets *sets, const DataContext *data_context) {
    for (const FileSet *set = sets->items; set < sets->items + sets->count; set++) {
        for (size_t i = 0; i < set->inputs.count; i++) {
            if (set->inputs.items[i].kind == INPUT_DOCUMENTS)
                return;
        }
    }
    if (data_context->recipe->data.field)
        note(data_context->notes, "data.field has no effect without raw documents in JSON Lines");
}

bool file_sets_find(FileSets *sets, DataContext *data_context, const char *output, Error *error) {
    const DataSettings *data = &data_context->recipe->data;
    *sets = (FileSets){.training_count = data->weights.count ? data->weights.count : 1};
    while (sets->count < sets->training_count)
        add_set(sets, -1);
    for (size_t i = 0; i < data->path.count; i++) {
        if (!add_item(sets, data_context, i, output, error))
            return false;
    }
    if (data_context->use == FOR_TRAINING && !add_validation(sets, *data_context, output, error))
        return false;
    note_idle_field(sets, data_context);
    return data_is_version_1(data_context) || remove_duplicate_files(sets, data_context, error);
}

void file_sets_free(FileSets *sets) {
    for (size_t i = 0; i < sets->count; i++)
        inputs_free(&sets->items[i].inputs);
    free(sets->items);
    *sets = (FileSets){0};
}
