#include "io/tokenizer/pattern.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/utf8.h"
#include "io/tokenizer/unicode_tables.h"

// Sets whether the code points from `first` upward are members of the set. Successive calls on one
// set must have increasing values of `first`.
static void set_membership_from(CharacterSet *set, uint32_t first, bool are_members) {
    if (are_members == (set->count % 2 == 1) || first == CODE_POINT_END)
        return;
    set->edges = grow(set->edges, set->count, sizeof *set->edges);
    set->edges[set->count++] = first;
}

static CharacterSet character_range(uint32_t first, uint32_t last) {
    CharacterSet set = {0};
    set_membership_from(&set, first, true);
    set_membership_from(&set, last + 1, false);
    return set;
}

// Returns the code points whose label in `table` (see unicode_tables.h) starts with `label`.
static CharacterSet characters_labeled(const char *table, const char *label) {
    CharacterSet set = {0};
    uint32_t first = 0;
    for (const char *run = table; *run; run = strchr(run, ' ') + 1) {
        set_membership_from(&set, first, strncmp(run, label, strlen(label)) == 0);
        first += (uint32_t)strtoul(strpbrk(run, "123456789"), NULL, 10);
    }
    return set;
}

// Counts the set's edges that are at or below `character`. The count is odd for a member of the
// set.
static size_t edges_up_to(const CharacterSet *set, uint32_t character) {
    size_t low = 0, high = set->count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (set->edges[middle] <= character)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

bool character_set_has(const CharacterSet *set, uint32_t character) {
    return edges_up_to(set, character) % 2;
}

uint32_t character_set_next_edge(const CharacterSet *set, uint32_t character) {
    const size_t passed = edges_up_to(set, character);
    return passed < set->count ? set->edges[passed] : CODE_POINT_END;
}

// Returns the code points that belong to at least `min_count` and at most `max_count` of the two
// sets. For example, 1 and 2 give the union. This and the three functions below free their
// arguments.
static CharacterSet combine(CharacterSet a, CharacterSet b, int min_count, int max_count) {
    CharacterSet set = {0};
    for (uint32_t at = 0; at < CODE_POINT_END;) {
        const int holders = character_set_has(&a, at) + character_set_has(&b, at);
        set_membership_from(&set, at, holders >= min_count && holders <= max_count);
        at = (uint32_t)min_i64(character_set_next_edge(&a, at), character_set_next_edge(&b, at));
    }
    free(a.edges);
    free(b.edges);
    return set;
}

static CharacterSet character_union(CharacterSet a, CharacterSet b) {
    return combine(a, b, 1, 2);
}

static CharacterSet character_intersection(CharacterSet a, CharacterSet b) {
    return combine(a, b, 2, 2);
}

static CharacterSet character_complement(CharacterSet set) {
    return combine(set, (CharacterSet){0}, 0, 0);
}

enum { MAX_PATTERN_BYTES = 4096, MAX_NESTING = 32 };

// The PCRE2 translation of Oniguruma's $, which matches before a newline or at the end of the text.
// No other character has a longer translation, so its size also bounds the output buffer.
static const char END_OF_LINE[] = "(?![^\\n])";

typedef struct {
    const char *at, *end;
    const char *refused; // the start of the first unsupported construct
    int depth;
    int caseless_depth; // the depth of the outermost open (?i: group, or 0
} RegexParser;

static bool take(RegexParser *parser, const char *text) {
    const bool found = strncmp(parser->at, text, strlen(text)) == 0;
    parser->at += found ? strlen(text) : 0;
    return found;
}

// Records unsupported syntax, and skips to the end so that all parsing loops stop.
static void refuse(RegexParser *parser, const char *where) {
    if (!parser->refused)
        parser->refused = where;
    parser->at = parser->end;
}

static uint32_t read_hexadecimal(RegexParser *parser, size_t digits) {
    char text[8] = "";
    if (digits == 0 || digits >= sizeof text ||
        strspn(parser->at, "0123456789abcdefABCDEF") < digits)
        return CODE_POINT_END;
    memcpy(text, parser->at, digits);
    parser->at += digits;
    return (uint32_t)strtoul(text, NULL, 16);
}

// Reads the escape after a backslash. Returns CODE_POINT_END unless it denotes one character.
static uint32_t read_escape(RegexParser *parser) {
    static const char LETTERS[] = "tnvfr";
    if (take(parser, "x{")) {
        const uint32_t character = read_hexadecimal(parser, strcspn(parser->at, "}"));
        return take(parser, "}") ? character : CODE_POINT_END;
    }
    if (take(parser, "x")) { // above ASCII, Oniguruma reads this as a raw byte
        const uint32_t character = read_hexadecimal(parser, 2);
        return character < 0x80 ? character : CODE_POINT_END;
    }
    if (take(parser, "u"))
        return read_hexadecimal(parser, 4);
    const uint8_t next = (uint8_t)*parser->at;
    const char *letter = next ? strchr(LETTERS, next) : NULL;
    if (!letter && !ispunct(next) && next != ' ')
        return CODE_POINT_END;
    parser->at++;
    // The control characters \t, \n, \v, \f and \r have consecutive codes, in the order of LETTERS.
    return letter ? (uint32_t)('\t' + (letter - LETTERS)) : next;
}

// Reads one literal or escaped character. In a case-insensitive group, only ASCII is supported.
static uint32_t read_character(RegexParser *parser) {
    const char *start = parser->at;
    uint32_t character = CODE_POINT_END;
    if (take(parser, "\\"))
        character = read_escape(parser);
    else if (*start)
        parser->at += utf8_read(start, (size_t)(parser->end - start), &character);
    if (parser->at > start && character < (parser->caseless_depth ? 0x80 : CODE_POINT_END))
        return character;
    refuse(parser, start);
    return 0;
}

// Adds the case variants of a set of ASCII characters. Under Unicode case folding, s also matches
// the long s (U+017F), and k also matches the Kelvin sign (U+212A).
static CharacterSet with_other_cases(CharacterSet set) {
    enum { LONG_S = 0x17F, KELVIN_SIGN = 0x212A };
    for (uint32_t small = 'a'; small <= 'z'; small++) {
        const uint32_t capital = small - 'a' + 'A';
        const uint32_t cases[] = {small, capital,
                                  small == 's' ? LONG_S : (small == 'k' ? KELVIN_SIGN : small)};
        if (!character_set_has(&set, small) && !character_set_has(&set, capital))
            continue;
        for (size_t i = 0; i < COUNT_OF(cases); i++)
            set = character_union(set, character_range(cases[i], cases[i]));
    }
    return set;
}

// Reads the rest of \p{NAME} after its opening brace. Returns the empty set for an unknown name.
static CharacterSet read_property(RegexParser *parser) {
    if (take(parser, "Han}"))
        return characters_labeled(UNICODE_SCRIPTS, "Han");
    if (take(parser, "Numeral}")) // Moxie's own property, for the Digits pre-tokenizer
        return characters_labeled(UNICODE_NUMERALS, "Numeral");
    const size_t length = strcspn(parser->at, "}");
    if (length > 2 || !parser->at[length] || !isupper((uint8_t)*parser->at) ||
        !isalpha((uint8_t)parser->at[length - 1]))
        return (CharacterSet){0};
    const char category[3] = {parser->at[0], (char)(length == 2 ? parser->at[1] : 0)};
    parser->at += length + 1;
    CharacterSet set = characters_labeled(UNICODE_CATEGORIES, category);
    if (strcmp(category, "C") == 0) // C includes the unassigned code points
        set = character_union(set, characters_labeled(UNICODE_CATEGORIES, "-"));
    return set;
}

// Reads \s, \d, \p{NAME} or their negations. Returns false if none of them comes next.
static bool read_named_set(RegexParser *parser, CharacterSet *set) {
    const char *start = parser->at;
    if (take(parser, "\\s") || take(parser, "\\S"))
        *set = characters_labeled(UNICODE_SPACES, "Space");
    else if (take(parser, "\\d") || take(parser, "\\D"))
        *set = characters_labeled(UNICODE_CATEGORIES, "Nd");
    else if (take(parser, "\\p{") || take(parser, "\\P{"))
        *set = read_property(parser);
    else
        return false;
    if (!set->count || parser->caseless_depth)
        refuse(parser, start);
    if (isupper((uint8_t)start[1]))
        *set = character_complement(*set);
    return true;
}

// Reads a named set such as \d, or a single character, or a range such as a-z if `may_be_range` is
// true.
static CharacterSet read_member(RegexParser *parser, bool may_be_range) {
    CharacterSet set;
    if (read_named_set(parser, &set))
        return set;
    const char *start = parser->at;
    const uint32_t first = read_character(parser);
    const bool is_range = may_be_range && strncmp(parser->at, "-]", 2) != 0 && take(parser, "-");
    const uint32_t last = is_range ? read_character(parser) : first;
    if (last < first) {
        refuse(parser, start);
        return (CharacterSet){0};
    }
    set = character_range(first, last);
    return parser->caseless_depth ? with_other_cases(set) : set;
}

// Reads a character class after its [. Classes may nest, and && means intersection.
static CharacterSet read_class(RegexParser *parser, int depth) { // NOLINT(misc-no-recursion)
    const char *start = parser->at - 1;
    const bool is_negated = take(parser, "^");
    if (depth == MAX_NESTING || *parser->at == ']' || (depth && start[1] == ':'))
        refuse(parser, start);
    // `side` is the union of the members since the last &&, and `common` is the intersection of the
    // operands before it.
    CharacterSet common = character_range(0, CODE_POINT_END - 1), side = {0};
    while (*parser->at && *parser->at != ']') {
        if (take(parser, "&&")) {
            common = character_intersection(common, side);
            side = (CharacterSet){0};
        } else {
            side = character_union(side, take(parser, "[") ? read_class(parser, depth + 1)
                                                           : read_member(parser, true));
        }
    }
    if (!take(parser, "]"))
        refuse(parser, start);
    common = character_intersection(common, side);
    return is_negated ? character_complement(common) : common;
}

static CharacterSet read_set(RegexParser *parser) {
    // In case-insensitive mode, Oniguruma also matches these letter pairs against single
    // characters, such as "ss" against the German sharp s and "fi" against its ligature. A sequence
    // of character sets cannot express that, so the pairs are refused.
    static const char *const LIGATURES[] = {"ss", "st", "ff", "fi", "fl"};
    for (size_t i = 0; parser->caseless_depth && i < COUNT_OF(LIGATURES); i++) {
        if (strncasecmp(parser->at, LIGATURES[i], 2) == 0)
            refuse(parser, parser->at);
    }
    if (take(parser, "."))
        return character_complement(character_range('\n', '\n'));
    return take(parser, "[") ? read_class(parser, 0) : read_member(parser, false);
}

// Reads a {m,n} quantifier. A + or ? after the quantifier is refused, because Oniguruma and PCRE2
// can give it different meanings.
static void read_count(RegexParser *parser) {
    const char *start = parser->at++;
    const size_t digits = strspn(parser->at, "0123456789");
    parser->at += digits;
    if (take(parser, ","))
        parser->at += strspn(parser->at, "0123456789");
    if (!digits || !take(parser, "}") || *parser->at == '+' || *parser->at == '?')
        refuse(parser, start);
}

// Reads the start of a group, and returns its translation for PCRE2. Capturing groups become
// non-capturing. So does (?i:, because both letter cases are added to the character sets inside it.
static const char *read_opening(RegexParser *parser) {
    static const char *const SAME[] = {"(?:", "(?=", "(?!", "(?>"};
    parser->depth++;
    for (size_t i = 0; i < COUNT_OF(SAME); i++) {
        if (take(parser, SAME[i]))
            return SAME[i];
    }
    if (take(parser, "(?i:"))
        parser->caseless_depth = parser->caseless_depth ? parser->caseless_depth : parser->depth;
    else if (parser->at[1] == '?' || parser->at[1] == '*')
        refuse(parser, parser->at);
    else
        parser->at++;
    return "(?:";
}

// Translates the next construct of the regex, and writes the result at `out`, which is the end of
// `pattern->skeleton` so far. Returns the new end.
static char *translate(RegexParser *parser, Regex *pattern, char *out) {
    const char *start = parser->at;
    switch (*start) {
    case '(':
        return stpcpy(out, read_opening(parser));
    case ')':
        if (parser->depth-- == parser->caseless_depth)
            parser->caseless_depth = 0;
        // fall through
    case '|':
    case '?':
    case '*':
    case '+':
        return mempcpy(out, parser->at++, 1);
    case '{':
        read_count(parser);
        return mempcpy(out, start, (size_t)(parser->at - start));
    case '$':
        parser->at++;
        return stpcpy(out, END_OF_LINE);
    case '^':
        refuse(parser, start);
        return out;
    default:
        pattern->sets[pattern->set_count++] = read_set(parser);
        *out = SET_MARK;
        return out + 1;
    }
}

bool pattern_parse(Regex *pattern, const char *source, Error *error) {
    const size_t size = strlen(source);
    *pattern = (Regex){0};
    if (size > MAX_PATTERN_BYTES)
        return fail_input(error, "a pattern of over %d bytes is not supported", MAX_PATTERN_BYTES);
    pattern->source = string_copy(source);
    pattern->skeleton = allocate(size + 1, sizeof END_OF_LINE);
    pattern->sets = allocate(size, sizeof *pattern->sets);
    RegexParser parser = {.at = source, .end = source + size};
    for (char *out = pattern->skeleton; *parser.at;)
        out = translate(&parser, pattern, out);
    return !parser.refused ||
           fail_input(error, "the pattern is not supported from here on: %s", parser.refused);
}

void pattern_free(Regex *pattern) {
    for (size_t i = 0; i < pattern->set_count; i++)
        free(pattern->sets[i].edges);
    free(pattern->sets);
    free(pattern->skeleton);
    free(pattern->source);
    *pattern = (Regex){0};
}
