// Finds content that the inputs have twice, which would be trained on and held out at once.
#pragma once

#include "io/data/file_sets.h"
#include "io/data/part.h"

// Of the files that have the same content, it keeps the first that is held out, or else the first.
// It fails if that leaves a part of the blend with nothing.
bool remove_duplicate_files(FileSets *sets, DataContext *data_context, Error *error);

// Refuses a prepared dataset beside what it was made from, which only their tokens can show.
bool check_prepared_once(const Part *parts, size_t count, DataContext *data_context, Error *error);
