#include "run/hf/untrained_tokens.h"

#include <stdlib.h>
#include <string.h>

#include "run/hf/weight.h"

static Tokenizer *open_unless_bytes(const char *name, const Recipe *recipe) {
    Tokenizer *tokenizer = tokenizer_open_for(name, recipe->data.version, NULL, &(Error){0});
    if (!tokenizer || !tokenizer_is_bytes(tokenizer))
        return tokenizer;
    tokenizer_close(tokenizer);
    return NULL;
}

int64_t count_tokens(const Recipe *recipe, const char *name) {
    Tokenizer *tokenizer = recipe->data.mock ? NULL : open_unless_bytes(name, recipe);
    const int64_t size = tokenizer ? tokenizer_size(tokenizer) : 0;
    tokenizer_close(tokenizer);
    return size;
}

int64_t count_new_tokens(const Recipe *recipe, const char *own) {
    const char *name = recipe->data.tokenizer;
    if (recipe->data.mock || !name || strcmp(name, own) == 0)
        return 0;
    Tokenizer *used = open_unless_bytes(name, recipe),
              *known = used ? open_unless_bytes(own, recipe) : NULL;
    int64_t count = 0;
    for (int32_t id = 0; known && id < tokenizer_size(used); id++) {
        size_t size, known_size = 0;
        const char *text = tokenizer_text(used, id, &size),
                   *known_text =
                       id < tokenizer_size(known) ? tokenizer_text(known, id, &known_size) : "";
        count += size && (size != known_size || memcmp(text, known_text, size) != 0);
    }
    tokenizer_close(known);
    tokenizer_close(used);
    return count;
}

// Copies need not have the same bits, since transformers adds a little noise to the rows that it
// appends. They may differ by 1% of their norm, which is far less than trained rows differ by.
static bool are_copies(const float *a, const float *b, int64_t count) {
    double distance = 0, norm = 0;
    for (int64_t i = 0; i < count; i++) {
        distance += (double)(a[i] - b[i]) * (double)(a[i] - b[i]);
        norm += (double)b[i] * (double)b[i];
    }
    return distance <= 1e-4 * norm;
}

static bool read_row(const SourceWeight *head, int64_t row, float *out, Error *error) {
    const Region region = region_chunk(region_of_shape(head->shape), row, 1);
    return weight_verify(head, region, error) && weight_read(head, region, out, error);
}

// Marks the added tokens whose row is a copy of the head's last row, which is spare if any row is.
// The last row itself is compared with the row before it.
static bool mark_copies(const SourceWeight *head, const Tokenizer *tokenizer, bool *is_copy,
                        Error *error) {
    const int64_t last = head->shape.sizes[0] - 1, cols = head->shape.sizes[1];
    float *spare = allocate(2 * (size_t)cols, sizeof *spare), *row = spare + cols;
    bool ok = read_row(head, last, spare, error);
    Tokens added = tokenizer_added_ids(tokenizer);
    for (size_t i = 0; ok && i < added.count; i++) {
        const int32_t id = added.ids[i];
        ok = read_row(head, min_i64(id, last - 1), row, error);
        is_copy[id] = ok && id <= last && are_copies(row, spare, cols);
    }
    tokens_free(&added);
    free(spare);
    return ok;
}

// Searches the first epoch in training order. The search is limited, so that a run on a very large
// dataset starts quickly.
static int32_t find_marked_target(const TrainingData *data, int64_t seq_len, const bool *is_marked,
                                  int64_t size) {
    enum { MAX_TOKENS = 64 << 20 };
    const int64_t sequences = min_i64(data->epoch, MAX_TOKENS / seq_len);
    Batch batch = batch_create(1, seq_len);
    int32_t found = NO_TOKEN;
    for (int64_t index = 0; found == NO_TOKEN && index < sequences; index++) {
        data->samples.fetch(data->samples.context, index, &batch);
        for (int64_t i = 0; found == NO_TOKEN && i < seq_len; i++) {
            const int32_t target = batch.targets[i];
            if (target != NO_TARGET && target < size && is_marked[target])
                found = target;
        }
    }
    batch_free(&batch);
    return found;
}

bool find_unlearnable_target(WeightSource *source, const TrainingData *data, const Recipe *recipe,
                             int32_t *token, Error *error) {
    *token = NO_TOKEN;
    const char *name = source_has(source, HEAD_NAME) ? HEAD_NAME : EMBEDDING_NAME;
    SourceWeight head;
    if (!weight_find(&head, source, name, true, error))
        return false;
    if (head.shape.rank != 2 || head.shape.sizes[0] < 2 || !head.shape.sizes[1])
        return true; // loading the weights reports the shape
    const int64_t size = tokenizer_size(data->tokenizer);
    bool *is_copy = allocate((size_t)size, sizeof *is_copy);
    const bool ok = mark_copies(&head, data->tokenizer, is_copy, error);
    if (ok && memchr(is_copy, true, (size_t)size))
        *token = find_marked_target(data, recipe->train.seq_len, is_copy, size);
    free(is_copy);
    return ok;
}
