#include "io/data/classify.h"

#include <ctype.h>
#include <string.h>
#include <xxhash.h>

#include "io/data/json_lines.h"

enum { HEAD_BYTES = 1 << 14 };

static const char AS_TEXT[] = "data.format=text reads it as plain text";

static bool check_readable(const InputFile *input, const Bytes *head, Error *error) {
    static const char EXPORT[] = "data.version=1 cannot read it, so export it as JSON Lines",
                      UNPACK[] = "unpack it first";
    static const struct {
        size_t at;
        const char *magic, *name, *advice;
    } UNSUPPORTED[] = {
        {0, "PAR1\x15", "a Parquet file", EXPORT},
        {0, "ARROW1", "an Arrow file", EXPORT},
        {0, "\xFF\xFF\xFF\xFF", "an Arrow file", EXPORT},
        {0, "PK\x03\x04", "compressed with zip", UNPACK},
        {0, "\xFD\x37zXZ", "compressed with xz", UNPACK},
        {4, "1AY&SY", "compressed with bzip2", UNPACK},
        {0, "\x04\x22\x4D\x18", "compressed with lz4", UNPACK},
    };
    for (size_t i = 0; i < COUNT_OF(UNSUPPORTED); i++) {
        const size_t at = UNSUPPORTED[i].at;
        if (head->size > at &&
            bytes_start_with(head->data + at, head->size - at, UNSUPPORTED[i].magic))
            return fail_input(error, "%s is %s; %s", input->path, UNSUPPORTED[i].name,
                              UNSUPPORTED[i].advice);
    }
    return !(input->is_compressed && has_extension(input->path, ".tar")) ||
           fail_input(error, "%s is a compressed archive; %s", input->path, UNPACK);
}

static bool is_binary(const Bytes *text) {
    size_t controls = 0;
    for (size_t i = 0; i < text->size; i++) {
        const unsigned char byte = (unsigned char)text->data[i];
        if (!byte)
            return true;
        controls += byte < ' ' && !isspace(byte) && byte != '\b' && byte != '\033';
    }
    return controls > 1 + text->size / 20;
}

// `text` is NULL if the file could not be decoded.
static bool check_is_text(const InputFile *input, const Bytes *head, const Bytes *text,
                          Error *error) {
    const char *path = input->path;
    const bool is_table = input->format == ROWS_CSV || input->format == ROWS_TSV;
    enum { TAR_MAGIC_AT = 257 };
    if (head->size > TAR_MAGIC_AT && memchr(head->data, 0, TAR_MAGIC_AT) &&
        bytes_start_with(head->data + TAR_MAGIC_AT, head->size - TAR_MAGIC_AT, "ustar"))
        return fail_input(error, "%s is a tar archive; unpack it first", path);
    if (bytes_start_with(head->data, head->size, "%PDF-") ||
        bytes_start_with(head->data, head->size, "{\\rtf"))
        return fail_input(error, "%s is a PDF or RTF document; export it as plain text", path);
    if (has_extension(path, ".bin"))
        return fail_input(error, "%s has no .idx beside it, so it is not a Megatron dataset; %s",
                          path, AS_TEXT);
    return (text && (is_table || !is_binary(text))) ||
           fail_input(error, "%s is binary, not UTF-8 or UTF-16 text; leave it out, or %s", path,
                      AS_TEXT);
}

static bool read_start(InputFile *input, bool decodes, Bytes *start, Error *error) {
    InputStream *stream = stream_open(input->path, decodes, error);
    if (!stream)
        return false;
    input->is_compressed = stream->is_compressed;
    input->size = stream->size;
    const bool ok = stream_fill(stream, start, HEAD_BYTES + 1, error);
    stream_close(stream);
    return ok;
}

static bool read_head(const DataContext *context, InputFile *input, Error *error) {
    const bool checks = context->recipe->data.format != DATA_TEXT &&
                        input->format != ROWS_PARQUET && input->format != ROWS_ARROW;
    Bytes head = {0}, text = {0};
    bool ok =
        read_start(input, false, &head, error) && (!checks || check_readable(input, &head, error));
    if (ok && checks && !data_is_version_1(context)) {
        const bool is_decoded = read_start(input, true, &text, error);
        ok = (is_decoded || error->kind == ERROR_INPUT) &&
             check_is_text(input, &head, is_decoded ? &text : NULL, error);
        input->is_encoded =
            ok && (text.size != head.size || memcmp(text.data, head.data, head.size) != 0);
    }
    const Bytes *content = input->is_encoded ? &text : &head;
    input->is_short = content->size <= HEAD_BYTES;
    input->head_hash = XXH3_64bits(content->data, input->is_short ? content->size : HEAD_BYTES);
    bytes_free(&head);
    bytes_free(&text);
    return ok;
}

typedef struct {
    Bytes text;
    StringView line; // the first non-blank line; it may be cut short unless it starts with {
    int64_t number;
    StringView rest;
} FirstLines;

static bool read_first_lines(const DataContext *context, const char *path, FirstLines *lines,
                             Error *error) {
    InputStream *stream = stream_open(path, true, error);
    bool ok = stream, found = false;
    while (ok && !found &&
           (ok = stream_fill(stream, &lines->text, 2 * lines->text.size + 1, error))) {
        if (!data_is_version_1(context))
            convert_lone_returns(&lines->text);
        lines->rest = (StringView){lines->text.data, lines->text.size};
        lines->line = (StringView){0};
        for (lines->number = 0; lines->rest.size && !lines->line.size; lines->number++)
            lines->line = line_next(&lines->rest);
        found = stream->has_ended || lines->text.size > MAX_LINE_BYTES ||
                (lines->line.size && (lines->rest.size || *lines->line.bytes != '{'));
    }
    stream_close(stream);
    return ok;
}

// Returns whether the row is a usable document or conversation. Sets `kind` whenever the line is a
// JSON object, even if it is not usable.
static bool classify_row(const DataContext *context, StringView line, InputKind *kind,
                         Error *error) {
    json_t *object = line_parse(line, error);
    if (!object)
        return false;
    const bool is_converted = line_convert(context, object, ROW_FIRST, error),
               is_conversation = line_is_conversation(context, object),
               ok = is_converted &&
                    (is_conversation || line_text(context, object, &(StringView){0}, error));
    json_decref(object);
    *kind = is_conversation ? INPUT_CONVERSATIONS : INPUT_DOCUMENTS;
    return ok;
}

// Classifies a CSV, TSV, Parquet, Arrow or JSON array file by its first row.
static bool classify_table(const DataContext *context, InputFile *input, Error *error) {
    RowReader reader;
    Bytes lines = {0};
    StringView line = {0};
    int64_t next_row = 0;
    bool ok = rows_open(&reader, input->path, input->format, error);
    while (ok && !line.size && !reader.has_ended &&
           (ok = rows_read(&reader, 1, &lines, &next_row, error))) {
        for (StringView rest = {lines.data, lines.size}; rest.size && !line.size; next_row++)
            line = line_next(&rest);
    }
    input->is_skipped = ok && !line.size;
    if (input->is_skipped)
        ok = input->in_folder || fail_input(error, "%s has no rows", input->path);
    else if (ok)
        ok = classify_row(context, line, &input->kind, error) ||
             fail_at_row(input->path, input->format, next_row - 1, error);
    rows_close(&reader);
    bytes_free(&lines);
    return ok;
}

// A file whose first two lines are objects is JSON Lines, even if it lacks the required keys.
static bool classify_first_lines(const DataContext *context, FirstLines lines, InputKind *kind,
                                 Error *error) {
    if (*lines.line.bytes == '[')
        return fail_input(
            error, "this is a JSON array, but JSON Lines has one object on each line; %s",
            data_is_version_1(context) ? "`jq -c '.[]'` converts it"
                                       : "name the file .json, or set data.format=json");
    InputKind of_row = INPUT_TEXT;
    const bool ok = classify_row(context, lines.line, &of_row, error);
    StringView next = {0};
    while (lines.rest.size && !next.size)
        next = line_next(&lines.rest);
    if (ok || (next.size && *next.bytes == '{'))
        *kind = of_row;
    return ok;
}

// Whether the file starts with brackets and then a string, as JSON does and prose does not.
static bool begins_as_json(const FirstLines *lines) {
    const char *at = lines->line.bytes, *end = lines->text.data + lines->text.size;
    if (!lines->line.size || (*at != '[' && *at != '{'))
        return false;
    while (at < end && (*at == '[' || *at == '{' || isspace((unsigned char)*at)))
        at++;
    return at < end && *at == '"';
}

typedef struct {
    InputKind kind; // INPUT_TEXT unless the file is JSON Lines, usable or not
    bool is_usable, begins_as_json;
} JsonLinesCheck;

// Sets `error` to the reason whenever the result's `is_usable` is false.
static JsonLinesCheck classify_lines(const DataContext *context, InputFile *input, Error *error) {
    const char *path = input->path;
    FirstLines first_lines = {0};
    JsonLinesCheck lines = {INPUT_TEXT};
    if (read_first_lines(context, path, &first_lines, error) &&
        (first_lines.line.size || fail_input(error, "%s has only blank lines", path))) {
        lines.begins_as_json = begins_as_json(&first_lines);
        lines.is_usable = classify_first_lines(context, first_lines, &lines.kind, error) ||
                          fail_with_context(error, "%s:%lld", path, (long long)first_lines.number);
    }
    bytes_free(&first_lines.text);
    return lines;
}

static bool fail_offering_text(Error *error) {
    const Error cause = *error;
    if (!strstr(cause.message, "data.format=text"))
        error_set(error, cause.kind, "%s; %s", cause.message, AS_TEXT);
    return false;
}

// Refuses JSON that would be read as plain text. `error` must come from classify_lines().
static bool refuse_json(const char *path, JsonLinesCheck lines, Error *error) {
    if (lines.is_usable)
        return fail_input(
            error, "%s has a text extension, but holds JSON Lines; set data.format=jsonl, or %s",
            path, AS_TEXT);
    return fail_offering_text(error);
}

bool input_classify(const DataContext *context, InputFile *input, Error *error) {
    const DataFormat format = context->recipe->data.format;
    const char *path = input->path;
    if (format != DATA_TEXT && !data_is_version_1(context) &&
        !row_format_find(path, format, &input->format, error))
        return false;
    if (!read_head(context, input, error))
        return false;
    if (format == DATA_TEXT)
        return true;
    // A folder of source code may have CSV or JSON files that are not datasets, so the error for
    // such a file suggests data.format=text.
    if (input->format != ROWS_JSON_LINES)
        return classify_table(context, input, error) ||
               (input->in_folder && input->format < ROWS_PARQUET && fail_offering_text(error));
    const bool is_json = has_extension(path, ".json"),
               must_be_lines = format != DATA_AUTO || has_extension(path, ".jsonl") ||
                               has_extension(path, ".ndjson") || (is_json && !input->in_folder);
    const JsonLinesCheck lines = classify_lines(context, input, error);
    if (must_be_lines || (lines.kind != INPUT_TEXT && !has_extension(path, ".txt"))) {
        input->kind = lines.kind;
        return lines.is_usable;
    }
    return data_is_version_1(context) || !(is_json || lines.begins_as_json) ||
           refuse_json(path, lines, error);
}
