#include "tools/report/html.h"

#include <stdarg.h>

#include "base/utf8.h"

void html_open(Html *page) {
    *page = (Html){0};
    page->stream = open_memstream(&page->text, &page->size);
    REQUIRE(page->stream);
}

char *html_close(Html *page) {
    REQUIRE(fclose(page->stream) == 0);
    return page->text;
}

static bool is_shown(uint32_t c) {
    const bool control = (c < ' ' && c != '\n' && c != '\t') || (c >= 0x7F && c < 0xA0),
               directional = (c >= 0x202A && c <= 0x202E) || (c >= 0x2066 && c <= 0x2069);
    return !control && !directional;
}

static void write_text(FILE *stream, const char *text) {
    for (const char *end = text + strlen(text); text < end;) {
        uint32_t c;
        const size_t size = utf8_read(text, (size_t)(end - text), &c);
        if (!size || !is_shown(c))
            fputs("\uFFFD", stream);
        else if (size == 1 && strchr("&<>\"'", *text))
            fprintf(stream, "&#%d;", *text);
        else
            fwrite(text, 1, size, stream);
        text += size ? size : 1;
    }
}

// `format` is at a '%'. Returns what follows its conversion.
static const char *convert(FILE *stream, const char *format, va_list *arguments) {
    char one[12] = "";
    const size_t length = 2 + strspn(format + 1, "+.0123456789lz");
    REQUIRE(length < sizeof one);
    memcpy(one, format, length);
    if (strcmp(one, "%%") == 0) {
        fputc('%', stream);
    } else if (strcmp(one, "%s") == 0) {
        write_text(stream, va_arg(*arguments, const char *));
    } else if (strcmp(one, "%d") == 0) {
        fprintf(stream, "%d", va_arg(*arguments, int));
    } else if (strcmp(one, "%lld") == 0) {
        fprintf(stream, "%lld", va_arg(*arguments, long long));
    } else if (strcmp(one, "%zu") == 0) {
        fprintf(stream, "%zu", va_arg(*arguments, size_t));
    } else {
        REQUIRE(one[length - 1] == 'f' || one[length - 1] == 'g');
        fprintf(stream, one, va_arg(*arguments, double));
    }
    return format + length;
}

void html(Html *page, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    while (*format) {
        format += fwrite(format, 1, strcspn(format, "%"), page->stream);
        if (*format)
            format = convert(page->stream, format, &arguments);
    }
    va_end(arguments);
}

void html_verbatim(Html *page, const char *text) {
    fputs(text, page->stream);
}
