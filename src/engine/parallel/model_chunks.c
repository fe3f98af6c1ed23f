#include "engine/parallel/model_chunks.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SYMBOLS = MAX_BLOCKS + MAX_MTP_DEPTH + MAX_CHUNKS };

// A layout string with its repeats written out.
typedef struct {
    char text[MAX_SYMBOLS + 1];
    size_t length;
} Symbols;

static bool too_long(Error *error) {
    return fail_input(error, "it has more layers or chunks than any model can");
}

// Repeats the symbols from index `first` on as many times as the number at `*text` says.
static bool repeat(Symbols *s, size_t first, const char **text, Error *error) {
    *text += strspn(*text, " ");
    if (!isdigit((unsigned char)**text))
        return fail_input(error, "a * needs a number after it");
    const size_t times = strtoul(*text, (char **)text, 10), length = s->length - first;
    if (times > MAX_SYMBOLS || first + times * length > MAX_SYMBOLS)
        return too_long(error);
    for (size_t i = 1; i < times; i++)
        memcpy(s->text + first + i * length, s->text + first, length);
    s->length = first + times * length;
    return true;
}

static bool expand(Symbols *s, const char *text, Error *error) {
    enum { MAX_NESTING = 16 };
    // `item` is the index of the symbol or parenthesized group that a following * would repeat.
    size_t opened[MAX_NESTING], depth = 0, item = SIZE_MAX;
    while (*text) {
        const char c = *text++;
        if (c == ',' || isspace((unsigned char)c))
            continue;
        if (c == '(' && depth < MAX_NESTING) {
            opened[depth++] = s->length;
            item = SIZE_MAX;
        } else if (c == ')' && depth > 0) {
            item = opened[--depth];
        } else if (c == '*' && item != SIZE_MAX) {
            if (!repeat(s, item, &text, error))
                return false;
        } else if (!strchr("EtmL|", c)) {
            return fail_input(error,
                              "syntax error at '%.20s'; a layout may have E, t, m and L, a | "
                              "between chunks, and repeats such as t*4 and (tt|)*3",
                              text - 1);
        } else if (s->length == MAX_SYMBOLS) {
            return too_long(error);
        } else {
            item = s->length;
            s->text[s->length++] = c;
        }
    }
    s->text[s->length] = '\0';
    return depth == 0 || fail_input(error, "a ( is not closed");
}

static int64_t count_of(const Symbols *s, char symbol) {
    int64_t count = 0;
    for (size_t i = 0; i < s->length; i++)
        count += s->text[i] == symbol;
    return count;
}

// A layout string may list MTP layers (m) even if the run turns MTP off.
static bool check_symbols(const Symbols *s, const EngineSettings *settings, Error *error) {
    const long long layers = count_of(s, 't'), mtp = count_of(s, 'm');
    if (s->text[0] != 'E' || s->text[s->length - 1] != 'L' || count_of(s, 'E') > 1 ||
        count_of(s, 'L') > 1)
        return fail_input(
            error,
            "it must begin with the embedding, E, and end with the loss, L, and have one of each");
    if (layers != settings->model.num_hidden_layers)
        return fail_input(error, "it has %lld layers (t), but the model has %lld", layers,
                          (long long)settings->model.num_hidden_layers);
    if (mtp != mtp_layer_count(settings) && mtp != settings->model.num_nextn_predict_layers)
        return fail_input(error, "it has %lld MTP layers (m), but the model has %lld", mtp,
                          (long long)settings->model.num_nextn_predict_layers);
    const char *first = strchr(s->text, 'm');
    if (first && ((long long)strspn(first, "m") != mtp || strchr(first, 't')))
        return fail_input(error, "the MTP layers (m) must be in one chunk, after the last t");
    return count_of(s, '|') < MAX_CHUNKS || too_long(error);
}

bool chunks_parse(Chunks *chunks, const char *text, const EngineSettings *settings, Error *error) {
    Symbols s = {0};
    if (!expand(&s, text, error) || !check_symbols(&s, settings, error))
        return fail_with_context(error, "parallel.layout");
    const int16_t blocks = (int16_t)block_count(&settings->model);
    int16_t next = 0;
    chunks->count = 1;
    chunks->starts[0] = 0;
    for (const char *c = s.text; *c; c++) {
        if (*c == '|')
            chunks->starts[chunks->count++] = next;
        else
            next = (int16_t)(*c == 'm' ? blocks - 1 : next + 1);
    }
    chunks->starts[chunks->count] = blocks;
    return true;
}

static void print_symbols(FILE *stream, char symbol, int64_t count) {
    if (count > 2)
        fprintf(stream, "%c*%lld", symbol, (long long)count);
    for (int64_t i = 0; count <= 2 && i < count; i++)
        fputc(symbol, stream);
}

char *chunks_describe(const Chunks *chunks, const EngineSettings *settings) {
    const int64_t layers = settings->model.num_hidden_layers;
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    REQUIRE(stream);
    for (int chunk = 0; chunk < chunks->count; chunk++) {
        const Range blocks = chunk_blocks(chunks, chunk);
        print_symbols(stream, '|', chunk > 0);
        print_symbols(stream, 'E', range_has(blocks, 0));
        print_symbols(stream, 't', range_overlap(blocks, (Range){1, layers}).count);
        print_symbols(stream, 'm', range_has(blocks, layers + 1) * mtp_layer_count(settings));
        print_symbols(stream, 'L', range_has(blocks, layers + 2));
    }
    fclose(stream);
    return text;
}

// Each block can be a chunk of its own, except that without MTP the final norm stays in the same
// chunk as the LM head.
int64_t chunks_limit(const EngineSettings *settings) {
    return block_count(&settings->model) - (settings->mtp.depth == 0);
}

Chunks chunks_balanced(const EngineSettings *settings, int count, const double *costs) {
    const int blocks = (int)block_count(&settings->model), places = (int)chunks_limit(settings);
    REQUIRE(count <= places);
    // before[i] is the total cost of the blocks before block i.
    double before[MAX_BLOCKS + 1] = {0}, best[MAX_BLOCKS + 1] = {0};
    for (int i = 0; i < blocks; i++)
        before[i + 1] = before[i] + costs[i];
    before[places] = before[blocks];

    // Dynamic programming: best[end] is the lowest cost of splitting the blocks before `end` into
    // chunk + 1 chunks, the last of which starts at cuts[chunk][end].
    int16_t(*cuts)[MAX_BLOCKS + 1] = allocate((size_t)count, sizeof *cuts);
    for (int chunk = 0; chunk < count; chunk++) {
        for (int end = places; end > chunk; end--) {
            best[end] = INFINITY;
            for (int first = chunk; first < (chunk ? end : 1); first++) {
                const double cost = before[end] - before[first], sum = best[first] + cost * cost;
                if (sum < best[end]) {
                    best[end] = sum;
                    cuts[chunk][end] = (int16_t)first;
                }
            }
        }
    }
    Chunks chunks = {.count = count};
    chunks.starts[count] = (int16_t)blocks;
    for (int chunk = count - 1, end = places; chunk >= 0; end = chunks.starts[chunk--])
        chunks.starts[chunk] = cuts[chunk][end];
    free(cuts);
    return chunks;
}
