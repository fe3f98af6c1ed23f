// Opens datasets in the test's own process. `settings` is as for split_words().
#pragma once

#include "io/data/dataset.h"
#include "support/check.h"

typedef bool DatasetOpener(Dataset *, Recipe *, const Notes *, Error *);

typedef struct {
    Recipe recipe;
    Dataset dataset;
    const char *notes; // one on each line
    Batch batch;       // what data_fetch() last gave
} Data;

Data data_open(DatasetOpener *opener, const char *settings);
void data_close(Data *data);

const Batch *data_fetch(Data *data, SequenceSource (*source)(const Dataset *), int64_t index);

// These write two compressed members, as `cat` of two compressed files would.
void write_gzip(const char *path, const char *text);
void write_zstd(const char *path, const char *text);

// The text of each document, with a | after it. An id that is no byte is shown as <ID>.
const char *documents_of(const char *settings);

const char *notes_of(const char *settings);

void assert_data_refused(const char *settings, const char *message_part);

// Hashes the dataset's fingerprint, its first training samples and its validation samples.
uint64_t order_of(const char *settings);

// `moxie data --json`, without its notes. The caller releases it.
json_t *data_report(const char *arguments);
