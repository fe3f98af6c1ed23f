// `moxie data`: prepares a dataset, and shows its statistics and samples.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/host.h"
#include "base/json.h"
#include "base/text.h"
#include "cli/command.h"
#include "io/data/prepare.h"
#include "io/data/summary.h"
#include "run/hf/adapt_draft.h"

enum { OUT, SHOW, FIRST, TOKENS, SEQUENCES, JSON };

typedef struct {
    int64_t count;
    int64_t first;      // counted from 1
    int64_t max_tokens; // the most tokens to show of each document
    bool of_sequences;  // the samples are training sequences, not documents
} SampleRange;

static const int64_t MAX_SHOWN = (int64_t)1 << 60;

static bool read_sample_range(SampleRange *samples, const Option *options, Error *error) {
    *samples = (SampleRange){1, 1, 256, options[SEQUENCES].value};
    if (options[TOKENS].value && samples->of_sequences)
        return fail_input(error, "--tokens cannot be used with --sequences");
    return option_integer(&options[SHOW], 0, MAX_SHOWN, &samples->count, error) &&
           option_integer(&options[FIRST], 1, MAX_SHOWN, &samples->first, error) &&
           option_integer(&options[TOKENS], 1, MAX_SHOWN, &samples->max_tokens, error);
}

static bool load(Recipe *recipe, Draft *draft, const Notes *notes, Error *error) {
    draft->resumes = draft_sets_out(draft);
    const bool loaded = draft_load(draft, recipe, notes, error);
    if (!loaded && draft->name && !strcasestr(draft->name, ".yaml") &&
        !strcasestr(draft->name, ".yml") && path_exists(draft->name))
        note(notes, "%s is read as a recipe; for data, use data.path=FILE", draft->name);
    const bool names_model =
        loaded && (draft->name || recipe->is_resumed || recipe->model_weights ||
                   recipe_set_explicitly(recipe, "model.config") ||
                   recipe_set_explicitly(recipe, "model.vocab_size"));
    if (!names_model)
        recipe->model.vocab_size = ANY_VOCAB_SIZE;
    return loaded && dataset_check_has_path(recipe, error) && recipe_locate(recipe, notes, error);
}

// Writes the dataset to `out`, and points data.path at the result.
static bool prepare(Console *console, Recipe *recipe, const char *out, Error *error) {
    DataSettings *data = &recipe->data;
    if (data->weights.count > 1)
        return fail_input(error,
                          "--out joins all of data.path, so it cannot be used with data.weights; "
                          "prepare each item separately, and blend the results");
    Tokenizer *tokenizer =
        tokenizer_open_for(data->tokenizer, data->version, &console->notes, error);
    if (!tokenizer)
        return fail_with_context(error, "data.tokenizer");
    const double start = monotonic_seconds();
    DataContext data_context = data_context_for(recipe, tokenizer, &console->notes);
    Prepared prepared = {0};
    const bool ok = prepare_to(out, &data_context, &prepared, error);
    tokenizer_close(tokenizer);
    if (!ok) {
        free(prepared.prefix);
        return false;
    }
    console_line(console, "wrote %s tokens in %s; train on them with data.path=%s",
                 format_grouped(prepared.tokens).text,
                 format_duration(monotonic_seconds() - start).text, prepared.prefix);
    string_list_free(&data->path);
    string_list_take(&data->path, prepared.prefix);
    free(data->field);
    data->field = NULL;
    return true;
}

static ShortText grouped(const json_t *object, const char *key) {
    return format_grouped(json_get_integer(object, key));
}

static double percent(int64_t part, int64_t whole) {
    return 100 * (double)part / (double)whole;
}

static void print_split(const char *label, const json_t *split, int64_t seq_len) {
    const int64_t sequences = json_get_integer(split, "sequences");
    if (!sequences)
        result_line("%-15snothing", label);
    else if (json_object_get(split, "conversations"))
        result_line("%-15s%s conversations in %s sequences of %lld, %.1f%% full", label,
                    grouped(split, "conversations").text, grouped(split, "sequences").text,
                    (long long)seq_len,
                    percent(json_get_integer(split, "tokens"), sequences * seq_len));
    else
        result_line("%-15s%s tokens in %s sequences of %lld", label, grouped(split, "tokens").text,
                    grouped(split, "sequences").text, (long long)seq_len);
}

// Prints one dataset of the blend, or one set of validation files.
static void print_part(const char *label, const json_t *part, const json_t *summary) {
    enum { MAX_PATHS = 8 };
    const int64_t seq_len = json_get_integer(summary, "seq_len");
    const json_t *paths = json_object_get(part, "paths"),
                 *training = json_object_get(part, "training");
    const int64_t tokens = json_get_integer(part, "tokens"),
                  learned = json_get_integer(part, "learned_tokens");
    putchar('\n');
    for (size_t i = 0; i < json_array_size(paths) && i < MAX_PATHS; i++)
        result_line("%-15s%s", i ? "" : label, json_string_value(json_array_get(paths, i)));
    if (json_array_size(paths) > MAX_PATHS)
        result_line("%-15sand %zu more", "", json_array_size(paths) - MAX_PATHS);
    if (json_object_get(part, "share") && json_get_number(part, "share") < 1)
        result_line("share          %.4g%% of the sequences", 100 * json_get_number(part, "share"));
    const int64_t conversations = json_get_integer(part, "conversations");
    const bool has_samples = conversations && conversations < json_get_integer(part, "documents");
    if (has_samples)
        result_line("conversations  %s", format_grouped(conversations).text);
    result_line("%-15s%s, of %s to %s tokens (mean %.1f)",
                has_samples ? "samples" : json_get_string(part, "kind"),
                grouped(part, "documents").text, grouped(part, "shortest").text,
                grouped(part, "longest").text,
                (double)tokens / (double)json_get_integer(part, "documents"));
    if (learned < tokens)
        result_line("tokens         %s, of which %s (%.1f%%) are learned",
                    format_grouped(tokens).text, format_grouped(learned).text,
                    percent(learned, tokens));
    else
        result_line("tokens         %s", format_grouped(tokens).text);
    if (!training)
        return;
    if (json_get_integer(part, "too_long") || json_get_integer(part, "without_reply"))
        result_line("left out       %s too long, and %s without a reply",
                    grouped(part, "too_long").text, grouped(part, "without_reply").text);
    if (json_get_integer(part, "truncated"))
        result_line("truncated      %s", grouped(part, "truncated").text);
    print_split("training", training, seq_len);
    print_split("held out", json_object_get(part, "held_out"), seq_len);
    result_line("epochs         %.4g in %s steps", json_get_number(part, "epochs"),
                grouped(summary, "steps").text);
}

static void print_data_summary(const json_t *summary) {
    const json_t *parts = json_object_get(summary, "parts"),
                 *held_out = json_object_get(summary, "validation");
    result_line("tokenizer      %s, with %s tokens", json_get_string(summary, "tokenizer"),
                grouped(summary, "tokenizer_size").text);
    if (json_get_string(summary, "chat"))
        result_line("chat format    %s", json_get_string(summary, "chat"));
    for (size_t i = 0; i < json_array_size(parts); i++)
        print_part("data", json_array_get(parts, i), summary);
    for (size_t i = 0; i < json_array_size(held_out); i++)
        print_part("validation", json_array_get(held_out, i), summary);
}

// Text is quoted as in JSON, which makes whitespace visible and escapes control characters.
static void print_data_sample(const json_t *sample) {
    const json_t *spans = json_object_get(sample, "spans");
    const int64_t tokens = json_get_integer(sample, "tokens"),
                  listed = (int64_t)json_array_size(json_object_get(sample, "ids"));
    printf("\n%s %s: %s tokens\n", json_get_string(sample, "kind"), grouped(sample, "number").text,
           format_grouped(tokens).text);
    for (size_t i = 0; i < json_array_size(spans); i++) {
        const json_t *span = json_array_get(spans, i);
        fputs(json_is_true(json_object_get(span, "learned")) ? "  learned  " : "  masked   ",
              stdout);
        json_dumpf(json_object_get(span, "text"), stdout, JSON_ENCODE_ANY);
        putchar('\n');
    }
    if (listed < tokens)
        printf("  and %s more tokens\n", format_grouped(tokens - listed).text);
    if (listed > tokens)
        printf("  padding  %s tokens\n", format_grouped(listed - tokens).text);
}

// Each sample is printed as soon as it is built, because there may be very many.
static void print_report(const Dataset *dataset, const Recipe *recipe, const char *problem,
                         SampleRange samples, bool as_json) {
    json_t *summary = dataset_summary(dataset, recipe, problem);
    if (as_json) {
        putchar('{');
        json_dumpf(summary, stdout, JSON_EMBED);
        fputs(", \"samples\": [", stdout);
    } else {
        print_data_summary(summary);
    }
    json_decref(summary);
    const int64_t first = samples.first - 1, wanted = first + samples.count,
                  end = samples.of_sequences ? wanted : min_i64(wanted, dataset_documents(dataset));
    for (int64_t i = first; i < end && !ferror(stdout); i++) {
        json_t *sample = samples.of_sequences ? sequence_sample(dataset, i, recipe->train.seq_len)
                                              : document_sample(dataset, i, samples.max_tokens);
        if (as_json) {
            fputs(i > first ? ",\n" : "\n", stdout);
            json_dumpf(sample, stdout, 0);
        } else {
            print_data_sample(sample);
        }
        json_decref(sample);
    }
    if (as_json)
        puts("]}");
}

// Shows the data even if training on it would fail, as when the data is too short to split.
static bool inspect(Dataset *dataset, Recipe *recipe, SampleRange samples, bool as_json,
                    const Notes *notes, Error *error) {
    if (!dataset_open_documents(dataset, recipe, notes, error))
        return false;
    const long long documents = dataset_documents(dataset);
    if (!samples.of_sequences && samples.first > documents)
        return fail_input(error, "--first is %lld, but the last document is number %lld",
                          (long long)samples.first, documents);
    if (!tokenizer_is_bytes(dataset->tokenizer))
        recipe->model.vocab_size = predict_vocab_size(recipe, tokenizer_size(dataset->tokenizer));
    const bool is_split = dataset_split(dataset, recipe, notes, error);
    if (!is_split && samples.of_sequences)
        return false;
    if (is_split)
        recipe_resolve_epochs(recipe, dataset_epoch(dataset), recipe_dp_size(recipe));
    else
        note(notes, "training would fail with these settings: %s", error->message);
    print_report(dataset, recipe, is_split ? NULL : error->message, samples, as_json);
    return true;
}

static bool run_data(Invocation *call, Error *error) {
    const Option *options = call->options;
    const char *out = options[OUT].value;
    Recipe *recipe = &call->recipe;
    Dataset dataset = {0};
    SampleRange samples;
    bool ok = read_sample_range(&samples, options, error) &&
              load(recipe, &call->draft, call->notes, error);
    if (ok && recipe_set_on_command_line(recipe, "out") && !out)
        note(call->notes, "`out` names a run folder, which this command does not write to; use "
                          "--out PREFIX to write a dataset");
    ok = ok && (!out || prepare(call->console, recipe, out, error)) &&
         inspect(&dataset, recipe, samples, options[JSON].value, call->notes, error);
    dataset_close(&dataset);
    return ok;
}

const Command DATA_COMMAND = {
    .name = "data",
    .summary = "Tokenize a dataset, and show its statistics and samples",
    .details = "It tokenizes data.path on all cores into the cache that `moxie train` uses. Then "
               "it prints the counts of documents and tokens, and samples with their loss mask.",
    .flags = TAKES_RECIPE,
    .options = {[OUT] = {"--out", "PREFIX",
                         "write Megatron's PREFIX.bin and PREFIX.idx, not the cache"},
                [SHOW] = {"--show", "N", "the number of samples to show (default: 1)"},
                [FIRST] = {"--first", "N", "the first sample to show, counted from 1"},
                [TOKENS] = {"--tokens", "N",
                            "show at most N tokens of each document (default: 256); conversations "
                            "are always shown in full"},
                [SEQUENCES] = {"--sequences", NULL,
                               "show training sequences in the run's order, not documents"},
                [JSON] = {"--json", NULL, "print one JSON object, with token ids and loss masks"}},
    .run = run_data,
};
