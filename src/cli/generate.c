#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/json.h"
#include "base/random.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/outputs.h"
#include "engine/comm/bootstrap/launcher_env.h"
#include "run/infer/defaults.h"
#include "run/infer/generator.h"
#include "run/infer/prompts.h"
#include "run/infer/trained.h"
#include "run/recipe/load.h"

enum {
    PROMPT,
    INPUT,
    CHAT,
    SYSTEM,
    THINK,
    MAX_TOKENS,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    SEED,
    STOP,
    JSON,
    NO_MODEL_DEFAULTS,
    OPTIONS
};

// It leaves `*value` alone if the option is not given.
static bool read_real(const Option *option, double most, double *value, Error *error) {
    return !option->value ||
           (text_to_real(option->value, value) && *value >= 0 && *value <= most) ||
           fail_input(error, "%s must be a number from 0 to %g, not '%s'", option->name, most,
                      option->value);
}

static bool is_chat(const Option *o) {
    return o[CHAT].value || o[SYSTEM].value || o[THINK].value;
}

// The options go before the defaults.
static bool read_request(Request *request, const Defaults *defaults, const Option *o,
                         const Notes *notes, Error *error) {
    const bool samples = o[TOP_K].value || o[TOP_P].value || o[SEED].value;
    *request = (Request){.most_tokens = defaults->max_tokens,
                         .sampling = defaults->sampling,
                         .stops = &defaults->stop_texts,
                         .stop_ids = defaults->stop_ids,
                         .repetition_penalty = defaults->repetition_penalty};
    if (!samples && !defaults->samples)
        request->sampling.temperature = 0;
    int64_t seed = 0;
    if (!option_integer(&o[MAX_TOKENS], 1, MAX_NEW_TOKENS, &request->most_tokens, error) ||
        !read_real(&o[TEMPERATURE], 100, &request->sampling.temperature, error) ||
        !option_integer(&o[TOP_K], 0, INT32_MAX, &request->sampling.top_k, error) ||
        !read_real(&o[TOP_P], 1, &request->sampling.top_p, error) ||
        !option_integer(&o[SEED], 0, INT64_MAX, &seed, error))
        return false;
    if (samples && request->sampling.temperature == 0)
        note(notes, "--temperature 0 is greedy, so --top-k, --top-p and --seed have no effect");
    request->key = sampling_key((uint64_t)seed);
    return true;
}

static bool check_options(const Option *o, Error *error) {
    if (o[INPUT].value && (o[PROMPT].value || is_chat(o)))
        return fail_input(error, "--input has its own prompts, so it cannot go with --prompt, "
                                 "--chat, --system or --think");
    if (is_chat(o) && !o[PROMPT].value)
        return fail_input(error, "a chat needs --prompt TEXT");
    return launched_ranks() <= 1 ||
           fail_input(error, "generate runs as one rank; start it without mpirun or srun");
}

static bool read_prompts(Prompts *prompts, const Option *o, Error *error) {
    if (o[INPUT].value)
        return prompts_add_file(prompts, o[INPUT].value, error);
    if (is_chat(o))
        return prompts_add_question(prompts, o[SYSTEM].value, o[PROMPT].value, o[THINK].value,
                                    error);
    return prompts_add_text(prompts, o[PROMPT].value ? o[PROMPT].value : "", error);
}

// What a model writes must not drive the terminal.
static void show(void *is_terminal, const char *text, size_t size) {
    for (size_t i = 0; i < size; i++) {
        const bool controls = (unsigned char)text[i] < ' ' && text[i] != '\n' && text[i] != '\t';
        putchar(controls && *(bool *)is_terminal ? '?' : text[i]);
    }
    fflush(stdout);
}

static void print_completion(const Completion *completion, const Prompt *prompt) {
    json_t *ids = json_array();
    for (size_t i = 0; i < completion->tokens.count; i++)
        json_array_append_new(ids, json_integer(completion->tokens.ids[i]));
    json_t *line = json_pack(
        "{s:o, s:o, s:b, s:I}", "text", json_from_bytes(completion->text, completion->size), "ids",
        ids, "stopped", completion->stopped, "prompt_tokens", (json_int_t)prompt->tokens.count);
    json_dumpf(line, stdout, 0);
    json_decref(line);
}

static bool complete_all(Generator *generator, const Prompts *prompts, Request request,
                         const Option *o, Error *error) {
    const bool as_json = o[JSON].value || o[INPUT].value;
    const uint64_t key = request.key;
    const StringList *models_stops = request.stops;
    bool ok = true, is_terminal = isatty(STDOUT_FILENO);
    request.show = as_json ? NULL : show;
    request.context = &is_terminal;
    for (size_t i = 0; ok && i < prompts->count; i++) {
        const Prompt *prompt = &prompts->items[i];
        StringList stops = {0};
        for (const char *const *stop = prompt->is_chat ? chat_stops(prompts->chat) : NULL;
             stop && *stop; stop++)
            string_list_take(&stops, string_copy(*stop));
        for (size_t s = 0; s < models_stops->count; s++)
            string_list_take(&stops, string_copy(models_stops->items[s]));
        if (o[STOP].value)
            string_list_take(&stops, string_copy(o[STOP].value));
        request.prompt = &prompt->tokens;
        request.stops = &stops;
        request.key = random_bits(key, i);
        Completion completion;
        ok = generator_complete(generator, &request, &completion, error);
        if (ok && as_json)
            print_completion(&completion, prompt);
        ok = ok && putchar('\n') && output_flush(error);
        completion_free(&completion);
        string_list_free(&stops);
    }
    return ok;
}

static bool generate(Recipe *recipe, const Option *options, const Notes *notes, Error *error) {
    const int64_t version = min_i64(recipe->data.version, run_data_version(recipe->model_weights));
    Tokenizer *tokenizer = tokenizer_open_for(recipe->data.tokenizer, version, notes, error);
    if (!tokenizer)
        return false;
    Prompts prompts = {encoder_create(tokenizer), recipe->data.chat, recipe->model.vocab_size,
                       version == 1 ? NULL : &recipe->data.ignore_keys};
    Defaults defaults;
    Request request;
    Generator generator = {0};
    Job job = job_open(NULL);
    const bool ok =
        defaults_read(&defaults, recipe, tokenizer, options[NO_MODEL_DEFAULTS].value, notes,
                      error) &&
        read_request(&request, &defaults, options, notes, error) &&
        read_prompts(&prompts, options, error) &&
        generator_open(&generator, recipe, tokenizer,
                       (int64_t)prompts.longest + request.most_tokens, &job, notes, error) &&
        complete_all(&generator, &prompts, request, options, error);
    generator_close(&generator);
    job_close(&job);
    defaults_free(&defaults);
    prompts_free(&prompts);
    encoder_free(prompts.encoder);
    tokenizer_close(tokenizer);
    return ok;
}

static int run_generate(Console *console, int count, char **arguments) {
    Option options[OPTIONS] = {{"--prompt", OPTION_TEXT},
                               {"--input", OPTION_VALUE},
                               {"--chat", OPTION_FLAG},
                               {"--system", OPTION_TEXT},
                               {"--think", OPTION_FLAG},
                               {"--max-tokens", OPTION_VALUE},
                               {"--temperature", OPTION_VALUE},
                               {"--top-k", OPTION_VALUE},
                               {"--top-p", OPTION_VALUE},
                               {"--seed", OPTION_VALUE},
                               {"--stop", OPTION_VALUE},
                               {"--json", OPTION_FLAG},
                               {"--no-model-defaults", OPTION_FLAG}};
    const Notes *notes = &console->notes;
    Draft draft;
    Recipe recipe = {0};
    Error error;
    const bool ok = arguments_parse(&draft, options, OPTIONS, count, arguments, &error) &&
                    check_options(options, &error) &&
                    trained_recipe_load(&recipe, &draft, NULL, notes, &error) &&
                    recipe_locate_for_prompts(&recipe, notes, &error) &&
                    generate(&recipe, options, notes, &error);
    recipe_free(&recipe);
    draft_free(&draft);
    return ok ? EXIT_SUCCESS : console_fail(console, &error);
}

const Command GENERATE_COMMAND = {
    .name = "generate",
    .run = run_generate,
    .usage = "[RUN | MODEL | RECIPE] [key=value ...] [--prompt TEXT | --input FILE] [option ...]",
    .summary = "Continue a text, or answer a prompt, with a trained model",
    .details =
        "\n"
        "  --prompt TEXT     what to continue; only the new text is printed\n"
        "  --chat            the prompt is a user's turn, in the format data.chat\n"
        "  --system TEXT     the same, after this system message\n"
        "  --think           the same, and the model reasons before it answers\n"
        "  --input FILE      JSON Lines of text, prompt or messages; the output is as for --json\n"
        "  --max-tokens N    the most new tokens (256)\n"
        "  --stop TEXT       also stop at this\n"
        "  --temperature T   0 is greedy (0, or 1 with any of the next three)\n"
        "  --top-k K         sample from the K likeliest tokens\n"
        "  --top-p P         and from the fewest of those that have this much probability\n"
        "  --seed N          the same seed gives the same text (0)\n"
        "  --json            print a line with text, ids, stopped and prompt_tokens\n"
        "  --no-model-defaults\n"
        "                    take only the stop tokens from the model's generation_config.json,\n"
        "                    whose settings otherwise replace the defaults above\n",
};
