#include "data/dataset.h"

#include <stdlib.h>
#include <strings.h>

#include "base/random.h"
#include "data/inputs.h"

// By weight, but some from each part that has any.
static int64_t count_validation(const Dataset *dataset, const Recipe *recipe, size_t part) {
    const int64_t most = recipe->eval.sequences,
                  share = llround(blend_share(&dataset->blend, part) * (double)most);
    return min_i64(dataset->parts[part].held_out, max_i64(share, most > 0));
}

static bool open_corpus(Dataset *dataset, Intake *intake, size_t index, Error *error) {
    const bool blends = dataset->part_count > 1;
    const Stretch items = {(int64_t)index, blends ? 1 : (int64_t)intake->recipe->data.path.count};
    Part *part = &dataset->parts[index];
    part->key = blends ? random_bits(random_mix(dataset->key), index) : dataset->key;
    const bool ok = corpus_open(&part->corpus, intake, items, error);
    dataset->chat = dataset->chat ? dataset->chat : part->corpus.chat;
    return ok;
}

static bool open_corpora(Dataset *dataset, Intake *intake, Error *error) {
    dataset->blend = blend_create(&intake->recipe->data.weights);
    dataset->part_count = dataset->blend.parts;
    dataset->parts = allocate(dataset->part_count, sizeof *dataset->parts);
    bool has_fields = false;
    for (size_t i = 0; i < dataset->part_count; i++) {
        if (!open_corpus(dataset, intake, i, error))
            return false;
        has_fields |= dataset->parts[i].corpus.has_fields;
    }
    inputs_note_idle_field(intake, has_fields);
    if (!dataset->chat && strcasecmp(intake->recipe->data.chat, "auto") != 0)
        note(intake->notes, "there are no conversations, so data.chat has no effect on the data");
    return true;
}

typedef enum { TO_TRAIN, TO_EVALUATE, TO_INSPECT } Purpose;

static bool open_documents(Dataset *dataset, const Recipe *recipe, Purpose purpose,
                           const Notes *notes, Error *error) {
    const char *name = recipe->data.tokenizer;
    dataset->key = random_key((uint64_t)recipe->train.seed, "data");
    dataset->vocab_size = purpose == TO_INSPECT ? ANY_VOCAB_SIZE : recipe->model.vocab_size;
    dataset->tokenizer = tokenizer_open(name ? name : "bytes", notes, error);
    if (!dataset->tokenizer)
        return fail_within(error, "data.tokenizer");
    Intake intake = intake_for(recipe, dataset->tokenizer, notes);
    intake.vocab_size = dataset->vocab_size;
    intake.hurries = purpose == TO_TRAIN;
    return recipe->data.mock || open_corpora(dataset, &intake, error);
}

static bool split(Dataset *dataset, const Recipe *recipe, bool whole, const Notes *notes,
                  Error *error) {
    Intake intake = intake_for(recipe, dataset->tokenizer, notes);
    dataset->validation_bounds = allocate(dataset->part_count + 1, sizeof(int64_t));
    for (size_t i = 0; i < dataset->part_count; i++) {
        Part *part = &dataset->parts[i];
        if (!part_split(part, &intake, whole, error))
            return fail_within(error, "data.path");
        dataset->validation_sequences +=
            whole ? part->held_out : count_validation(dataset, recipe, i);
        dataset->validation_bounds[i + 1] = dataset->validation_sequences;
        const uint64_t fingerprint = part_fingerprint(part, &intake);
        dataset->fingerprint = i ? random_bits(dataset->fingerprint, fingerprint) : fingerprint;
    }
    if (dataset->part_count && !tokenizer_is_bytes(dataset->tokenizer))
        dataset->fingerprint =
            random_bits(dataset->fingerprint, tokenizer_fingerprint(dataset->tokenizer));
    return dataset_check_reads(dataset, error);
}

bool dataset_open(Dataset *dataset, const Recipe *recipe, const Notes *notes, Error *error) {
    const DataSettings *data = &recipe->data;
    *dataset = (Dataset){0};
    if (!dataset_check_source(recipe, error))
        return false;
    if (data->mock && data->path.count)
        note(notes, "data.mock is true, so data.path is not read");
    return open_documents(dataset, recipe, TO_TRAIN, notes, error) &&
           split(dataset, recipe, false, notes, error);
}

bool dataset_check_source(const Recipe *recipe, Error *error) {
    return recipe->data.mock || recipe->data.path.count ||
           fail_input(error, "there is nothing to train on: set data.path=FILE, or data.mock=true");
}

bool dataset_check_named(const Recipe *recipe, Error *error) {
    return (recipe->data.path.count && !recipe->data.mock) ||
           fail_input(error, "there is no data to read: set data.path=FILE%s",
                      recipe->data.mock ? " and data.mock=false" : "");
}

bool dataset_open_whole(Dataset *dataset, const Recipe *recipe, const Notes *notes, Error *error) {
    *dataset = (Dataset){0};
    return dataset_check_named(recipe, error) &&
           open_documents(dataset, recipe, TO_EVALUATE, notes, error) &&
           split(dataset, recipe, true, notes, error);
}

bool dataset_open_documents(Dataset *dataset, const Recipe *recipe, const Notes *notes,
                            Error *error) {
    *dataset = (Dataset){0};
    return dataset_check_named(recipe, error) &&
           open_documents(dataset, recipe, TO_INSPECT, notes, error);
}

bool dataset_split(Dataset *dataset, const Recipe *recipe, const Notes *notes, Error *error) {
    Intake intake = intake_for(recipe, dataset->tokenizer, notes);
    intake.vocab_size = recipe->model.vocab_size;
    for (const Part *part = dataset->parts; part < dataset->parts + dataset->part_count; part++) {
        for (size_t i = 0; i < part->corpus.count; i++) {
            if (!token_file_check_ids(&part->corpus.files[i].tokens, &intake, error))
                return false;
        }
    }
    return split(dataset, recipe, false, notes, error);
}

bool dataset_check_reads(const Dataset *dataset, Error *error) {
    for (size_t part = 0; part < dataset->part_count; part++) {
        const Corpus *corpus = &dataset->parts[part].corpus;
        for (size_t i = 0; i < corpus->count; i++) {
            if (!token_file_check_reads(&corpus->files[i].tokens, error))
                return fail_within(error, "data.path");
        }
    }
    return true;
}

DatasetCounts dataset_counts(const Dataset *dataset) {
    DatasetCounts counts = {0};
    for (size_t i = 0; i < dataset->part_count; i++) {
        const Part *part = &dataset->parts[i];
        counts.train_tokens += part->train_tokens;
        counts.held_out_tokens += part->held_out_tokens;
        counts.conversations += part->packing.training.conversations;
        counts.held_out_conversations += part->packing.held_out.conversations;
    }
    return counts;
}

int64_t dataset_epoch(const Dataset *dataset) {
    int64_t sequences = 0;
    for (size_t i = 0; i < dataset->part_count; i++)
        sequences += dataset->parts[i].epoch;
    return sequences;
}

void dataset_close(Dataset *dataset) {
    for (size_t i = 0; i < dataset->part_count; i++)
        part_close(&dataset->parts[i]);
    free(dataset->parts);
    free(dataset->validation_bounds);
    blend_free(&dataset->blend);
    if (dataset->tokenizer)
        tokenizer_close((Tokenizer *)dataset->tokenizer);
    *dataset = (Dataset){0};
}

static void fetch_mock(const void *context, int64_t index, const Batch *out) {
    const Dataset *dataset = context;
    const uint64_t key = random_bits(dataset->key, (uint64_t)index),
                   vocab_size = (uint64_t)dataset->vocab_size;
    for (int64_t i = 0; i < out->seq_len; i++) {
        out->ids[i] = (int32_t)(random_bits(key, (uint64_t)i) % vocab_size);
        out->targets[i] = (int32_t)(random_bits(key, (uint64_t)i + 1) % vocab_size);
        out->positions[i] = (int32_t)i;
    }
}

static void fetch_training(const void *context, int64_t index, const Batch *out) {
    const Dataset *dataset = context;
    const size_t part = blend_find(&dataset->blend, &index);
    part_fetch_training(&dataset->parts[part], index, out);
}

// A part's are evenly spaced among those that it holds out.
static void fetch_validation(const void *context, int64_t index, const Batch *out) {
    const Dataset *dataset = context;
    const int64_t *bounds = dataset->validation_bounds;
    size_t low = 0, high = dataset->part_count;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        *(bounds[middle] <= index ? &low : &high) = middle;
    }
    const Part *part = &dataset->parts[low];
    const __int128 scaled = (__int128)(index - bounds[low]) * part->held_out;
    part_fetch_held_out(part, (int64_t)(scaled / (bounds[low + 1] - bounds[low])), out);
}

SequenceSource dataset_training(const Dataset *dataset) {
    return (SequenceSource){dataset->part_count ? fetch_training : fetch_mock, dataset};
}

SequenceSource dataset_validation(const Dataset *dataset) {
    return (SequenceSource){fetch_validation, dataset};
}
