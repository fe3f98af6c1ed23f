#include "io/data/json_lines.h"

#include <stdlib.h>
#include <string.h>

#include "base/bytes.h"
#include "base/json.h"
#include "io/chat/keys.h"
#include "io/data/columns.h"
#include "io/data/file_names.h"

StringView line_next(StringView *rest) {
    const char *start = rest->bytes, *newline = memchr(start, '\n', rest->size),
               *end = newline ? newline : start + rest->size;
    const size_t taken = (size_t)(end - start) + (newline != NULL);
    *rest = (StringView){start + taken, rest->size - taken};
    if (bytes_start_with(start, (size_t)(end - start), "\xEF\xBB\xBF")) // BOMs survive `cat`
        start += 3;
    while (start < end && (*start == ' ' || *start == '\t' || *start == '\r'))
        start++;
    return (StringView){start, (size_t)(end - start)};
}

// Replaces NaN and Infinity outside strings with 0, padded so that column numbers do not change.
static void blank_non_finite(char *text, size_t size) {
    bool in_string = false;
    for (size_t i = 0; i < size; i++) {
        const size_t word = in_string                                          ? 0
                            : bytes_start_with(text + i, size - i, "NaN")      ? 3
                            : bytes_start_with(text + i, size - i, "Infinity") ? 8
                                                                               : 0;
        if (word)
            *(char *)memset(text + i, ' ', word) = '0';
        else if (text[i] == '"')
            in_string = !in_string;
        else if (text[i] == '\\')
            i++;
    }
}

static bool has_any_key(const json_t *object, const char *const *keys) {
    while (*keys && !json_object_get(object, *keys))
        keys++;
    return *keys;
}

// Whether the row is a conversation, in any layout, that may list tools or call them.
static bool has_tools(const json_t *object, StringView line) {
    const bool is_conversation =
        chat_is_example(object) ||
        (!json_object_get(object, "text") &&
         (has_any_key(object, MESSAGES_COLUMNS) || has_any_key(object, COMPLETION_COLUMNS)));
    return is_conversation && (json_array_size(json_object_get(object, "functions")) ||
                               memmem(line.bytes, line.size, "\"tool", 5));
}

// Parses a line that strict JSON parsing refused. Metadata may hold unsigned 64-bit integers, or
// the NaN and Infinity that Python writes. To accept them, this reads all integers as reals and NaN
// and Infinity as 0. It returns NULL for a conversation with tools, because the numbers in tools
// and their calls become training text and must stay exact.
static json_t *parse_loosely(StringView line, json_error_t *problem) {
    Bytes copy = {0};
    bytes_append(&copy, line.bytes, line.size);
    blank_non_finite(copy.data, copy.size);
    json_error_t left;
    json_t *object = json_loadb(copy.data, copy.size,
                                JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL | JSON_DECODE_ANY, &left);
    bytes_free(&copy);
    if (!object)
        *problem = left;
    if (!has_tools(object, line))
        return object;
    json_decref(object);
    return NULL;
}

json_t *line_parse(StringView line, Error *error) {
    if (!json_check_size(line.bytes, line.size, 128 << 20, error))
        return NULL;
    json_error_t problem;
    json_t *object = json_loadb(line.bytes, line.size, JSON_ALLOW_NUL | JSON_DECODE_ANY, &problem);
    object = object ? object : parse_loosely(line, &problem);
    if (json_is_object(object))
        return object;
    if (object)
        error_set(error, ERROR_INPUT, "expected a JSON object, in braces");
    else if (json_error_code(&problem) == json_error_invalid_utf8)
        error_set(error, ERROR_INPUT, "this is not UTF-8 text (%s); `iconv` converts it",
                  problem.text);
    else if (json_error_code(&problem) == json_error_premature_end_of_input)
        error_set(
            error, ERROR_INPUT,
            "invalid JSON: the line ends early; JSON Lines has each object whole on one line");
    else
        error_set(error, ERROR_INPUT, "invalid JSON at column %d: %s", problem.column,
                  problem.text);
    json_decref(object);
    return NULL;
}

bool line_is_conversation(const DataContext *context, const json_t *object) {
    const char *field = context->recipe->data.field;
    return chat_is_example(object) && !(field && json_object_get(object, field));
}

static bool check_split(const DataContext *context, const json_t *object, Error *error) {
    const char *name = json_get_string(object, "split");
    return !name || context->is_held_out ||
           split_from_name(name, name + strlen(name)) <= SPLIT_TRAIN ||
           refuse_key("split",
                      "says that this line is not for training; each split needs files of its own",
                      &context->recipe->data.ignore_keys, error);
}

// Refuses a document with a key such as `response`, unless `text` already contains that reply.
static bool check_no_lost_reply(const DataContext *context, const json_t *object, Error *error) {
    static const char *const KEYS[] = {"completion", "response", "answer", "output"};
    const char *text = json_get_string(object, data_context_field(context));
    for (size_t i = 0; text && i < COUNT_OF(KEYS); i++) {
        const StringView reply = view_trimmed(view_of(json_object_get(object, KEYS[i])));
        if (reply.size && !memmem(text, strlen(text), reply.bytes, reply.size) &&
            !refuse_key(KEYS[i],
                        "would not be trained on, as `text` is a whole document; a question goes "
                        "in `prompt`, and its answer in `completion`",
                        &context->recipe->data.ignore_keys, error))
            return false;
    }
    return true;
}

// OpenAssistant's datasets have a row for each message. Read as documents, their prompts would be
// trained on, and their replies would have no prompts.
static bool check_not_one_message(const DataContext *context, const json_t *object, Error *error) {
    return !json_get_string(object, "role") || !json_object_get(object, "parent_id") ||
           refuse_key("role",
                      "says that this row is one message, but a row must be a whole conversation, "
                      "as in {\"messages\": [...]}, or a document",
                      &context->recipe->data.ignore_keys, error);
}

bool line_convert(const DataContext *context, json_t *object, RowUse use, Error *error) {
    bool is_text_named;
    return data_is_version_1(context) ||
           row_convert(&context->recipe->data, object, use, &is_text_named, error);
}

bool line_normalize(const DataContext *context, json_t *object, RowUse use, Error *error) {
    const DataSettings *data = &context->recipe->data;
    bool is_text_named;
    if (data_is_version_1(context)) // version 1 ignores every key that it does not read
        return true;
    return row_convert(data, object, use, &is_text_named, error) &&
           check_split(context, object, error) &&
           (line_is_conversation(context, object)
                ? chat_normalize(object, &data->ignore_keys, false, error)
                : document_check_keys(object, &data->ignore_keys, error) &&
                      (is_text_named || (check_no_lost_reply(context, object, error) &&
                                         check_not_one_message(context, object, error))));
}

bool line_text(const DataContext *context, json_t *object, StringView *text, Error *error) {
    const char *field = data_context_field(context);
    const json_t *value = json_object_get(object, field);
    if (!value && chat_is_example(object))
        return fail_input(error, "this is a conversation, but the first line is a document");
    if (!value)
        return fail_unknown_columns(object, field, error);
    // A null text counts as empty, so that a missing value in Parquet reads like an empty CSV cell.
    const bool is_missing =
        json_is_null(value) && !data_is_version_1(context) && !chat_is_example(object);
    *text = is_missing ? (StringView){"", 0} : view_of(value);
    return text->bytes || fail_input(error, "\"%s\" must be a string", field);
}
