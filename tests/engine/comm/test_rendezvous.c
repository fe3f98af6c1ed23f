// Tests the rendezvous, with threads as ranks, on the loopback address.
#include <errno.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/backoff.h"
#include "base/host.h"
#include "engine/comm/bootstrap/rendezvous.h"
#include "engine/comm/bootstrap/rendezvous_server.h"
#include "support/process.h"

#define SECRET "what only this job knows"

static const NcclUniqueId ID = {"the id, which is all that ranks are told"};
static const double LONG_TIMEOUT = 60;

typedef struct {
    Rendezvous rendezvous;
    pthread_t thread;
    NcclUniqueId id;
    Error error;
    bool ok;
} RankThread;

static Address loopback(int port) {
    return (Address){.v4 = {AF_INET, htons((uint16_t)port), {htonl(INADDR_LOOPBACK)}}};
}

static void *run_rank(void *context) {
    RankThread *rank_thread = context;
    rank_thread->ok =
        rendezvous_share_id(&rank_thread->rendezvous, &rank_thread->id, NULL, &rank_thread->error);
    return NULL;
}

static RankThread *start_rank_as(Rendezvous rendezvous) {
    RankThread *rank_thread = keep(allocate(1, sizeof *rank_thread));
    rank_thread->rendezvous = rendezvous;
    if (rendezvous.own.rank == 0)
        rank_thread->id = ID;
    assert_int_equal(pthread_create(&rank_thread->thread, NULL, run_rank, rank_thread), 0);
    return rank_thread;
}

static RankThread *start_rank(int rank, int size, int port) {
    return start_rank_as((Rendezvous){{SECRET, rank, size}, "127.0.0.1", port, LONG_TIMEOUT});
}

static void assert_joins(RankThread *rank_thread) {
    pthread_join(rank_thread->thread, NULL);
    CHECK(rank_thread->ok, "%s", rank_thread->error.message);
    assert_memory_equal(&rank_thread->id, &ID, sizeof ID);
}

static void assert_fails(RankThread *rank_thread, ErrorKind kind, const char *cause) {
    pthread_join(rank_thread->thread, NULL);
    assert_false(rank_thread->ok);
    assert_contains(rank_thread->error.message, cause);
    assert_int_equal(rank_thread->error.kind, kind);
    assert_null(strstr(rank_thread->error.message, SECRET));
    assert_true(rank_thread->rendezvous.own.rank == 0 || !rank_thread->id.bytes[0]);
}

// Returns a connection that has received its challenge.
static int connect_to(int port, Challenge *challenge) {
    const Address address = loopback(port);
    for (const double deadline = monotonic_seconds() + LONG_TIMEOUT;; usleep(1000)) {
        assert_true(monotonic_seconds() < deadline);
        const int socket = start_connecting(&address);
        if (socket >= 0 && receive_until(socket, challenge, sizeof *challenge, deadline))
            return socket;
        close(socket);
    }
}

static Session join_as(int rank, int size, int port) {
    Session session;
    close(connect_to(port, &(Challenge){0}));
    assert_int_equal(session_connect(&session, &(AddressList){1, {loopback(port)}},
                                     &(Credentials){SECRET, rank, size},
                                     monotonic_seconds() + LONG_TIMEOUT, &(SessionMessage){0}),
                     CONNECT_ADMITTED);
    return session;
}

static const char *hex_of(Mac mac) {
    const char *text = "";
    for (size_t i = 0; i < sizeof mac; i++)
        text = text_of("%s%02x", text, mac.bytes[i]);
    return text;
}

static void hmac_gives_the_values_of_rfc_4231(void **state) {
    assert_string_equal(hex_of(hmac_sha256("Jefe", 4, "what do ya want for nothing?", 28)),
                        "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
    uint8_t key[131];
    memset(key, 0xAA, sizeof key);
    const char *data = "Test Using Larger Than Block-Size Key - Hash Key First";
    assert_string_equal(hex_of(hmac_sha256(key, sizeof key, data, strlen(data))),
                        "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54");
}

static void ranks_join_in_any_order_over_ipv4_or_ipv6(void **state) {
    static const char *const HOSTS[] = {"127.0.0.1", "localhost", "::1", "[::1]"};
    const int probe = listen_at(&(Address){.v6 = {AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT}});
    if (probe < 0)
        print_message("this machine has no IPv6\n");
    close(probe);
    const int port = unused_port(); // the same each time, as for a job that is started again
    for (size_t h = 0; h < (probe < 0 ? 2 : COUNT_OF(HOSTS)); h++) {
        RankThread *threads[12];
        for (int i = 0; i < 12; i++) {
            threads[i] = start_rank_as(
                (Rendezvous){{SECRET, (i + 6) % 12, 12}, HOSTS[h], port, LONG_TIMEOUT});
            usleep(i == 5 ? 50000 : 0);
        }
        for (int i = 0; i < 12; i++)
            assert_joins(threads[i]);
    }
}

static void foreign_clients_neither_join_nor_hold_up_the_job(void **state) {
    const int port = unused_port();
    RankThread *rank_zero = start_rank(0, 3, port);
    int idle[100]; // more than the server keeps pending
    for (size_t i = 0; i < COUNT_OF(idle); i++)
        idle[i] = connect_to(port, &(Challenge){0});
    assert_true(send_nonblocking(idle[99], "GET / HTTP/1.1\r\n\r\n", 18));
    assert_fails(start_rank_as((Rendezvous){
                     {"the secret of another job", 1, 3}, "127.0.0.1", port, LONG_TIMEOUT}),
                 ERROR_INPUT, "different values of MOXIE_JOB_SECRET");
    assert_fails(start_rank(1, 4, port), ERROR_INPUT, "rank 1 has WORLD_SIZE=4, but rank 0 has 3");
    assert_fails(start_rank(0, 3, port), ERROR_INPUT, "only one process has RANK=0");

    const Session first = join_as(1, 3, port);
    assert_fails(start_rank(1, 3, port), ERROR_INPUT, "RANK=1 is taken");
    close(first.socket); // its pod is started again
    RankThread *again = start_rank(1, 3, port);
    assert_joins(start_rank(2, 3, port));
    assert_joins(again);
    assert_joins(rank_zero);
    for (size_t i = 0; i < COUNT_OF(idle); i++)
        close(idle[i]);
}

// Accepts the next connection, and closes it.
static void drop_next_client(int listener) {
    assert_true(
        poll_until(&(struct pollfd){listener, POLLIN}, 1, monotonic_seconds() + LONG_TIMEOUT));
    close(accept(listener, NULL, NULL));
}

static void a_restarted_job_waits_for_its_port_and_ranks_to_be_released(void **state) {
    Address held = loopback(0);
    const int holder = listen_at(&held), port = address_port(&held);
    Rendezvous r = {{SECRET, 0, 2}, "127.0.0.1", port, LONG_TIMEOUT, .retry_seconds = 0.05};
    assert_fails(start_rank_as(r), ERROR_RUN, "cannot listen on port");
    r.retry_seconds = LONG_TIMEOUT;
    RankThread *rank_zero = start_rank_as(r);
    r.own.rank = 1;
    RankThread *other = start_rank_as(r);
    for (int i = 0; i < 3; i++)
        drop_next_client(holder);
    close(holder);
    assert_joins(other);
    assert_joins(rank_zero);

    RendezvousServer server = rendezvous_server_open(listen_at(&held), (Credentials){SECRET, 0, 3});
    server.peers[1].socket = eventfd(0, 0); // never readable, like a vanished host
    server.absent--;
    r.own.size = 3;
    other = start_rank_as(r);
    const double deadline = monotonic_seconds() + LONG_TIMEOUT;
    while (server.accepted < 2 && monotonic_seconds() < deadline)
        rendezvous_server_serve(&server, monotonic_seconds() + 0.01);
    assert_string_equal(server.last_refusal, "RANK=1 is taken");
    rendezvous_server_close(&server);
    rank_zero = start_rank(0, 3, port);
    assert_joins(start_rank(2, 3, port));
    assert_joins(other);
    assert_joins(rank_zero);
}

static void *connect_with_retries(void *context) {
    RankThread *rank_thread = context;
    Session session;
    rank_thread->ok = session_connect_with_retries(
        &session, &(AddressList){1, {loopback(rank_thread->rendezvous.port)}},
        &rank_thread->rendezvous.own, monotonic_seconds() + LONG_TIMEOUT);
    return NULL;
}

static void a_dropped_heartbeat_connection_is_retried(void **state) {
    Address address = loopback(0);
    const int listener = listen_at(&address);
    RankThread rank_thread = {{{SECRET, 1, 2}, .port = address_port(&address)}};
    assert_int_equal(pthread_create(&rank_thread.thread, NULL, connect_with_retries, &rank_thread),
                     0);
    for (int i = 0; i < 3; i++)
        drop_next_client(listener);
    RendezvousServer server = rendezvous_server_open(listener, (Credentials){SECRET, 0, 2});
    assert_true(rendezvous_server_serve(&server, monotonic_seconds() + LONG_TIMEOUT));
    pthread_join(rank_thread.thread, NULL);
    assert_true(rank_thread.ok);
    rendezvous_server_close(&server);
}

static void pauses_double_up_to_a_limit_and_differ(void **state) {
    Backoff one = {1, 8}, other = one;
    int alike = 0;
    for (int i = 0; i < 10; i++) {
        const double pause = backoff_next(&one);
        assert_near(pause / fmin(1 << i, 8), 0.75, 0.25);
        alike += pause == backoff_next(&other);
    }
    assert_true(alike < 5);
}

static void the_id_is_encrypted_and_a_response_cannot_be_replayed(void **state) {
    const int port = unused_port();
    const double deadline = monotonic_seconds() + LONG_TIMEOUT;
    RankThread *rank_zero = start_rank(0, 2, port);
    Challenge challenge;
    ChallengeResponse response = {"a number used once", htonl(1), htonl(2)};
    const int socket = connect_to(port, &challenge), other = connect_to(port, &(Challenge){0});
    Session session = session_begin(socket, SECRET, &challenge, &response);
    response.proof = session_proof(&session);

    EncryptedMessage wire[2];
    assert_true(send_nonblocking(other, &response, sizeof response));
    assert_true(receive_until(other, wire, sizeof *wire, deadline));
    assert_memory_equal(wire, &(EncryptedMessage){0}, sizeof *wire);

    assert_true(send_nonblocking(socket, &response, sizeof response));
    assert_true(receive_until(socket, wire, sizeof wire, deadline));
    assert_joins(rank_zero);
    assert_null(memmem(wire, sizeof wire, ID.bytes, 6));

    // The same bytes again, first with one changed.
    int pair[2];
    SessionMessage message;
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
    session.socket = pair[0];
    EncryptedMessage changed = wire[0];
    changed.ciphertext.body[7] ^= 1;
    assert_true(send_nonblocking(pair[1], &changed, sizeof changed));
    assert_true(send_nonblocking(pair[1], wire, sizeof wire));
    assert_true(!session_receive(&session, &message, deadline) && errno == EBADMSG);
    assert_true(session_receive(&session, &message, deadline) && message.kind == MESSAGE_ADMITTED);
    assert_true(session_receive(&session, &message, deadline) && message.kind == MESSAGE_ID);
    assert_memory_equal(message.body, &ID, sizeof ID);
    for (int i = 0; i < 4; i++)
        close((int[]){socket, other, pair[0], pair[1]}[i]);
}

static void the_time_limit_names_what_is_missing(void **state) {
    Address mute = loopback(0);
    const int listener = listen_at(&mute), port = unused_port();
    RankThread *rank_zero = start_rank_as((Rendezvous){{SECRET, 0, 8}, "127.0.0.1", port, 2.5});
    const Session fourth = join_as(4, 8, port);
    RankThread *patient = start_rank(2, 8, port), *wrong = start_rank(3, 9, port);
    RankThread *alone =
        start_rank_as((Rendezvous){{SECRET, 1, 2}, "127.0.0.1", unused_port(), 0.5});
    RankThread *ignored =
        start_rank_as((Rendezvous){{SECRET, 1, 2}, "127.0.0.1", address_port(&mute), 0.5});
    assert_fails(wrong, ERROR_INPUT, "WORLD_SIZE=9");
    assert_fails(alone, ERROR_RUN, "rank 0 cannot be reached at 127.0.0.1");
    assert_fails(ignored, ERROR_RUN, "nothing answers there");
    assert_fails(rank_zero, ERROR_RUN,
                 "within 2.5 s (see MOXIE_JOIN_TIMEOUT): ranks 1, 3, 5-7 have not joined; a client "
                 "was refused: rank 3 has WORLD_SIZE=9");
    assert_fails(patient, ERROR_RUN,
                 "rank 0 has given up waiting: ranks 1, 3, 5-7 have not joined");
    close(fourth.socket);
    close(listener);
}

#define JOB \
    "RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=1 MOXIE_JOB_SECRET=0123456789abcdef "

static void a_process_of_a_job_never_trains_alone(void **state) {
    static const char *const CASES[][2] = {
        {JOB, "built without CUDA"},
        {"WORLD_SIZE=2", "RANK is not set"},
        {"RANK=1 MASTER_ADDR=127.0.0.1", "WORLD_SIZE is not set"},
        {JOB "WORLD_SIZE=two", "WORLD_SIZE is 'two'"},
        {JOB "RANK=2", "from 0 to 1"},
        {JOB "MASTER_ADDR=", "MASTER_ADDR is not set"},
        {JOB "MASTER_PORT=65536", "MASTER_PORT is '65536'"},
        {JOB "MOXIE_JOB_SECRET=", "MOXIE_JOB_SECRET is not set"},
        {JOB "MOXIE_JOB_SECRET=0123456789", "at least 16 characters"},
        {JOB "MOXIE_JOIN_TIMEOUT=0", "MOXIE_JOIN_TIMEOUT is '0'"},
        {JOB "LOCAL_RANK=-1", "LOCAL_RANK is '-1'"},
        {JOB "MOXIE_JOB_SECRET= SLURM_STEP_NUM_TASKS=2 TORCHELASTIC_RUN_ID=none",
         "MOXIE_JOB_SECRET is not set"},
    };
    assert_int_equal(symlink(MOXIE, "moxie"), 0);
    const char *train = "./moxie train " SMALL_MODEL "data.mock=true train.steps=1 out=run";
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const Outcome outcome = finish(start_command(text_of("env %s %s", CASES[i][0], train)));
        assert_contains(outcome.output, CASES[i][1]);
        assert_null(strstr(outcome.output, "0123456789"));
        assert_int_equal(outcome.status, 2);
    }
    assert_false(path_exists("run"));
    assert_int_equal(finish(start_command(text_of("env RANK=0 WORLD_SIZE=1 %s", train))).status, 0);
}

static void ranks_leave_torchrun_its_port(void **state) {
    static const char *const VARIABLES[][2] = {{"RANK", "1"},
                                               {"WORLD_SIZE", "2"},
                                               {"MASTER_ADDR", "127.0.0.1"},
                                               {"MASTER_PORT", "29500"},
                                               {"MOXIE_JOB_SECRET", SECRET},
                                               {"TORCHELASTIC_USE_AGENT_STORE", "False"}};
    for (size_t i = 0; i < COUNT_OF(VARIABLES); i++)
        setenv(VARIABLES[i][0], VARIABLES[i][1], true);
    Rendezvous plain, beside;
    assert_ok(rendezvous_read(&plain, &error));
    setenv("TORCHELASTIC_USE_AGENT_STORE", "True", true);
    assert_ok(rendezvous_read(&beside, &error));
    for (size_t i = 0; i < COUNT_OF(VARIABLES); i++)
        unsetenv(VARIABLES[i][0]);
    assert_int_equal(plain.port, 29500);
    assert_int_equal(beside.port, 29501);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(hmac_gives_the_values_of_rfc_4231),
        TEST(ranks_join_in_any_order_over_ipv4_or_ipv6),
        TEST(foreign_clients_neither_join_nor_hold_up_the_job),
        TEST(a_restarted_job_waits_for_its_port_and_ranks_to_be_released),
        TEST(a_dropped_heartbeat_connection_is_retried),
        TEST(pauses_double_up_to_a_limit_and_differ),
        TEST(the_id_is_encrypted_and_a_response_cannot_be_replayed),
        TEST(the_time_limit_names_what_is_missing),
        TEST(a_process_of_a_job_never_trains_alone),
        TEST(ranks_leave_torchrun_its_port),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
