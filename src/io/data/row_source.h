// What rows.c asks of each file format: to append the file's next rows as JSON Lines.
#pragma once

#include "io/data/rows.h"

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
