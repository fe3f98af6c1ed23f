#include "io/data/summary.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/bytes.h"
#include "base/json.h"

enum { SUMMARY_VERSION = 1 };

static int64_t count_mask_bytes_with(const Corpus *corpus, int flag) {
    enum { BLOCK = 1 << 20 };
    int64_t count = 0;
    for (size_t i = 0; i < corpus->count; i++) {
        const Mapping mask = corpus->files[i].tokens.maps[FILE_MASK];
        for (int64_t at = 0; at < mask.size; at += BLOCK) {
            const Mapping block = {mask.bytes + at, min_i64(BLOCK, mask.size - at)};
            for (int64_t t = 0; t < block.size; t++)
                count += (block.bytes[t] & flag) != 0;
            mapping_release(block);
        }
    }
    return count;
}

static void put_counts(json_t *object, const Corpus *corpus) {
    int64_t shortest = INT64_MAX, longest = 0;
    for (int64_t i = 0; i < corpus->documents; i++) {
        const int64_t length = corpus_document(corpus, i).count;
        shortest = min_i64(shortest, length);
        longest = max_i64(longest, length);
    }
    json_object_set_new(object, "kind", json_string(corpus->chat ? "conversations" : "documents"));
    json_put_integer(object, "documents", corpus->documents);
    if (corpus->chat)
        json_put_integer(object, "conversations",
                         corpus->documents - count_mask_bytes_with(corpus, MASK_CONTINUES));
    json_put_integer(object, "tokens", corpus->size);
    json_put_integer(object, "learned_tokens",
                     corpus->chat ? count_mask_bytes_with(corpus, MASK_TARGET) : corpus->size);
    json_put_integer(object, "shortest", shortest);
    json_put_integer(object, "longest", longest);
}

static void add_to(json_t *object, const char *key, int64_t value) {
    json_put_integer(object, key, json_get_integer(object, key) + value);
}

static void add_split(json_t *split, const BlendComponent *component, bool is_held_out) {
    add_to(split, "tokens", is_held_out ? component->held_out_tokens : component->train_tokens);
    add_to(split, "sequences", is_held_out ? component->held_out : component->epoch);
    if (component->corpus.chat)
        add_to(split, "conversations",
               (is_held_out ? component->packing.held_out : component->packing.training)
                   .conversations);
}

// Adds a component's split sizes to `object`, counting its validation files as held out.
// `sequences` is the number of samples that the run draws from the component.
static void put_split(json_t *object, const Dataset *dataset, size_t index, double sequences) {
    const BlendComponent *component = &dataset->components[index],
                         *files = dataset->components + dataset->component_count;
    const SequencePacking *packing = &component->packing;
    json_t *training = json_object(), *held_out = json_object();
    add_split(training, component, false);
    add_split(held_out, component, true);
    for (size_t i = 0; i < dataset->validation_count; i++) {
        if (files[i].owner == (int64_t)index)
            add_split(held_out, &files[i], true);
    }
    json_object_set_new(object, "training", training);
    json_object_set_new(object, "held_out", held_out);
    json_object_set_new(object, "epochs", json_real(sequences / (double)component->epoch));
    if (component->corpus.chat) {
        const int64_t left_out =
            component->corpus.documents - packing->without_reply.count - packing->usable;
        json_put_integer(object, "too_long", left_out);
        json_put_integer(object, "truncated", packing->too_long.count - left_out);
        json_put_integer(object, "without_reply", packing->without_reply.count);
    }
}

static json_t *validation_json(const BlendComponent *component, bool is_split) {
    json_t *paths = json_array(), *object = json_pack("{s:o}", "paths", paths);
    for (size_t i = 0; i < component->corpus.input_count; i++) {
        const CorpusInput *input = &component->corpus.inputs[i];
        if (!i || strcmp(input->path, input[-1].path) != 0)
            json_array_append_new(paths, json_from_bytes(input->path, strlen(input->path)));
    }
    put_counts(object, &component->corpus);
    if (is_split) {
        json_t *held_out = json_object();
        add_split(held_out, component, true);
        json_object_set_new(object, "held_out", held_out);
    }
    return object;
}

static json_t *component_json(const Dataset *dataset, const Recipe *recipe, size_t index,
                              bool is_split) {
    const BlendComponent *component = &dataset->components[index];
    const StringList all = recipe->data.path, own = {all.items + index, 1};
    json_t *paths = json_from_strings(dataset->component_count > 1 ? &own : &all);
    const double share = blend_share(&dataset->blend, index);
    json_t *object = json_pack("{s:o, s:f}", "paths", paths, "share", share);
    put_counts(object, &component->corpus);
    if (is_split)
        put_split(object, dataset, index,
                  share * (double)recipe->train.steps *
                      (double)global_batch_size(&recipe->engine, recipe_dp_size(recipe)));
    return object;
}

json_t *dataset_summary(const Dataset *dataset, const Recipe *recipe, const char *problem) {
    static const char *const TOTALS[] = {"documents", "tokens", "learned_tokens"};
    json_t *components = json_array();
    for (size_t i = 0; i < dataset->component_count; i++)
        json_array_append_new(components, component_json(dataset, recipe, i, !problem));
    json_t *summary = json_pack("{s:i, s:s, s:I, s:s?}", "version", SUMMARY_VERSION, "tokenizer",
                                data_tokenizer_name(recipe), "tokenizer_size",
                                (json_int_t)tokenizer_size(dataset->tokenizer), "chat",
                                dataset->chat ? chat_format_name(dataset->chat) : NULL);
    REQUIRE(summary);
    for (size_t c = 0; c < dataset->component_count; c++) {
        for (size_t i = 0; i < COUNT_OF(TOTALS); i++)
            add_to(summary, TOTALS[i], json_get_integer(json_array_get(components, c), TOTALS[i]));
    }
    json_put_integer(summary, "seq_len", recipe->train.seq_len);
    json_put_integer(summary, "steps", recipe->train.steps);
    json_object_set_new(summary, "problem",
                        problem ? json_from_bytes(problem, strlen(problem)) : json_null());
    json_object_set_new(summary, "parts", components);
    json_t *files = json_array();
    for (size_t i = dataset->component_count; i < dataset->total_count; i++)
        json_array_append_new(files, validation_json(&dataset->components[i], !problem));
    json_object_set_new(summary, "validation", files);
    return summary;
}

int64_t dataset_documents(const Dataset *dataset) {
    int64_t documents = 0;
    for (size_t i = 0; i < dataset->component_count; i++)
        documents += dataset->components[i].corpus.documents;
    return documents;
}

static json_t *integers_json(const int32_t *values, int64_t count) {
    json_t *array = json_array();
    for (int64_t i = 0; i < count; i++)
        json_array_append_new(array, json_integer(values[i]));
    return array;
}

// An id that the tokenizer lacks is shown as its number.
static json_t *decode(const Tokenizer *tokenizer, const int32_t *ids, int64_t count) {
    Bytes text = {0};
    bytes_reserve(&text, 0);
    for (int64_t i = 0; i < count; i++) {
        char number[16];
        size_t size;
        const char *own = tokenizer_text(tokenizer, ids[i], &size);
        if (size)
            bytes_append(&text, own, size);
        else
            bytes_append(&text, number, (size_t)snprintf(number, sizeof number, "<%d>", ids[i]));
    }
    json_t *string = json_from_bytes(text.data, text.size);
    bytes_free(&text);
    return string;
}

// Adds the spans: runs of tokens in one document with the same loss mask. `positions` may be NULL.
static void put_spans(json_t *sample, const Tokenizer *tokenizer, const int32_t *ids,
                      const int32_t *mask, const int32_t *positions, int64_t count) {
    json_t *spans = json_array();
    for (int64_t first = 0, end = 1; first < count; first = end++) {
        while (end < count && mask[end] == mask[first] && (!positions || positions[end] > 0))
            end++;
        json_array_append_new(spans, json_pack("{s:b, s:I, s:o}", "learned", mask[first], "tokens",
                                               (json_int_t)(end - first), "text",
                                               decode(tokenizer, ids + first, end - first)));
    }
    json_object_set_new(sample, "spans", spans);
}

json_t *document_sample(const Dataset *dataset, int64_t document, int64_t max_tokens) {
    const BlendComponent *component = dataset->components;
    int64_t own = document;
    for (; own >= component->corpus.documents; component++)
        own -= component->corpus.documents;
    const Corpus *corpus = &component->corpus;
    const Range all = corpus_document(corpus, own);
    const int64_t count = corpus->chat ? all.count : min_i64(all.count, max_tokens);
    int32_t *ids = allocate((size_t)count, sizeof *ids),
            *mask = allocate((size_t)count, sizeof *mask);
    corpus_read(corpus, all.first, count, ids);
    const unsigned char *loss_mask = corpus->chat ? corpus_mask(corpus, own) : NULL;
    for (int64_t i = 0; i < count; i++)
        mask[i] = !loss_mask || loss_mask[i] & MASK_TARGET;
    json_t *sample =
        json_pack("{s:s, s:I, s:I, s:o, s:o}", "kind", corpus->chat ? "conversation" : "document",
                  "number", (json_int_t)document + 1, "tokens", (json_int_t)all.count, "ids",
                  integers_json(ids, count), "mask", integers_json(mask, count));
    put_spans(sample, dataset->tokenizer, ids, mask, NULL, count);
    free(mask);
    free(ids);
    return sample;
}

json_t *sequence_sample(const Dataset *dataset, int64_t index, int64_t seq_len) {
    Batch batch = batch_create(1, seq_len);
    const SequenceSource source = dataset_training(dataset);
    source.fetch(source.context, index, &batch);
    int32_t *mask = allocate((size_t)seq_len, sizeof *mask);
    int64_t count = 0;
    for (; count < seq_len && batch.positions[count] != PADDING; count++)
        mask[count] = count > 0 && batch.targets[count - 1] != NO_TARGET;
    json_t *sample = json_pack(
        "{s:s, s:I, s:I, s:o, s:o, s:o, s:o}", "kind", "sequence", "number", (json_int_t)index + 1,
        "tokens", (json_int_t)count, "ids", integers_json(batch.ids, seq_len), "mask",
        integers_json(mask, seq_len), "targets", integers_json(batch.targets, seq_len), "positions",
        integers_json(batch.positions, seq_len));
    put_spans(sample, dataset->tokenizer, batch.ids, mask, batch.positions, count);
    free(mask);
    batch_free(&batch);
    return sample;
}
