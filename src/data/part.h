// A corpus as sequences: windows on its text, or its conversations packed.
#pragma once

#include "data/packing.h"

typedef struct {
    Corpus corpus;
    Packing packing; // of conversations
    uint64_t key;
    bool isolates; // data.isolate_documents
    int64_t train_tokens, held_out_tokens;
    int64_t epoch, held_out; // in sequences
} Part;

// Holds out data.validation of the open corpus, or with `whole` all of it.
bool part_split(Part *part, Intake *intake, bool whole, Error *error);
void part_close(Part *part);

// Endless. Each epoch has a new order, and cuts text at a new offset.
void part_fetch_training(const Part *part, int64_t index, const Batch *out);
void part_fetch_held_out(const Part *part, int64_t index, const Batch *out);

uint64_t part_fingerprint(const Part *part, Intake *intake);
