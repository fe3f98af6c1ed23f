#include "io/jinja/strings.h"

#include <utf8proc.h>

#include "base/utf8.h"

bool is_python_space(uint32_t c) {
    if (c < 0x80)
        return (c >= '\t' && c <= '\r') || (c >= 0x1C && c <= ' ');
    return c == 0x85 || c == 0xA0 || c == 0x1680 || (c >= 0x2000 && c <= 0x200A) || c == 0x2028 ||
           c == 0x2029 || c == 0x202F || c == 0x205F || c == 0x3000;
}

void str_reserve(Jinja *j, StringBuilder *b, size_t more) {
    if (b->bytes && b->size + more <= b->capacity)
        return;
    jinja_check_size(j, b->size + more);
    const size_t capacity = 2 * b->size + more;
    char *bytes = jinja_allocate(j, 2 * capacity);
    if (b->bytes) {
        memcpy(bytes, b->bytes, b->size);
        memcpy(bytes + capacity, b->bytes + b->capacity, b->size);
    }
    *b = (StringBuilder){bytes, b->size, capacity < JINJA_MAX_SIZE ? capacity : JINJA_MAX_SIZE};
    if (b->capacity < capacity) // the origins must start at the capacity, which was just reduced
        memmove(bytes + b->capacity, bytes + capacity, b->size);
}

void str_append(Jinja *j, StringBuilder *b, Value string) {
    const size_t size = string.size;
    if (!size)
        return;
    if (b->size + size > b->capacity)
        str_reserve(j, b, size);
    jinja_spend(j, size / 64);
    char *end = b->bytes + b->size;
    b->size += size;
    memcpy(end, string.bytes, size);
    if (string.is_mixed)
        memcpy(end + b->capacity, string.bytes + string.origin, size);
    else
        memset(end + b->capacity, string.origin, size);
}

void str_append_text(Jinja *j, StringBuilder *b, const char *text, JinjaOrigin origin) {
    str_append(j, b, str_with_origin(text, strlen(text), origin));
}

void str_append_character(Jinja *j, StringBuilder *b, uint32_t character, JinjaOrigin origin) {
    uint8_t bytes[4];
    const size_t size = (size_t)utf8proc_encode_char((int32_t)character, bytes);
    str_append(j, b, str_with_origin((const char *)bytes, size, origin));
}

Value str_built(StringBuilder b) {
    Value string = value_sized(KIND_STRING, b.bytes ? b.bytes : "", b.size);
    string.is_mixed = true;
    string.origin = b.capacity & JINJA_MAX_SIZE;
    return string;
}

// Templates build text with `set ns.text = ns.text + more`. Copying the whole text each time would
// take quadratic time. So a long result is remembered in `last_sum`, and if the next concatenation
// starts with that result, the rest is appended to it in place.
JinjaValue jinja_join(Jinja *j, const JinjaValue *strings, size_t count) {
    enum { LONG = 1024 };
    size_t total = 0, filled = 0, last = 0;
    for (size_t i = 0; i < count; i++) {
        total += strings[i].size;
        filled += strings[i].size > 0;
        last = strings[i].size ? i : last;
    }
    if (filled < 2) {
        Value only = filled ? strings[last] : LITERAL("");
        only.is_markup = false;
        return only;
    }
    jinja_check_size(j, total);
    const bool is_long = strings->size >= LONG, continues = is_long &&
                                                            strings->bytes == j->last_sum.bytes &&
                                                            strings->size == j->last_sum.size;
    StringBuilder b = continues ? j->last_sum : (StringBuilder){0};
    str_reserve(j, &b, total - b.size);
    for (size_t i = continues; i < count; i++)
        str_append(j, &b, strings[i]);
    if (is_long)
        j->last_sum = b;
    return str_built(b);
}

uint32_t str_next(Value string, size_t *at) {
    uint32_t character;
    const size_t size = utf8_read(string.bytes + *at, string.size - *at, &character);
    REQUIRE(size);
    *at += size;
    return character;
}

size_t str_previous(Value string, size_t at) {
    while ((string.bytes[--at] & 0xC0) == 0x80)
        continue;
    return at;
}

size_t str_position(Jinja *j, Value string, size_t index) {
    size_t at = 0;
    for (; index && at < string.size; index--)
        at += utf8_size((uint8_t)string.bytes[at]);
    jinja_spend(j, at / 8);
    return at;
}

int64_t str_find(Jinja *j, Value string, Value wanted, size_t from) {
    const char *start = string.bytes + from, *end = string.bytes + string.size;
    const char *first = wanted.size ? memchr(start, *wanted.bytes, (size_t)(end - start)) : start;
    const char *found =
        first ? memmem(first, (size_t)(end - first), wanted.bytes, wanted.size) : NULL;
    jinja_spend(j, 1 + (size_t)((found ? found + wanted.size : end) - start) / 32);
    return found ? found - string.bytes : -1;
}

int64_t str_find_last(Jinja *j, Value string, Value wanted) {
    for (int64_t at = (int64_t)string.size - (int64_t)wanted.size; at >= 0; at--) {
        jinja_spend(j, 1 + (size_t)wanted.size / 64);
        if (strings_equal(str_part(string, (size_t)at, (size_t)at + wanted.size), wanted))
            return at;
    }
    return -1;
}

static bool is_stripped(Jinja *j, Value string, size_t first, Value characters) {
    size_t end = first;
    const uint32_t character = str_next(string, &end);
    jinja_spend(j, 1);
    return characters.kind <= KIND_NONE
               ? is_python_space(character)
               : str_find(j, expect_string(j, characters), str_part(string, first, end), 0) >= 0;
}

Value str_strip(Jinja *j, Value string, Value characters, StripSides sides) {
    size_t first = 0, end = string.size;
    while (sides & STRIP_LEFT && first < end && is_stripped(j, string, first, characters))
        first += utf8_size((uint8_t)string.bytes[first]);
    while (sides & STRIP_RIGHT && first < end &&
           is_stripped(j, string, str_previous(string, end), characters))
        end = str_previous(string, end);
    return str_part(string, first, end);
}

// Returns the position of the first or the last white space, or -1.
static int64_t find_space(Jinja *j, Value string, bool from_right) {
    for (size_t at = from_right ? string.size : 0; at != (from_right ? 0 : string.size);) {
        const size_t first = from_right ? str_previous(string, at) : at;
        if (is_stripped(j, string, first, NONE))
            return (int64_t)first;
        at = from_right ? first : at + utf8_size((uint8_t)string.bytes[at]);
    }
    return -1;
}

Value str_split(Jinja *j, Value rest, Value separator, int64_t limit, bool from_right) {
    const bool at_spaces = separator.kind <= KIND_NONE;
    if (!at_spaces && !expect_string(j, separator).size)
        jinja_fail(j, "cannot split at an empty separator");
    ListBuilder parts = {0};
    for (;;) {
        rest = at_spaces ? str_strip(j, rest, NONE, from_right ? STRIP_RIGHT : STRIP_LEFT) : rest;
        const int64_t found = (int64_t)parts.count == limit ? -1
                              : at_spaces                   ? find_space(j, rest, from_right)
                              : from_right                  ? str_find_last(j, rest, separator)
                                                            : str_find(j, rest, separator, 0);
        if (found < 0)
            break;
        const size_t size = at_spaces ? utf8_size((uint8_t)rest.bytes[found]) : separator.size;
        const Value before = str_part(rest, 0, (size_t)found),
                    after = str_part(rest, (size_t)found + size, rest.size);
        list_append(j, &parts, from_right ? after : before);
        rest = from_right ? before : after;
    }
    if (rest.size || !at_spaces)
        list_append(j, &parts, rest);
    for (size_t i = 0; from_right && i < parts.count / 2; i++) {
        const Value first = parts.items[i];
        parts.items[i] = parts.items[parts.count - 1 - i];
        parts.items[parts.count - 1 - i] = first;
    }
    return list_built(parts);
}

Value str_split_lines(Jinja *j, Value string, bool keeps_ends) {
    ListBuilder lines = {0};
    size_t first = 0;
    jinja_spend(j, (size_t)string.size / 4);
    for (size_t at = 0; at < string.size;) {
        const size_t end = at;
        const uint32_t c = str_next(string, &at);
        if (!(c >= '\n' && c <= '\r') && !(c >= 0x1C && c <= 0x1E) && c != 0x85 && c != 0x2028 &&
            c != 0x2029)
            continue;
        at += c == '\r' && at < string.size && string.bytes[at] == '\n';
        list_append(j, &lines, str_part(string, first, keeps_ends ? at : end));
        first = at;
    }
    if (first < string.size)
        list_append(j, &lines, str_part(string, first, string.size));
    return list_built(lines);
}

Value str_replace(Jinja *j, Value string, Value old, Value new, int64_t limit) {
    StringBuilder b = {0};
    size_t copied = 0, from = 0;
    int64_t done = 0;
    for (int64_t found;
         done != limit && from <= string.size && (found = str_find(j, string, old, from)) >= 0;
         done++) {
        str_append(j, &b, str_part(string, copied, (size_t)found));
        str_append(j, &b, new);
        from = copied = (size_t)found + old.size;
        if (!old.size) // the empty string occurs before each character, and at the end
            from += from < string.size ? utf8_size((uint8_t)string.bytes[from]) : 1;
    }
    if (!done)
        return string;
    str_append(j, &b, str_part(string, copied, string.size));
    return str_built(b);
}

Value str_escape(Jinja *j, Value string) {
    static const char SPECIAL[] = "&<>'\"";
    static const char *const ENTITIES[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    if (string.is_markup)
        return string;
    StringBuilder b = {0};
    for (size_t i = 0; i < string.size; i++) {
        const char *special = string.bytes[i] ? strchr(SPECIAL, string.bytes[i]) : NULL;
        if (special)
            str_append_text(j, &b, ENTITIES[special - SPECIAL], str_origin(string, i));
        else
            str_append(j, &b, str_part(string, i, i + 1));
    }
    Value escaped = str_built(b);
    escaped.is_markup = true;
    return escaped;
}
