// Ranks, as threads, meeting on the loopback address.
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

static const JobId ID = {"the id, which is all that ranks are told"};
static const double AMPLE = 60;

typedef struct {
    Rendezvous rendezvous;
    pthread_t thread;
    JobId id;
    Error error;
    bool ok;
} Guest;

static Address loopback(int port) {
    return (Address){.v4 = {AF_INET, htons((uint16_t)port), {htonl(INADDR_LOOPBACK)}}};
}

static void *attend(void *context) {
    Guest *guest = context;
    guest->ok = rendezvous_meet(&guest->rendezvous, &guest->id, NULL, &guest->error);
    return NULL;
}

static Guest *arrive_as(Rendezvous rendezvous) {
    Guest *guest = keep(allocate(1, sizeof *guest));
    guest->rendezvous = rendezvous;
    if (rendezvous.own.rank == 0)
        guest->id = ID;
    assert_int_equal(pthread_create(&guest->thread, NULL, attend, guest), 0);
    return guest;
}

static Guest *arrive(int rank, int size, int port) {
    return arrive_as((Rendezvous){{SECRET, rank, size}, "127.0.0.1", port, AMPLE});
}

static void assert_joins(Guest *guest) {
    pthread_join(guest->thread, NULL);
    CHECK(guest->ok, "%s", guest->error.message);
    assert_memory_equal(&guest->id, &ID, sizeof ID);
}

static void assert_fails(Guest *guest, ErrorKind kind, const char *cause) {
    pthread_join(guest->thread, NULL);
    assert_false(guest->ok);
    assert_contains(guest->error.message, cause);
    assert_int_equal(guest->error.kind, kind);
    assert_null(strstr(guest->error.message, SECRET));
    assert_true(guest->rendezvous.own.rank == 0 || !guest->id.bytes[0]);
}

// A connection that has had its challenge.
static int connect_to(int port, Challenge *challenge) {
    const Address address = loopback(port);
    for (const double deadline = monotonic_seconds() + AMPLE;; usleep(1000)) {
        assert_true(monotonic_seconds() < deadline);
        const int socket = start_connecting(&address);
        if (socket >= 0 && receive_by(socket, challenge, sizeof *challenge, deadline))
            return socket;
        close(socket);
    }
}

static Session take_seat(int rank, int size, int port) {
    Session session;
    close(connect_to(port, &(Challenge){0}));
    assert_int_equal(session_call(&session, &(AddressList){1, {loopback(port)}},
                                  &(Credentials){SECRET, rank, size}, monotonic_seconds() + AMPLE,
                                  &(SessionMessage){0}),
                     CALL_ADMITTED);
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

static void ranks_meet_in_any_order_on_either_protocol(void **state) {
    static const char *const HOSTS[] = {"127.0.0.1", "localhost", "::1", "[::1]"};
    const int probe = listen_at(&(Address){.v6 = {AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT}});
    if (probe < 0)
        print_message("this machine has no IPv6\n");
    close(probe);
    const int port = unused_port(); // the same each time, as for a job that is started again
    for (size_t h = 0; h < (probe < 0 ? 2 : COUNT_OF(HOSTS)); h++) {
        Guest *guests[12];
        for (int i = 0; i < 12; i++) {
            guests[i] = arrive_as((Rendezvous){{SECRET, (i + 6) % 12, 12}, HOSTS[h], port, AMPLE});
            usleep(i == 5 ? 50000 : 0);
        }
        for (int i = 0; i < 12; i++)
            assert_joins(guests[i]);
    }
}

static void callers_that_do_not_belong_neither_join_nor_hold_up_the_job(void **state) {
    const int port = unused_port();
    Guest *leader = arrive(0, 3, port);
    int idle[100]; // more than the door has room for
    for (size_t i = 0; i < COUNT_OF(idle); i++)
        idle[i] = connect_to(port, &(Challenge){0});
    assert_true(send_at_once(idle[99], "GET / HTTP/1.1\r\n\r\n", 18));
    assert_fails(
        arrive_as((Rendezvous){{"the secret of another job", 1, 3}, "127.0.0.1", port, AMPLE}),
        ERROR_INPUT, "different secrets");
    assert_fails(arrive(1, 4, port), ERROR_INPUT, "rank 1 has WORLD_SIZE=4, but rank 0 has 3");
    assert_fails(arrive(0, 3, port), ERROR_INPUT, "only one process has RANK=0");

    const Session first = take_seat(1, 3, port);
    assert_fails(arrive(1, 3, port), ERROR_INPUT, "RANK=1 is taken");
    close(first.socket); // its pod is started again
    Guest *again = arrive(1, 3, port);
    assert_joins(arrive(2, 3, port));
    assert_joins(again);
    assert_joins(leader);
    for (size_t i = 0; i < COUNT_OF(idle); i++)
        close(idle[i]);
}

// It hangs up on the next caller.
static void turn_away(int listener) {
    assert_true(poll_until(&(struct pollfd){listener, POLLIN}, 1, monotonic_seconds() + AMPLE));
    close(accept(listener, NULL, NULL));
}

static void a_launched_job_outwaits_what_its_last_attempt_holds(void **state) {
    Address held = loopback(0);
    const int holder = listen_at(&held), port = address_port(&held);
    Rendezvous r = {{SECRET, 0, 2}, "127.0.0.1", port, AMPLE, .retry_seconds = 0.05};
    assert_fails(arrive_as(r), ERROR_RUN, "cannot listen on port");
    r.retry_seconds = AMPLE;
    Guest *leader = arrive_as(r);
    r.own.rank = 1;
    Guest *other = arrive_as(r);
    for (int i = 0; i < 3; i++)
        turn_away(holder);
    close(holder);
    assert_joins(other);
    assert_joins(leader);

    RendezvousServer server = rendezvous_server_open(listen_at(&held), (Credentials){SECRET, 0, 3});
    server.seats[1].socket = eventfd(0, 0); // as silent as a vanished host
    server.absent--;
    r.own.size = 3;
    other = arrive_as(r);
    const double deadline = monotonic_seconds() + AMPLE;
    while (server.calls < 2 && monotonic_seconds() < deadline)
        rendezvous_server_serve(&server, monotonic_seconds() + 0.01);
    assert_string_equal(server.last_refusal, "RANK=1 is taken");
    rendezvous_server_close(&server);
    leader = arrive(0, 3, port);
    assert_joins(arrive(2, 3, port));
    assert_joins(other);
    assert_joins(leader);
}

static void *insist(void *context) {
    Guest *guest = context;
    Session session;
    guest->ok = session_insist(&session, &(AddressList){1, {loopback(guest->rendezvous.port)}},
                               &guest->rendezvous.own, monotonic_seconds() + AMPLE);
    return NULL;
}

static void a_lifeline_that_is_hung_up_on_calls_again(void **state) {
    Address address = loopback(0);
    const int listener = listen_at(&address);
    Guest guest = {{{SECRET, 1, 2}, .port = address_port(&address)}};
    assert_int_equal(pthread_create(&guest.thread, NULL, insist, &guest), 0);
    for (int i = 0; i < 3; i++)
        turn_away(listener);
    RendezvousServer server = rendezvous_server_open(listener, (Credentials){SECRET, 0, 2});
    assert_true(rendezvous_server_serve(&server, monotonic_seconds() + AMPLE));
    pthread_join(guest.thread, NULL);
    assert_true(guest.ok);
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

static void the_id_is_sealed_and_a_claim_serves_once(void **state) {
    const int port = unused_port();
    const double deadline = monotonic_seconds() + AMPLE;
    Guest *leader = arrive(0, 2, port);
    Challenge challenge;
    Claim claim = {"a number used once", htonl(1), htonl(2)};
    const int socket = connect_to(port, &challenge), other = connect_to(port, &(Challenge){0});
    Session session = session_begin(socket, SECRET, &challenge, &claim);
    claim.proof = session_proof(&session);

    EncryptedMessage wire[2];
    assert_true(send_at_once(other, &claim, sizeof claim));
    assert_true(receive_by(other, wire, sizeof *wire, deadline));
    assert_memory_equal(wire, &(EncryptedMessage){0}, sizeof *wire);

    assert_true(send_at_once(socket, &claim, sizeof claim));
    assert_true(receive_by(socket, wire, sizeof wire, deadline));
    assert_joins(leader);
    assert_null(memmem(wire, sizeof wire, ID.bytes, 6));

    // The same bytes again, first with one changed.
    int pair[2];
    SessionMessage letter;
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
    session.socket = pair[0];
    EncryptedMessage changed = wire[0];
    changed.letter.body[7] ^= 1;
    assert_true(send_at_once(pair[1], &changed, sizeof changed));
    assert_true(send_at_once(pair[1], wire, sizeof wire));
    assert_true(!session_receive(&session, &letter, deadline) && errno == EBADMSG);
    assert_true(session_receive(&session, &letter, deadline) && letter.kind == MESSAGE_ADMITTED);
    assert_true(session_receive(&session, &letter, deadline) && letter.kind == MESSAGE_ID);
    assert_memory_equal(letter.body, &ID, sizeof ID);
    for (int i = 0; i < 4; i++)
        close((int[]){socket, other, pair[0], pair[1]}[i]);
}

static void the_time_limit_names_what_is_missing(void **state) {
    Address mute = loopback(0);
    const int listener = listen_at(&mute), port = unused_port();
    Guest *leader = arrive_as((Rendezvous){{SECRET, 0, 8}, "127.0.0.1", port, 2.5});
    const Session fourth = take_seat(4, 8, port);
    Guest *patient = arrive(2, 8, port), *wrong = arrive(3, 9, port);
    Guest *alone = arrive_as((Rendezvous){{SECRET, 1, 2}, "127.0.0.1", unused_port(), 0.5});
    Guest *ignored = arrive_as((Rendezvous){{SECRET, 1, 2}, "127.0.0.1", address_port(&mute), 0.5});
    assert_fails(wrong, ERROR_INPUT, "WORLD_SIZE=9");
    assert_fails(alone, ERROR_RUN, "rank 0 cannot be reached at 127.0.0.1");
    assert_fails(ignored, ERROR_RUN, "nothing answers there");
    assert_fails(leader, ERROR_RUN,
                 "within 2.5 s (see MOXIE_JOIN_TIMEOUT): ranks 1, 3, 5-7 have not come; a caller "
                 "was refused: rank 3 has WORLD_SIZE=9");
    assert_fails(patient, ERROR_RUN, "rank 0 has given up waiting: ranks 1, 3, 5-7 have not come");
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
        TEST(ranks_meet_in_any_order_on_either_protocol),
        TEST(callers_that_do_not_belong_neither_join_nor_hold_up_the_job),
        TEST(a_launched_job_outwaits_what_its_last_attempt_holds),
        TEST(a_lifeline_that_is_hung_up_on_calls_again),
        TEST(pauses_double_up_to_a_limit_and_differ),
        TEST(the_id_is_sealed_and_a_claim_serves_once),
        TEST(the_time_limit_names_what_is_missing),
        TEST(a_process_of_a_job_never_trains_alone),
        TEST(ranks_leave_torchrun_its_port),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
