// Python's rules for upper and lower case, from utf8proc's Unicode tables.
#include <utf8proc.h>

#include "io/jinja/strings.h"

enum { CAPITAL_SIGMA = 0x3A3, FINAL_SIGMA = 0x3C2, DOTTED_CAPITAL_I = 0x130, DOT_ABOVE = 0x307 };
enum { APOSTROPHE_N = 0x149, SMALL_IOTA = 0x3B9, IOTA_SUBSCRIPT = 0x345 };

// utf8proc lacks the Unicode properties below. Each pair is a first and a last code point.
// Other_Lowercase and Other_Uppercase are characters such as ª and Ⅷ, which have a case although
// their category is not that of a cased letter.
static const uint32_t OTHER_LOWERCASE[][2] = {
    {0xAA, 0xAA},       {0xBA, 0xBA},       {0x2B0, 0x2B8},     {0x2C0, 0x2C1},    {0x2E0, 0x2E4},
    {0x345, 0x345},     {0x37A, 0x37A},     {0x1D2C, 0x1D6A},   {0x1D78, 0x1D78},  {0x1D9B, 0x1DBF},
    {0x2071, 0x2071},   {0x207F, 0x207F},   {0x2090, 0x209C},   {0x2170, 0x217F},  {0x24D0, 0x24E9},
    {0x2C7C, 0x2C7D},   {0xA69C, 0xA69D},   {0xA770, 0xA770},   {0xA7F8, 0xA7F9},  {0xAB5C, 0xAB5F},
    {0x10780, 0x10780}, {0x10783, 0x10785}, {0x10787, 0x107B0}, {0x107B2, 0x107BA}};
static const uint32_t OTHER_UPPERCASE[][2] = {
    {0x2160, 0x216F}, {0x24B6, 0x24CF}, {0x1F130, 0x1F149}, {0x1F150, 0x1F169}, {0x1F170, 0x1F189}};

// Apostrophes, periods and colons, which may occur inside a word.
static const uint32_t INSIDE_WORD[][2] = {
    {0x27, 0x27},     {0x2E, 0x2E},     {0x3A, 0x3A},     {0xB7, 0xB7},
    {0x387, 0x387},   {0x55F, 0x55F},   {0x5F4, 0x5F4},   {0x2018, 0x2019},
    {0x2024, 0x2024}, {0x2027, 0x2027}, {0xFE13, 0xFE13}, {0xFE52, 0xFE52},
    {0xFE55, 0xFE55}, {0xFF07, 0xFF07}, {0xFF0E, 0xFF0E}, {0xFF1A, 0xFF1A}};

static bool is_in(uint32_t c, const uint32_t ranges[][2], size_t count) {
    for (size_t i = 0; i < count && ranges[i][0] <= c; i++)
        if (c <= ranges[i][1])
            return true;
    return false;
}

static bool is_lower(uint32_t c) {
    return utf8proc_category((int32_t)c) == UTF8PROC_CATEGORY_LL ||
           is_in(c, OTHER_LOWERCASE, COUNT_OF(OTHER_LOWERCASE));
}

static bool is_upper(uint32_t c) {
    return utf8proc_category((int32_t)c) == UTF8PROC_CATEGORY_LU ||
           is_in(c, OTHER_UPPERCASE, COUNT_OF(OTHER_UPPERCASE));
}

static bool is_cased(uint32_t c) {
    return is_lower(c) || is_upper(c) || utf8proc_category((int32_t)c) == UTF8PROC_CATEGORY_LT;
}

static bool is_case_ignorable(uint32_t c) {
    const utf8proc_category_t category = utf8proc_category((int32_t)c);
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
           category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
           category == UTF8PROC_CATEGORY_SK || is_in(c, INSIDE_WORD, COUNT_OF(INSIDE_WORD));
}

// Whether the nearest character before or after position `at` has a case. Characters that Unicode
// calls case-ignorable, such as accents and apostrophes, are skipped.
static bool has_cased_neighbor(Value string, size_t at, bool looks_back) {
    while (at != (looks_back ? 0 : string.size)) {
        size_t next = looks_back ? str_previous(string, at) : at;
        const size_t first = next;
        const uint32_t c = str_next(string, &next);
        if (!is_case_ignorable(c))
            return is_cased(c);
        at = looks_back ? first : next;
    }
    return false;
}

static void append_lower(Jinja *j, StringBuilder *b, uint32_t c, bool ends_word,
                         JinjaOrigin origin) {
    const uint32_t lower = (uint32_t)utf8proc_tolower((int32_t)c);
    str_append_character(j, b, c == CAPITAL_SIGMA && ends_word ? FINAL_SIGMA : lower, origin);
    if (c == DOTTED_CAPITAL_I)
        str_append_character(j, b, DOT_ABOVE, origin);
}

// Some letters become several in upper case, as ß becomes SS. utf8proc has no table of them, but
// case folding expands the same letters, so this converts each letter of the folded form.
static void append_upper(Jinja *j, StringBuilder *b, uint32_t c, bool is_title,
                         JinjaOrigin origin) {
    int32_t letters[4] = {(int32_t)c};
    const utf8proc_category_t category = utf8proc_category((int32_t)c);
    const bool may_expand =
        c >= 0x80 && (category == UTF8PROC_CATEGORY_LL || category == UTF8PROC_CATEGORY_LT) &&
        !(is_title && utf8proc_category(utf8proc_totitle((int32_t)c)) == UTF8PROC_CATEGORY_LT);
    const utf8proc_ssize_t count =
        may_expand ? utf8proc_decompose_char((int32_t)c, letters, 4, UTF8PROC_CASEFOLD, NULL) : 1;
    for (utf8proc_ssize_t i = 0; i < count && i < 4; i++) {
        const int32_t letter = count > 1 ? letters[i] : (int32_t)c;
        // In title case only the first letter is a capital, and a later iota is a subscript.
        const int32_t upper = !is_title                 ? utf8proc_toupper(letter)
                              : !i || c == APOSTROPHE_N ? utf8proc_totitle(letter)
                              : letter == SMALL_IOTA    ? IOTA_SUBSCRIPT
                                                        : letter;
        str_append_character(j, b, (uint32_t)upper, origin);
    }
}

Value str_in_case(Jinja *j, Value string, LetterCase letter_case) {
    StringBuilder b = {0};
    str_reserve(j, &b, string.size);
    jinja_spend(j, string.size);
    bool follows_letter = false;
    for (size_t at = 0; at < string.size;) {
        const size_t first = at;
        const JinjaOrigin origin = str_origin(string, at);
        const uint32_t c = str_next(string, &at);
        if (letter_case == CASE_UPPER || (letter_case == CASE_CAPITALIZED && !first) ||
            (letter_case == CASE_TITLE && !follows_letter))
            append_upper(j, &b, c, letter_case != CASE_UPPER, origin);
        else
            append_lower(j, &b, c,
                         c == CAPITAL_SIGMA && has_cased_neighbor(string, first, true) &&
                             !has_cased_neighbor(string, at, false),
                         origin);
        follows_letter = letter_case == CASE_TITLE && is_cased(c);
    }
    return str_with_markup(str_built(b), string.is_markup);
}

bool str_has_case(Jinja *j, Value string, LetterCase lower_or_upper) {
    bool found = false;
    jinja_spend(j, string.size);
    for (size_t at = 0; at < string.size;) {
        const uint32_t c = str_next(string, &at);
        if (is_cased(c) && !(lower_or_upper == CASE_LOWER ? is_lower(c) : is_upper(c)))
            return false;
        found |= is_cased(c);
    }
    return found;
}
