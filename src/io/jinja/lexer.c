#include "io/jinja/lexer.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

#include "base/text.h"
#include "base/utf8.h"
#include "io/jinja/strings.h"

typedef struct {
    Jinja *j;
    const char *start, *at, *end;
    const char *counted; // j->line is the line of this position
    Lexeme *lexemes;
    size_t count;
} Lexer;

static Value text_between(const char *first, const char *end) {
    return value_sized(KIND_STRING, first, (size_t)(end - first));
}

static void count_lines(Lexer *l) {
    for (; l->counted < l->at; l->counted++)
        l->j->line += *l->counted == '\n';
}

static void emit(Lexer *l, LexemeKind kind, Value value) {
    l->lexemes = jinja_grow(l->j, l->lexemes, l->count, sizeof *l->lexemes);
    l->lexemes[l->count++] = (Lexeme){kind, l->j->line, value};
}

static void emit_next(Lexer *l, LexemeKind kind, size_t size) {
    emit(l, kind, text_between(l->at, l->at + size));
    l->at += size;
}

static const char *after_spaces(const Lexer *l, const char *at) {
    return str_strip(l->j, text_between(at, l->end), NONE, STRIP_LEFT).bytes;
}

// Emits the text up to `tag`. A tag that starts with a minus sign, such as `{%-`, removes all white
// space before it. Otherwise lstrip_blocks removes the indentation of a block tag or a comment.
static void emit_text(Lexer *l, const char *tag) {
    Value text = text_between(l->at, tag);
    if (tag < l->end && tag[2] == '-') {
        text = str_strip(l->j, text, NONE, STRIP_RIGHT);
    } else if (tag < l->end && tag[1] != '{' && tag[2] != '+') {
        const char *newline = memrchr(l->at, '\n', text.size),
                   *line = newline ? newline + 1 : l->at;
        if ((line == l->start || line[-1] == '\n') && after_spaces(l, line) == tag)
            text = text_between(l->at, line);
    }
    if (text.size)
        emit(l, LEXEME_TEXT, text);
    l->at = tag;
    count_lines(l);
}

// If `closer`, such as "%}", is at `at`, returns the position where the following text starts. That
// is after all white space for `-%}`, and after one newline for `%}` (trim_blocks). Returns NULL if
// `closer` is not there.
static const char *after_closer(const Lexer *l, const char *at, const char *closer) {
    const bool is_block = *closer != '}';
    const int sign = *at == '-' || (*at == '+' && is_block) ? *at++ : 0;
    if (!starts_with(at, closer))
        return NULL;
    return sign == '-' ? after_spaces(l, at + 2) : at + 2 + (is_block && !sign && at[2] == '\n');
}

static const char *after_opener(const char *tag) {
    return tag + 2 + (tag[2] == '-' || tag[2] == '+');
}

// If the tag holds only `word`, returns the position of its closer. Otherwise returns NULL.
static const char *after_only_word(const Lexer *l, const char *tag, const char *word) {
    const char *at = after_spaces(l, after_opener(tag));
    at = starts_with(at, word) ? after_spaces(l, at + strlen(word)) : NULL;
    return at && after_closer(l, at, "%}") ? at : NULL;
}

static void lex_raw(Lexer *l, const char *closer) {
    l->at = *closer == '-' ? after_closer(l, closer, "%}") : strchr(closer, '}') + 1;
    for (const char *tag = l->at; tag < l->end; tag++) {
        if (starts_with(tag, "{%") && (closer = after_only_word(l, tag, "endraw"))) {
            emit_text(l, tag);
            l->at = after_closer(l, closer, "%}");
            return;
        }
    }
    jinja_fail(l->j, "the tag 'raw' has no 'endraw'");
}

static void skip_comment(Lexer *l) {
    for (const char *at = after_opener(l->at); at < l->end; at++)
        if ((l->at = after_closer(l, at, "#}")))
            return;
    jinja_fail(l->j, "the comment has no end");
}

static uint32_t read_digits(Lexer *l, int least, int most, int base) {
    char digits[9] = "";
    int count = 0;
    while (count < most && (base == 8 ? *l->at >= '0' && *l->at < '8' : isxdigit((uint8_t)*l->at)))
        digits[count++] = *l->at++;
    const unsigned long value = strtoul(digits, NULL, base);
    if (count < least || value >= CODE_POINT_END || (value >= 0xD800 && value < 0xE000))
        jinja_fail(l->j, "the string has an escape that is not a character");
    return (uint32_t)value;
}

// Reads what follows a backslash. As in Python, an unknown escape keeps its backslash.
static uint32_t read_escape(Lexer *l) {
    static const char LETTERS[] = "\\'\"abfnrtv", MEANINGS[] = "\\'\"\a\b\f\n\r\t\v";
    const char letter = *l->at, *simple = letter ? strchr(LETTERS, letter) : NULL;
    const int digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (letter == 'N' || letter & 0x80)
        jinja_fail(l->j, "the escape \\%.*s is not supported", (int)utf8_size((uint8_t)letter),
                   l->at);
    l->at += simple || digits;
    return simple                          ? (uint32_t)MEANINGS[simple - LETTERS]
           : digits                        ? read_digits(l, digits, digits, 16)
           : letter >= '0' && letter < '8' ? read_digits(l, 1, 3, 8)
                                           : '\\';
}

static void lex_string(Lexer *l) {
    StringBuilder b = {0};
    for (const char quote = *l->at++; *l->at != quote;) {
        if (l->at == l->end)
            jinja_fail(l->j, "the string has no end");
        if (*l->at++ != '\\')
            str_append(l->j, &b, text_between(l->at - 1, l->at));
        else if (*l->at == '\n')
            l->at++;
        else
            str_append_character(l->j, &b, read_escape(l), FROM_TEMPLATE);
    }
    l->at++;
    emit(l, LEXEME_CONSTANT, value_sized(KIND_STRING, str_built(b).bytes, b.size));
}

static const char *after_digits(const char *at) {
    while (isdigit((uint8_t)*at) || (*at == '_' && isdigit((uint8_t)at[1])))
        at++;
    return at;
}

// A number that follows a dot is an index, so `pairs.0.1` has the integers 0 and 1, not the float
// 0.1.
static void lex_number(Lexer *l) {
    const char *whole = after_digits(l->at), *end = whole;
    if (l->at[-1] != '.') {
        end = *end == '.' && isdigit((uint8_t)end[1]) ? after_digits(end + 1) : end;
        const char *power =
            *end == 'e' || *end == 'E' ? end + 1 + (end[1] == '+' || end[1] == '-') : "";
        end = isdigit((uint8_t)*power) ? after_digits(power) : end;
    }
    char *digits = jinja_allocate(l->j, (size_t)(end - l->at) + 1), *next = digits;
    for (; l->at < end; l->at++)
        if (*l->at != '_')
            *next++ = *l->at;
    *next = '\0';
    errno = 0;
    emit(l, LEXEME_CONSTANT,
         end == whole ? value_int(strtoll(digits, NULL, 10)) : value_float(strtod(digits, NULL)));
    if (end == whole && errno)
        jinja_fail(l->j, "integers of more than 64 bits are not supported");
}

static void lex_symbol(Lexer *l) {
    static const char *const PAIRS[] = {"//", "**", "==", "!=", ">=", "<=", NULL};
    const char pair[] = {l->at[0], l->at[1], '\0'};
    const bool is_pair = text_is_among(pair, PAIRS);
    if (!is_pair && !strchr("+-*/%~[](){}<>=.:|,", *l->at))
        jinja_fail(l->j, "unexpected '%.*s'", (int)utf8_size((uint8_t)*l->at), l->at);
    emit_next(l, LEXEME_SYMBOL, is_pair ? 2 : 1);
}

static void lex_tag(Lexer *l) {
    const bool is_output = l->at[1] == '{';
    emit_next(l, is_output ? LEXEME_OUTPUT_BEGIN : LEXEME_TAG_BEGIN,
              (size_t)(after_opener(l->at) - l->at));
    for (int braces = 0; (l->at = after_spaces(l, l->at)) < l->end;) {
        count_lines(l);
        const char *after = braces ? NULL : after_closer(l, l->at, is_output ? "}}" : "%}");
        if (after) {
            emit(l, LEXEME_CLOSE, is_output ? LITERAL("}}") : LITERAL("%}"));
            l->at = after;
            return;
        }
        size_t size = 0;
        while (isalnum((uint8_t)l->at[size]) || l->at[size] == '_')
            size++;
        braces += (*l->at == '{') - (*l->at == '}');
        if (isdigit((uint8_t)*l->at))
            lex_number(l);
        else if (size)
            emit_next(l, LEXEME_NAME, size);
        else if (*l->at == '"' || *l->at == '\'')
            lex_string(l);
        else
            lex_symbol(l);
    }
}

// As in Jinja, every line ending becomes LF, and the template's final newline is dropped.
static Lexer lexer_for(Jinja *j, const char *text) {
    char *start = jinja_allocate(j, strlen(text) + 1), *end = start;
    for (; *text; text++)
        if (text[0] != '\r' || text[1] != '\n')
            *end++ = (char)(*text == '\r' ? '\n' : *text);
    end -= end > start && end[-1] == '\n';
    *end = '\0';
    return (Lexer){j, start, start, end, start};
}

const Lexeme *lex_template(Jinja *j, const char *text) {
    Lexer l = lexer_for(j, text);
    for (;;) {
        const char *tag = l.at, *raw;
        while (tag < l.end && !(*tag == '{' && tag[1] && strchr("{%#", tag[1])))
            tag++;
        emit_text(&l, tag);
        if (tag == l.end)
            break;
        if (tag[1] == '#')
            skip_comment(&l);
        else if (tag[1] == '%' && (raw = after_only_word(&l, tag, "raw")))
            lex_raw(&l, raw);
        else
            lex_tag(&l);
    }
    emit(&l, LEXEME_END, LITERAL(""));
    return l.lexemes;
}
