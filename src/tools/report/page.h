// Writes a report's HTML: escaping, number formats, and the parts that every page has.
#pragma once

#include <stdio.h>

#include "base/text.h"

enum { COLORS = 8 };

// A page that is being written. It must not be moved after page_begin().
typedef struct {
    FILE *stream;
    char *text;
    size_t size;
} Html;

// Writes to the page like printf, with %s, %d, %lld, %zu, and %f or %g with a fixed precision.
// Only `format` may hold markup: a %s argument is HTML-escaped, and is safe in a quoted attribute.
// Invalid UTF-8, control characters and bidirectional overrides become U+FFFD.
void html(Html *page, const char *format, ...) PRINTF_LIKE(2);

// These format a value that is not finite as a dash.
ShortText format_digits(double value, int digits); // significant digits: 2.500, 12,345 or 3.0e−6
ShortText format_signed(double value, int digits);
ShortText format_percent(double share);
ShortText format_seconds(double seconds); // 12.3 ms

// Drops an exponent's plus sign and leading zero, and uses a true minus sign: 3e-06 becomes 3e−6.
ShortText shorten_number(const char *printed);

typedef struct {
    const char *id, *title;
} Section;

// Opens the page, with navigation links to `sections`, and starts its summary.
void page_begin(Html *page, const char *kind, const char *title, const Section *sections,
                size_t count);

// Ends the current section and starts another.
void page_section(Html *page, Section section);

// Ends the page and returns its text, which the caller frees.
char *page_end(Html *page);

// Writes a headline figure in large print, inside <dl class=tiles>.
void page_tile(Html *page, const char *name, const char *value, const char *detail);

// Explains why a section has no data, and names the `setting` that would record the data. `setting`
// may be NULL. `name` is the run's name, and may be empty.
void page_missing_data(Html *page, const char *name, const char *reason, const char *setting);

typedef enum { KEY_LINE, KEY_DOTS, KEY_BLOCK } KeyShape;

// Draws the color sample that precedes a name in a legend.
void page_legend_key(Html *page, int style, KeyShape shape);

// Writes the caption of a <figure> that has just been opened. `unit` may be NULL.
void page_caption(Html *page, const char *title, const char *unit);
