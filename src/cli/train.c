#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/host.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/environment.h"
#include "cli/ranks.h"
#include "engine/backend/cuda/cuda.h"
#include "run/train/trainer.h"
#include "tools/launch/command.h"

// The one mutable global: a signal handler can be given nothing else.
static volatile sig_atomic_t stop_signal;

static void request_stop(int number) {
    stop_signal = number == SIGUSR1 ? SIGTERM : number; // as schedulers and mpirun pass it on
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
    sigaction(SIGUSR1, &action, NULL);
    struct sigaction before; // under nohup, a terminal that goes away is no reason to stop
    if (sigaction(SIGHUP, NULL, &before) == 0 && before.sa_handler != SIG_IGN)
        sigaction(SIGHUP, &action, NULL);
    signal(SIGBUS, report_lost_text);
    signal(SIGPIPE,
           SIG_IGN); // Ctrl-C also ends the `tee` that reads our log, and we must still save
}

static void print_ranks(Console *console, const Engine *engine) {
    const Layout *l = &engine->layout;
    if (l->world.size == 1)
        return;
    char *ranks = layout_describe(l), *chunks = chunks_describe(&l->chunks, engine->settings);
    console_line(console, "ranks   %s", ranks);
    if (l->pipeline.size > 1)
        console_line(console, "chunks  %s", chunks);
    free(chunks);
    free(ranks);
}

static void print_device(Console *console, const Trainer *trainer) {
    Comm *comm = &trainer->job->comm;
    const Backend *backend = &trainer->engine.device.backend;
    const double bytes = comm_all_reduce_max(comm, (double)trainer->engine.plan.bytes),
                 staging = comm_all_reduce_max(comm, (double)tensor_bytes(trainer->saver.staging));
    char *place =
        trainer->recipe->train.device == DEVICE_CUDA
            ? cuda_gpu_name()
            : string_format("%d thread%s", backend->threads, backend->threads == 1 ? "" : "s");
    console_line(console, "device  %s kernels on %s, %s of memory%s", backend->name, place,
                 format_bytes(bytes).text, comm->size > 1 ? " on the fullest rank" : "");
    free(place);
    if (staging > 0)
        console_line(console, "saves   in the background, with %s more",
                     format_bytes(staging).text);
}

static void print_data(Console *console, const Dataset *data) {
    const DatasetCounts counts = dataset_counts(data);
    const double trained = (double)counts.train_tokens, held_out = (double)counts.held_out_tokens;
    if (!data->component_count)
        console_line(console, "data    random tokens");
    else if (data->chat && data->component_count == 1)
        console_line(console,
                     "data    %s conversations (%s) packed into %s sequences, and %s held out",
                     format_grouped(counts.conversations).text, chat_format_name(data->chat),
                     format_grouped(data->components->epoch).text,
                     format_grouped(counts.held_out_conversations).text);
    else if (data->component_count > 1)
        console_line(console, "data    %s tokens in a blend of %zu, and %s held out",
                     format_count(trained).text, data->component_count,
                     format_count(held_out).text);
    else if (tokenizer_is_bytes(data->tokenizer))
        console_line(console, "data    %s of text, and %s held out", format_bytes(trained).text,
                     format_bytes(held_out).text);
    else
        console_line(console, "data    %s tokens, and %s held out", format_count(trained).text,
                     format_count(held_out).text);
}

static void print_run(Console *console, const Trainer *trainer) {
    const Recipe *recipe = trainer->recipe;
    const Engine *engine = &trainer->engine;
    double parameters = 0, trained = 0;
    for (size_t i = 0; i < engine->model.params.count; i++) {
        const Param *param = engine->model.params.items[i];
        parameters += (double)param_global_elements(param);
        trained += param->spec.frozen ? 0 : (double)param_global_elements(param);
    }
    console_line(console, "model   %s parameters (%s trained), %lld layers, %s",
                 format_count(parameters).text, format_count(trained).text,
                 (long long)recipe->model.num_hidden_layers,
                 recipe->precision == PRECISION_MXFP8 ? "MXFP8"
                                                      : dtype_name(engine->model.params.dtype));
    print_data(console, &trainer->dataset);
    console_line(console, "batch   %lld x %lld tokens, in micro-batches of %lld",
                 (long long)recipe->train.global_batch, (long long)recipe->train.seq_len,
                 (long long)recipe->train.micro_batch);
    const int64_t epoch = dataset_epoch(&trainer->dataset);
    if (epoch)
        console_line(console, "length  %s steps, or %.3g epochs, at a peak rate of %g",
                     format_grouped(recipe->train.steps).text,
                     (double)recipe->train.steps * (double)recipe->train.global_batch /
                         (double)epoch,
                     recipe->optimizer.lr);
    print_ranks(console, engine);
    print_device(console, trainer);
    console_line(console, "folder  %s", recipe->out);
    char *caveats = string_list_join(&trainer->caveats, "; ");
    if (*caveats)
        console_line(console, "caveat  not train-equivalent: %s", caveats);
    free(caveats);
    if (trainer->progress.step)
        console_line(console, "resuming from the checkpoint of step %lld",
                     (long long)trainer->progress.step);
    const ScheduleStart schedule = trainer->progress.schedule;
    if (schedule.step)
        console_line(console, "the run's length has changed, so its rate goes on from %.2e",
                     schedule.share * recipe->optimizer.lr);
}

typedef struct {
    double start, last_drawn;
} Pace;

static void report(Console *console, const Trainer *trainer, const StepMetrics *m, Pace *pace) {
    const double now = monotonic_seconds();
    const int64_t last_step = recipe_last_step(trainer->recipe);
    const double left = (now - pace->start) / (double)(m->step - trainer->first_step + 1) *
                        (double)(last_step - m->step);
    const int64_t epoch = dataset_epoch(&trainer->dataset);
    char line[256], epochs[40] = "";
    if (epoch)
        snprintf(epochs, sizeof epochs, "  epoch %.2f",
                 (double)trainer->progress.sequences / (double)epoch);
    snprintf(line, sizeof line,
             "step %lld/%lld  loss %.4f%s  lr %.2e  grad norm %.3g  %s left  %.0f tokens/s  %.3f "
             "TFLOP/s",
             (long long)m->step, (long long)trainer->recipe->train.steps, m->losses.total, epochs,
             m->lr, m->grad_norm, format_duration(left).text, m->tokens_per_s,
             m->model_tflops_per_device);
    const bool at_an_end = m->step == trainer->first_step || m->step == last_step;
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

// The table is rank 0's. Every rank that can see the run's folder writes a trace.
static bool report_profile(Console *console, const Trainer *trainer, Error *error) {
    if (!trainer->profile.steps)
        return true;
    const char *out = trainer->recipe->out;
    const int rank = trainer->job->comm.rank;
    char *table = profile_table(&trainer->profile),
         *path = rank ? string_format("%s/trace-rank-%d.json", out, rank)
                      : string_format("%s/trace.json", out);
    console_line(console, "%s", table);
    const bool ok = comm_all_ok(&trainer->job->comm,
                                (rank && !path_is_folder(out)) ||
                                    profile_write_trace(&trainer->profile, path, error),
                                error);
    if (ok)
        console_line(console, "the trace of one step is in %s; open it in Perfetto", path);
    free(path);
    free(table);
    return ok;
}

static int train(Console *console, Trainer *trainer) {
    Error error;
    Pace pace = {.start = monotonic_seconds()};
    const int64_t last_step = recipe_last_step(trainer->recipe);
    int stop = 0; // a signal to any rank stops them all, after the same step
    catch_signals();
    print_run(console, trainer);
    while (!(stop = (int)comm_all_reduce_max(&trainer->job->comm, stop_signal)) &&
           trainer->progress.step < last_step) {
        StepMetrics metrics;
        if (!trainer_step(trainer, &metrics, &error))
            return console_fail(console, &error);
        report(console, trainer, &metrics, &pace);
    }
    if (!trainer_finish(trainer, &error) || !report_profile(console, trainer, &error))
        return console_fail(console, &error);

    const long long step = trainer->progress.step;
    const char *saved = step && trainer->saver.saved_step == step ? "saved" : "not saved";
    if (step < trainer->first_step && !stop)
        console_line(console, "nothing to do: the run is already at step %lld", step);
    else if (step < trainer->recipe->train.steps)
        console_line(console, "stopped after step %lld (%s)", step, saved);
    else
        console_line(console, "finished step %lld in %s (%s)", step,
                     format_duration(monotonic_seconds() - pace.start).text, saved);
    const BestCheckpoint best = trainer->saver.best;
    if (best.step && best.step != step && step >= trainer->recipe->train.steps)
        console_line(console,
                     "the best validation loss was %.4f, at step %lld; `moxie export --step %lld` "
                     "takes that checkpoint",
                     best.loss, (long long)best.step, (long long)best.step);
    return step < last_step ? 128 + stop : EXIT_SUCCESS;
}

static int open_and_train(Console *console, Job *job, int count, char **arguments) {
    Recipe recipe = {0};
    Trainer trainer = {0};
    Error error;
    Draft draft;
    bool read = arguments_parse(&draft, NULL, 0, count, arguments, &error);
    draft.resumes = true;
    draft.ranks = job->comm.size;
    read = read && draft_load(&draft, &recipe, &console->notes, &error);
    draft_free(&draft);
    if (read)
        note_idle_keys(&recipe, "train", &console->notes);
    const bool ready = comm_all_ok(&job->comm, read, &error) &&
                       trainer_open(&trainer, &recipe, job, &console->notes, &error);
    const int status = ready ? train(console, &trainer) : console_fail(console, &error);
    trainer_close(&trainer);
    recipe_free(&recipe);
    return status;
}

static int run_train(Console *console, int count, char **arguments) {
    start_with_recipe_env(console, &TRAIN_COMMAND, NULL, 0, count, arguments);
    return run_as_rank(open_and_train, console, count, arguments);
}

const Command TRAIN_COMMAND = {
    .name = "train",
    .run = run_train,
    .usage = "[RECIPE] [key=value ...]",
    .summary = "Train a model, or resume its run",
    .details =
        "\nThe folder `out` gets metrics.jsonl, the resolved recipe.yaml and the "
        "checkpoints. The same\n"
        "command again resumes from the newest checkpoint, and what it leaves out keeps the run's\n"
        "value. SIGINT, SIGTERM and SIGHUP finish the step, save and stop.\n"
        "Under mpirun or srun it runs as that many ranks, laid out by the "
        "parallel.* keys.\n"
        "`moxie help settings` lists the keys.\n",
};
