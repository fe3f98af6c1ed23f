// Cuts input files into chunks that can be tokenized apart. Where the cuts fall depends on the
// content alone.
#pragma once

#include "io/data/inputs.h"
#include "io/data/stream.h"

typedef struct {
    const Input *input; // NULL when there are no more
    Bytes text;         // of JSON Lines, whole lines
    int64_t first_line;
    bool ends_file;
    int64_t progress; // bytes of the files that have been read
} Chunk;

typedef struct {
    Inputs left;
    Encoder *encoder;
    Stream *stream; // of the first input that is left
    Bytes unread;
    int64_t line, finished_bytes;
    int64_t forced_cuts; // in text that had no safe place for one
} Chunker;

Chunker chunker_open(Inputs inputs, const Tokenizer *tokenizer);
void chunker_close(Chunker *chunker);

// Uses the chunk's memory again.
bool chunker_next(Chunker *chunker, Chunk *chunk, Error *error);
