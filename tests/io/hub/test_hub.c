// Downloads and the cache, against a mock hub that fails in every way that a real one can.
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/host.h"
#include "base/sha.h"
#include "io/hub/hub_fixture.h"
#include "io/hub/model_folder.h"

typedef struct {
    ErrorKind failure;
    const char *path;
    const char *messages; // the notes, and then the error
} Fetched;

static void remember(void *context, const char *message) {
    Fetched *fetched = context;
    fetched->messages = text_of("%s%s\n", fetched->messages, message);
}

static Fetched fetch_as(bool required, const char *name, const char *file) {
    Fetched fetched = {.messages = ""};
    const Notes notes = {remember, &fetched};
    ModelFolder folder;
    Error error;
    char *path = NULL;
    if (!model_folder_open(&folder, name, &notes, &error) ||
        !(required ? model_folder_require : model_folder_find)(&folder, file, &path, &error)) {
        fetched.failure = error.kind;
        remember(&fetched, error.message);
    }
    model_folder_close(&folder);
    fetched.path = keep(path);
    return fetched;
}

static void assert_same_bytes(const char *path, const char *other) {
    int64_t size, other_size;
    const char *bytes = read_file(path, &size), *other_bytes = read_file(other, &other_size);
    assert_int_equal(size, other_size);
    assert_memory_equal(bytes, other_bytes, (size_t)size);
}

// The next two functions return the notes and the error message.
static const char *get(const char *file) {
    const Fetched fetched = fetch_as(true, "org/model", file);
    CHECK(!fetched.failure, "%s", fetched.messages);
    assert_same_bytes(fetched.path, text_of(SERVED "%s", file));
    return fetched.messages;
}

static const char *fail_to_get(const char *file, ErrorKind kind, const char *cause) {
    const Fetched fetched = fetch_as(true, "org/model", file);
    assert_contains(fetched.messages, cause);
    assert_int_equal(fetched.failure, kind);
    return fetched.messages;
}

static int count_of(const char *text, const char *part) {
    int count = 0;
    for (; (text = strstr(text, part)); text++)
        count++;
    return count;
}

static const char *digest_of(Sha hash, const char *bytes, int64_t size) {
    for (int64_t at = 0, step = 1; at < size; at += step, step += 7)
        sha_add(&hash, bytes + at, (size_t)min_i64(step, size - at));
    return text_of("%s", sha_digest(hash).text);
}

static const char *weights_etag(void) {
    int64_t size;
    const char *bytes = read_file(SERVED WEIGHTS, &size);
    return digest_of(sha256_begin(), bytes, size);
}

static void hashes_equal_those_of_coreutils(void **state) {
    static const int64_t SIZES[] = {0, 3, 55, 56, 64, 119, 70001};
    const char *bytes = read_file(FIXTURES "/glm/" WEIGHTS, NULL);
    for (size_t i = 0; i < COUNT_OF(SIZES); i++) {
        write_bytes("file", bytes, (size_t)SIZES[i]);
        assert_contains(finish(start_command("sha256sum file")).output,
                        text_of("%s  file", digest_of(sha256_begin(), bytes, SIZES[i])));
        assert_contains(finish(start_command("sha1sum file")).output,
                        text_of("%s  file", digest_of(sha1_begin(), bytes, SIZES[i])));
    }
    assert_string_equal(digest_of(sha1_begin_git_blob(6), "hello\n", 6),
                        "ce013625030ba8dba906f756967f9e9ca394464a"); // by git hash-object
}

static void a_name_is_told_from_a_path(void **state) {
    static const char *const NAMES[] = {"zai-org/GLM-5.1", "a/b@v1.0", "a/b@refs/pr/7",
                                        ("a/b@" FIRST_COMMIT)};
    static const char *const PATHS[] = {"gpt2", "a/b/c",    "./b",    "../b",          "/a/b",
                                        "a/b/", "a/b c",    "a--b/c", "a/config.json", "a/b.YAML",
                                        "a/b@", "a/b@../x", "a/b@/x", "here/model"};
    assert_ok(folder_create("here/model", &error));
    for (size_t i = 0; i < COUNT_OF(NAMES); i++)
        CHECK(hub_is_name(NAMES[i]), "%s", NAMES[i]);
    for (size_t i = 0; i < COUNT_OF(PATHS); i++)
        CHECK(!hub_is_name(PATHS[i]), "%s", PATHS[i]);
}

static void a_file_is_fetched_once_into_the_standard_cache(void **state) {
    HubServer *hub = start_hub();
    assert_string_equal(get(WEIGHTS), "");
    assert_string_equal(hub_server_log(hub),
                        "HEAD config.json\nHEAD " WEIGHTS "\nGET " WEIGHTS "\n");
    assert_string_equal(read_file(CACHED "refs/main", NULL), FIRST_COMMIT);
    char target[128] = "";
    assert_true(readlink(SNAPSHOT WEIGHTS, target, sizeof target - 1) > 0);
    assert_string_equal(target, text_of("../../blobs/%s", weights_etag()));

    const Fetched absent = fetch_as(false, "org/model", "no such.txt");
    assert_true(!absent.failure && !absent.path);
    assert_true(path_exists(CACHED ".no_exist/" FIRST_COMMIT "/no such.txt"));
    assert_string_equal(hub_server_log(hub), "HEAD config.json\nHEAD no%20such.txt\n");
    assert_non_null(fetch_as(true, "org/model@" FIRST_COMMIT, WEIGHTS).path);
    assert_contains(fetch_as(true, "org/model@" FIRST_COMMIT, "no such.txt").messages,
                    "has no no such.txt");
    assert_string_equal(hub_server_log(hub), "");

    serve_model(SECOND_COMMIT, FIXTURES "/glm");
    hub_server_move_main(hub, SECOND_COMMIT);
    assert_contains(fetch_as(true, "org/model", WEIGHTS).path, SECOND_COMMIT);
    assert_null(strstr(hub_server_log(hub), "GET")); // the commits share the blob
    unlink(text_of(CACHED "blobs/%s", weights_etag()));
    get(WEIGHTS);
    serve_file(SECOND_COMMIT, "empty", "", 0);
    assert_non_null(fetch_as(true, "org/model", "empty").path);
}

static void the_variables_choose_the_cache(void **state) {
    start_hub();
    unsetenv("HF_HOME");
    setenv("XDG_CACHE_HOME", "xdg", 1);
    assert_contains(fetch_as(true, "org/model", WEIGHTS).path, "/xdg/huggingface/" SNAPSHOT);
    setenv("HF_HOME", "my home", 1);
    assert_contains(fetch_as(true, "org/model", WEIGHTS).path, "/my home/" SNAPSHOT);
    setenv("HF_HUB_CACHE", "own", 1);
    assert_contains(fetch_as(true, "org/model", WEIGHTS).path, "/own/models--org--model/");
    write_text("file", "x");
    setenv("HF_HUB_CACHE", "file", 1);
    assert_contains(fetch_as(true, "org/model", WEIGHTS).messages, "HF_HOME");
    setenv("HF_ENDPOINT", "no address", 1);
    fail_to_get(WEIGHTS, ERROR_INPUT, "HF_ENDPOINT must be");
    setenv("HF_HUB_ETAG_TIMEOUT", "soon", 1);
    fail_to_get(WEIGHTS, ERROR_INPUT, "HF_HUB_ETAG_TIMEOUT must be a number");
}

static void a_cut_download_goes_on_from_where_it_was(void **state) {
    HubServer *hub = start_hub();
    hub_server_fail(hub, (Fault){"GET", .cut_after = 7000}); // more cuts than there are retries
    assert_contains(get(WEIGHTS), "trying again");
    assert_contains(hub_server_log(hub), "from 70000\nGET " WEIGHTS " from 77000\n");

    empty_cache();
    hub_server_fail(hub, (Fault){"GET", .cut_after = 5000, .ignores_range = true});
    fail_to_get(WEIGHTS, ERROR_RUN, "cannot get " WEIGHTS " of org/model@" FIRST_COMMIT);
    assert_int_equal(count_of(hub_server_log(hub), "GET"), 6);
    assert_false(path_exists(SNAPSHOT WEIGHTS));
    hub_server_fail(hub, (Fault){"GET", .ignores_range = true});
    assert_string_equal(get(WEIGHTS), "");
    assert_contains(hub_server_log(hub), "GET " WEIGHTS " from 5000\n");

    empty_cache();
    setenv("HF_HUB_DOWNLOAD_TIMEOUT", "0.3", 1);
    hub_server_fail(hub, (Fault){"GET", 1, .cut_after = 9000, .stalls = true});
    assert_contains(get(WEIGHTS), "the connection stalled");
}

static void transient_faults_are_retried_but_not_forever(void **state) {
    static const Fault FAULTS[] = {{"HEAD config", 5, 503},
                                   {"HEAD model", 5, 429},
                                   {"GET", 5, 500},
                                   {"HEAD config", 5, .hangs_up = true},
                                   {"GET", 5, .hangs_up = true}};
    HubServer *hub = start_hub();
    for (size_t i = 0; i < COUNT_OF(FAULTS); i++) {
        Fault fault = FAULTS[i];
        empty_cache();
        hub_server_fail(hub, fault);
        assert_int_equal(count_of(get(WEIGHTS), "trying again"), 5);
        empty_cache();
        hub_server_log(hub);
        fault.times = 0;
        hub_server_fail(hub, fault);
        fail_to_get(WEIGHTS, ERROR_RUN,
                    fault.status ? text_of("failed (HTTP %d)", fault.status) : "failed (");
        assert_int_equal(count_of(hub_server_log(hub), fault.on), 6);
    }
}

static double next_wait(const char **messages) {
    static const char BEFORE[] = "trying again in ";
    assert_contains(*messages, BEFORE);
    *messages = strstr(*messages, BEFORE) + strlen(BEFORE);
    return strtod(*messages, NULL);
}

static void waits_grow_and_are_as_long_as_the_hub_asks(void **state) {
    HubServer *hub = start_hub();
    hub_server_fail(hub, (Fault){"GET", 5, 502});
    const char *messages = get(WEIGHTS);
    for (int i = 0; i < 5; i++)
        assert_near(next_wait(&messages) / ldexp(0.0005, i), 1.25, 0.26);
    hub_server_fail(hub, (Fault){"GET", 1, 429, "RateLimit: \"resolvers\";r=0;t=1\r\n"});
    messages = get("config.json");
    assert_near(next_wait(&messages), 1, 0.01);
    empty_cache();
    hub_server_fail(hub, (Fault){"GET", 1, 429, "Retry-After: 7200\r\n"});
    fail_to_get(WEIGHTS, ERROR_RUN, "asks for a wait of 2h00m");
}

static void wrong_bytes_are_not_kept(void **state) {
    static const char *const CASES[][2] = {{WEIGHTS, "SHA-256"}, {"config.json", "SHA-1"}};
    HubServer *hub = start_hub();
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        empty_cache();
        hub_server_fail(hub, (Fault){"GET", 2, .corrupts = true});
        fail_to_get(CASES[i][0], ERROR_RUN,
                    text_of("in two downloads, its %s did not match", CASES[i][1]));
        assert_string_equal(
            finish(start_command("find " CACHED "blobs " SNAPSHOT " -mindepth 1")).output, "");
        hub_server_fail(hub, (Fault){"GET", 1, .corrupts = true});
        assert_contains(get(CASES[i][0]), text_of("has the wrong %s", CASES[i][1]));
    }
    hub_server_fail(hub, (Fault){"GET", .corrupts = true});
    fail_to_get(WEIGHTS, ERROR_RUN, "SHA-256");
    hub_server_fail(hub, (Fault){0});
    write_text(text_of(CACHED "blobs/%s.incomplete", weights_etag()), "left by a crash");
    assert_contains(get(WEIGHTS), "downloading it again");

    empty_cache();
    hub_server_fail(hub, (Fault){"HEAD model", 0, 200,
                                 "X-Repo-Commit: " FIRST_COMMIT
                                 "\r\nX-Linked-Etag: x\r\nX-Linked-Size: 100\r\n"});
    fail_to_get(WEIGHTS, ERROR_RUN, "in two downloads, its size did not match");
}

static void a_mirror_may_have_etags_of_its_own(void **state) {
    HubServer *hub = start_hub();
    serve_file(FIRST_COMMIT, "file", "abc", 3);
    const char *const cases[][2] = {{digest_of(sha1_begin(), "abc", 3), NULL},
                                    {"5f3a-1c", NULL},
                                    {SECOND_COMMIT, "does not match its ETag"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        empty_cache();
        hub_server_fail(hub, (Fault){"HEAD file", .headers = text_of("x-repo-commit: " FIRST_COMMIT
                                                                     "\r\netag: W/\"%s\"\r\n",
                                                                     cases[i][0])});
        const char *messages = get("file");
        CHECK(cases[i][1] ? strstr(messages, cases[i][1]) != NULL : !*messages, "%s", messages);
    }
}

static void the_token_goes_to_the_hub_alone(void **state) {
    HubServer *hub = start_hub(), *store = hub_server_add_store(hub);
    setenv("HF_TOKEN", TOKEN, 1);
    hub_server_fail(store, (Fault){"GET", 1, .cut_after = 1000});
    const char *output = run_moxie(0, TRAIN "model.weights=org/model out=run"),
               *log = hub_server_log(hub);
    assert_int_equal(count_of(log, " with " TOKEN "\n"), count_of(log, "\n"));
    assert_contains(log, "GET " WEIGHTS " from 1000 with");
    assert_string_equal(hub_server_log(store), "GET " WEIGHTS "\nGET " WEIGHTS " from 1000\n");
    assert_null(strstr(output, "Signature"));
    assert_int_equal(finish(start_command("grep -rl " TOKEN " .")).status,
                     1); // grep's search includes the command's saved output

    // The token is sent after a redirect within the hub, but not after another server redirects
    // back to the hub.
    hub_server_fail(hub, (Fault){"HEAD old", 1, 307, "Location: new\r\n"});
    serve_file(FIRST_COMMIT, "new", "x", 1);
    serve_file(FIRST_COMMIT, "old", "x", 1);
    get("old");
    assert_contains(hub_server_log(hub), "HEAD new with " TOKEN);
    empty_cache();
    hub_server_fail(store, (Fault){"GET", 1, 302,
                                   text_of("Location: %s/org/model/resolve/main/" WEIGHTS "\r\n",
                                           hub_server_address(hub))});
    get(WEIGHTS);
    assert_contains(hub_server_log(hub), "GET " WEIGHTS " with " TOKEN "\nGET " WEIGHTS "\n");

    empty_cache();
    hub_server_fail(hub, (Fault){"HEAD", 0, 401, "X-Error-Message: bad token " TOKEN "\r\n"});
    assert_null(strstr(fail_to_get(WEIGHTS, ERROR_INPUT, "does not accept the token"), TOKEN));
    setenv("HF_TOKEN", TOKEN "\r\nOther: header", 1);
    assert_null(
        strstr(fail_to_get(WEIGHTS, ERROR_INPUT, "HF_TOKEN must hold just the token"), TOKEN));
}

static void the_token_may_be_in_its_file(void **state) {
    HubServer *hub = start_hub();
    write_text("token", "\xEF\xBB\xBF" TOKEN "\r\n");
    get(WEIGHTS);
    assert_contains(hub_server_log(hub), "GET " WEIGHTS " with " TOKEN "\n");
    setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True", 1);
    get(WEIGHTS);
    assert_string_equal(hub_server_log(hub), "HEAD config.json\n");
}

static void refusals_are_explained_and_not_retried(void **state) {
    HubServer *hub = start_hub(), *store = hub_server_add_store(hub);
    assert_contains(run_moxie(2, "plan runs/typo"),
                    "there is no file or folder runs/typo, and the hub");
    assert_contains(run_moxie(2, "plan model.weights=org/model@v9"), "has no such revision");
    hub_server_fail(hub, (Fault){"HEAD", 1, 403, "X-Error-Code: GatedRepo\r\n"});
    assert_contains(run_moxie(2, "plan org/model"), "gated model: accept its terms");
    assert_int_equal(count_of(hub_server_log(hub), "\n"), 3);
    hub_server_fail(store, (Fault){"GET", 1, 403});
    fail_to_get(WEIGHTS, ERROR_INPUT, "redirected to a server that refused (HTTP 403)");
}

static void nothing_from_a_server_leads_out_of_the_cache(void **state) {
    const struct {
        Fault fault;
        const char *cause;
    } cases[] = {
        {{"HEAD", .headers = "X-Repo-Commit: ../../../escaped\r\nETag: a\r\n"}, "no valid commit"},
        {{"HEAD", .headers = "X-Repo-Commit: " FIRST_COMMIT "\r\nETag: ../../../escaped\r\n"},
         "no valid ETag"},
        {{"HEAD model", .headers = "X-Repo-Commit: " SECOND_COMMIT "\r\nETag: a\r\n"},
         "another commit"},
        {{"GET", 0, 302, text_of("Location: file://%s/" SERVED WEIGHTS "\r\n", (char *)*state)},
         "not HTTP or HTTPS"},
        {{"GET", 0, 302, "Location: " WEIGHTS "\r\n"}, "too many times"},
    };
    HubServer *hub = start_hub();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        hub_server_fail(hub, cases[i].fault);
        fail_to_get(WEIGHTS, ERROR_RUN, cases[i].cause);
    }
    fail_to_get("../../../../escaped", ERROR_INPUT,
                "is not a file in org/model"); // as an index may name it
    fail_to_get("..", ERROR_INPUT, "is not a file in org/model");
    assert_false(path_exists("escaped"));
}

static void the_cache_serves_when_the_hub_does_not(void **state) {
    HubServer *hub = start_hub();
    setenv("HF_HUB_OFFLINE", "yes", 1);
    fail_to_get(WEIGHTS, ERROR_INPUT, "the cache has no such model, and HF_HUB_OFFLINE");
    unsetenv("HF_HUB_OFFLINE");
    get("config.json");
    for (int status = 401; status <= 503; status += 102) {
        hub_server_log(hub);
        hub_server_fail(hub, (Fault){"HEAD", 1, status});
        assert_contains(get("config.json"), "using org/model@" FIRST_COMMIT " from the cache");
        assert_string_equal(hub_server_log(hub), "HEAD config.json\n");
    }
    setenv("HF_HUB_OFFLINE", "1", 1);
    assert_string_equal(get("config.json"), "");
    fail_to_get(WEIGHTS, ERROR_INPUT, "it is not in the cache, and HF_HUB_OFFLINE");
    assert_contains(run_moxie(2, TRAIN "model.weights=org/model out=run"), "HF_HUB_OFFLINE");
    assert_string_equal(hub_server_log(hub), "");

    unsetenv("HF_HUB_OFFLINE");
    const int port = hub_make_unreachable();
    assert_contains(get("config.json"), "cannot be reached");
    assert_null(strstr(fail_to_get(WEIGHTS, ERROR_RUN, "it is not in the cache, and the hub"),
                       "trying again"));
    close(port);
    assert_false(path_exists(CACHED ".no_exist"));
}

static void a_launched_job_waits_for_its_network_and_may_be_restarted(void **state) {
    start_hub();
    const int port = hub_make_unreachable();
    assert_null(strstr(fail_to_get(WEIGHTS, ERROR_INPUT, "cannot be reached"), "trying again"));
    setenv("MOXIE_RETRY_SECONDS", "1", 1);
    const Fetched fetched = fetch_as(true, "org/model", WEIGHTS);
    unsetenv("MOXIE_RETRY_SECONDS");
    close(port);
    assert_int_equal(fetched.failure, ERROR_RUN);
    assert_contains(fetched.messages, "trying again");
}

static void wait_for_output(Process process, const char *part) {
    for (const double start = monotonic_seconds(); !strstr(read_file(process.log, NULL), part);
         usleep(5000))
        CHECK(monotonic_seconds() - start < 120, "no '%s' in: %s", part,
              read_file(process.log, NULL));
}

static void processes_share_a_download_and_take_over_from_one_that_dies(void **state) {
    HubServer *hub = start_hub();
    const char *partial = text_of(CACHED "blobs/%s.incomplete", weights_etag());
    hub_server_fail(hub, (Fault){"GET model", 1, .cut_after = 30000, .stalls = true});
    const Process first = start_moxie(TRAIN "model.weights=org/model out=first");
    struct stat status;
    for (const double start = monotonic_seconds();
         stat(partial, &status) != 0 || status.st_size < 30000; usleep(1000))
        CHECK(monotonic_seconds() - start < 120, "%s", read_file(first.log, NULL));
    Process others[3];
    for (size_t i = 0; i < COUNT_OF(others); i++)
        others[i] = start_moxie(text_of(TRAIN "model.weights=org/model out=run-%zu", i));
    for (size_t i = 0; i < COUNT_OF(others); i++)
        wait_for_output(others[i], "waiting for another process");
    assert_int_equal(count_of(hub_server_log(hub), "GET model"), 1);

    setenv("HF_HUB_DOWNLOAD_TIMEOUT", "0.0005", 1);
    fail_to_get(WEIGHTS, ERROR_RUN,
                text_of("holds %s/hub/.locks/models--org--model/%s.lock",
                        (char *)keep(path_absolute(".")), weights_etag()));
    kill(first.id, SIGKILL);
    finish(first);
    for (size_t i = 0; i < COUNT_OF(others); i++)
        assert_int_equal(finish(others[i]).status, 0);
    const char *log = hub_server_log(hub);
    assert_contains(log, "GET " WEIGHTS " from 30000\n");
    assert_int_equal(count_of(log, "GET"), 1);
    assert_same_bytes(SNAPSHOT WEIGHTS, SERVED WEIGHTS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        HUB_TEST(hashes_equal_those_of_coreutils),
        HUB_TEST(a_name_is_told_from_a_path),
        HUB_TEST(a_file_is_fetched_once_into_the_standard_cache),
        HUB_TEST(the_variables_choose_the_cache),
        HUB_TEST(a_cut_download_goes_on_from_where_it_was),
        HUB_TEST(transient_faults_are_retried_but_not_forever),
        HUB_TEST(waits_grow_and_are_as_long_as_the_hub_asks),
        HUB_TEST(wrong_bytes_are_not_kept),
        HUB_TEST(a_mirror_may_have_etags_of_its_own),
        HUB_TEST(the_token_goes_to_the_hub_alone),
        HUB_TEST(the_token_may_be_in_its_file),
        HUB_TEST(refusals_are_explained_and_not_retried),
        HUB_TEST(nothing_from_a_server_leads_out_of_the_cache),
        HUB_TEST(the_cache_serves_when_the_hub_does_not),
        HUB_TEST(a_launched_job_waits_for_its_network_and_may_be_restarted),
        HUB_TEST(processes_share_a_download_and_take_over_from_one_that_dies),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
