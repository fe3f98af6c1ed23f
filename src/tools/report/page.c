#include "tools/report/page.h"

#include <stdlib.h>
#include <string.h>

#include "base/build.h"
#include "base/sha.h"
#include "base/text.h"
#include "config/shipped.h"
#include "io/storage/report_file.h"

static const char *asset(const char *name) {
    const ShippedFile *file = shipped_find(SHIPPED_ASSETS, name);
    REQUIRE(file);
    return file->text;
}

typedef struct {
    char text[45];
} PolicyHash;

// SHA-256 in Base64, by which a Content-Security-Policy admits an inline script or style sheet.
static PolicyHash policy_hash(const char *text) {
    static const char DIGITS[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    Sha hash = sha256_begin();
    sha_add(&hash, text, strlen(text));
    const Digest hex = sha_digest(hash);
    PolicyHash out = {""};
    for (size_t i = 0; i < 22; i++) { // three hexadecimal digits make two of Base64
        char three[] = "000";
        memcpy(three, hex.text + 3 * i, i < 21 ? 3 : 1);
        const unsigned long bits = strtoul(three, NULL, 16);
        out.text[2 * i] = DIGITS[bits >> 6];
        out.text[2 * i + 1] = DIGITS[bits & 63];
    }
    out.text[43] = '=';
    return out;
}

void page_begin(Html *page, const char *kind, const char *title, const Section *sections,
                size_t count) {
    html_open(page);
    html(page,
         "<!DOCTYPE html>\n<html lang=en>\n<head>\n<meta charset=utf-8>\n" REPORT_GENERATOR "1\">\n"
         "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; base-uri 'none'; "
         "form-action 'none'; style-src 'sha256-%s'; script-src 'sha256-%s'\">\n"
         "<meta name=viewport content=\"width=device-width, initial-scale=1\">\n"
         "<title>%s · Moxie</title>\n<style>",
         policy_hash(asset("report.css")).text, policy_hash(asset("report.js")).text, title);
    html_verbatim(page, asset("report.css"));
    html(page, "</style>\n</head>\n<body>\n<header><p>Moxie · %s</p><h1>%s</h1>\n<nav>", kind,
         title);
    for (size_t i = 0; i < count; i++)
        html(page, "<a href=\"#%s\">%s</a>\n", sections[i].id, sections[i].title);
    html(page, "</nav></header>\n<main>\n<section id=summary aria-label=Summary>\n");
}

char *page_end(Html *page) {
    html(page, "</section>\n</main>\n<footer>Written by Moxie %s, commit %s.</footer>\n<script>",
         build_version(), build_commit());
    html_verbatim(page, asset("report.js"));
    html(page, "</script>\n</body>\n</html>\n");
    return html_close(page);
}

void page_section(Html *page, Section section) {
    html(page, "</section>\n<section id=\"%s\"><h2>%s</h2>\n", section.id, section.title);
}

void page_tile(Html *page, const char *name, const char *value, const char *detail) {
    html(page, "<div><dt>%s</dt><dd>%s</dd><dd class=detail>%s</dd></div>\n", name, value, detail);
}

void page_caveats(Html *page, const char *name, const StringList *caveats) {
    if (!caveats->count)
        return;
    char *list = string_list_join(caveats, "; ");
    html(page, "<p class=warning><b>%s%s train-equivalent:</b> %s.</p>\n", name,
         *name ? " is not" : "Not", list);
    free(list);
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
