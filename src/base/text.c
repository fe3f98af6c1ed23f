#include "base/text.h"

#include <ctype.h>
#include <errno.h>
#include <iconv.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/utf8.h"

const char *utf16_by_mark(const char *bytes, size_t size) {
    return bytes_start_with(bytes, size, "\xFF\xFE")   ? "UTF-16LE"
           : bytes_start_with(bytes, size, "\xFE\xFF") ? "UTF-16BE"
                                                       : NULL;
}

const char *utf16_convert(const char *encoding, Bytes *input, bool is_last, Bytes *text) {
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1 && errno == ENOMEM)
        memory_ran_out();
    if ((intptr_t)converter == -1)
        return "is UTF-16, which this system cannot convert";
    size_t unread = input->size, space_left = 2 * unread;
    char *from = input->data, *to = bytes_reserve(text, space_left);
    // EINVAL means that the input ends in the middle of a character.
    const bool ok = iconv(converter, &from, &unread, &to, &space_left) != (size_t)-1 ||
                    (errno == EINVAL && !is_last);
    iconv_close(converter);
    text->size = (size_t)(to - text->data);
    bytes_drop(input, input->size - unread);
    return ok ? NULL : "starts with a UTF-16 byte-order mark, but is not valid UTF-16";
}

const char *skip_byte_order_mark(const char *text) {
    return starts_with(text, "\xEF\xBB\xBF") ? text + 3 : text;
}

char *text_from_bytes(char *bytes, size_t size) {
    Bytes text = {bytes, size};
    const char *encoding = utf16_by_mark(bytes, size), *problem = NULL;
    if (encoding) {
        text = (Bytes){0};
        problem = utf16_convert(encoding, &(Bytes){bytes + 2, size - 2}, true, &text);
        *bytes_reserve(&text, 1) = '\0';
        free(bytes);
    }
    if (!problem && strlen(text.data) == text.size) {
        const char *start = skip_byte_order_mark(text.data);
        return memmove(text.data, start, strlen(start) + 1);
    }
    free(text.data);
    return NULL;
}

bool text_is_utf8(const char *text) {
    uint32_t character;
    for (size_t size = strlen(text), length; size; text += length, size -= length) {
        if (!(length = utf8_read(text, size, &character)))
            return false;
    }
    return true;
}

// Copies a decimal number without the white space around it and the underscores between its digits.
// Returns false if the text has any other character that cannot be part of a number.
static bool plain_number(const char *text, ShortText *plain) {
    text += strspn(text, " \t");
    const size_t span = strspn(text, "0123456789_+-.eE");
    if (span == 0 || span >= sizeof plain->text || text[span + strspn(text + span, " \t\r\n")])
        return false;
    size_t length = 0;
    for (size_t i = 0; i < span; i++) {
        if (text[i] != '_')
            plain->text[length++] = text[i];
        else if (i == 0 || !isdigit((unsigned char)text[i - 1]) ||
                 !isdigit((unsigned char)text[i + 1]))
            return false;
    }
    plain->text[length] = '\0';
    return true;
}

bool text_to_real(const char *text, double *value) {
    ShortText plain;
    char *end;
    if (!plain_number(text, &plain))
        return false;
    *value = strtod(plain.text, &end);
    return *end == '\0' && isfinite(*value);
}

bool text_to_integer(const char *text, int64_t *value) {
    ShortText plain;
    char *end;
    if (!plain_number(text, &plain))
        return false;
    errno = 0;
    *value = strtoll(plain.text, &end, 10);
    if (*end == '\0')
        return errno == 0;
    double real;
    if (!text_to_real(text, &real) || real != floor(real) || fabs(real) > 0x1p53)
        return false;
    *value = (int64_t)real;
    return true;
}

bool text_to_hash(const char *text, uint64_t *hash) {
    if (!text || !text_is_hexadecimal(text, 16))
        return false;
    *hash = strtoull(text, NULL, 16);
    return true;
}

typedef struct {
    const char *name;
    double size;
} Unit;

static bool text_to_units(const char *text, const Unit *units, size_t count, int64_t *value) {
    size_t end = strlen(text);
    while (end && isspace((unsigned char)text[end - 1]))
        end--;
    size_t digits = end;
    while (digits && isalpha((unsigned char)text[digits - 1]))
        digits--;
    char *number = string_format("%.*s", (int)digits, text);
    double real;
    const bool is_number = text_to_real(number, &real);
    free(number);
    for (const Unit *unit = units; is_number && unit < units + count; unit++) {
        if (strlen(unit->name) == end - digits &&
            strncasecmp(unit->name, text + digits, end - digits) == 0 &&
            fabs(real * unit->size) < 0x1p62) {
            *value = llround(real * unit->size);
            return true;
        }
    }
    return false;
}

bool text_to_count(const char *text, int64_t *value) {
    static const Unit UNITS[] = {{"", 1},    {"K", 1e3}, {"M", 1e6},
                                 {"B", 1e9}, {"G", 1e9}, {"T", 1e12}};
    return text_to_units(text, UNITS, COUNT_OF(UNITS), value);
}

bool text_to_bytes(const char *text, int64_t *value) {
    static const Unit UNITS[] = {{"", 1},         {"B", 1},        {"KB", 1e3},     {"MB", 1e6},
                                 {"GB", 1e9},     {"TB", 1e12},    {"KiB", 0x1p10}, {"MiB", 0x1p20},
                                 {"GiB", 0x1p30}, {"TiB", 0x1p40}, {"K", 0x1p10},   {"M", 0x1p20},
                                 {"G", 0x1p30},   {"T", 0x1p40}};
    return text_to_units(text, UNITS, COUNT_OF(UNITS), value);
}

ShortText format_real(double value) {
    ShortText out;
    for (int digits = 15; digits <= 17; digits++) {
        snprintf(out.text, sizeof out.text, "%.*g", digits, value);
        if (strtod(out.text, NULL) == value)
            break;
    }
    return out;
}

ShortText format_hash(uint64_t hash) {
    ShortText out;
    snprintf(out.text, sizeof out.text, "%016llx", (unsigned long long)hash);
    return out;
}

static ShortText format_scaled(double value, double base, const char *const units[static 6]) {
    int power = 0;
    for (; value >= base && power < 5; power++)
        value /= base;
    ShortText out;
    snprintf(out.text, sizeof out.text, "%.*f%s", power ? 1 : 0, value, units[power]);
    return out;
}

ShortText format_bytes(double bytes) {
    return format_scaled(bytes, 1024,
                         (const char *[]){" B", " KiB", " MiB", " GiB", " TiB", " PiB"});
}

ShortText format_count(double count) {
    return format_scaled(count, 1000, (const char *[]){"", "K", "M", "B", "T", "P"});
}

ShortText format_grouped(int64_t count) {
    char digits[24];
    const int length = snprintf(digits, sizeof digits, "%lld", (long long)count);
    ShortText out = {""};
    for (int i = 0, used = 0; i < length; i++) {
        if (i > (count < 0) && (length - i) % 3 == 0)
            out.text[used++] = ',';
        out.text[used++] = digits[i];
    }
    return out;
}

ShortText format_duration(double seconds) {
    const long long whole = llround(fmin(seconds, 1e15));
    ShortText out;
    if (whole < 3600)
        snprintf(out.text, sizeof out.text, "%lldm%02llds", whole / 60, whole % 60);
    else
        snprintf(out.text, sizeof out.text, "%lldh%02lldm", whole / 3600, whole / 60 % 60);
    return out;
}

bool text_is_among(const char *text, const char *const *words) {
    while (*words && strcmp(*words, text) != 0)
        words++;
    return *words;
}

bool text_is_among_any_case(const char *text, const char *const *words) {
    while (*words && strcasecmp(*words, text) != 0)
        words++;
    return *words;
}

bool text_is_hexadecimal(const char *text, size_t length) {
    return strspn(text, "0123456789abcdef") == length && !text[length];
}

bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

bool starts_with_any_case(const char *text, const char *start) {
    return strncasecmp(text, start, strlen(start)) == 0;
}

bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

// Levenshtein distance, ignoring letter case.
static size_t edit_distance(const char *a, const char *b) {
    const size_t length = strlen(b);
    size_t *row = allocate(length + 1, sizeof *row);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (; *a; a++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            const size_t replace =
                diagonal + (tolower((unsigned char)*a) != tolower((unsigned char)b[j - 1]));
            const size_t insert = (row[j] < row[j - 1] ? row[j] : row[j - 1]) + 1;
            diagonal = row[j];
            row[j] = replace < insert ? replace : insert;
        }
    }
    const size_t distance = row[length];
    free(row);
    return distance;
}

// Returns the part of a setting's key after the last dot. A dot before a digit, as in "glm-5.2", is
// not a separator.
static const char *last_part(const char *key) {
    const char *dot = strrchr(key, '.');
    return dot && !isdigit((unsigned char)dot[1]) ? dot + 1 : key;
}

void closest_match_add(ClosestMatch *nearest, const char *candidate) {
    size_t distance = edit_distance(nearest->typed, candidate);
    bool close = distance <= 1 + strlen(last_part(nearest->typed)) / 2;

    // Also match a key whose section is wrong or missing: "lr" for "optimizer.lr".
    const char *leaf = last_part(nearest->typed);
    const size_t leaf_distance = edit_distance(leaf, last_part(candidate));
    if (leaf_distance <= strlen(leaf) / 3 && leaf_distance + 1 <= distance) {
        distance = leaf_distance + 1;
        close = true;
    }
    if (close && (!nearest->best || distance < nearest->distance)) {
        nearest->best = candidate;
        nearest->distance = distance;
    }
}
