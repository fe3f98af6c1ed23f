#include "io/chat/script.h"

#include <stdio.h>
#include <stdlib.h>

void script_free(Script *script) {
    bytes_free(&script->text);
    free(script->passages);
    *script = (Script){0};
}

void script_write(Script *script, const char *text) {
    bytes_append(&script->text, text, strlen(text));
}

static void end_passage(Script *script) {
    script->passages = grow(script->passages, script->count, sizeof(Passage));
    script->passages[script->count++] = (Passage){script->text.size, script->learning};
}

void script_begin_reply(Script *script, bool learned) {
    end_passage(script);
    script->learning = learned;
}

void script_end_reply(Script *script) {
    script_begin_reply(script, false);
}

static bool starts_with_marker(const Script *script, const char *bytes, size_t size) {
    if (*bytes != '<' && *bytes != '[')
        return false;
    for (const char *const *marker = script->markers; *marker; marker++)
        if (strlen(*marker) <= size && memcmp(bytes, *marker, strlen(*marker)) == 0)
            return true;
    return false;
}

// The encoder never sees a quoted marker whole: a passage ends after its opening bracket.
void script_quote(Script *script, Phrase phrase) {
    size_t written = 0;
    for (size_t i = 0; i < phrase.size; i++) {
        if (starts_with_marker(script, phrase.bytes + i, phrase.size - i)) {
            bytes_append(&script->text, phrase.bytes + written, i + 1 - written);
            end_passage(script);
            written = i + 1;
        }
    }
    if (written < phrase.size)
        bytes_append(&script->text, phrase.bytes + written, phrase.size - written);
}

// Jansson's own output differs from Python's in escapes and in reals, and so would the tokens.
static void write_string(Script *json, Phrase string) {
    static const char ESCAPED[] = "\"\\\b\f\n\r\t", LETTERS[] = "\"\\bfnrt";
    script_write(json, "\"");
    for (size_t i = 0; i < string.size; i++) {
        const unsigned char byte = (unsigned char)string.bytes[i];
        const char *escaped = byte ? strchr(ESCAPED, byte) : NULL;
        char text[8] = {string.bytes[i]};
        if (escaped)
            snprintf(text, sizeof text, "\\%c", LETTERS[escaped - ESCAPED]);
        else if (byte < ' ')
            snprintf(text, sizeof text, "\\u%04x", byte);
        script_write(json, text);
    }
    script_write(json, "\"");
}

// The fewest digits that read back, with an exponent only below 1e-4 and from 1e16.
static void write_real(Script *json, double value) {
    char text[40];
    int decimals = -1;
    do
        snprintf(text, sizeof text, "%.*e", ++decimals, value);
    while (decimals < 16 && strtod(text, NULL) != value);
    const int64_t exponent = strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(text, sizeof text, "%.*f", (int)max_i64(1, decimals - exponent), value);
    script_write(json, text);
}

// NOLINTNEXTLINE(misc-no-recursion): Jansson bounds the nesting
static void write_json(Script *json, const json_t *value) {
    if (json_is_object(value)) {
        const char *key, *separator = "";
        const json_t *member;
        script_write(json, "{");
        json_object_foreach ((json_t *)value, key, member) {
            script_write(json, separator);
            write_string(json, (Phrase){key, strlen(key)});
            script_write(json, ": ");
            write_json(json, member);
            separator = ", ";
        }
        script_write(json, "}");
    } else if (json_is_array(value)) {
        script_write(json, "[");
        for (size_t i = 0; i < json_array_size(value); i++) {
            script_write(json, i ? ", " : "");
            write_json(json, json_array_get(value, i));
        }
        script_write(json, "]");
    } else if (json_is_string(value)) {
        write_string(json, phrase_of(value));
    } else if (json_is_real(value)) {
        write_real(json, json_real_value(value));
    } else {
        char text[24];
        bytes_append(&json->text, text, json_dumpb(value, text, sizeof text, JSON_ENCODE_ANY));
    }
}

void script_quote_json(Script *script, const json_t *value) {
    Script json = {0};
    write_json(&json, value);
    script_quote(script, (Phrase){json.text.data, json.text.size});
    script_free(&json);
}

void script_quote_value(Script *script, const json_t *value) {
    if (json_is_string(value))
        script_quote(script, phrase_of(value));
    else
        script_quote_json(script, value);
}

bool script_encode(Script *script, Encoder *encoder, Tokens *tokens, bool **learned, Error *error) {
    end_passage(script);
    size_t start = 0, room = 0;
    for (const Passage *passage = script->passages; passage < script->passages + script->count;
         start = passage++->end) {
        size_t marked = tokens->count;
        if (passage->end > start && !encoder_encode(encoder, script->text.data + start,
                                                    passage->end - start, tokens, error))
            return false;
        if (room < tokens->count) {
            room = 2 * tokens->count;
            *learned = reallocate(*learned, room, sizeof(bool));
        }
        while (marked < tokens->count)
            (*learned)[marked++] = passage->learned;
    }
    return true;
}
