// What every report has: its head, heading, sections, tiles, legends and captions.
#pragma once

#include "base/util.h"
#include "tools/report/html.h"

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
