// A job on one host opens no port to the network.
#include <signal.h>

#include "base/text.h"
#include "engine/comm/bootstrap/launcher_env.h"
#include "engine/comm/bootstrap/rendezvous.h"
#include "support/process.h"

#define RUN                                                                                  \
    SMALL_MODEL "data.mock=true train.global_batch=2 train.threads=1 parallel.ep=2 out=run " \
                "train.steps=1e6 "

// Starts the command in a network namespace, and once it has trained a step, lists the namespace's
// TCP sockets in the file `sockets`. The process that is returned is the command's own.
static Process start_alone(const char *command) {
    write_text("alone.sh", "ip link set lo up || exit\n"
                           "unset OMPI_MCA_btl OMPI_MCA_pml\n"
                           "exec \"$@\"\n");
    const char *unshare = "env --default-signal=HUP unshare --map-root-user --net sh alone.sh";
    if (finish(start_command(text_of("%s mpirun --version", unshare))).status != 0 ||
        finish(start_moxie("launch " RUN "--dry-run")).status != 0)
        skip();
    const Process job = start_command(text_of("%s %s", unshare, command));
    wait_for_steps("run", 1);
    write_text("list.sh", text_of("cat /proc/%d/net/tcp* >sockets", job.id));
    assert_int_equal(finish(start_command("sh list.sh")).status, 0);
    return job;
}

// The kernel lists an address in hexadecimal words, and gives a listener the state 0A.
static int listeners_beyond_loopback(void) {
    int count = 0;
    char *rest = read_file("sockets", NULL);
    for (const char *line; (line = strsep(&rest, "\n"));) {
        char address[33], state[3];
        if (sscanf(line, "%*s %32[0-9A-F]:%*s %*s %2s", address, state) == 2 &&
            strcmp(state, "0A") == 0)
            count += strcmp(address, "0100007F") != 0 &&
                     strcmp(address, "00000000000000000000000001000000") != 0;
    }
    return count;
}

static void a_local_launch_stays_on_loopback_and_saves_on_a_hang_up(void **state) {
    const Process job = start_alone(text_of("%s launch " RUN, moxie_program()));
    kill(job.id, SIGHUP);
    const Outcome outcome = finish(job);
    assert_int_equal(outcome.status, 128 + SIGTERM);
    assert_contains(outcome.output, "(saved)");
    assert_lacks(outcome.output, "LD_PRELOAD");
    assert_contains(read_file("sockets", NULL), " 0100007F:");
    CHECK(listeners_beyond_loopback() == 0, "%s", read_file("sockets", NULL));
}

static void under_plain_mpirun_the_ranks_add_no_listener(void **state) {
#define MPIRUN "mpirun --allow-run-as-root --oversubscribe -n 2 "
    const Process job = start_alone(text_of(MPIRUN "%s train " RUN, moxie_program()));
    kill(job.id, SIGUSR1);
    finish(job);
    const int with_ranks = listeners_beyond_loopback();
    write_text("list.sh", "cat /proc/self/net/tcp* >sockets");
    const Outcome idle = finish(start_command(
        "unshare --map-root-user --net sh alone.sh mpirun --allow-run-as-root -n 1 sh list.sh"));
    assert_int_equal(idle.status, 0);
    assert_int_equal(with_ranks, listeners_beyond_loopback());
}

static void set_variables(const char *words, bool to_set) {
    const StringList variables = split_words(words);
    for (size_t i = 0; i < variables.count; i++) {
        char *value = variables.items[i];
        const char *name = strsep(&value, "=");
        assert_int_equal(to_set ? setenv(name, value, true) : unsetenv(name), 0);
    }
}

static void the_launcher_tells_whether_there_is_one_host(void **state) {
    const struct {
        const char *variables;
        bool is_one;
    } cases[] = {
        {"OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4", true},
        {"OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2 SLURM_STEP_NUM_NODES=1", false},
        {"SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=1", true},
        {"SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2", false},
        {"WORLD_SIZE=4 MASTER_ADDR=localhost", true},
        {"WORLD_SIZE=4 MASTER_ADDR=head LOCAL_WORLD_SIZE=4", true},
        {"WORLD_SIZE=4 MASTER_ADDR=head LOCAL_WORLD_SIZE=2", false},
    };
    const char *meeting = "RANK=0 MASTER_PORT=1 MOXIE_JOB_SECRET=sixteen-characters";
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const bool meets = starts_with(cases[i].variables, "WORLD_SIZE");
        const char *variables = text_of("%s %s", cases[i].variables, meets ? meeting : "");
        set_variables(variables, true);
        Rendezvous rendezvous;
        if (meets)
            assert_ok(rendezvous_read(&rendezvous, &error));
        const bool is_one = meets ? rendezvous_on_one_host(&rendezvous) : launched_on_one_host();
        set_variables(variables, false);
        CHECK(is_one == cases[i].is_one, "%s", variables);
    }
}

static void nccl_gets_its_defaults_unless_the_user_has_chosen(void **state) {
    set_variables("NCCL_SOCKET_IFNAME NCCL_NET NCCL_LAUNCH_ORDER_IMPLICIT", false);
    set_transport_defaults(false);
    assert_string_equal(getenv("NCCL_LAUNCH_ORDER_IMPLICIT"), "1");
    assert_null(getenv("NCCL_SOCKET_IFNAME"));
    set_variables("NCCL_NET=IB", true);
    set_transport_defaults(true);
    assert_string_equal(getenv("NCCL_SOCKET_IFNAME"), "lo");
    assert_string_equal(getenv("NCCL_NET"), "IB");
}

int main(void) {
    setenv("ASAN_OPTIONS", "detect_leaks=0", 1); // Open MPI keeps much until the process ends
    const struct CMUnitTest tests[] = {
        TEST(a_local_launch_stays_on_loopback_and_saves_on_a_hang_up),
        TEST(under_plain_mpirun_the_ranks_add_no_listener),
        TEST(the_launcher_tells_whether_there_is_one_host),
        TEST(nccl_gets_its_defaults_unless_the_user_has_chosen),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
