#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/host.h"
#include "cli/commands.h"
#include "train/trainer.h"

// The one mutable global: a signal handler can be given nothing else.
static volatile sig_atomic_t stop_signal;

static void request_stop(int number) {
    stop_signal = number;
}

// The text is mapped, so this is what reading past its new end raises.
static void report_lost_text(int number) {
    static const char MESSAGE[] =
        "\nmoxie: a file of data.path was cut short, or became unreadable, during the run\n";
    (void)!write(STDERR_FILENO, MESSAGE, sizeof MESSAGE - 1);
    _exit(EXIT_FAILURE);
}

// Repeats are harmless: launchers often send a signal both to a process and to its group.
static void catch_signals(void) {
    const struct sigaction action = {.sa_handler = request_stop, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    signal(SIGBUS, report_lost_text);
    signal(SIGPIPE,
           SIG_IGN); // Ctrl-C also ends the `tee` that reads our log, and we must still save
}

static void print_plan(Console *console, const Trainer *trainer) {
    const Recipe *recipe = trainer->recipe;
    const Engine *engine = &trainer->engine;
    double parameters = 0, trained = 0;
    for (size_t i = 0; i < engine->model.params.count; i++) {
        const Param *param = engine->model.params.items[i];
        parameters += (double)tensor_elements(param->value);
        trained += param->spec.frozen ? 0 : (double)tensor_elements(param->value);
    }
    console_line(console, "model   %s parameters (%s trained), %lld layers, %s",
                 format_count(parameters).text, format_count(trained).text,
                 (long long)recipe->model.num_hidden_layers,
                 recipe->precision == PRECISION_MXFP8 ? "MXFP8"
                                                      : dtype_name(engine->model.params.dtype));
    const Dataset *data = &trainer->dataset;
    if (recipe->data.mock)
        console_line(console, "data    random tokens");
    else
        console_line(console, "data    %s of text, and %s held out",
                     format_bytes((double)data->train_tokens).text,
                     format_bytes((double)(data->corpus.size - data->train_tokens)).text);
    console_line(console, "batch   %lld x %lld tokens, in micro-batches of %lld",
                 (long long)recipe->train.global_batch, (long long)recipe->train.seq_len,
                 (long long)recipe->train.micro_batch);
    const Backend *backend = &engine->device.backend;
    console_line(console, "device  %s kernels on %d thread%s, %s of memory", backend->name,
                 backend->threads, backend->threads == 1 ? "" : "s",
                 format_bytes((double)engine->plan.bytes).text);
    console_line(console, "folder  %s", recipe->out);
    if (trainer->progress.step)
        console_line(console, "resuming from the checkpoint of step %lld",
                     (long long)trainer->progress.step);
}

typedef struct {
    double start, last_drawn;
    int64_t first_step;
} Pace;

static void report(Console *console, const Trainer *trainer, const StepMetrics *m, Pace *pace) {
    const double now = monotonic_seconds();
    const int64_t last_step = trainer_last_step(trainer);
    const double left = (now - pace->start) / (double)(m->step - pace->first_step + 1) *
                        (double)(last_step - m->step);
    char line[256];
    snprintf(line, sizeof line, "step %lld/%lld  loss %.4f  %.0f tokens/s  %.3f TFLOP/s  %s left",
             (long long)m->step, (long long)trainer->recipe->train.steps, m->losses.total,
             m->tokens_per_s, m->model_tflops_per_device, format_duration(left).text);
    const bool at_an_end = m->step == pace->first_step || m->step == last_step;
    if (at_an_end || (!console->is_terminal && m->step % trainer->recipe->log.every == 0)) {
        console_line(console, "%s", line);
    } else if (console->is_terminal && now - pace->last_drawn >= 0.1) {
        console_status(console, line);
        pace->last_drawn = now;
    }
    if (m->validated)
        console_line(console, "step %lld/%lld  validation loss %.4f", (long long)m->step,
                     (long long)trainer->recipe->train.steps, m->val_loss);
}

static bool report_profile(Console *console, const Trainer *trainer, Error *error) {
    if (!trainer->profile.steps)
        return true;
    char *table = profile_table(&trainer->profile),
         *path = string_format("%s/trace.json", trainer->recipe->out);
    console_line(console, "%s", table);
    const bool ok = profile_write_trace(&trainer->profile, path, error);
    if (ok)
        console_line(console, "the trace of one step is in %s; open it in Perfetto", path);
    free(path);
    free(table);
    return ok;
}

static int train(Console *console, Trainer *trainer) {
    Error error;
    Pace pace = {.start = monotonic_seconds(), .first_step = trainer->progress.step + 1};
    catch_signals();
    print_plan(console, trainer);
    while (!stop_signal && trainer->progress.step < trainer_last_step(trainer)) {
        StepMetrics metrics;
        if (!trainer_step(trainer, &metrics, &error))
            return console_fail(console, &error);
        report(console, trainer, &metrics, &pace);
    }
    if (!trainer_save(trainer, &error) || !report_profile(console, trainer, &error))
        return console_fail(console, &error);

    const long long step = trainer->progress.step;
    const char *saved = step && trainer->saved_step == step ? "saved" : "not saved";
    if (step < pace.first_step && !stop_signal)
        console_line(console, "nothing to do: the run is already at step %lld", step);
    else if (step < trainer->recipe->train.steps)
        console_line(console, "stopped after step %lld (%s)", step, saved);
    else
        console_line(console, "finished step %lld in %s (%s)", step,
                     format_duration(monotonic_seconds() - pace.start).text, saved);
    return step < trainer_last_step(trainer) ? 128 + stop_signal : EXIT_SUCCESS;
}

static int run_train(Console *console, int count, char **arguments) {
    Recipe recipe;
    Trainer trainer = {0};
    Error error;
    const bool ready =
        arguments_read(&recipe, NULL, 0, count, arguments, &console->notes, &error) &&
        trainer_open(&trainer, &recipe, &console->notes, &error);
    const int status = ready ? train(console, &trainer) : console_fail(console, &error);
    trainer_close(&trainer);
    recipe_free(&recipe);
    return status;
}

const Command TRAIN_COMMAND = {
    .name = "train",
    .run = run_train,
    .usage = "[RECIPE] [key=value ...]",
    .summary = "Train a model, or resume its run",
    .details = "\nThe folder `out` gets metrics.jsonl, the resolved recipe.yaml and the "
               "checkpoints. The same\n"
               "command again resumes from the newest checkpoint. SIGINT and SIGTERM finish the "
               "step, save\n"
               "and stop. `moxie help settings` lists the keys.\n",
};
