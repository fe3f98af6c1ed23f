#include "tools/report/page.h"

#include <math.h>
#include <nettle/base64.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/build.h"
#include "base/sha.h"
#include "base/utf8.h"
#include "config/shipped.h"
#include "io/storage/report_file.h"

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

// Prints one argument, using the % specifier at `format`. Returns the rest of the format.
static const char *convert(FILE *stream, const char *format, va_list *arguments) {
    char spec[12] = "";
    const size_t length = 2 + strspn(format + 1, "+.0123456789lz");
    REQUIRE(length < sizeof spec);
    memcpy(spec, format, length);
    if (strcmp(spec, "%%") == 0) {
        fputc('%', stream);
    } else if (strcmp(spec, "%s") == 0) {
        write_text(stream, va_arg(*arguments, const char *));
    } else if (strcmp(spec, "%d") == 0) {
        fprintf(stream, "%d", va_arg(*arguments, int));
    } else if (strcmp(spec, "%lld") == 0) {
        fprintf(stream, "%lld", va_arg(*arguments, long long));
    } else if (strcmp(spec, "%zu") == 0) {
        fprintf(stream, "%zu", va_arg(*arguments, size_t));
    } else {
        REQUIRE(spec[length - 1] == 'f' || spec[length - 1] == 'g');
        fprintf(stream, spec, va_arg(*arguments, double));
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

static const ShortText DASH = {"–"};

static ShortText joined(const char *first, const char *second) {
    ShortText out;
    snprintf(out.text, sizeof out.text, "%.30s%.8s", first, second);
    return out;
}

ShortText shorten_number(const char *printed) {
    ShortText out = {""};
    char *next = out.text;
    for (const char *c = printed; *c && next < out.text + sizeof out.text - 4; c++) {
        const bool pads_exponent = *c == '0' && c - printed >= 2 && c[-2] == 'e';
        if (*c == '-')
            next = stpcpy(next, "−");
        else if (*c != '+' && !pads_exponent)
            *next++ = *c;
    }
    return out;
}

ShortText format_digits(double value, int digits) {
    if (!isfinite(value))
        return DASH;
    const double size = fabs(value);
    char printed[32];
    if (size == 0)
        return (ShortText){"0"};
    if (size >= pow(10, digits - 1) - 0.5 && size < 1e12)
        return shorten_number(format_grouped(llround(value)).text);
    snprintf(printed, sizeof printed, "%#.*g", digits, value);
    return shorten_number(printed);
}

ShortText format_signed(double value, int digits) {
    return joined(value > 0 ? "+" : "", format_digits(value, digits).text);
}

ShortText format_percent(double share) {
    if (share > 0 && share < 1e-5)
        return (ShortText){"<0.001%"};
    return isfinite(share) ? joined(format_digits(100 * share, share < 0.01 ? 2 : 3).text, "%")
                           : DASH;
}

ShortText format_seconds(double seconds) {
    if (!isfinite(seconds))
        return DASH;
    if (seconds >= 600)
        return format_duration(seconds);
    if (seconds >= 1 || seconds == 0)
        return joined(format_digits(seconds, 3).text, " s");
    return seconds >= 1e-3 ? joined(format_digits(1e3 * seconds, 3).text, " ms")
                           : joined(format_digits(1e6 * seconds, 3).text, " µs");
}

static const char *asset(const char *name) {
    const ShippedFile *file = shipped_find(SHIPPED_ASSETS, name);
    REQUIRE(file);
    return file->text;
}

typedef struct {
    char text[BASE64_ENCODE_RAW_LENGTH(SHA256_DIGEST_SIZE) + 1];
} PolicyHash;

// A Content-Security-Policy allows an inline script or style sheet by its SHA-256 in Base64.
static PolicyHash policy_hash(const char *text) {
    Sha hash = sha256_begin();
    sha_add(&hash, text, strlen(text));
    uint8_t digest[SHA256_DIGEST_SIZE];
    FINISH_DIGEST(sha256_digest, &hash.sha256, sizeof digest, digest);
    PolicyHash out = {""};
    base64_encode_raw(out.text, sizeof digest, digest);
    return out;
}

void page_begin(Html *page, const char *kind, const char *title, const Section *sections,
                size_t count) {
    *page = (Html){0};
    page->stream = allocated(open_memstream(&page->text, &page->size));
    html(page,
         "<!DOCTYPE html>\n<html lang=en>\n<head>\n<meta charset=utf-8>\n" REPORT_GENERATOR "1\">\n"
         "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; base-uri 'none'; "
         "form-action 'none'; style-src 'sha256-%s'; script-src 'sha256-%s'\">\n"
         "<meta name=viewport content=\"width=device-width, initial-scale=1\">\n"
         "<title>%s · Moxie</title>\n<style>",
         policy_hash(asset("report.css")).text, policy_hash(asset("report.js")).text, title);
    fputs(asset("report.css"), page->stream);
    html(page, "</style>\n</head>\n<body>\n<header><p>Moxie · %s</p><h1>%s</h1>\n<nav>", kind,
         title);
    for (size_t i = 0; i < count; i++)
        html(page, "<a href=\"#%s\">%s</a>\n", sections[i].id, sections[i].title);
    html(page, "</nav></header>\n<main>\n<section id=summary aria-label=Summary>\n");
}

char *page_end(Html *page) {
    html(page, "</section>\n</main>\n<footer>Written by Moxie %s, commit %s.</footer>\n<script>",
         build_version(), build_commit());
    fputs(asset("report.js"), page->stream);
    html(page, "</script>\n</body>\n</html>\n");
    REQUIRE(fclose(page->stream) == 0);
    return page->text;
}

void page_section(Html *page, Section section) {
    html(page, "</section>\n<section id=\"%s\"><h2>%s</h2>\n", section.id, section.title);
}

void page_tile(Html *page, const char *name, const char *value, const char *detail) {
    html(page, "<div><dt>%s</dt><dd>%s</dd><dd class=detail>%s</dd></div>\n", name, value, detail);
}

void page_missing_data(Html *page, const char *name, const char *reason, const char *setting) {
    html(page, "<p class=absent>");
    if (*name)
        html(page, "<b>%s:</b> ", name);
    html(page, "%s", reason);
    if (setting)
        html(page, " <code>%s</code>.", setting);
    html(page, "</p>\n");
}

void page_legend_key(Html *page, int style, KeyShape shape) {
    html(page, "<svg class=\"key s%d\" width=%d height=12 aria-hidden=true>", style,
         shape == KEY_BLOCK ? 12 : 22);
    if (shape == KEY_BLOCK)
        html(page, "<rect width=12 height=12 rx=2 />");
    else
        html(page, "<path class=line d=\"M1 6h20\"/>");
    if (shape == KEY_DOTS)
        html(page, "<circle cx=11 cy=6 r=3 />");
    html(page, "</svg>");
}

void page_caption(Html *page, const char *title, const char *unit) {
    html(page, "<figcaption>%s <span>%s</span></figcaption>\n", title, unit ? unit : "");
}
