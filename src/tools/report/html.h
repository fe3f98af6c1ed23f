// The one way into a page. Markup comes only from literal formats, and whatever a format's %s is
// given stays text, in an element or in a quoted attribute.
#pragma once

#include <stdio.h>

#include "base/error.h"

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
