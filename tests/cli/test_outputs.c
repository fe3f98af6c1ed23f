// What a command writes with --out replaces an earlier output of its own kind, and nothing else.
#include "support/layouts.h"

#define PROBE "probe " SMALL_MODEL "train.threads=1 --batch batch.st"

static const struct {
    const char *command, *kind;
} WRITERS[] = {
    {"plan tiny", "recipe"},
    {"proxy tiny --parameters 1M", "recipe"},
    {"report tiny", "report"},
    {"launch glm-5.2-50b --target slurm", "job"},
    {PROBE, "probe"},
    {"machine", NULL}, // too slow to run here, but it refuses before it measures
};

static void assert_kept(const char *command, const char *out, const char *file) {
    int64_t size, size_after;
    const char *before = read_file(file, &size);
    assert_contains(run_moxie(2, "%s --out %s", command, out), "content that Moxie did not write");
    const char *after = read_file(file, &size_after);
    CHECK(size == size_after && memcmp(before, after, (size_t)size) == 0, "%s changed %s", command,
          file);
}

static void an_output_replaces_only_its_own_kind(void **state) {
    write_packed_batch("batch.st", 2, 16, 1);
    for (size_t first = 0; WRITERS[first].kind; first++) {
        const char *out = text_of("out%zu", first);
        run_moxie(0, "%s --out %s", WRITERS[first].command, out);
        for (size_t i = 0; i < COUNT_OF(WRITERS); i++) {
            if (WRITERS[i].kind && strcmp(WRITERS[i].kind, WRITERS[first].kind) == 0)
                run_moxie(0, "%s --out %s", WRITERS[i].command, out);
            else
                assert_kept(WRITERS[i].command, out, out);
        }
    }
}

static void no_output_replaces_a_users_file(void **state) {
    write_packed_batch("batch.st", 2, 16, 1);
    write_text("notes.txt", "mine\n");
    write_text("draft.partial", "mine too\n");
    for (size_t i = 0; i < COUNT_OF(WRITERS); i++) {
        assert_kept(WRITERS[i].command, "notes.txt", "notes.txt");
        assert_kept(WRITERS[i].command, "draft", "draft.partial");
    }
    // The second file has the same tensors as a probe's output, but transformers wrote it.
    static const char *const TENSORS[] = {"model.safetensors", "expected.safetensors"};
    for (size_t i = 0; i < COUNT_OF(TENSORS); i++) {
        int64_t size;
        const char *bytes = read_file(text_of(FIXTURES "/glm/%s", TENSORS[i]), &size);
        write_bytes(TENSORS[i], bytes, (size_t)size);
        assert_kept(PROBE, TENSORS[i], TENSORS[i]);
    }
    assert_kept(PROBE, "batch.st", "batch.st");
}

static void saving_this_machines_profile_keeps_one_that_was_written_by_hand(void **state) {
    assert_ok(folder_create("config/moxie/hardware", &error));
    write_text("config/moxie/hardware/local.yaml", "memory_gib: 3\n");
    const Outcome outcome =
        finish(start_command(text_of("env XDG_CONFIG_HOME=%s %s machine --save",
                                     (char *)keep(path_absolute("config")), moxie_program())));
    assert_int_equal(outcome.status, 2);
    assert_contains(outcome.output, "content that Moxie did not write");
    assert_string_equal(read_file("config/moxie/hardware/local.yaml", NULL), "memory_gib: 3\n");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(an_output_replaces_only_its_own_kind),
        TEST(no_output_replaces_a_users_file),
        TEST(saving_this_machines_profile_keeps_one_that_was_written_by_hand),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
