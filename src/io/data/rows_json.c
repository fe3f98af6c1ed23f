// Finds where the rows of JSON Lines and of JSON arrays end. They are parsed later, in parallel.
#include <string.h>

#include "io/data/rows.h"

static bool is_space(char c) {
    return c == ' ' || c == '\t' || c == '\r' || c == '\n';
}

// A CR is also JSON's white space, so it ends a line only between two objects.
void convert_lone_returns(Bytes *text) {
    char *end = text->data + text->size;
    for (char *at = text->data, *next; (at = memchr(at, '\r', (size_t)(end - at))); at = next) {
        const char *before = at;
        while (before > text->data && is_space(before[-1]))
            before--;
        for (next = at; next < end && is_space(*next);)
            next++;
        if (next == end || *next != '{' || (before > text->data && before[-1] != '}') ||
            memchr(at, '\n', (size_t)(next - at)))
            continue;
        while ((at = memchr(at, '\r', (size_t)(next - at))))
            *at = '\n';
    }
}

bool json_lines_append(RowReader *reader, Bytes *lines, size_t size, Error *error) {
    Bytes *unread = &reader->unread;
    for (; size <= MAX_LINE_BYTES; size *= 2) {
        if (!stream_fill(reader->stream, unread, size, error))
            return false;
        convert_lone_returns(unread);
        reader->has_ended = reader->stream->has_ended;
        const char *newline = memrchr(unread->data, '\n', unread->size);
        if (newline || reader->has_ended) {
            const size_t cut =
                reader->has_ended ? unread->size : (size_t)(newline + 1 - unread->data);
            bytes_append(lines, unread->data, cut);
            bytes_drop(unread, cut);
            return true;
        }
    }
    error_set(error, ERROR_INPUT, "the line is longer than 1 GiB");
    return fail_at_row(reader->path, reader->format, reader->row, error);
}

// Sets `length` to that of the object, array or string that `text` starts with, or to 0 if it goes
// on past `size`. Line breaks within it become spaces.
static bool measure_value(char *text, size_t size, size_t *length, Error *error) {
    bool in_string = false;
    *length = 0;
    for (size_t i = 0, depth = 0; i < size && !*length; i++) {
        const char c = text[i];
        if (c == '\n' && in_string)
            return fail_input(error, "invalid JSON: a string has a line break or no closing quote");
        if (c == '"')
            in_string = !in_string;
        else if (in_string)
            i += c == '\\' && i + 1 < size && text[i + 1] != '\n';
        else if (c == '\n')
            text[i] = ' ';
        else
            depth = depth + (c == '{' || c == '[') - (c == '}' || c == ']');
        if (!depth && !in_string)
            *length = i + 1;
    }
    return true;
}

// Returns whether `c` is white space or the array's own punctuation, and if so steps over it.
static bool skip_punctuation(RowReader *reader, char c) {
    if ((c == '[' && reader->array == OUTSIDE_ARRAY) || (c == ',' && reader->array == AFTER_ITEM))
        reader->array = BEFORE_ITEM;
    else if (c == ']' && reader->array != OUTSIDE_ARRAY)
        reader->array = OUTSIDE_ARRAY;
    else
        return is_space(c);
    return true;
}

// Moves the complete rows from the reader's `unread` to `lines`. A string is a document's text.
static bool move_values(RowReader *reader, Bytes *lines, Error *error) {
    Bytes *unread = &reader->unread;
    size_t at = 0;
    for (size_t length = 1; at < unread->size && length; at += length) {
        char *value = unread->data + at;
        length = 1;
        if (skip_punctuation(reader, *value))
            continue;
        const bool is_text = *value == '"' && reader->array == BEFORE_ITEM;
        if (reader->array == AFTER_ITEM)
            return fail_input(error, "invalid JSON: expected a comma or ] before this row");
        if (*value != '{' && !is_text)
            return fail_input(error, "expected a JSON object, in braces");
        if (!measure_value(value, unread->size - at, &length, error))
            return false;
        if (!length)
            continue;
        bytes_append(lines, "{\"text\":", is_text ? 8 : 0);
        bytes_append(lines, value, length);
        bytes_append(lines, is_text ? "}\n" : "\n", is_text ? 2 : 1);
        reader->array = reader->array == BEFORE_ITEM ? AFTER_ITEM : OUTSIDE_ARRAY;
    }
    bytes_drop(unread, at);
    return true;
}

bool json_values_append(RowReader *reader, Bytes *lines, size_t size, Error *error) {
    Bytes *unread = &reader->unread;
    bool ok = true;
    while (ok && !lines->size && !reader->has_ended) {
        if (!stream_fill(reader->stream, unread, size + 2 * unread->size, error))
            return false;
        reader->has_ended = reader->stream->has_ended;
        ok = move_values(reader, lines, error) &&
             (unread->size <= MAX_LINE_BYTES / 2 || fail_input(error, "it is over 512 MiB long")) &&
             (!reader->has_ended || (!unread->size && reader->array == OUTSIDE_ARRAY) ||
              fail_input(error, "invalid JSON: the file ends early"));
    }
    return ok ||
           fail_at_row(reader->path, reader->format, reader->row + count_newlines(lines), error);
}
