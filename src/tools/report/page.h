// What every report has: its head, heading, sections, tiles, legends and captions.
#pragma once

#include <stdio.h>

#include "base/error.h"
#include "base/text.h"
#include "base/util.h"

// It must not move once opened.
typedef struct {
    FILE *stream;
    char *text;
    size_t size;
} Html;

void html_open(Html *page);
char *html_close(Html *page); // the caller frees the text

// As printf, with %s, %d, %lld, %zu and %f or %g with a fixed precision. A byte that is not UTF-8
// and a character that is invisible or turns the text around each become U+FFFD.
void html(Html *page, const char *format, ...) PRINTF_LIKE(2);

// For the style sheet and the script, which are built in.
void html_verbatim(Html *page, const char *text);

ShortText format_digits(double value, int digits); // significant ones: 2.500, 12,345 or 3.0e−6
ShortText format_signed(double value, int digits);
ShortText format_percent(double share);
ShortText format_seconds(double seconds); // 12.3 ms

// As short as will do: 3e−6 for 3.000e-06, with a true minus sign.
ShortText shorten_number(const char *printed);

enum { COLORS = 8 };

typedef struct {
    const char *id, *title;
} Section;

// `sections` are those that will follow, for the links to them.
void page_begin(Html *page, const char *kind, const char *title, const Section *sections,
                size_t count);

// Closes the last section. The caller frees the text.
char *page_end(Html *page);

// Closes the one before.
void page_section(Html *page, Section section);

// A figure in large print, within <dl class=tiles>.
void page_tile(Html *page, const char *name, const char *value, const char *detail);

// Nothing if there are none. `name` is the run's, or empty if the page has only one.
void page_caveats(Html *page, const char *name, const StringList *caveats);

// Where a section has nothing to show: why, and then the `setting` that gives it, if one does.
void page_missing_data(Html *page, const char *name, const char *reason, const char *setting);

typedef enum { KEY_LINE, KEY_DOTS, KEY_BLOCK } KeyShape;

// A sample of that style, to stand before a name.
void page_legend_key(Html *page, int style, KeyShape shape);

// Follows the opening tag of a <figure>. `unit` may be NULL.
void page_caption(Html *page, const char *title, const char *unit);
