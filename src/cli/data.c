#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/host.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/data_text.h"
#include "cli/outputs.h"
#include "io/data/prepare.h"
#include "io/data/summary.h"
#include "run/recipe/load.h"

enum { OUT, SHOW, FIRST, TOKENS, SEQUENCES, JSON, OPTIONS };

typedef struct {
    int64_t count, first, most_tokens; // the first is from 1
    bool of_sequences;
} Sampling;

static const int64_t MAX_SHOWN = (int64_t)1 << 60;

static bool read_sampling(Sampling *sampling, const Option *options, Error *error) {
    *sampling = (Sampling){1, 1, 256, options[SEQUENCES].value};
    if (options[TOKENS].value && sampling->of_sequences)
        return fail_input(error, "--tokens shortens documents, so it cannot go with --sequences");
    return option_integer(&options[SHOW], 0, MAX_SHOWN, &sampling->count, error) &&
           option_integer(&options[FIRST], 1, MAX_SHOWN, &sampling->first, error) &&
           option_integer(&options[TOKENS], 1, MAX_SHOWN, &sampling->most_tokens, error);
}

static bool load(Recipe *recipe, Draft *draft, const Notes *notes, Error *error) {
    draft->resumes = draft_names_out(draft);
    const bool loaded = draft_load(draft, recipe, notes, error);
    if (!loaded && draft->name && !strcasestr(draft->name, ".yaml") &&
        !strcasestr(draft->name, ".yml") && path_exists(draft->name))
        note(notes, "%s is taken for a recipe; data is given as data.path=FILE", draft->name);
    const bool names_model =
        loaded &&
        (draft->name || recipe->is_resumed || recipe->model_weights ||
         recipe_gives(recipe, "model.config") || recipe_gives(recipe, "model.vocab_size"));
    if (!names_model)
        recipe->model.vocab_size = ANY_VOCAB_SIZE;
    return loaded && dataset_check_named(recipe, error) && recipe_locate(recipe, notes, error);
}

// From then on data.path is the dataset that it wrote.
static bool prepare(Console *console, Recipe *recipe, const char *out, Error *error) {
    DataSettings *data = &recipe->data;
    if (data->weights.count > 1)
        return fail_input(error, "--out joins all of data.path, so it cannot go with data.weights; "
                                 "prepare each item apart, and blend the results");
    Tokenizer *tokenizer =
        tokenizer_open_for(data->tokenizer, data->version, &console->notes, error);
    if (!tokenizer)
        return fail_within(error, "data.tokenizer");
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

// Samples are printed as they are made, since there may be very many.
static void print_report(const Dataset *dataset, const Recipe *recipe, const char *problem,
                         Sampling sampling, bool as_json) {
    json_t *summary = dataset_summary(dataset, recipe, problem);
    if (as_json) {
        putchar('{');
        json_dumpf(summary, stdout, JSON_EMBED);
        fputs(", \"samples\": [", stdout);
    } else {
        print_data_summary(summary);
    }
    json_decref(summary);
    const int64_t first = sampling.first - 1, wanted = first + sampling.count,
                  end =
                      sampling.of_sequences ? wanted : min_i64(wanted, dataset_documents(dataset));
    for (int64_t i = first; i < end && !ferror(stdout); i++) {
        json_t *sample = sampling.of_sequences ? sequence_sample(dataset, i, recipe->train.seq_len)
                                               : document_sample(dataset, i, sampling.most_tokens);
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

// Data that these settings could not train on is still worth a look.
static bool inspect(Dataset *dataset, Recipe *recipe, Sampling sampling, bool as_json,
                    const Notes *notes, Error *error) {
    if (!dataset_open_documents(dataset, recipe, notes, error))
        return false;
    const long long documents = dataset_documents(dataset);
    if (!sampling.of_sequences && sampling.first > documents)
        return fail_input(error, "--first is %lld, but the last document is number %lld",
                          (long long)sampling.first, documents);
    const bool is_split = dataset_split(dataset, recipe, notes, error);
    if (!is_split && sampling.of_sequences)
        return false;
    if (is_split)
        recipe_resolve_epochs(recipe, dataset_epoch(dataset), recipe_data_ranks(recipe));
    else
        note(notes, "training would need other settings: %s", error->message);
    print_report(dataset, recipe, is_split ? NULL : error->message, sampling, as_json);
    return output_flush(error);
}

static int run_data(Console *console, int count, char **arguments) {
    Option options[OPTIONS] = {[OUT] = {"--out", OPTION_VALUE},
                               [SHOW] = {"--show", OPTION_VALUE},
                               [FIRST] = {"--first", OPTION_VALUE},
                               [TOKENS] = {"--tokens", OPTION_VALUE},
                               [SEQUENCES] = {"--sequences", OPTION_FLAG},
                               [JSON] = {"--json", OPTION_FLAG}};
    const Notes *notes = &console->notes;
    Draft draft;
    Recipe recipe = {0};
    Dataset dataset = {0};
    Sampling sampling;
    Error error;
    bool ok = arguments_parse(&draft, options, OPTIONS, count, arguments, &error) &&
              read_sampling(&sampling, options, &error) && load(&recipe, &draft, notes, &error);
    if (ok && recipe_pins(&recipe, "out") && !options[OUT].value)
        note(
            notes,
            "`out` is a run's folder, and nothing is written there; --out PREFIX writes a dataset");
    ok = ok && (!options[OUT].value || prepare(console, &recipe, options[OUT].value, &error)) &&
         inspect(&dataset, &recipe, sampling, options[JSON].value, notes, &error);
    dataset_close(&dataset);
    recipe_free(&recipe);
    draft_free(&draft);
    return ok ? EXIT_SUCCESS : console_fail(console, &error);
}

const Command DATA_COMMAND = {
    .name = "data",
    .run = run_data,
    .usage = "[RECIPE] [key=value ...] [--out PREFIX] [--show N] [--sequences] [--json]",
    .summary = "Prepare data on all cores, and show what it holds",
    .details =
        "\nIt reads data.path as `moxie train` would, into the cache that training then uses, and\n"
        "prints its counts, and samples with their loss mask.\n\n"
        "  --out PREFIX  write Megatron's PREFIX.bin and PREFIX.idx instead of the cache\n"
        "  --show N      the number of samples (default: 1)\n"
        "  --first N     the first of them, from 1\n"
        "  --tokens N    the most to show of a document (default: 256); conversations are whole\n"
        "  --sequences   show training sequences, in the run's order, instead of documents\n"
        "  --json        print one JSON object, with the samples' ids and masks\n",
};
