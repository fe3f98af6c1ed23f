// The C interface of arrow_reader.so, the module that reads Parquet and Arrow files with Apache
// Arrow's C++ library.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// Receives a row as a JSON object on one line.
typedef struct {
    void *context;
    void (*syntax)(void *context, const char *bytes, size_t size); // to be copied as it is
    void (*string)(void *context, const char *bytes, size_t size); // to be quoted and escaped
} JsonSink;

typedef enum { ARROW_ROW, ARROW_END, ARROW_FAILED, ARROW_NO_MEMORY } ArrowResult;

typedef struct ArrowTable ArrowTable;

typedef struct {
    // The table takes ownership of the descriptor. Errors are reported by next_row().
    ArrowTable *(*open)(int fd, bool is_parquet);
    ArrowResult (*next_row)(ArrowTable *table, const JsonSink *sink);
    const char *(*problem)(const ArrowTable *table); // the reason for ARROW_FAILED
    double (*share_read)(const ArrowTable *table);   // the fraction of the file read so far
    void (*close)(ArrowTable *table);
} ArrowReader;

// The module's only symbol, an ArrowReader. Change the number whenever this interface changes.
#define ARROW_READER_SYMBOL "moxie_arrow_reader_1"
