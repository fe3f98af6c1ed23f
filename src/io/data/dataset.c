#include "io/data/dataset.h"

#include <stdlib.h>
#include <strings.h>

#include "base/random.h"
#include "io/data/cache.h"
#include "io/data/file_sets.h"
#include "io/data/split.h"

static size_t count_all_parts(const Dataset *dataset) {
    return dataset->part_count + dataset->validation_count;
}

// The part's share of the validation sequences. Files that are for one part of the blend, or for
// all of it, divide its weight by their sizes.
static double validation_share(const Dataset *dataset, size_t index) {
    const Part *part = &dataset->parts[index];
    if (index < dataset->part_count)
        return blend_share(&dataset->blend, index);
    int64_t sequences = 0;
    for (size_t i = dataset->part_count; i < count_all_parts(dataset); i++)
        sequences += dataset->parts[i].owner == part->owner ? dataset->parts[i].held_out : 0;
    return (part->owner < 0 ? 1 : blend_share(&dataset->blend, (size_t)part->owner)) *
           (double)part->held_out / (double)max_i64(sequences, 1);
}

// By share, but some from each part that has any.
static void count_validation(Dataset *dataset, const Recipe *recipe) {
    const int64_t most = recipe->eval.sequences;
    free(dataset->validation_bounds);
    dataset->validation_bounds = allocate(count_all_parts(dataset) + 1, sizeof(int64_t));
    dataset->validation_sequences = 0;
    for (size_t i = 0; i < count_all_parts(dataset); i++) {
        const int64_t all = dataset->parts[i].held_out,
                      share = llround(validation_share(dataset, i) * (double)most);
        dataset->validation_sequences +=
            dataset->parts->is_whole ? all : min_i64(all, max_i64(share, most > 0));
        dataset->validation_bounds[i + 1] = dataset->validation_sequences;
    }
}

static const char *setting_of(const Dataset *dataset, const Recipe *recipe, size_t part) {
    return part >= dataset->part_count && recipe->data.validation_path.count
               ? "data.validation_path"
               : "data.path";
}

static bool open_corpus(Dataset *dataset, DataContext *data_context, const FileSet *set,
                        size_t index, Error *error) {
    Part *part = &dataset->parts[index];
    *part = (Part){.key = dataset->part_count > 1 ? random_bits(random_mix(dataset->key), index)
                                                  : dataset->key,
                   .is_whole = index >= dataset->part_count || data_context->use == FOR_EVALUATION,
                   .has_validation = set->has_validation,
                   .owner = set->owner};
    data_context->is_held_out = part->is_whole;
    if (!corpus_open(&part->corpus, data_context, set->inputs, error))
        return fail_within(error, "%s", setting_of(dataset, data_context->recipe, index));
    if (!dataset->chat && index < dataset->part_count)
        dataset->chat = part->corpus.chat;
    return true;
}

static void note_idle_settings(const Dataset *dataset, const DataContext *data_context) {
    const Recipe *recipe = data_context->recipe;
    bool has_chats = false, has_share = false;
    for (size_t i = 0; i < count_all_parts(dataset); i++) {
        has_chats |= dataset->parts[i].corpus.chat != NULL;
        has_share |= i < dataset->part_count && !dataset->parts[i].has_validation;
    }
    if (!has_chats && strcasecmp(recipe->data.chat, "auto") != 0)
        note(data_context->notes,
             "there are no conversations, so data.chat has no effect on the data");
    if (!dataset->chat && recipe->data.too_long != TOO_LONG_AUTO &&
        !data_is_version_1(data_context))
        note(data_context->notes,
             "there are no conversations to train on, so data.too_long has no effect");
    if (!has_share && recipe_gives(recipe, "data.validation"))
        note(data_context->notes, "data.validation has no effect, as %s is held out instead",
             dataset->parts[dataset->part_count].corpus.files->tokens.path);
    if (data_context->use == FOR_EVALUATION && recipe_pins(recipe, "data.validation_path"))
        note(data_context->notes,
             "data.validation_path has no effect, as all of data.path is evaluated");
}

// All files are looked at before any slow work. The cache is trimmed once its entries are held.
static bool open_corpora(Dataset *dataset, DataContext *data_context, Error *error) {
    FileSets sets;
    bool ok = file_sets_find(&sets, data_context, NULL, error);
    if (ok) {
        dataset->blend = blend_create(&data_context->recipe->data.weights);
        dataset->part_count = sets.training_count;
        dataset->validation_count = sets.count - sets.training_count;
        dataset->parts = allocate(sets.count, sizeof *dataset->parts);
    }
    for (size_t i = 0; ok && i < sets.count; i++)
        ok = open_corpus(dataset, data_context, &sets.items[i], i, error);
    file_sets_free(&sets);
    if (!ok)
        return false;
    cache_tidy(data_context);
    note_idle_settings(dataset, data_context);
    const size_t count = count_all_parts(dataset);
    const Corpus **corpora = allocate(count, sizeof(const Corpus *));
    for (size_t i = 0; i < count; i++)
        corpora[i] = &dataset->parts[i].corpus;
    ok = check_prepared_once(corpora, count, data_context, error);
    free(corpora);
    return ok || fail_within(error, "data.path");
}

typedef enum { TO_TRAIN, TO_EVALUATE, TO_INSPECT } Purpose;

static bool open_documents(Dataset *dataset, const Recipe *recipe, Purpose purpose,
                           const Notes *notes, Error *error) {
    const char *name = recipe->data.tokenizer;
    dataset->key = random_key((uint64_t)recipe->train.seed, "data");
    dataset->vocab_size = purpose == TO_INSPECT ? ANY_VOCAB_SIZE : recipe->model.vocab_size;
    dataset->tokenizer =
        tokenizer_open_for(name ? name : "bytes", recipe->data.version, notes, error);
    if (!dataset->tokenizer)
        return fail_within(error, "data.tokenizer");
    DataContext data_context = data_context_for(recipe, dataset->tokenizer, notes);
    data_context.vocab_size = dataset->vocab_size;
    data_context.hurries = purpose == TO_TRAIN;
    data_context.use = purpose == TO_EVALUATE ? FOR_EVALUATION : FOR_TRAINING;
    return recipe->data.mock || open_corpora(dataset, &data_context, error);
}

static uint64_t find_fingerprint(const Dataset *dataset, DataContext *data_context) {
    uint64_t all = part_fingerprint(dataset->parts, data_context);
    for (size_t i = 1; i < count_all_parts(dataset); i++)
        all = random_bits(all, part_fingerprint(&dataset->parts[i], data_context));
    return tokenizer_is_bytes(dataset->tokenizer)
               ? all
               : random_bits(all, tokenizer_fingerprint(dataset->tokenizer));
}

static bool split(Dataset *dataset, Recipe *recipe, const Notes *notes, Error *error) {
    const size_t count = count_all_parts(dataset);
    if (!seen_read(&dataset->seen, recipe, error))
        return false;
    if (!count)
        return true;
    DataContext data_context = data_context_for(recipe, dataset->tokenizer, notes);
    if (recipe_leaves_open(recipe, "train.seq_len") && !data_is_version_1(&data_context))
        recipe->train.seq_len = choose_seq_len(dataset->parts, dataset->part_count, &data_context);
    for (size_t i = 0; i < count; i++) {
        Part *part = &dataset->parts[i];
        if (part->corpus.chat &&
            !packing_open(&part->packing, &part->corpus, &data_context, part->is_whole, error))
            return fail_within(error, "%s", setting_of(dataset, recipe, i));
    }
    dataset->held_out = allocate(1, sizeof *dataset->held_out);
    if (!dataset->parts->is_whole &&
        !split_parts(dataset->parts, dataset->part_count, count, &dataset->seen, dataset->held_out,
                     &data_context, error))
        return fail_within(error, "data.path");
    for (size_t i = 0; i < count; i++) {
        if (i >= dataset->part_count && !dataset->parts->is_whole &&
            !data_is_version_1(&data_context))
            seen_leave_out(&dataset->seen, &dataset->parts[i], &data_context);
        if (!part_plan(&dataset->parts[i], &data_context, error))
            return fail_within(error, "%s", setting_of(dataset, recipe, i));
    }
    count_validation(dataset, recipe);
    dataset->fingerprint = find_fingerprint(dataset, &data_context);
    return dataset_check_reads(dataset, error);
}

bool dataset_open(Dataset *dataset, Recipe *recipe, const Notes *notes, Error *error) {
    const DataSettings *data = &recipe->data;
    *dataset = (Dataset){0};
    if (!dataset_check_source(recipe, error))
        return false;
    if (data->mock && data->path.count)
        note(notes, "data.mock is true, so data.path is not read");
    return open_documents(dataset, recipe, TO_TRAIN, notes, error) &&
           split(dataset, recipe, notes, error);
}

// Bytes suit a toy or a proxy. A whole model with a real vocabulary gets them only if asked to.
static bool lacks_tokenizer(const Recipe *recipe) {
    enum { LARGEST_TOY_VOCABULARY = 16384 };
    return recipe_leaves_open(recipe, "data.tokenizer") && !recipe->model_weights &&
           !recipe->proxy.differences.count && recipe->model.vocab_size > LARGEST_TOY_VOCABULARY;
}

bool dataset_check_source(const Recipe *recipe, Error *error) {
    if (recipe->data.mock)
        return true;
    if (!recipe->data.path.count)
        return fail_input(error,
                          "there is nothing to train on: set data.path=FILE, or data.mock=true");
    return !lacks_tokenizer(recipe) ||
           fail_input(error,
                      "the model has %lld tokens, and bytes would use 256 of them; set "
                      "data.tokenizer to its tokenizer, or to bytes",
                      (long long)recipe->model.vocab_size);
}

bool dataset_check_named(const Recipe *recipe, Error *error) {
    return (recipe->data.path.count && !recipe->data.mock) ||
           fail_input(error, "there is no data to read: set data.path=FILE%s",
                      recipe->data.mock ? " and data.mock=false" : "");
}

bool dataset_open_whole(Dataset *dataset, Recipe *recipe, const Notes *notes, Error *error) {
    *dataset = (Dataset){0};
    return dataset_check_named(recipe, error) &&
           open_documents(dataset, recipe, TO_EVALUATE, notes, error) &&
           split(dataset, recipe, notes, error);
}

// The split depends on the length, so it is made with the run's.
bool dataset_open_held_out(Dataset *dataset, Recipe *recipe, const Notes *notes, Error *error) {
    Recipe runs = *recipe;
    const int64_t seq_len = trained_seq_len(recipe->model_weights);
    runs.train.seq_len = seq_len ? seq_len : recipe->train.seq_len;
    if (!dataset_open(dataset, &runs, notes, error))
        return false;
    if (runs.train.seq_len == recipe->train.seq_len)
        return true;
    DataContext data_context = data_context_for(recipe, dataset->tokenizer, notes);
    for (size_t i = 0; i < count_all_parts(dataset); i++)
        part_replan_held_out(&dataset->parts[i], &data_context);
    count_validation(dataset, recipe);
    return true;
}

bool dataset_open_documents(Dataset *dataset, const Recipe *recipe, const Notes *notes,
                            Error *error) {
    *dataset = (Dataset){0};
    return dataset_check_named(recipe, error) &&
           open_documents(dataset, recipe, TO_INSPECT, notes, error);
}

bool dataset_split(Dataset *dataset, Recipe *recipe, const Notes *notes, Error *error) {
    DataContext data_context = data_context_for(recipe, dataset->tokenizer, notes);
    data_context.vocab_size = recipe->model.vocab_size;
    for (const Part *part = dataset->parts; part < dataset->parts + count_all_parts(dataset);
         part++) {
        for (size_t i = 0; i < part->corpus.count; i++) {
            if (!token_file_check_ids(&part->corpus.files[i].tokens, &data_context, error))
                return false;
        }
    }
    return split(dataset, recipe, notes, error);
}

bool dataset_check_reads(const Dataset *dataset, Error *error) {
    for (size_t part = 0; part < count_all_parts(dataset); part++) {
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
    for (size_t i = 0; i < count_all_parts(dataset); i++) {
        const Part *part = &dataset->parts[i];
        counts.train_tokens += part->train_tokens;
        counts.held_out_tokens += part->held_out_tokens;
        counts.conversations += part->packing.training.conversations;
        counts.held_out_conversations += part->packing.held_out.conversations;
    }
    return counts;
}

int64_t dataset_epoch(const Dataset *dataset) {
    double share = 0;
    int64_t sequences = 0;
    for (size_t i = 0; i < dataset->part_count; i++) {
        const double own = blend_share(&dataset->blend, i);
        if (own > share || (own == share && dataset->parts[i].epoch > sequences)) {
            share = own;
            sequences = dataset->parts[i].epoch;
        }
    }
    return sequences ? llround((double)sequences / share) : 0;
}

bool dataset_record_seen(const Dataset *dataset, const Recipe *recipe, const Notes *notes,
                         Error *error) {
    DataContext data_context = data_context_for(recipe, dataset->tokenizer, notes);
    return seen_write(&dataset->seen, dataset->parts, dataset->part_count, count_all_parts(dataset),
                      &data_context, error);
}

void dataset_close(Dataset *dataset) {
    seen_free(&dataset->seen);
    if (dataset->held_out)
        excerpts_free(dataset->held_out);
    free(dataset->held_out);
    for (size_t i = 0; i < count_all_parts(dataset); i++)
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
    const size_t found = find_last_at_most(bounds, sizeof *bounds, count_all_parts(dataset), index);
    const Part *part = &dataset->parts[found];
    const __int128 scaled = (__int128)(index - bounds[found]) * part->held_out;
    part_fetch_held_out(part, (int64_t)(scaled / (bounds[found + 1] - bounds[found])), out);
}

SequenceSource dataset_training(const Dataset *dataset) {
    return (SequenceSource){dataset->part_count ? fetch_training : fetch_mock, dataset};
}

SequenceSource dataset_validation(const Dataset *dataset) {
    return (SequenceSource){fetch_validation, dataset};
}
