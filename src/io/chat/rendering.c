#include "io/chat/rendering.h"

#include <stdio.h>
#include <stdlib.h>

void rendering_free(Rendering *rendering) {
    bytes_free(&rendering->text);
    free(rendering->spans);
    *rendering = (Rendering){0};
}

void render_literal(Rendering *rendering, const char *text) {
    bytes_append(&rendering->text, text, strlen(text));
}

static void end_span(Rendering *rendering) {
    rendering->spans = grow(rendering->spans, rendering->count, sizeof(RenderedSpan));
    rendering->spans[rendering->count++] =
        (RenderedSpan){rendering->text.size, rendering->has_loss};
}

void render_begin_reply(Rendering *rendering, bool has_loss) {
    end_span(rendering);
    rendering->has_loss = has_loss;
}

void render_end_reply(Rendering *rendering) {
    render_begin_reply(rendering, false);
}

static bool starts_with_marker(const Rendering *rendering, const char *bytes, size_t size) {
    if (*bytes != '<' && *bytes != '[')
        return false;
    for (const char *const *marker = rendering->markers; *marker; marker++)
        if (bytes_start_with(bytes, size, *marker))
            return true;
    return false;
}

// Splits any marker in the content across two spans, so that it is not encoded as a special token.
void render_content(Rendering *rendering, StringView view) {
    size_t written = 0;
    for (size_t i = 0; i < view.size; i++) {
        if (starts_with_marker(rendering, view.bytes + i, view.size - i)) {
            bytes_append(&rendering->text, view.bytes + written, i + 1 - written);
            end_span(rendering);
            written = i + 1;
        }
    }
    if (written < view.size)
        bytes_append(&rendering->text, view.bytes + written, view.size - written);
}

// Jansson writes escapes and reals differently from Python, which would change the tokens.
static void write_string(Rendering *json, StringView string) {
    static const char ESCAPED[] = "\"\\\b\f\n\r\t", LETTERS[] = "\"\\bfnrt";
    render_literal(json, "\"");
    for (size_t i = 0; i < string.size; i++) {
        const unsigned char byte = (unsigned char)string.bytes[i];
        const char *escaped = byte ? strchr(ESCAPED, byte) : NULL;
        char text[8] = {string.bytes[i]};
        if (escaped)
            snprintf(text, sizeof text, "\\%c", LETTERS[escaped - ESCAPED]);
        else if (byte < ' ')
            snprintf(text, sizeof text, "\\u%04x", byte);
        render_literal(json, text);
    }
    render_literal(json, "\"");
}

// Like Python's repr(): the fewest digits that round-trip, with no exponent within [1e-4, 1e16).
static void write_real(Rendering *json, double value) {
    char text[40];
    int decimals = -1;
    do
        snprintf(text, sizeof text, "%.*e", ++decimals, value);
    while (decimals < 16 && strtod(text, NULL) != value);
    const int64_t exponent = strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(text, sizeof text, "%.*f", (int)max_i64(1, decimals - exponent), value);
    render_literal(json, text);
}

// NOLINTNEXTLINE(misc-no-recursion): Jansson bounds the nesting
static void write_json(Rendering *json, const json_t *value) {
    if (json_is_object(value)) {
        const char *key, *separator = "";
        const json_t *member;
        render_literal(json, "{");
        json_object_foreach ((json_t *)value, key, member) {
            render_literal(json, separator);
            write_string(json, (StringView){key, strlen(key)});
            render_literal(json, ": ");
            write_json(json, member);
            separator = ", ";
        }
        render_literal(json, "}");
    } else if (json_is_array(value)) {
        render_literal(json, "[");
        for (size_t i = 0; i < json_array_size(value); i++) {
            render_literal(json, i ? ", " : "");
            write_json(json, json_array_get(value, i));
        }
        render_literal(json, "]");
    } else if (json_is_string(value)) {
        write_string(json, view_of(value));
    } else if (json_is_real(value)) {
        write_real(json, json_real_value(value));
    } else {
        char text[24];
        bytes_append(&json->text, text, json_dumpb(value, text, sizeof text, JSON_ENCODE_ANY));
    }
}

void render_json(Rendering *rendering, const json_t *value) {
    Rendering json = {0};
    write_json(&json, value);
    render_content(rendering, (StringView){json.text.data, json.text.size});
    rendering_free(&json);
}

void render_value(Rendering *rendering, const json_t *value) {
    if (json_is_string(value))
        render_content(rendering, view_of(value));
    else
        render_json(rendering, value);
}

bool rendering_encode(Rendering *rendering, Encoder *encoder, Tokens *tokens, bool **has_loss,
                      Error *error) {
    end_span(rendering);
    size_t start = 0, capacity = 0;
    for (const RenderedSpan *span = rendering->spans; span < rendering->spans + rendering->count;
         start = span++->end) {
        size_t marked = tokens->count;
        if (span->end > start && !encoder_encode(encoder, rendering->text.data + start,
                                                 span->end - start, tokens, error))
            return false;
        if (capacity < tokens->count) {
            capacity = 2 * tokens->count;
            *has_loss = reallocate(*has_loss, capacity, sizeof(bool));
        }
        while (marked < tokens->count)
            (*has_loss)[marked++] = span->has_loss;
    }
    return true;
}
