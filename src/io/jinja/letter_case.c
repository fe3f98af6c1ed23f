// Python's rules for upper and lower case, from utf8proc's Unicode tables.
#include <utf8proc.h>

#include "io/jinja/strings.h"

enum { CAPITAL_SIGMA = 0x3A3, FINAL_SIGMA = 0x3C2, DOTTED_CAPITAL_I = 0x130, DOT_ABOVE = 0x307 };

static bool has_category(uint32_t character, utf8proc_category_t first, utf8proc_category_t last) {
    const utf8proc_category_t category = utf8proc_category((int32_t)character);
    return category >= first && category <= last;
}

static bool is_cased(uint32_t character) {
    return has_category(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
}

static void append_lower(Jinja *j, StringBuilder *b, uint32_t c, bool ends_word,
                         JinjaOrigin origin) {
    const uint32_t lower = (uint32_t)utf8proc_tolower((int32_t)c);
    str_append_character(j, b, c == CAPITAL_SIGMA && ends_word ? FINAL_SIGMA : lower, origin);
    if (c == DOTTED_CAPITAL_I)
        str_append_character(j, b, DOT_ABOVE, origin);
}

// A small letter that folds to several letters, such as ß, also has several in upper case.
static void append_upper(Jinja *j, StringBuilder *b, uint32_t c, bool is_title,
                         JinjaOrigin origin) {
    int32_t letters[4] = {(int32_t)c};
    const utf8proc_ssize_t count =
        c < 0x80 || !has_category(c, UTF8PROC_CATEGORY_LL, UTF8PROC_CATEGORY_LL)
            ? 1
            : utf8proc_decompose_char((int32_t)c, letters, 4, UTF8PROC_CASEFOLD, NULL);
    for (utf8proc_ssize_t i = 0; i < count && i < 4; i++) {
        const int32_t letter = count > 1 ? letters[i] : (int32_t)c;
        const int32_t upper = !is_title ? utf8proc_toupper(letter)
                              : i       ? letter
                                        : utf8proc_totitle(letter);
        str_append_character(j, b, (uint32_t)upper, origin);
    }
}

Value str_in_case(Jinja *j, Value string, LetterCase letter_case) {
    StringBuilder b = {0};
    str_reserve(j, &b, string.size);
    jinja_spend(j, string.size);
    bool follows_letter = false;
    for (size_t at = 0; at < string.size;) {
        const bool is_first = !at;
        const JinjaOrigin origin = str_origin(string, at);
        const uint32_t c = str_next(string, &at);
        if (letter_case == CASE_UPPER || (letter_case == CASE_CAPITALIZED && is_first) ||
            (letter_case == CASE_TITLE && !follows_letter))
            append_upper(j, &b, c, letter_case != CASE_UPPER, origin);
        else
            append_lower(j, &b, c,
                         c == CAPITAL_SIGMA && follows_letter &&
                             (at == string.size || !is_cased(str_next(string, &(size_t){at}))),
                         origin);
        follows_letter = is_cased(c);
    }
    return str_with_markup(str_built(b), string.is_markup);
}

bool str_has_case(Jinja *j, Value string, LetterCase lower_or_upper) {
    const utf8proc_category_t wanted =
        lower_or_upper == CASE_LOWER ? UTF8PROC_CATEGORY_LL : UTF8PROC_CATEGORY_LU;
    bool found = false;
    jinja_spend(j, string.size);
    for (size_t at = 0; at < string.size;) {
        const uint32_t c = str_next(string, &at);
        if (is_cased(c) && !has_category(c, wanted, wanted))
            return false;
        found |= is_cased(c);
    }
    return found;
}
