// Streams the rows of a file in any supported format as JSON Lines, so that the code that reads
// rows knows nothing of formats. Line n of the result is row n of the file, and may be blank.
#pragma once

#include "config/recipe.h"
#include "io/data/stream.h"

enum { MAX_LINE_BYTES = 1 << 30 };

typedef enum {
    ROWS_JSON_LINES,
    ROWS_JSON, // an array, or objects that span lines
    ROWS_CSV,
    ROWS_TSV,
    ROWS_PARQUET,
    ROWS_ARROW
} RowFormat;

// Finds the format from data.format, and from the file's name and first bytes. The result is
// ROWS_JSON_LINES for any file that is in none of the other formats.
bool row_format_find(const char *path, DataFormat setting, RowFormat *format, Error *error);

typedef struct {
    int64_t position; // in bytes of the file on disk
    bool has_ended;

    // The remaining fields are private to rows.c and the readers of each format.
    const char *path;
    RowFormat format;
    int64_t row, size;
    InputStream *stream;
    Bytes unread;
    enum { OUTSIDE_ARRAY, BEFORE_ITEM, AFTER_ITEM } array;
    struct CsvRows *csv;
    struct ArrowTable *arrow;
} RowReader;

// Close the reader even after a failure.
bool rows_open(RowReader *reader, const char *path, RowFormat format, Error *error);
void rows_close(RowReader *reader);

// Replaces `lines` with the next rows, about `size` bytes of them, and sets `first` to the number
// of the first one.
bool rows_read(RowReader *reader, size_t size, Bytes *lines, int64_t *first, Error *error);

// Puts the file and the row before the error's message, and returns false.
bool fail_at_row(const char *path, RowFormat format, int64_t row, Error *error);

// Turns each CR that ends a line of JSON Lines by itself into LF.
void convert_lone_returns(Bytes *text);

int64_t count_newlines(const Bytes *text);

// The rest is for rows.c and the readers of each format.

// Each function appends whole lines to `lines`, about `size` bytes of them, and sets the reader's
// `has_ended`. It appends nothing only at the end of the file. `reader->row` is the number of the
// first new row.
bool json_lines_append(RowReader *reader, Bytes *lines, size_t size, Error *error);
bool json_values_append(RowReader *reader, Bytes *lines, size_t size, Error *error);
bool csv_rows_append(RowReader *reader, Bytes *lines, size_t size, Error *error);
bool arrow_rows_append(RowReader *reader, Bytes *lines, size_t size, Error *error);

void csv_rows_close(struct CsvRows *rows);
void arrow_rows_close(struct ArrowTable *table);

// Appends a JSON string. Bytes that are not UTF-8 are copied, and are reported when it is parsed.
void append_json_string(Bytes *json, const char *text, size_t size);
