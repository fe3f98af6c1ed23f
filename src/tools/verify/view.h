// A card as Markdown.
#pragma once

#include <jansson.h>

// Of a composed card. The caller frees it.
char *card_view(const json_t *card);

// An item's main figures or its reason, as a line of plain text. The caller frees it.
char *item_outline(const json_t *entry);
