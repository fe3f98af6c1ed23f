#include "support/datasets.h"

#include <xxhash.h>
#include <zlib.h>
#include <zstd.h>

#include "support/process.h"
#include "support/rig.h"

static void keep_note(void *context, const char *message) {
    const char **notes = context;
    *notes = text_of("%s%s\n", *notes, message);
}

static bool try_open(Data *data, DatasetOpener *opener, const char *settings, Error *error) {
    *data = (Data){.notes = ""};
    const Notes notes = {keep_note, &data->notes};
    const char *all = text_of("model.vocab_size=300 train.seq_len=8 %s", settings);
    if (!load_settings(&data->recipe, NULL, all, NULL, error))
        return false;
    const bool ok = opener(&data->dataset, &data->recipe, &notes, error);
    data->batch = batch_create(1, data->recipe.train.seq_len);
    return ok;
}

static bool open_documents(Dataset *dataset, Recipe *recipe, const Notes *notes, Error *error) {
    return dataset_open_documents(dataset, recipe, notes, error);
}

Data data_open(DatasetOpener *opener, const char *settings) {
    Data data;
    assert_ok(try_open(&data, opener, settings, &error));
    return data;
}

void data_close(Data *data) {
    batch_free(&data->batch);
    dataset_close(&data->dataset);
    recipe_free(&data->recipe);
}

const Batch *data_fetch(Data *data, SequenceSource (*source)(const Dataset *), int64_t index) {
    const SequenceSource sequences = source(&data->dataset);
    sequences.fetch(sequences.context, index, &data->batch);
    return &data->batch;
}

void write_gzip(const char *path, const char *text) {
    const size_t size = strlen(text);
    for (size_t half = 0; half < 2; half++) {
        gzFile file = gzopen(path, half ? "ab1" : "wb1");
        gzwrite(file, text + half * (size / 2), (unsigned)((size + half) / 2));
        assert_int_equal(gzclose(file), Z_OK);
    }
}

void write_zstd(const char *path, const char *text) {
    const size_t size = strlen(text), space_left = 2 * ZSTD_compressBound(size);
    char *packed = keep(allocate(space_left, 1));
    size_t used = 0;
    for (size_t half = 0; half < 2; half++)
        used += ZSTD_compress(packed + used, space_left - used, text + half * (size / 2),
                              (size + half) / 2, 1);
    write_bytes(path, packed, used);
}

const char *documents_of(const char *settings) {
    Data data = data_open(open_documents, settings);
    const Corpus *corpus = &data.dataset.components->corpus;
    int32_t *ids = keep(allocate((size_t)corpus->size, sizeof *ids));
    corpus_read(corpus, 0, corpus->size, ids);
    Bytes text = {0};
    for (int64_t i = 0; i < corpus->documents; i++) {
        const Range document = corpus_document(corpus, i);
        for (int64_t t = document.first; t < range_end(document); t++)
            text.size += (size_t)snprintf(bytes_reserve(&text, 16), 16,
                                          ids[t] < 256 ? "%c" : "<%d>", ids[t]);
        bytes_append(&text, "|", 1);
    }
    bytes_append(&text, "", 1);
    data_close(&data);
    return keep(text.data);
}

const char *notes_of(const char *settings) {
    Data data = data_open(open_documents, settings);
    data_close(&data);
    return data.notes;
}

void assert_data_refused(const char *settings, const char *message_part) {
    Data data;
    assert_refused(try_open(&data, dataset_open, settings, &error), message_part);
    data_close(&data);
}

uint64_t order_of(const char *settings) {
    enum { TRAINING = 200 };
    Data data = data_open(dataset_open, settings);
    uint64_t hash = data.dataset.fingerprint;
    for (int64_t i = 0; i < TRAINING + data.dataset.validation_sequences; i++) {
        const Batch *b = i < TRAINING ? data_fetch(&data, dataset_training, i)
                                      : data_fetch(&data, dataset_validation, i - TRAINING);
        const int32_t *const arrays[] = {b->ids, b->targets, b->positions};
        for (size_t a = 0; a < COUNT_OF(arrays); a++)
            hash = XXH3_64bits_withSeed(arrays[a], (size_t)b->seq_len * sizeof(int32_t), hash);
    }
    data_close(&data);
    return hash;
}

json_t *data_report(const char *arguments) {
    const char *output = run_moxie(0, "data --json %s", arguments),
               *start = strstr(output, "{\"version\"");
    json_t *report = start ? json_loads(start, JSON_ALLOW_NUL, NULL) : NULL;
    CHECK(report, "not JSON: %s", output);
    return report;
}
