#include "io/chat/rendered.h"

bool rendered_is_from_template(Rendered text) {
    for (size_t i = 0; i < text.size; i++)
        if (text.origins[i] != FROM_TEMPLATE)
            return false;
    return true;
}

size_t rendered_common_prefix(Rendered a, Rendered b) {
    enum { BLOCK = 256 };
    const size_t most = a.size < b.size ? a.size : b.size;
    if (memcmp(a.bytes, b.bytes, most) == 0)
        return most;
    size_t size = 0;
    while (size + BLOCK <= most && memcmp(a.bytes + size, b.bytes + size, BLOCK) == 0)
        size += BLOCK;
    while (a.bytes[size] == b.bytes[size])
        size++;
    return size;
}

size_t rendered_find(Rendered text, const char *wanted) {
    const size_t size = strlen(wanted);
    for (size_t at = 0; at + size <= text.size; at++) {
        const char *found = memchr(text.bytes + at, *wanted, text.size - size + 1 - at);
        if (!found)
            break;
        at = (size_t)(found - text.bytes);
        if (memcmp(found, wanted, size) == 0 &&
            rendered_is_from_template(rendered_part(text, at, at + size)))
            return at;
    }
    return text.size;
}

Range rendered_reply_range(Rendered text) {
    size_t first = 0, end = text.size;
    while (first < end && !is_of_reply(text.origins[first]))
        first++;
    while (first < end && !is_of_reply(text.origins[end - 1]))
        end--;
    return (Range){(int64_t)first, (int64_t)(end - first)};
}

void rendered_buffer_append(RenderedBuffer *buffer, Rendered text) {
    bytes_append(&buffer->bytes, text.bytes, text.size);
    bytes_append(&buffer->origins, text.origins, text.size);
}

void rendered_buffer_append_view(RenderedBuffer *buffer, StringView text, JinjaOrigin origin) {
    bytes_append(&buffer->bytes, text.bytes, text.size);
    memset(bytes_extend(&buffer->origins, text.size), origin, text.size);
}

void rendered_buffer_append_literal(RenderedBuffer *buffer, const char *text) {
    rendered_buffer_append_view(buffer, (StringView){text, strlen(text)}, FROM_TEMPLATE);
}

void rendered_buffer_truncate(RenderedBuffer *buffer, size_t size) {
    buffer->bytes.size = buffer->origins.size = size;
}

Rendered rendered_buffer_text(RenderedBuffer *buffer) {
    if (!buffer->bytes.size)
        return (Rendered){"", (const JinjaOrigin *)"", 0};
    return (Rendered){buffer->bytes.data, (const JinjaOrigin *)buffer->origins.data,
                      buffer->bytes.size};
}

void rendered_buffer_free(RenderedBuffer *buffer) {
    bytes_free(&buffer->bytes);
    bytes_free(&buffer->origins);
}
