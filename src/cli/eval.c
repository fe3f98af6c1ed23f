#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/outputs.h"
#include "cli/ranks.h"
#include "run/infer/evaluation.h"
#include "run/infer/trained.h"

static void print_result(const Evaluation *result, const Recipe *recipe, bool held_out,
                         bool as_json) {
    const double perplexity = exp(result->loss);
    if (!as_json) {
        result_line("loss %.4f  perplexity %.5g  on %s %stokens, in sequences of %lld",
                    result->loss, perplexity, format_grouped(result->tokens).text,
                    held_out ? "held-out " : "", (long long)recipe->train.seq_len);
        return;
    }
    json_t *object =
        json_pack("{s:f, s:o?, s:I, s:I, s:I, s:b, s:s}", "loss", result->loss, "perplexity",
                  json_real(perplexity), "tokens", (json_int_t)result->tokens, "sequences",
                  (json_int_t)result->sequences, "seq_len", (json_int_t)recipe->train.seq_len,
                  "held_out", held_out, "model", recipe->model_weights);
    json_dumpf(object, stdout, 0);
    putchar('\n');
    json_decref(object);
}

static int evaluate_as_rank(Console *console, Job *job, int count, char **arguments) {
    Option as_json = {"--json", OPTION_FLAG};
    Draft draft;
    Recipe recipe = {0};
    Evaluation result;
    Error error;
    bool held_out = false;
    const bool read = arguments_parse(&draft, &as_json, 1, count, arguments, &error) &&
                      trained_recipe_load(&recipe, &draft, &held_out, &console->notes, &error);
    bool ok = comm_all_ok(&job->comm, read, &error) &&
              evaluate(&result, &recipe, held_out, job, &console->notes, &error) &&
              (isfinite(result.loss) ||
               fail_run(&error, "the loss of %s is not finite", recipe.model_weights));
    if (ok && job_leads(job)) {
        console_line(console, "model   %s", recipe.model_weights);
        print_result(&result, &recipe, held_out, as_json.value);
        ok = output_flush(&error);
    }
    recipe_free(&recipe);
    draft_free(&draft);
    return ok ? EXIT_SUCCESS : console_fail(console, &error);
}

static int run_eval(Console *console, int count, char **arguments) {
    return run_as_rank(evaluate_as_rank, console, count, arguments);
}

const Command EVAL_COMMAND = {
    .name = "eval",
    .run = run_eval,
    .usage = "[RUN | MODEL | RECIPE] [key=value ...] [--json]",
    .summary = "Measure a trained model's loss and perplexity",
    .details = "\nIt reads all of data.path, or without that, what the run held out. Of "
               "conversations only the\n"
               "replies count. Under mpirun or srun it runs as that many ranks.\n",
};
