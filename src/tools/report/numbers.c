#include "tools/report/numbers.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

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
