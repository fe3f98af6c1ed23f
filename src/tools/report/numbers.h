// Figures as a page prints them. One that is not finite is a dash.
#pragma once

#include "base/text.h"

ShortText format_digits(double value, int digits); // significant ones: 2.500, 12,345 or 3.0e−6
ShortText format_signed(double value, int digits);
ShortText format_percent(double share);
ShortText format_seconds(double seconds); // 12.3 ms

// As short as will do: 3e−6 for 3.000e-06, with a true minus sign.
ShortText shorten_number(const char *printed);
