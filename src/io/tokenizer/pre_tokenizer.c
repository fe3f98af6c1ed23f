#include "io/tokenizer/pre_tokenizer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/utf8.h"

enum { ASCII_END = 0x80 };

// Returns whether every character set in the regexes contains either both code points or neither.
static bool are_equivalent(const Regex *patterns, size_t count, uint32_t a, uint32_t b) {
    for (const Regex *pattern = patterns; pattern < patterns + count; pattern++) {
        for (size_t i = 0; i < pattern->set_count; i++) {
            if (character_set_has(&pattern->sets[i], a) != character_set_has(&pattern->sets[i], b))
                return false;
        }
    }
    return true;
}

// Returns the first code point after `first` at which membership in any character set changes.
static uint32_t end_of_equivalent_run(const Regex *patterns, size_t count, uint32_t first) {
    int64_t end = CODE_POINT_END;
    for (const Regex *pattern = patterns; pattern < patterns + count; pattern++) {
        for (size_t i = 0; i < pattern->set_count; i++)
            end = min_i64(end, character_set_next_edge(&pattern->sets[i], first));
    }
    return (uint32_t)end;
}

static bool alphabet_create(Alphabet *alphabet, const Regex *patterns, size_t count, Error *error) {
    *alphabet = (Alphabet){.symbols = allocate(CODE_POINT_END, 1), .size = ASCII_END};
    for (uint32_t character = 0; character < ASCII_END; character++)
        alphabet->representatives[character] = alphabet->symbols[character] = (uint8_t)character;
    for (uint32_t first = ASCII_END, end; first < CODE_POINT_END; first = end) {
        int symbol = ASCII_END;
        while (symbol < alphabet->size &&
               !are_equivalent(patterns, count, first, alphabet->representatives[symbol]))
            symbol++;
        if (symbol > UINT8_MAX)
            return fail_input(error, "the patterns distinguish over 128 classes of non-ASCII "
                                     "characters, which is not supported");
        if (symbol == alphabet->size)
            alphabet->representatives[alphabet->size++] = first;
        end = end_of_equivalent_run(patterns, count, first);
        memset(alphabet->symbols + first, symbol, end - first);
    }
    return true;
}

// Writes a PCRE2 character class that matches the symbols of `set`, and returns the end of the
// output. An empty set is written as a class that excludes every byte, since PCRE2 does not accept
// [].
static char *write_class(const Alphabet *alphabet, const CharacterSet *set, char *out) {
    char *end = stpcpy(out, "[");
    for (int symbol = 0; symbol < alphabet->size; symbol++) {
        if (character_set_has(set, alphabet->representatives[symbol]))
            end += sprintf(end, "\\x%02x", symbol);
    }
    return end == out + 1 ? stpcpy(out, "[^\\x00-\\xff]") : stpcpy(end, "]");
}

// Translates one of the alphabet's regexes into a PCRE2 pattern over symbols. The caller frees it.
static char *alphabet_write_pattern(const Alphabet *alphabet, const Regex *pattern) {
    enum { MAX_CLASS_BYTES = 256 * 4 + 2 };
    char *text = allocate(strlen(pattern->skeleton) + pattern->set_count * MAX_CLASS_BYTES + 1, 1);
    char *end = text;
    const CharacterSet *set = pattern->sets;
    for (const char *at = pattern->skeleton; *at; at++)
        end = *at == SET_MARK ? write_class(alphabet, set++, end) : mempcpy(end, at, 1);
    return text;
}

// Translates `text` into one symbol per character, and sets `*count` to the number of symbols.
// Returns the number of bytes read, which is less than `size` if the text is not valid UTF-8.
static size_t alphabet_write_text(const Alphabet *alphabet, const char *text, size_t size,
                                  uint8_t *symbols, size_t *count) {
    size_t read = 0, written = 0;
    while (read < size) {
        if (size - read >= 8 && are_ascii(text + read)) {
            memcpy(symbols + written, text + read, 8);
            read += 8;
            written += 8;
            continue;
        }
        uint32_t character;
        const size_t character_size = utf8_read(text + read, size - read, &character);
        if (!character_size)
            break;
        symbols[written++] = alphabet->symbols[character];
        read += character_size;
    }
    *count = written;
    return read;
}

// Sizes of PCRE2's JIT stack. Only a regex that repeats a group needs more than the minimum.
enum { MIN_STACK = 32 << 10, MAX_STACK = 64 << 20 };

typedef struct {
    char text[128];
} PcreMessage;

static PcreMessage pcre_message(int status) {
    PcreMessage message;
    pcre2_get_error_message(status, (uint8_t *)message.text, sizeof message.text);
    return message;
}

bool pre_tokenizer_add(PreTokenizer *pre, const char *pattern, Error *error) {
    if (pre->count == MAX_PATTERNS)
        return fail_input(error, "more than %d patterns are not supported", MAX_PATTERNS);
    return pattern_parse(&pre->patterns[pre->count++], pattern, error);
}

static bool compile_one(PreTokenizer *pre, size_t index, Error *error) {
    const Regex *pattern = &pre->patterns[index];
    char *text = alphabet_write_pattern(&pre->alphabet, pattern);
    int status;
    size_t offset;
    pcre2_code *code = pre->compiled[index] =
        pcre2_compile((const uint8_t *)text, PCRE2_ZERO_TERMINATED, 0, &status, &offset, NULL);
    free(text);
    if (!code && status == PCRE2_ERROR_HEAP_FAILED)
        memory_ran_out();
    if (!code)
        return fail_input(error, "%s in the pattern %s", pcre_message(status).text,
                          pattern->source);
    uint32_t can_match_empty;
    pcre2_pattern_info(code, PCRE2_INFO_MATCHEMPTY, &can_match_empty);
    if (can_match_empty)
        return fail_input(error, "a pattern that matches an empty text is not supported: %s",
                          pattern->source);
    pre->has_jit &= pcre2_jit_compile(code, PCRE2_JIT_COMPLETE) == 0;
    return true;
}

bool pre_tokenizer_compile(PreTokenizer *pre, Error *error) {
    bool ok = alphabet_create(&pre->alphabet, pre->patterns, pre->count, error);
    pre->has_jit = true;
    for (size_t i = 0; ok && i < pre->count; i++)
        ok = compile_one(pre, i, error);
    return ok;
}

void pre_tokenizer_free(PreTokenizer *pre) {
    for (size_t i = 0; i < pre->count; i++) {
        pattern_free(&pre->patterns[i]);
        pcre2_code_free(pre->compiled[i]);
    }
    free(pre->alphabet.symbols);
}

// The state of one regex as it splits a piece of text. Offsets are indices into the iterator's
// `symbols`. When a search finds a match that is preceded by unmatched text, the unmatched text is
// returned first, and `match_end` remembers the match for the next call.
typedef struct {
    size_t end;       // the end of the piece
    size_t match_end; // the end of the remembered match, or 0 if there is none
} SplitLevel;

struct WordIterator {
    const PreTokenizer *pre;
    pcre2_match_data *match;
    const size_t *found; // the start and end offsets in `match`
    pcre2_match_context *limits;
    pcre2_jit_stack *stack; // NULL if it could not be reserved; PCRE2 then uses a small one

    uint8_t *symbols; // the text's symbols; index 0 is reserved for a prefix space
    size_t capacity;
    char *spaced; // a copy of the word with its prefix space

    bool is_at_start;
    size_t at;                           // the current index in `symbols`
    const char *text, *end;              // the unread text
    SplitLevel pieces[MAX_PATTERNS + 1]; // the whole text, then the current piece at each depth
};

WordIterator *words_create(const PreTokenizer *pre) {
    WordIterator *words = allocate(1, sizeof *words);
    words->pre = pre;
    words->match = allocated(pcre2_match_data_create(1, NULL));
    words->limits = allocated(pcre2_match_context_create(NULL));
    words->found = pcre2_get_ovector_pointer(words->match);
    words->stack = pcre2_jit_stack_create(MIN_STACK, MAX_STACK, NULL);
    pcre2_jit_stack_assign(words->limits, NULL, words->stack);
    pcre2_set_match_limit(words->limits, UINT32_MAX);
    return words;
}

void words_free(WordIterator *words) {
    pcre2_match_data_free(words->match);
    pcre2_match_context_free(words->limits);
    pcre2_jit_stack_free(words->stack);
    free(words->symbols);
    free(words->spaced);
    free(words);
}

size_t words_start(WordIterator *words, const char *text, size_t size) {
    enum { OVERREAD = 64 }; // PCRE2's SIMD search may read past the end
    if (words->capacity < size + 1) {
        words->capacity = size + size / 8 + 1;
        words->symbols = reallocate(words->symbols, words->capacity + OVERREAD, 1);
        if (words->pre->adds_space)
            words->spaced = reallocate(words->spaced, words->capacity, 1);
    }
    size_t count;
    const size_t valid =
        alphabet_write_text(&words->pre->alphabet, text, size, words->symbols + 1, &count);
    words->symbols[0] = 0;
    memset(words->symbols + 1 + count, 0, OVERREAD);
    words->is_at_start = true;
    words->at = 1;
    words->text = text;
    words->end = text + size;
    memset(words->pieces, 0, (words->pre->count + 1) * sizeof *words->pieces);
    words->pieces[0].end = 1 + count;
    return valid;
}

// Splits the next piece off `pieces[depth]` with regex number `depth`, and stores its end in
// `pieces[depth + 1]`.
static bool find_next_piece(WordIterator *words, size_t depth, Error *error) {
    SplitLevel *piece = &words->pieces[depth], *part = piece + 1;
    if (piece->match_end) {
        part->end = piece->match_end;
        piece->match_end = 0;
        return true;
    }
    const PreTokenizer *pre = words->pre;
    const int status = (pre->has_jit ? pcre2_jit_match : pcre2_match)(
        pre->compiled[depth], words->symbols + words->at, piece->end - words->at, 0, 0,
        words->match, words->limits);
    if (status == PCRE2_ERROR_NOMATCH) {
        part->end = piece->end;
    } else if (status == PCRE2_ERROR_NOMEMORY ||
               (status == PCRE2_ERROR_JIT_STACKLIMIT && !words->stack)) {
        memory_ran_out();
    } else if (status < 0) {
        return fail_input(error, "the tokenizer's pattern cannot split this text: %s",
                          pcre_message(status).text);
    } else if (words->found[0] == 0) {
        part->end = words->at + words->found[1];
    } else {
        part->end = words->at + words->found[0];
        piece->match_end = words->at + words->found[1];
    }
    return true;
}

// Advances by `count` characters, and returns their size in bytes.
static size_t skip_characters(WordIterator *words, size_t count) {
    // In the common case of at most 8 characters that are all ASCII, each character is one byte.
    size_t size = count;
    if (count > 8 || words->end - words->text < 8 || !are_ascii(words->text)) {
        for (size = 0; count; count--)
            size += utf8_size((uint8_t)words->text[size]);
    }
    words->text += size;
    return size;
}

bool words_next(WordIterator *words, const char **word, size_t *size, Error *error) {
    const PreTokenizer *pre = words->pre;
    *word = words->text;
    *size = 0;
    if (words->text == words->end)
        return true;
    // Find the deepest piece that still has unread text.
    size_t depth = pre->count;
    while (words->pieces[depth].end <= words->at)
        depth--;

    // Split that piece with each remaining regex in turn. With add_prefix_space, each new piece
    // that reaches the ByteLevel step gets a leading space unless it has one. The space overwrites
    // the symbol before the piece, which has already been consumed.
    const size_t start = words->at;
    for (bool is_new = words->is_at_start;; depth++, is_new = true) {
        if (pre->adds_space && depth == pre->patterns_before_space && is_new && **word != ' ')
            words->symbols[--words->at] = ' ';
        if (depth == pre->count)
            break;
        if (!find_next_piece(words, depth, error))
            return false;
    }
    words->is_at_start = false;
    const bool has_space = words->at < start;
    words->at = words->pieces[depth].end;
    *size = skip_characters(words, words->at - start);
    if (has_space) {
        words->spaced[0] = ' ';
        memcpy(words->spaced + 1, *word, (*size)++);
        *word = words->spaced;
    }
    return true;
}

// The regex that is built into the ByteLevel pre-tokenizer.
static const char GPT2_PATTERN[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

static bool read_split(PreTokenizer *pre, const json_t *step, Error *error) {
    const char *behavior = json_get_string(step, "behavior");
    const char *pattern = json_get_string(json_object_get(step, "pattern"), "Regex");
    if (!json_string_is(step, "behavior", "Isolated")) // `invert` has no effect on Isolated
        return fail_input(error, "a Split with the behavior %s is not supported, only Isolated",
                          behavior ? behavior : "null");
    if (!pattern)
        return fail_input(error, "a Split by a String is not supported, only by a Regex");
    return pre_tokenizer_add(pre, pattern, error);
}

static bool read_byte_level(PreTokenizer *pre, const json_t *step, Error *error) {
    pre->adds_space = json_is_true(json_object_get(step, "add_prefix_space"));
    pre->patterns_before_space = pre->count;
    return json_is_false(json_object_get(step, "use_regex")) ||
           pre_tokenizer_add(pre, GPT2_PATTERN, error);
}

// NOLINTNEXTLINE(misc-no-recursion): Jansson bounds the depth
static bool read_step(PreTokenizer *pre, const json_t *step, bool *has_bytes, Error *error) {
    const char *type = json_get_string(step, "type");
    if (!type)
        return fail_input(error, "a step has no type");
    if (strcmp(type, "Sequence") == 0) {
        const json_t *steps = json_object_get(step, "pretokenizers");
        for (size_t i = 0; i < json_array_size(steps); i++) {
            if (!read_step(pre, json_array_get(steps, i), has_bytes, error))
                return false;
        }
        return true;
    }
    if (*has_bytes)
        return fail_input(error, "%s after ByteLevel is not supported", type);
    if (strcmp(type, "Split") == 0)
        return read_split(pre, step, error);
    if (strcmp(type, "Digits") == 0) {
        const bool singly = json_is_true(json_object_get(step, "individual_digits"));
        return pre_tokenizer_add(pre, singly ? "\\p{Numeral}" : "\\p{Numeral}+", error);
    }
    *has_bytes = strcmp(type, "ByteLevel") == 0;
    if (*has_bytes)
        return read_byte_level(pre, step, error);
    return fail_input(error, "%s is not supported, only Split, Digits and ByteLevel", type);
}

bool pre_tokenizer_read_json(PreTokenizer *pre, const json_t *pre_tokenizer, Error *error) {
    bool has_bytes = false;
    if (json_is_object(pre_tokenizer) && !read_step(pre, pre_tokenizer, &has_bytes, error))
        return false;
    return has_bytes || fail_input(error, "it has no ByteLevel step; Moxie reads byte-level BPE");
}
