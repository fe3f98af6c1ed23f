// No value of a recipe's `env` reaches a file, unless it is a known tuning variable's.
#include "config/variables.h"
#include "support/process.h"

#define RUN SMALL_MODEL "data.mock=true train.global_batch=2 train.threads=1 "
#define SECRETS                                                                                \
    "env.PGPASSWORD=hunter2 env.HF_TOKEN_WRITE=hunter2 env.https_proxy=me:hunter2@proxy.test " \
    "env.NCCL_COMM_ID=hunter2:1 env={HEADERS:\tBearer\thunter2} env.NCCL_DEBUG=VERSION "

static void assert_no_file_has_the_secret(const char *paths) {
    const Outcome found = finish(start_command(text_of("grep -rl hunter2 %s", paths)));
    CHECK(found.status == 1, "%s", found.output);
}

static void only_known_tuning_variables_are_shareable(void **state) {
    const StringList shareable = split_words(
        "NCCL_DEBUG=INFO NCCL_IB_HCA==mlx5_0,mlx5_1:1 NCCL_SOCKET_IFNAME=^docker,lo NCCL_NEW=-1 "
        "NCCL_BUFFSIZE=8388608 NCCL_IB_PKEY=0x7fff CUDA_VISIBLE_DEVICES=0,1 OMP_STACKSIZE=64M "
        "OMP_DYNAMIC=False OMP_PLACES={0,1} HF_HOME=/home/me@site/hf MOXIE_JOIN_TIMEOUT=900");
    const StringList private = split_words(
        "DB_PASS=1 A=b nccl_debug=INFO CUDA_API_KEY=madeup123456 NVIDIA_API_KEY=1 NCCL_X=text "
        "NCCL_COMM_ID=host:1 OMPI_MCA_orte_precondition_transports=0123456789abcdef-01 "
        "MOXIE_JOB_SECRET=1234567890123456 HF_ENDPOINT=https://mirror.test HF_HUB_TOKEN=abcdef "
        "NCCL_DEBUG_FILE=https://me:a@host.test/b NCCL_TUNER_PLUGIN=https://host.test/?sig=a");
    for (size_t i = 0; i < shareable.count; i++)
        CHECK(variable_is_shareable(shareable.items[i]), "%s", shareable.items[i]);
    for (size_t i = 0; i < private.count; i++)
        CHECK(!variable_is_shareable(private.items[i]), "%s", private.items[i]);
}

static void a_run_and_its_report_have_no_private_value(void **state) {
    const char *output = run_moxie(0, "launch " RUN SECRETS "train.steps=1 out=run");
    assert_contains(output, "env.PGPASSWORD may be a secret, so it is not saved in any file");
    assert_lacks(output, "hunter2");
    run_moxie(0, "node --ranks 1 --log-folder run/logs " RUN SECRETS "train.steps=2 out=run");
    run_moxie(0, "report run");
    assert_no_file_has_the_secret("run");
    assert_contains(read_file("run/recipe.yaml", NULL), "env:\n  NCCL_DEBUG: \"VERSION\"\n");
}

// OMP_DISPLAY_ENV shows which variables the rank has.
static void a_private_value_still_reaches_the_rank(void **state) {
    assert_contains(run_moxie(0, "launch " RUN "train.steps=1 out=run env.OMP_DISPLAY_ENV=true "
                                 "env.OMP_AFFINITY_FORMAT=hunter2"),
                    "'hunter2'");
    assert_no_file_has_the_secret("run");
}

static void plans_proxies_and_resolved_recipes_have_no_private_value(void **state) {
    static const char *const COMMANDS[] = {"recipes tiny", "plan tiny --hardware h100 --json",
                                           "proxy tiny --parameters 1M --hardware h100",
                                           "report tiny --hardware h100"};
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++)
        assert_lacks(run_moxie(0, "%s " SECRETS, COMMANDS[i]), "hunter2");
    assert_no_file_has_the_secret("report.html");
}

static void what_could_only_be_written_down_is_refused(void **state) {
    static const char *const COMMANDS[] = {
        "launch --out made", "launch --target slurm --out made",
        "launch --target gke --hardware h100 --image a --out made", "verify --out made"};
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++) {
        const char *output = run_moxie(2, "%s " RUN SECRETS, COMMANDS[i]);
        assert_contains(strstr(output, "moxie: "), "may be a secret");
        assert_lacks(output, "hunter2");
        assert_false(path_exists("made"));
    }
    write_text("my.yaml", "env: {DB_PASS: hunter2}\n");
    assert_lacks(run_moxie(0, "launch my.yaml " RUN "--dry-run"), "hunter2");
}

// Earlier releases stored every variable.
static void a_stored_private_value_goes_no_further(void **state) {
    run_moxie(0, "train " RUN "train.steps=2 train.stop_after=1 out=run");
    run_moxie(0, "train " RUN "train.steps=2 train.stop_after=1 out=other env.NCCL_DEBUG=WARN");
    write_text("run/recipe.yaml",
               text_of("%senv:\n  DB_PASS: \"hunter2\"\n", read_file("run/recipe.yaml", NULL)));
    run_moxie(0, "report run other");
    assert_no_file_has_the_secret("report.html");
    assert_contains(run_moxie(0, "train run/recipe.yaml train.stop_after=2"), "resuming");
    assert_no_file_has_the_secret("run");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(only_known_tuning_variables_are_shareable),
        TEST(a_run_and_its_report_have_no_private_value),
        TEST(a_private_value_still_reaches_the_rank),
        TEST(plans_proxies_and_resolved_recipes_have_no_private_value),
        TEST(what_could_only_be_written_down_is_refused),
        TEST(a_stored_private_value_goes_no_further),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
