// Real jobs under mpirun, and what happens when one of their ranks fails.
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/host.h"
#include "run/checkpoint/store.h"
#include "support/choices.h"
#include "support/hub_server.h"
#include "support/layouts.h"

#define MPIRUN \
    "mpirun --allow-run-as-root --oversubscribe --timeout 120 --mca pml ob1 --mca btl self,vader "
#define RECIPE \
    SPLIT_MODEL "train.seq_len=16 train.global_batch=4 data.path=text.txt eval.sequences=3 "
#define RUN "train " RECIPE
#define ENDLESS RUN "train.steps=1e6 out=run parallel.ep=2 "

// Each rank writes its process id to a file. If `patient`, the launcher sees no exit until all
// ranks have written their exit status too, as under srun without --kill-on-bad-exit.
static Process start_job(int ranks, bool patient, const char *arguments) {
    write_text("rank.sh", !patient
                              ? "echo $$ >pid-$OMPI_COMM_WORLD_RANK; exec \"$@\"\n"
                              : "trap '' TERM; \"$@\" & echo $! >pid-$OMPI_COMM_WORLD_RANK\n"
                                "wait $!; echo $? >new-$$; mv new-$$ status-$OMPI_COMM_WORLD_RANK\n"
                                "until [ \"$(ls status-* | wc -l)\" = $OMPI_COMM_WORLD_SIZE ]; do "
                                "sleep 0.1; done; exit 1\n");
    for (int rank = 0; rank < ranks; rank++)
        unlink(text_of("status-%d", rank));
    return start_command(text_of(MPIRUN "-n %d sh rank.sh ./moxie %s", ranks, arguments));
}

static const char *run_job(int status, int ranks, const char *arguments) {
    const Outcome outcome = finish(start_job(ranks, false, arguments));
    CHECK(outcome.status == status, "%s\nexited with %d, not %d:\n%s", arguments, outcome.status,
          status, outcome.output);
    return outcome.output;
}

static int number_in(const char *name, int rank) {
    const char *path = text_of("%s-%d", name, rank);
    for (const double start = monotonic_seconds(); !path_exists(path); usleep(1000))
        CHECK(monotonic_seconds() - start < 60, "there is no %s", path);
    return (int)strtol(read_file(path, NULL), NULL, 10);
}

static int prepare(void **state) {
    if (enter_scratch_folder(state) != 0)
        return -1;
    write_corpus("text.txt");
    return symlink(MOXIE, "moxie");
}

// Sums have a fixed order, so an MPI job gives the same bits as its layout does on threads. Only on
// threads can the top-k choices of a single-rank run be replayed.
static void probe_gives_one_ranks_gradients(void **state) {
    static const Split SPLITS[] = {
        {8,
         "parallel.tp=2 parallel.cp=2 parallel.pp=2 parallel.vp=2 parallel.ep=4 parallel.domain=2"},
        {4, "parallel.shard=parameters parallel.ep=2 parallel.capacity=0.5"}};
    write_packed_batch("batch.st", 8, 48, 1);
    for (size_t i = 0; i < COUNT_OF(SPLITS); i++) {
        const int ranks = SPLITS[i].ranks;
        const char *settings = text_of(SPLIT_MODEL "%s", SPLITS[i].settings);
        const char *output =
            run_job(0, ranks, text_of("probe %s --batch batch.st --out many.st", settings));
        assert_null(strstr(strstr(output, "logits and") + 1, "logits and")); // only one rank prints
        assert_arrays_agree(arrays_read("many.st"), probe_on(ranks, settings), 0);
        const Arrays expected = reference_probe(SPLIT_MODEL);
        assert_probes_agree(probe_on(ranks, settings), expected, 1e-5, SPLITS[i].settings);
        forget_choices();
    }
}

#define NINE_STEPS RECIPE STEADY_UPDATES "train.steps=9 train.micro_batch=1 "
#define FIRST_LAYOUT "train.stop_after=3 parallel.pp=2 parallel.ep=2 "
#define SECOND_LAYOUT "train.stop_after=6 parallel.pp=1 parallel.tp=2 parallel.ep=2 "
#define LAST_LAYOUT "parallel.tp=1 parallel.ep=1"

static void move_on_threads(const char *out) {
    train_on(4, NINE_STEPS FIRST_LAYOUT, out);
    train_on(2, NINE_STEPS SECOND_LAYOUT, out);
    train_on(1, NINE_STEPS LAST_LAYOUT, out);
}

static void a_run_moves_between_layouts_and_reports_on_its_ranks(void **state) {
    const char *output =
        run_job(0, 4, "train " NINE_STEPS FIRST_LAYOUT "train.profile=true out=run");
    assert_contains(output, "data 2 x pipeline 2; experts over 2");
    assert_contains(output, "waiting for ranks");
    assert_true(path_exists("run/trace-rank-3.json"));
    assert_contains(read_file("run/ranks.json", NULL), "\"rank\": 3");
    run_job(0, 2, "train run/recipe.yaml " SECOND_LAYOUT);
    assert_contains(run_moxie(2, "train run/recipe.yaml"), "parallel.tp=1 parallel.ep=1");
    run_moxie(0, "train run/recipe.yaml " LAST_LAYOUT);
    move_on_threads("threads");
    assert_same_metric("run", "threads", "loss");
    reference_run(NINE_STEPS, "one");
    move_on_threads("replayed");
    assert_curves_agree("replayed", "one", "loss", 1e-5);
    const Series flops = read_metric("run", "model_tflops_per_device"),
                 tokens = read_metric("run", "tokens_per_s");
    assert_near(flops.values[8] / tokens.values[8] / (flops.values[0] / tokens.values[0]), 4, 1e-9);
}

static void ranks_that_disagree_or_fail_alone_are_refused_together(void **state) {
    static const char *const CASES[][2] = {
        {"optimizer.lr=0.5",
         "rank 1: the ranks disagree on the recipe: this one has optimizer.lr=0.5"},
        {"train.stop_after=1", "train.stop_after"},
        {"optimiser.lr=1", "rank 1: command line: unknown key"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const Outcome outcome = finish(start_command(
            text_of(MPIRUN "-n 1 ./moxie " RUN ": -n 1 ./moxie " RUN "%s", CASES[i][0])));
        assert_int_equal(outcome.status, 2);
        assert_contains(outcome.output, CASES[i][1]);
    }
    assert_contains(run_job(2, 3, RUN "parallel.tp=2"), "these similar layouts are valid");
    assert_false(path_exists("runs"));
}

static int64_t newest_checkpoint(void) {
    IntegerList steps;
    assert_ok(store_list("run/checkpoints", &steps, &error));
    keep(steps.items);
    return steps.count ? steps.items[steps.count - 1] : 0;
}

static void assert_resumes(void) {
    const long long step = newest_checkpoint();
    const char *output =
        run_moxie(0, RUN "train.steps=1e6 out=run train.stop_after=%lld", step + 1);
    assert_contains(output, text_of("resuming from the checkpoint of step %lld", step));
    assert_null(strstr(output, "damaged"));
}

static void a_signal_to_one_rank_saves_and_stops_them_all(void **state) {
    const Process job = start_job(2, false, ENDLESS);
    wait_for_steps("run", 3);
    kill(number_in("pid", 1), SIGTERM);
    assert_int_equal(finish(job).status, 128 + SIGTERM);
    assert_int_equal(newest_checkpoint(), read_metric("run", "loss").count);
}

static void a_local_launch_saves_on_ctrl_c(void **state) {
    const Process job =
        start_command(text_of("./moxie launch %s launch.grace=200", &ENDLESS[strlen("train ")]));
    wait_for_steps("run", 3);
    kill(job.id, SIGINT);
    const Outcome outcome = finish(job);
    CHECK(outcome.status == 128 + SIGTERM, "status %d:\n%s", outcome.status, outcome.output);
    assert_contains(outcome.output, "experts over 2");
    assert_contains(outcome.output, "have 200 s to finish");
    assert_null(strstr(outcome.output, "no effect"));
    assert_int_equal(newest_checkpoint(), read_metric("run", "loss").count);
}

static void a_rank_killed_in_a_step_ends_the_job(void **state) {
    const Process job = start_job(2, false, ENDLESS "checkpoint.every=2");
    wait_for_steps("run", 7);
    kill(number_in("pid", 1), SIGKILL);
    const Outcome outcome = finish(job);
    assert_int_not_equal(outcome.status, 0);
    assert_contains(outcome.output, text_of("rank 1 on %s has died", host_name().text));
    assert_true(newest_checkpoint() >= 4);
    assert_resumes();
}

static void assert_others_blame(Process job, int ranks, int culprit, const char *fault) {
    for (int rank = 0; rank < ranks; rank++)
        assert_true(rank == culprit || number_in("status", rank) == 1);
    if (!path_exists(text_of("status-%d", culprit)))
        kill(number_in("pid", culprit), SIGKILL);
    const char *output = finish(job).output;
    for (int rank = 0; rank < ranks; rank++) {
        if (rank != culprit)
            assert_contains(output, text_of("moxie, rank %d: rank %d on %s %s", rank, culprit,
                                            host_name().text, fault));
    }
}

static void every_rank_ends_itself_when_one_dies_or_stops(void **state) {
    static const int SIGNALS[] = {SIGKILL, SIGSTOP};
    for (int i = 0; i < 2; i++) {
        const int64_t before = newest_checkpoint();
        const Process job =
            start_job(4, true, ENDLESS "checkpoint.every=1 parallel.pp=2 parallel.timeout=3");
        for (const double start = monotonic_seconds(); newest_checkpoint() <= before; usleep(1000))
            assert_true(monotonic_seconds() - start < 60);
        kill(number_in("pid", 2 * i), SIGNALS[i]);
        assert_others_blame(job, 4, 2 * i, i ? "has stopped" : "has died");
        assert_resumes();
    }
}

// A pipe that nobody reads holds rank 1 in the middle of its save, as a dead file server would.
static void a_rank_that_stalls_or_dies_in_a_save_leaves_the_last_checkpoint(void **state) {
    for (int killed = 0; killed < 2; killed++) {

        const int64_t first_save = round_up(newest_checkpoint() + 1, 50);
        const Process job = start_job(
            2, true, ENDLESS "checkpoint.every=50 checkpoint.background=false parallel.timeout=3");
        wait_for_steps("run", first_save + 1);
        kill(number_in("pid", 0), SIGSTOP);
        const int64_t stuck = newest_checkpoint() + 50;
        const char *folder = keep(store_step_folder("run/checkpoints", stuck));
        assert_ok(folder_create(folder, &error));
        assert_int_equal(mkfifo(text_of("%s/rank-00001.safetensors.partial", folder), 0600), 0);
        kill(number_in("pid", 0), SIGCONT);
        wait_for_steps("run", stuck);
        if (killed)
            kill(number_in("pid", 1), SIGKILL);
        assert_others_blame(job, 2, 1, killed ? "has died" : "has stalled");
        assert_int_equal(newest_checkpoint(), stuck - 50);
        assert_resumes();
    }
}

static void a_save_that_fails_on_one_rank_leaves_nothing(void **state) {
    write_text("limited.sh", "[ $OMPI_COMM_WORLD_RANK = 0 ] || ulimit -f 9000; exec \"$@\"\n");
    const Outcome outcome = finish(start_command(
        MPIRUN "-n 2 sh limited.sh ./moxie " RUN
               "model.intermediate_size=12000 train.steps=3 checkpoint.every=2 out=run"));
    assert_int_equal(outcome.status, 1);
    assert_contains(outcome.output, "going on without a checkpoint of step 2: rank 1: ");
    StringList left;
    assert_ok(folder_list("run/checkpoints", &left, &error));
    assert_int_equal(left.count, 0);
}

// One rank downloads, and the other waits for its lock, for three times parallel.timeout.
static void a_slow_download_is_shared_and_is_no_stall(void **state) {
    HubServer *hub = hub_server_start();
    serve_model(FIRST_COMMIT, FIXTURES "/glm");
    hub_server_fail(hub, (Fault){"GET model.safetensors", .seconds = 3});
    const char *output = run_job(0, 2,
                                 "train model.weights=org/model data.mock=true train.seq_len=16 "
                                 "train.steps=1 parallel.timeout=1 out=run");
    assert_contains(output, "note: model.safetensors: ");
    const char *log = hub_server_log(hub);
    assert_contains(log, "GET model.safetensors");
    assert_null(strstr(strstr(log, "GET model.safetensors") + 1, "GET model.safetensors"));
}

#define JOB_TEST(function) cmocka_unit_test_setup_teardown(function, prepare, leave_hub_folder)

int main(void) {
    setenv("ASAN_OPTIONS", "detect_leaks=0", 1); // Open MPI keeps much until the process ends
    const struct CMUnitTest tests[] = {
        JOB_TEST(probe_gives_one_ranks_gradients),

        JOB_TEST(a_run_moves_between_layouts_and_reports_on_its_ranks),
        JOB_TEST(ranks_that_disagree_or_fail_alone_are_refused_together),
        JOB_TEST(a_signal_to_one_rank_saves_and_stops_them_all),
        JOB_TEST(a_local_launch_saves_on_ctrl_c),
        JOB_TEST(a_rank_killed_in_a_step_ends_the_job),
        JOB_TEST(every_rank_ends_itself_when_one_dies_or_stops),
        JOB_TEST(a_rank_that_stalls_or_dies_in_a_save_leaves_the_last_checkpoint),
        JOB_TEST(a_save_that_fails_on_one_rank_leaves_nothing),
        JOB_TEST(a_slow_download_is_shared_and_is_no_stall),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
