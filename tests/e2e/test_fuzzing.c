// The fuzzer's readers, on its seeds and on inputs that once broke them.
#include "fuzz/fuzz.h"
#include "support/process.h"

// A file whose name begins with "refused-" must be rejected. Returns the number of files.
static size_t replay(const char *root, const Reader *reader) {
    const char *folder = text_of("%s/%s", root, reader->name);
    StringList names = {0};
    assert_ok(!path_exists(folder) || folder_list(folder, &names, &error));
    const size_t count = names.count;
    for (size_t i = 0; i < count; i++) {
        int64_t size;
        const char *bundle = read_file(text_of("%s/%s", folder, names.items[i]), &size);
        Error error;
        const bool accepted = reader_try(reader, (const uint8_t *)bundle, (size_t)size, &error);
        CHECK(accepted == (strncmp(names.items[i], "refused-", 8) != 0), "%s/%s: %s", reader->name,
              names.items[i], accepted ? "accepted" : error.message);
    }
    string_list_free(&names);
    return count;
}

// A seed that is refused would keep the fuzzer from reaching the code after that check.
static void every_seed_is_read_to_the_end(void **state) {
    const Outcome made =
        finish(start_command(text_of(ROOT "/tests/fuzz/seeds.sh seeds %s", MOXIE)));
    CHECK(made.status == 0, "%s", made.output);
    for (const Reader *reader = READERS; reader->name; reader++)
        assert_true(replay("seeds", reader) > 0);
}

static void no_finding_breaks_its_reader_again(void **state) {
    size_t count = 0;
    for (const Reader *reader = READERS; reader->name; reader++)
        count += replay(ROOT "/tests/fuzz/findings", reader);
    assert_true(count > 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {TEST(every_seed_is_read_to_the_end),
                                       TEST(no_finding_breaks_its_reader_again)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
