#include "tools/launch/node/lines.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "config/variables.h"

// Shorter values, such as "1" and "false", are switches rather than secrets, and would match
// ordinary text.
enum { MIN_SECRET_LENGTH = 6 };

// Output is masked one line at a time, so each line of a value is a separate secret.
static void add_value(StringList *secrets, const char *value) {
    while (*(value += strspn(value, " \t\r\n"))) {
        const size_t line = strcspn(value, "\r\n");
        size_t length = line;
        while (value[length - 1] == ' ' || value[length - 1] == '\t')
            length--;
        if (length >= MIN_SECRET_LENGTH)
            string_list_take(secrets, string_format("%.*s", (int)length, value));
        value += line;
    }
}

// Returns whether an inherited variable is a secret. Most are not, and masking their values would
// hide useful text in the log. A variable counts as a secret if the last word of its name says so
// (HF_TOKEN, but not HF_TOKEN_PATH), or if its value contains a credential.
static bool is_inherited_secret(const char *name, const char *value) {
    static const char *const ENDS[] = {"TOKEN",      "SECRET", "PASSWORD", "PASSWD",
                                       "PASSPHRASE", "KEY",    "APIKEY",   "JWT"};
    const char *word = strrchr(name, '_') ? strrchr(name, '_') + 1 : name;
    for (size_t i = 0; i < COUNT_OF(ENDS); i++) {
        if (strcasecmp(word, ENDS[i]) == 0)
            return true;
    }
    return text_has_credential(value) || (strcasecmp(word, "PROXY") == 0 && strchr(value, '@'));
}

void secrets_collect(StringList *secrets, const StringList *environment,
                     const StringList *recipe_env) {
    for (size_t i = 0; i < environment->count; i++) {
        char *value = string_copy(environment->items[i]), *name = strsep(&value, "=");
        if (value &&
            (starts_with(name, PRIVATE_VARIABLE_PREFIX) || is_inherited_secret(name, value)))
            add_value(secrets, value);
        free(name);
    }
    for (size_t i = 0; recipe_env && i < recipe_env->count; i++) {
        const char *item = recipe_env->items[i];
        const char *value = variable_is_private(item) ? variables_find(environment, item) : NULL;
        if (value)
            add_value(secrets, value);
    }
}

// Replaces each secret in `text` with ***. Secrets may overlap, so all are found before any is
// replaced. If the line was truncated (`was_cut`), it may end with the first part of a secret, so
// as many of its last characters as the longest secret has are masked too.
static char *mask(const StringList *secrets, const char *text, bool was_cut) {
    const size_t size = strlen(text);
    bool *hidden = allocate(size, sizeof *hidden);
    for (size_t i = 0; i < secrets->count; i++) {
        const char *secret = secrets->items[i];
        const size_t length = strlen(secret), tail = length < size ? length : size;
        for (const char *at = text; (at = strstr(at, secret)); at++)
            memset(hidden + (at - text), true, length);
        if (was_cut)
            memset(hidden + size - tail, true, tail);
    }
    char *masked = allocate(size + sizeof "***" + sizeof " [cut]", 1), *end = masked;
    for (size_t i = 0; i < size; i++) {
        if (!hidden[i])
            *end++ = text[i];
        else if (i == 0 || !hidden[i - 1])
            end = stpcpy(end, "***");
    }
    stpcpy(end, was_cut ? " [cut]" : "");
    free(hidden);
    return masked;
}

char *secrets_mask(const StringList *secrets, const char *text) {
    return mask(secrets, text, false);
}

static void end_line(LineReader *reader, const Notes *lines) {
    // Drop the carriage return of a CRLF line ending.
    reader->size -= reader->size && reader->text[reader->size - 1] == '\r';
    reader->text[reader->size] = '\0';
    char *line = mask(reader->secrets, reader->text, reader->overflowed);
    lines->write(lines->context, line);
    free(line);
    reader->size = 0;
    reader->overflowed = false;
}

static void end_stream(LineReader *reader, const Notes *lines) {
    if (reader->size)
        end_line(reader, lines);
    if (reader->fd >= 0)
        close(reader->fd);
    reader->fd = -1;
}

bool lines_read(LineReader *reader, const Notes *lines) {
    char bytes[MAX_LINE_BYTES];
    const ssize_t count = reader->fd < 0 ? 0 : read(reader->fd, bytes, sizeof bytes);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR))
        end_stream(reader, lines);
    for (ssize_t i = 0; i < count; i++) {
        if (bytes[i] == '\n')
            end_line(reader, lines);
        else if (reader->size == MAX_LINE_BYTES)
            reader->overflowed = true;
        else if (bytes[i])
            reader->text[reader->size++] = bytes[i];
    }
    return count > 0;
}

void lines_close(LineReader *reader, const Notes *lines) {
    // This many reads are enough to empty a full pipe. There must be a limit, because a leftover
    // process that still has the pipe open may keep writing to it.
    enum { MAX_READS = 64 };
    for (int i = 0; i < MAX_READS && lines_read(reader, lines); i++)
        continue;
    end_stream(reader, lines);
}
