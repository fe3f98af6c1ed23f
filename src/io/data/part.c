#include "io/data/part.h"

#include "base/random.h"

bool part_is_searched(const Part *part, size_t count) {
    enum { MAX_TOKENS_SEARCHED = 1 << 28 }; // of text, over all parts
    return part->corpus.chat || (double)part->corpus.size * (double)count <= MAX_TOKENS_SEARCHED;
}

static void plan_held_out_text(Part *part, const DataContext *data_context) {
    const int64_t targets = part->validation.total, seq_len = data_context->recipe->train.seq_len;
    const bool pads = part->is_whole || !data_is_version_1(data_context) || targets < seq_len;
    part->held_out = pads ? ceil_div(targets, seq_len) : targets / seq_len;
}

static void plan_text(Part *part, const DataContext *data_context) {
    const int64_t seq_len = data_context->recipe->train.seq_len;
    plan_held_out_text(part, data_context);
    // The first token of a text is no target, but it counts among that text's tokens.
    part->wraps = !data_is_version_1(data_context);
    part->train_tokens = part->training.total + !part->is_whole;
    part->held_out_tokens =
        part->validation.total + (part->is_whole || (!part->wraps && part->held_out));
    // Without wrapping, one window fewer than would fit leaves room to shift them by any offset.
    part->epoch = part->wraps ? ceil_div(part->training.total, seq_len)
                              : max_i64(part->training.total / seq_len - 1, 1);
}

static void plan_conversations(Part *part, DataContext *data_context) {
    Packing *packing = &part->packing;
    packing_plan(packing, &part->corpus, data_context, &part->training, &part->validation);
    part->train_tokens = packing->training.tokens;
    part->held_out_tokens = packing->held_out.tokens;
    part->epoch = packing->training.sequences;
    part->held_out = packing->held_out.sequences;
}

bool part_plan(Part *part, DataContext *data_context, Error *error) {
    const Corpus *corpus = &part->corpus;
    const char *path = corpus->files->tokens.path;
    const Range all = corpus->chat ? (Range){0, corpus->documents} : (Range){1, corpus->size - 1};
    if (all.count <= 0)
        return fail_input(error, "%s has one token, and none to predict", path);
    if (part->is_whole)
        part->validation = ranges_remainder(all, &part->unused, &(Ranges){0});
    part->isolates = data_context->recipe->data.isolate_documents;
    part->training = ranges_remainder(all, &part->validation, &part->unused);
    if (corpus->chat)
        plan_conversations(part, data_context);
    else
        plan_text(part, data_context);
    if (part->is_whole)
        return true;
    if (data_context->recipe->data.validation > 0 && !part->has_validation && !part->held_out)
        note(data_context->notes,
             "nothing of %s is held out, as %s; data.validation_path can name files for that", path,
             part->was_seen ? "model.weights was trained on it"
                            : "there is too little that differs to spare any");
    return part->epoch ||
           fail_input(error, "all of %s is in the held-out files too, so none is left to train on",
                      path);
}

void part_replan_held_out(Part *part, DataContext *data_context) {
    ranges_free(&part->training);
    part->packing.divides = true;
    if (part->corpus.chat)
        plan_conversations(part, data_context);
    else
        plan_held_out_text(part, data_context);
}

void part_close(Part *part) {
    ranges_free(&part->training);
    ranges_free(&part->validation);
    ranges_free(&part->unused);
    packing_close(&part->packing);
    corpus_close(&part->corpus);
}

// As in a batch file, a document's first token is never a target.
static void isolate_documents(const Corpus *corpus, Range inputs, int32_t *targets,
                              int32_t *positions) {
    for (int64_t at = 0; at < inputs.count;) {
        const int64_t document = corpus_document_at(corpus, inputs.first + at),
                      end = range_end(corpus_document(corpus, document)) - inputs.first;
        for (int32_t position = 0; at < min_i64(end, inputs.count); at++)
            positions[at] = position++;
        if (end <= inputs.count)
            targets[end - 1] = NO_TARGET;
    }
}

// The window's targets are those of one side, by their index there.
static void fetch_window(const Part *part, const Ranges *side, Range window, const Batch *out) {
    for (int64_t i = 0; i < window.count; i++)
        out->positions[i] = (int32_t)i;
    for (int64_t at = 0; at < window.count;) {
        const Range run = ranges_run(side, (window.first + at) % side->total, window.count - at);
        corpus_read(&part->corpus, run.first - 1, run.count, out->ids + at);
        corpus_read(&part->corpus, run.first, run.count, out->targets + at);
        if (part->isolates)
            isolate_documents(&part->corpus, (Range){run.first - 1, run.count}, out->targets + at,
                              out->positions + at);
        if (part->masked && side == &part->training)
            excerpts_mask(part->masked, &part->corpus, run, out->targets + at);
        at += run.count;
    }
    pad_sequence(out, window.count);
}

void part_fetch_training(const Part *part, int64_t index, const Batch *out) {
    const uint64_t epoch_key = random_bits(part->key, (uint64_t)(index / part->epoch));
    if (part->corpus.chat) {
        packing_fetch_training(&part->packing, &part->corpus, epoch_key, index % part->epoch, out);
        return;
    }
    const int64_t targets = part->training.total, count = min_i64(out->seq_len, targets),
                  offsets = part->wraps ? targets - count + 1 : targets + 1 - part->epoch * count;
    const int64_t offset = (int64_t)(random_mix(epoch_key) % (uint64_t)offsets);
    const int64_t window =
        (int64_t)random_permute(epoch_key, (uint64_t)(index % part->epoch), (uint64_t)part->epoch);
    fetch_window(part, &part->training, (Range){offset + window * count, count}, out);
}

void part_fetch_held_out(const Part *part, int64_t index, const Batch *out) {
    const int64_t first = index * out->seq_len;
    if (part->corpus.chat)
        packing_fetch_held_out(&part->packing, &part->corpus, index, out);
    else
        fetch_window(part, &part->validation,
                     (Range){first, min_i64(out->seq_len, part->validation.total - first)}, out);
}

uint64_t part_fingerprint(const Part *part, DataContext *data_context) {
    uint64_t hash = corpus_fingerprint(&part->corpus, data_context);
    if (part->corpus.chat || part->isolates)
        hash = random_bits(hash, corpus_document_fingerprint(&part->corpus, data_context));
    return data_is_version_1(data_context)
               ? hash
               : ranges_hash(&part->unused, ranges_hash(&part->validation, hash));
}
