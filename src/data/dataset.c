#include "data/dataset.h"

#include <math.h>

#include "base/random.h"

// A window is seq_len + 1 tokens: the first seq_len are inputs, and the last seq_len targets.
static int64_t count_windows(int64_t tokens, int64_t seq_len) {
    return max_i64(tokens - 1, 0) / seq_len;
}

static bool split(Dataset *dataset, const Recipe *recipe, Error *error) {
    const int64_t size = dataset->corpus.size, window = dataset->seq_len + 1;
    const double share = recipe->data.validation;
    const int64_t held_out = share > 0 ? max_i64(llround(share * (double)size), window) : 0;
    dataset->train_tokens = size - held_out;
    dataset->validation_sequences =
        min_i64(count_windows(held_out, dataset->seq_len), recipe->eval.sequences);
    if (dataset->train_tokens < window)
        return fail_input(
            error,
            "data.path: the text is too short: it has %lld bytes, but one sequence needs %lld "
            "(train.seq_len + 1) and data.validation holds out %lld",
            (long long)size, (long long)window, (long long)held_out);
    return true;
}

static bool open_corpus(Dataset *dataset, const Recipe *recipe, const Notes *notes, Error *error) {
    const DataSettings *data = &recipe->data;
    *dataset = (Dataset){
        .seq_len = recipe->train.seq_len,
        .vocab_size = recipe->model.vocab_size,
        .key = random_key((uint64_t)recipe->train.seed, "data"),
    };
    dataset->tokenizer = tokenizer_open(data->tokenizer ? data->tokenizer : "bytes", notes, error);
    if (!dataset->tokenizer)
        return false;
    if (data->mock) {
        if (data->path.count)
            note(notes, "data.mock is true, so data.path is not read");
        return true;
    }
    if (!data->path.count)
        return fail_input(error,
                          "there is nothing to train on: set data.path=FILE, or data.mock=true");
    if (!corpus_open(&dataset->corpus, &data->path, recipe->out, dataset->vocab_size, notes, error))
        return false;
    dataset->fingerprint = corpus_fingerprint(&dataset->corpus);
    return true;
}

bool dataset_open(Dataset *dataset, const Recipe *recipe, const Notes *notes, Error *error) {
    return open_corpus(dataset, recipe, notes, error) &&
           (recipe->data.mock || split(dataset, recipe, error));
}

bool dataset_open_whole(Dataset *dataset, const Recipe *recipe, const Notes *notes, Error *error) {
    if (!open_corpus(dataset, recipe, notes, error))
        return false;
    dataset->validation_sequences = ceil_div(dataset->corpus.size - 1, dataset->seq_len);
    return dataset->corpus.size > 1 || fail_input(error, "data.path has no token to predict");
}

void dataset_close(Dataset *dataset) {
    corpus_close(&dataset->corpus);
    if (dataset->tokenizer)
        tokenizer_close((Tokenizer *)dataset->tokenizer);
}

static void number_positions(const Batch *out) {
    for (int64_t i = 0; i < out->seq_len; i++)
        out->positions[i] = (int32_t)i;
}

static void fetch_window(const Dataset *dataset, int64_t first, const Batch *out) {
    corpus_read(&dataset->corpus, first, out->seq_len, out->ids);
    corpus_read(&dataset->corpus, first + 1, out->seq_len, out->targets);
    number_positions(out);
}

static void fetch_mock(const void *context, int64_t index, const Batch *out) {
    const Dataset *dataset = context;
    const uint64_t key = random_bits(dataset->key, (uint64_t)index),
                   vocab_size = (uint64_t)dataset->vocab_size;
    for (int64_t i = 0; i < out->seq_len; i++) {
        out->ids[i] = (int32_t)(random_bits(key, (uint64_t)i) % vocab_size);
        out->targets[i] = (int32_t)(random_bits(key, (uint64_t)i + 1) % vocab_size);
    }
    number_positions(out);
}

static void fetch_training(const void *context, int64_t index, const Batch *out) {
    const Dataset *dataset = context;
    // One window fewer than would fit leaves room to shift them all by any offset.
    const int64_t windows = max_i64(count_windows(dataset->train_tokens, dataset->seq_len) - 1, 1);
    const int64_t offsets = dataset->train_tokens - windows * dataset->seq_len;
    const uint64_t epoch_key = random_bits(dataset->key, (uint64_t)(index / windows));
    const int64_t offset = (int64_t)(random_mix(epoch_key) % (uint64_t)offsets);
    const int64_t window =
        (int64_t)random_permute(epoch_key, (uint64_t)(index % windows), (uint64_t)windows);
    fetch_window(dataset, offset + window * dataset->seq_len, out);
}

static void fetch_validation(const void *context, int64_t index, const Batch *out) {
    const Dataset *dataset = context;
    const int64_t windows =
        count_windows(dataset->corpus.size - dataset->train_tokens, dataset->seq_len);
    const int64_t window =
        (int64_t)((double)index * (double)windows / (double)dataset->validation_sequences);
    fetch_window(dataset, dataset->train_tokens + window * dataset->seq_len, out);
}

static void fetch_whole(const void *context, int64_t index, const Batch *out) {
    const Dataset *dataset = context;
    const int64_t first = index * out->seq_len,
                  count = min_i64(out->seq_len, dataset->corpus.size - 1 - first);
    corpus_read(&dataset->corpus, first, count, out->ids);
    corpus_read(&dataset->corpus, first + 1, count, out->targets);
    number_positions(out);
    for (int64_t i = count; i < out->seq_len; i++)
        out->ids[i] = 0, out->targets[i] = NO_TARGET, out->positions[i] = PADDING;
}

SequenceSource dataset_training(const Dataset *dataset) {
    return (SequenceSource){dataset->corpus.size ? fetch_training : fetch_mock, dataset};
}

SequenceSource dataset_validation(const Dataset *dataset) {
    return (SequenceSource){dataset->train_tokens ? fetch_validation : fetch_whole, dataset};
}
