// What libFuzzer has found: each input in tests/fuzz/findings/READER once broke that reader.
#include "fuzz/fuzz.h"
#include "support/check.h"

// A name that begins with "accepted-" is of sound input.
static void no_finding_breaks_its_reader_again(void **state) {
    size_t count = 0;
    for (const Reader *reader = READERS; reader->name; reader++) {
        const char *folder = text_of(ROOT "/tests/fuzz/findings/%s", reader->name);
        StringList names = {0};
        assert_ok(!path_exists(folder) || folder_list(folder, &names, &error));
        for (size_t i = 0; i < names.count; i++, count++) {
            int64_t size;
            const char *bundle = read_file(text_of("%s/%s", folder, names.items[i]), &size);
            Error error;
            const bool accepted = reader_try(reader, (const uint8_t *)bundle, (size_t)size, &error);
            CHECK(accepted == (strncmp(names.items[i], "accepted-", 9) == 0), "%s/%s: %s",
                  reader->name, names.items[i], accepted ? "accepted" : error.message);
        }
        string_list_free(&names);
    }
    assert_true(count > 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {TEST(no_finding_breaks_its_reader_again)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
