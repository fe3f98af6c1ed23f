// Macros for the rows of a settings table. The file that includes this must define AT(field), the
// offset of a field in its record.
#pragma once

#include "config/setting.h"

#define INTEGER(key, field, default_text, min, max, flags, help) \
    { key, SETTING_INTEGER, AT(field), default_text, help, flags, min, max, NULL }
#define REAL(key, field, default_text, min, max, flags, help) \
    { key, SETTING_REAL, AT(field), default_text, help, flags, min, max, NULL }
#define CHOICE(key, field, default_text, choices, flags, help) \
    { key, SETTING_CHOICE, AT(field), default_text, help, flags, 0, 0, choices }
#define PLAIN(kind, key, field, default_text, flags, help) \
    { key, kind, AT(field), default_text, help, flags, 0, 0, NULL }
#define FIXED(key, value, flags, help) \
    { key, SETTING_FIXED, 0, value, help, flags, 0, 0, NULL }
