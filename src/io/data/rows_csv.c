// Reads CSV and TSV with libcsv. The first row names the columns, and every cell is text. Rows are
// numbered as in a spreadsheet, so the header and empty rows become blank lines.
#include <csv.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "io/data/rows.h"

enum { OPTIONS = CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL };

typedef struct CsvRows {
    struct csv_parser parser;
    StringList names;
    bool has_header, follows_return;

    // The current row.
    Bytes object;
    size_t cells, filled_cells;
    size_t header_cells; // how many cells equal their column's name

    // The arguments of csv_rows_append().
    Bytes *lines;
    Error *error;
    bool failed;
} CsvRows;

// Returns a header cell's text without the spaces around it. A column whose header cell is empty
// gets the name that pandas would give it.
static char *column_name(const char *text, size_t size, size_t column) {
    while (size && text[size - 1] == ' ')
        size--;
    while (size && *text == ' ')
        text++, size--;
    return size ? allocated(strndup(text, size)) : string_format("Unnamed: %zu", column);
}

// Whether a cell equals its column's header cell, apart from a byte-order mark.
static bool equals_name(const CsvRows *rows, const char *text, size_t size) {
    const char *name = rows->names.items[rows->cells];
    if (bytes_start_with(text, size, "\xEF\xBB\xBF"))
        text += 3, size -= 3;
    return size ? size == strlen(name) && memcmp(name, text, size) == 0
                : starts_with(name, "Unnamed: ");
}

static bool is_all_spaces(const char *text, size_t size) {
    while (size && (text[size - 1] == ' ' || text[size - 1] == '\t'))
        size--;
    return !size;
}

static void end_cell(void *text, size_t size, void *argument) {
    CsvRows *rows = argument;
    if (rows->failed)
        return;
    const bool is_blank = is_all_spaces(text, size);
    if (!rows->has_header) {
        string_list_take(&rows->names, column_name(text, size, rows->cells));
    } else if (rows->cells < rows->names.count) {
        const char *name = rows->names.items[rows->cells];
        bytes_append(&rows->object, rows->cells ? "," : "{", 1);
        append_json_string(&rows->object, name, strlen(name));
        bytes_append(&rows->object, ":", 1);
        append_json_string(&rows->object, text, size);
        rows->header_cells += equals_name(rows, text, size);
    } else if (!is_blank) {
        rows->failed =
            !fail_input(rows->error,
                        "it has more cells than the %zu that the header names; the first "
                        "row must name the columns, and a cell that contains the "
                        "separator must be in double quotes",
                        rows->names.count);
    }
    // A row is skipped if none of its cells is filled. White space counts as text, except in the
    // first of several columns, since a stray line of spaces is parsed as one such cell.
    const bool keeps_spaces = rows->has_header && rows->cells < rows->names.count &&
                              (rows->cells || rows->names.count == 1);
    rows->filled_cells += keeps_spaces ? size > 0 : !is_blank;
    rows->cells++;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static bool check_header(const CsvRows *rows) {
    StringList sorted = {0};
    string_list_extend(&sorted, &rows->names);
    qsort(sorted.items, sorted.count, sizeof *sorted.items, compare_names);
    bool ok = true;
    for (size_t i = 1; ok && i < sorted.count; i++)
        ok = strcmp(sorted.items[i - 1], sorted.items[i]) != 0 ||
             fail_input(rows->error, "two columns are named `%.100s`", sorted.items[i]);
    string_list_free(&sorted);
    return ok;
}

static bool write_row(CsvRows *rows) {
    if (!rows->has_header) {
        rows->has_header = rows->filled_cells;
        if (rows->has_header)
            return check_header(rows);
        string_list_free(&rows->names);
        return true;
    }
    // Files that were joined with `cat` repeat the header.
    if (!rows->filled_cells || (rows->header_cells == rows->names.count && rows->names.count > 1))
        return true;
    if (rows->cells < rows->names.count)
        return fail_input(rows->error,
                          "it has %zu of the %zu cells that the header names; a cell that contains "
                          "a line break must be in double quotes",
                          rows->cells, rows->names.count);
    bytes_append(rows->lines, rows->object.data, rows->object.size);
    bytes_append(rows->lines, "}", 1);
    return true;
}

static void end_row(int terminator, void *argument) {
    CsvRows *rows = argument;
    // libcsv reports the CR and the LF of a CRLF as two row ends, which must count as one.
    const bool ends_crlf = terminator == '\n' && rows->follows_return && !rows->cells;
    rows->follows_return = terminator == '\r';
    rows->failed = rows->failed || !write_row(rows);
    if (!rows->failed && !ends_crlf)
        bytes_append(rows->lines, "\n", 1);
    rows->object.size = rows->cells = rows->filled_cells = rows->header_cells = 0;
}

static int is_padding(unsigned char c) {
    return c == ' ';
}

static int is_never_padding(unsigned char c) {
    return false;
}

// Chooses the separator, which in a spreadsheet's "CSV" depends on the user's locale. If the file
// starts with a line such as "sep=;", as Excel allows, that line names it. Otherwise it is the
// candidate that is most frequent in the header. Spaces around a cell are kept, unless the header
// has a space after every separator.
static void choose_dialect(struct csv_parser *parser, Bytes *text, bool is_tsv) {
    const char *candidates = is_tsv ? "\t,;|" : ",;\t|";
    *bytes_reserve(text, 1) = '\0';
    if (starts_with(text->data, "sep=") && text->data[4] && strspn(text->data + 5, "\r\n")) {
        csv_set_delim(parser, (unsigned char)text->data[4]);
        csv_set_space_func(parser, is_never_padding);
        bytes_drop(text, 5);
        return;
    }
    size_t counts[4] = {0}, padded[4] = {0}, best = 0;
    bool is_quoted = false;
    for (const char *at = text->data + strspn(text->data, "\r\n");
         *at && (is_quoted || (*at != '\r' && *at != '\n')); at++) {
        is_quoted ^= *at == '"';
        for (size_t i = 0; !is_quoted && i < COUNT_OF(counts); i++) {
            counts[i] += *at == candidates[i];
            padded[i] += *at == candidates[i] && at[1] == ' ';
        }
    }
    for (size_t i = 1; i < COUNT_OF(counts) && !(is_tsv && counts[0]); i++)
        best = counts[i] > counts[best] ? i : best;
    csv_set_delim(parser, (unsigned char)candidates[best]);
    csv_set_space_func(parser, counts[best] && padded[best] == counts[best] ? is_padding
                                                                            : is_never_padding);
}

static void *reallocate_cell(void *memory, size_t size) {
    return reallocate(memory, size, 1);
}

static CsvRows *csv_rows_open(Bytes *start, bool is_tsv) {
    CsvRows *rows = allocate(1, sizeof *rows);
    REQUIRE(csv_init(&rows->parser, OPTIONS) == 0);
    csv_set_realloc_func(&rows->parser, reallocate_cell);
    csv_set_blk_size(&rows->parser, 1 << 20);
    choose_dialect(&rows->parser, start, is_tsv);
    return rows;
}

void csv_rows_close(CsvRows *rows) {
    if (!rows)
        return;
    csv_free(&rows->parser);
    string_list_free(&rows->names);
    bytes_free(&rows->object);
    free(rows);
}

// Parses a block of the file. libcsv runs in strict mode, because a stray quotation mark at the
// start of a cell would otherwise merge the following rows into that cell. Strict mode also stops
// at a quotation mark within an unquoted cell, as in 5" nail. That one is ordinary text, so strict
// mode is turned off for that byte.
static bool parse(CsvRows *rows, const Bytes *text, bool is_last) {
    struct csv_parser *parser = &rows->parser;
    for (size_t at = 0; at < text->size;) {
        at += csv_parse(parser, text->data + at, text->size - at, end_cell, end_row, rows);
        if (rows->failed || at == text->size)
            break;
        if (parser->quoted)
            return fail_input(rows->error,
                              "a cell starts with a double quote, but has text after the closing "
                              "one; quote the whole cell, and double the quotes within it");
        csv_set_opts(parser, OPTIONS & ~CSV_STRICT);
        at += csv_parse(parser, text->data + at, 1, end_cell, end_row, rows);
        csv_set_opts(parser, OPTIONS);
    }
    if (rows->failed)
        return false;
    if (csv_get_buffer_size(parser) + rows->object.size > MAX_LINE_BYTES)
        return fail_input(rows->error, "it is over 1 GiB long");
    if (is_last && csv_fini(parser, end_cell, end_row, rows) != 0)
        return fail_input(rows->error, "a cell starts with a double quote that is never closed");
    return !rows->failed;
}

bool csv_rows_append(RowReader *reader, Bytes *lines, size_t size, Error *error) {
    while (!lines->size && !reader->has_ended) {
        reader->unread.size = 0;
        if (!stream_fill(reader->stream, &reader->unread, size, error))
            return false;
        reader->has_ended = reader->stream->has_ended;
        if (!reader->csv)
            reader->csv = csv_rows_open(&reader->unread, reader->format == ROWS_TSV);
        reader->csv->lines = lines;
        reader->csv->error = error;
        if (!parse(reader->csv, &reader->unread, reader->has_ended))
            return fail_at_row(reader->path, reader->format, reader->row + count_newlines(lines),
                               error);
    }
    return true;
}
