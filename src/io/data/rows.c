#include "io/data/rows.h"

#include <string.h>

#include "io/data/file_names.h"

static bool read_start(const char *path, bool decodes, Bytes *start, bool *is_compressed,
                       Error *error) {
    InputStream *stream = stream_open(path, decodes, error);
    const bool ok = stream && stream_fill(stream, start, 1, error);
    *is_compressed = stream && stream->is_compressed;
    stream_close(stream);
    if (ok)
        *bytes_reserve(start, 1) = '\0';
    return ok;
}

// Sets `format` if the file starts with the magic bytes of Parquet or Arrow, and otherwise leaves
// it. "PAR1" could also begin a text, so a file that is not named .parquet must have the byte 0x15
// next, which starts Parquet's first page header. Four 0xFF bytes start an Arrow stream.
static bool find_binary_format(const char *path, const Bytes *start, bool is_compressed,
                               RowFormat *format, Error *error) {
    const bool is_named = has_extension(path, ".parquet");
    if (bytes_start_with(start->data, start->size, "version https://git-lfs."))
        return fail_input(error, "%s is a Git LFS pointer, not the data; run `git lfs pull`", path);
    if (bytes_start_with(start->data, start->size, is_named ? "PAR1" : "PAR1\x15"))
        *format = ROWS_PARQUET;
    else if (bytes_start_with(start->data, start->size, "ARROW1") ||
             bytes_start_with(start->data, start->size, "\xFF\xFF\xFF\xFF"))
        *format = ROWS_ARROW;
    else
        return !is_named ||
               fail_input(error, "%s does not start as a Parquet file does; download it again",
                          path);
    return !is_compressed ||
           fail_input(error, "%s is a compressed Parquet or Arrow file; unpack it first", path);
}

// Whether JSON text is an array, or starts with an object that is indented over several lines.
static bool spans_lines(const char *text) {
    text += strspn(text, " \t\r\n");
    return *text == '[' || (*text == '{' && strspn(text + 1 + strspn(text + 1, " \t"), "\r\n"));
}

bool row_format_find(const char *path, DataFormat setting, RowFormat *format, Error *error) {
    static const char *const JSON[] = {".json", ".jsonl", ".ndjson", NULL};
    const bool by_name = setting == DATA_AUTO;
    *format = setting == DATA_CSV || (by_name && has_extension(path, ".csv"))   ? ROWS_CSV
              : setting == DATA_TSV || (by_name && has_extension(path, ".tsv")) ? ROWS_TSV
                                                                                : ROWS_JSON_LINES;
    Bytes start = {0};
    bool is_compressed, ok = read_start(path, false, &start, &is_compressed, error) &&
                             find_binary_format(path, &start, is_compressed, format, error);
    if (ok && *format == ROWS_JSON_LINES && (!by_name || has_any_extension(path, JSON))) {
        start.size = 0;
        // A file that cannot be decoded is reported when it is read.
        if (read_start(path, true, &start, &is_compressed, &(Error){0}) && spans_lines(start.data))
            *format = ROWS_JSON;
    }
    bytes_free(&start);
    return ok;
}

bool rows_open(RowReader *reader, const char *path, RowFormat format, Error *error) {
    *reader = (RowReader){.path = path, .format = format, .row = 1};
    if (format == ROWS_PARQUET || format == ROWS_ARROW)
        return true;
    reader->stream = stream_open(path, true, error);
    return reader->stream;
}

void rows_close(RowReader *reader) {
    stream_close(reader->stream);
    bytes_free(&reader->unread);
    csv_rows_close(reader->csv);
    arrow_rows_close(reader->arrow);
    *reader = (RowReader){0};
}

bool rows_read(RowReader *reader, size_t size, Bytes *lines, int64_t *first, Error *error) {
    static bool (*const APPEND[])(RowReader *, Bytes *, size_t, Error *) = {
        [ROWS_JSON_LINES] = json_lines_append, [ROWS_JSON] = json_values_append,
        [ROWS_CSV] = csv_rows_append,          [ROWS_TSV] = csv_rows_append,
        [ROWS_PARQUET] = arrow_rows_append,    [ROWS_ARROW] = arrow_rows_append};
    lines->size = 0;
    bytes_reserve(lines, 0);
    *first = reader->row;
    if (!APPEND[reader->format](reader, lines, size, error))
        return false;
    reader->row += count_newlines(lines);
    if (reader->stream)
        reader->position = reader->stream->position;
    return true;
}

bool fail_at_row(const char *path, RowFormat format, int64_t row, Error *error) {
    return format == ROWS_JSON_LINES
               ? fail_with_context(error, "%s:%lld", path, (long long)row)
               : fail_with_context(error, "%s: row %lld", path, (long long)row);
}

int64_t count_newlines(const Bytes *text) {
    int64_t count = 0;
    for (size_t i = 0; i < text->size; i++)
        count += text->data[i] == '\n';
    return count;
}

void append_json_string(Bytes *json, const char *text, size_t size) {
    static const char DIGITS[] = "0123456789abcdef";
    bytes_append(json, "\"", 1);
    size_t plain = 0; // the start of the bytes that need no escape
    for (size_t i = 0; i < size; i++) {
        const unsigned char byte = (unsigned char)text[i];
        if (byte >= ' ' && byte != '"' && byte != '\\')
            continue;
        bytes_append(json, text + plain, i - plain);
        plain = i + 1;
        if (byte >= ' ' || byte == '\n')
            bytes_append(json, (char[]){'\\', (char)(byte == '\n' ? 'n' : byte)}, 2);
        else
            bytes_append(json, (char[]){'\\', 'u', '0', '0', DIGITS[byte >> 4], DIGITS[byte & 15]},
                         6);
    }
    if (plain < size)
        bytes_append(json, text + plain, size - plain);
    bytes_append(json, "\"", 1);
}
