#include "data/part.h"

#include <math.h>

#include "base/random.h"

// A window is seq_len + 1 tokens: the first seq_len are inputs, and the last seq_len targets.
static int64_t count_windows(int64_t tokens, int64_t seq_len) {
    return max_i64(tokens - 1, 0) / seq_len;
}

static bool split_text(Part *part, const Intake *intake, bool whole, Error *error) {
    const char *path = part->corpus.files->tokens.path;
    const int64_t size = part->corpus.size, seq_len = intake->recipe->train.seq_len;
    const double share = intake->recipe->data.validation;
    if (whole) {
        part->held_out_tokens = size;
        part->held_out = ceil_div(size - 1, seq_len);
        return part->held_out || fail_input(error, "%s has one token, and none to predict", path);
    }
    part->held_out_tokens = share > 0 ? max_i64(llround(share * (double)size), seq_len + 1) : 0;
    part->held_out = count_windows(part->held_out_tokens, seq_len);
    part->train_tokens = size - part->held_out_tokens;
    // One window fewer than would fit leaves room to shift them all by any offset.
    part->epoch = max_i64(count_windows(part->train_tokens, seq_len) - 1, 1);
    return part->train_tokens > seq_len ||
           fail_input(error,
                      "%s: the text is too short: it has %lld %s, but one sequence needs %lld "
                      "(train.seq_len + 1) and data.validation holds out %lld",
                      path, (long long)size,
                      tokenizer_is_bytes(intake->tokenizer) ? "bytes" : "tokens",
                      (long long)seq_len + 1, (long long)part->held_out_tokens);
}

bool part_split(Part *part, Intake *intake, bool whole, Error *error) {
    const DataSettings *data = &intake->recipe->data;
    Packing *packing = &part->packing;
    part->isolates = data->isolate_documents;
    if (!part->corpus.chat)
        return split_text(part, intake, whole, error);
    if (!packing_open(packing, &part->corpus, intake, whole ? 1 : data->validation, error))
        return false;
    part->train_tokens = packing->training.tokens;
    part->held_out_tokens = packing->held_out.tokens;
    part->epoch = packing->training.sequences;
    part->held_out = packing->held_out.sequences;
    if (data->validation > 0 && !part->held_out)
        note(intake->notes, "%s has too few conversations for data.validation to hold one out",
             part->corpus.files->tokens.path);
    return true;
}

void part_close(Part *part) {
    packing_close(&part->packing);
    corpus_close(&part->corpus);
}

// As in a batch file, a document's first token is never a target.
static void isolate_documents(const Corpus *corpus, Stretch window, const Batch *out) {
    int64_t document = corpus_document_at(corpus, window.first);
    for (int64_t at = 0; at < window.count; document++) {
        const int64_t end = stretch_end(corpus_document(corpus, document)) - window.first;
        for (int32_t position = 0; at < min_i64(end, window.count); at++)
            out->positions[at] = position++;
        if (end <= window.count)
            out->targets[end - 1] = NO_TARGET;
    }
}

static void fetch_window(const Part *part, int64_t first, const Batch *out) {
    const int64_t count = min_i64(out->seq_len, part->corpus.size - 1 - first);
    corpus_read(&part->corpus, first, count, out->ids);
    corpus_read(&part->corpus, first + 1, count, out->targets);
    for (int64_t i = 0; i < count; i++)
        out->positions[i] = (int32_t)i;
    if (part->isolates)
        isolate_documents(&part->corpus, (Stretch){first, count}, out);
    pad_sequence(out, count);
}

void part_fetch_training(const Part *part, int64_t index, const Batch *out) {
    const uint64_t epoch_key = random_bits(part->key, (uint64_t)(index / part->epoch));
    if (part->corpus.chat) {
        packing_fetch_training(&part->packing, &part->corpus, epoch_key, index % part->epoch, out);
        return;
    }
    const int64_t offsets = part->train_tokens - part->epoch * out->seq_len;
    const int64_t offset = (int64_t)(random_mix(epoch_key) % (uint64_t)offsets);
    const int64_t window =
        (int64_t)random_permute(epoch_key, (uint64_t)(index % part->epoch), (uint64_t)part->epoch);
    fetch_window(part, offset + window * out->seq_len, out);
}

void part_fetch_held_out(const Part *part, int64_t index, const Batch *out) {
    if (part->corpus.chat)
        packing_fetch_held_out(&part->packing, &part->corpus, index, out);
    else
        fetch_window(part, part->train_tokens + index * out->seq_len, out);
}

uint64_t part_fingerprint(const Part *part, Intake *intake) {
    const uint64_t tokens = corpus_fingerprint(&part->corpus, intake);
    return part->corpus.chat || part->isolates
               ? random_bits(tokens, corpus_document_fingerprint(&part->corpus, intake))
               : tokens;
}
