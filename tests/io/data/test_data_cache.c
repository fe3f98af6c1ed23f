// Tests the file modes of the cache and of prepared datasets, and eviction from the cache.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/datasets.h"
#include "support/process.h"

static mode_t mode_of(const char *path) {
    struct stat status;
    assert_int_equal(stat(path, &status), 0);
    return status.st_mode & 0777;
}

static StringList paths_in(const char *folder) {
    StringList names;
    assert_ok(folder_list(folder, &names, &error));
    keep(names.items);
    for (size_t i = 0; i < names.count; i++)
        names.items[i] = (char *)text_of("%s/%s", folder, (char *)keep(names.items[i]));
    return names;
}

static void assert_modes(const char *folder, mode_t of_folder, mode_t of_files) {
    const StringList paths = paths_in(folder);
    assert_true(paths.count >= 3);
    assert_int_equal(mode_of(folder), of_folder);
    for (size_t i = 0; i < paths.count; i++)
        assert_int_equal(mode_of(paths.items[i]), of_files);
}

// Writes a document whose cache entry takes about 200 kB.
static void write_document(const char *path, mode_t mode) {
    write_text(path, text_of("{\"text\": \"%100000s\"}", path));
    assert_int_equal(chmod(path, mode), 0);
}

static void the_cache_is_private_even_if_it_was_left_open(void **state) {
    static const char *const CACHES[][2] = {{"", "moxie/data"},
                                            {"data.cache=new/cache", "new/cache"}};
    umask(022);
    write_document("a", 0644);
    write_document("b", 0644);
    for (size_t c = 0; c < COUNT_OF(CACHES); c++) {
        const char *folder = CACHES[c][1];
        notes_of(text_of("data.path=a %s", CACHES[c][0]));
        assert_modes(folder, 0700, 0600);
        const StringList paths = paths_in(folder);
        for (size_t i = 0; i <= paths.count; i++)
            assert_int_equal(i ? chmod(paths.items[i - 1], 0644) : chmod(folder, 0755), 0);
        assert_int_equal(chmod("moxie", 0755), 0);
        notes_of(text_of("data.path=b %s", CACHES[c][0]));
        assert_int_equal(mode_of("moxie"), c ? 0755 : 0700);
        assert_modes(folder, 0700, 0600);
    }
}

static void a_folder_with_other_uses_keeps_its_mode(void **state) {
    umask(022);
    write_document("a", 0644);
    assert_ok(folder_create("mixed", &error));
    write_document("mixed/notes", 0644);
    notes_of("data.path=a data.cache=mixed");
    assert_int_equal(mode_of("mixed/notes"), 0644);
    unlink("mixed/notes");
    assert_modes("mixed", 0755, 0600);

    write_document("secret", 0600);
    for (int is_secret = 0; is_secret < 2; is_secret++) {
        const char *folder = text_of("shared%d", is_secret);
        assert_int_equal(mkdir(folder, 0700), 0);
        assert_int_equal(chmod(folder, 02770), 0);
        notes_of(text_of("data.path=%s data.cache=%s", is_secret ? "secret" : "a", folder));
        assert_modes(folder, 0770, is_secret ? 0600 : 0640);
    }
}

static void a_dataset_is_no_more_readable_than_its_inputs(void **state) {
    static const struct {
        const char *paths;
        mode_t mode;
    } CASES[] = {{"open", 0644}, {"open,group", 0640}, {"secret,open", 0600}, {"closed/a", 0600}};
    umask(022);
    assert_int_equal(mkdir("closed", 0700), 0);
    write_document("open", 0644);
    write_document("group", 0640);
    write_document("secret", 0600);
    write_document("closed/a", 0644);
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        run_moxie(0, "data data.path=%s train.threads=1 --show 0 --out sets/set", CASES[i].paths);
        assert_modes("sets", 0755, CASES[i].mode);
    }
}

#define TWO_ENTRIES "data.cache=cache data.cache_gib=0.00045 "

// Also ages all cache files by a minute, because file timestamps are coarse.
static bool tokenizes(const char *settings) {
    const bool does = strstr(notes_of(settings), "tokenizing");
    const StringList paths = paths_in("cache");
    for (size_t i = 0; i < paths.count; i++) {
        struct stat s;
        assert_int_equal(stat(paths.items[i], &s), 0);
        s.st_mtim.tv_sec -= 60;
        assert_int_equal(
            utimensat(AT_FDCWD, paths.items[i], (struct timespec[]){s.st_atim, s.st_mtim}, 0), 0);
    }
    return does;
}

static void the_least_recently_used_entry_goes_first(void **state) {
    static const struct {
        const char *path;
        bool tokenizes;
    } USES[] = {{"a", true},  {"b", true}, {"a", false}, {"c", true},
                {"a", false}, {"b", true}, {"a", false}, {"c", true}};
    for (size_t i = 0; i < COUNT_OF(USES); i++) {
        write_document(USES[i].path, 0644);
        assert_int_equal(tokenizes(text_of(TWO_ENTRIES "data.path=%s", USES[i].path)),
                         USES[i].tokenizes);
        assert_int_equal(count_files("cache"), i ? 6 : 3);
    }
}

static void entries_in_use_and_other_files_are_never_removed(void **state) {
    static const char *const THEIRS[] = {"cache/0123456789abcdef.bin",
                                         "cache/0123456789abcdef.moxie.json",
                                         "cache/0123456789abcdef.hash", "cache/book.txt"};
    write_document("a", 0644);
    write_document("b", 0644);
    write_document("c", 0644);
    run_moxie(0, "data data.path=c --show 0 --out cache/set");
    for (size_t i = 0; i < COUNT_OF(THEIRS); i++)
        write_text(THEIRS[i], "precious");
    const size_t others = count_files("cache");
    write_text("cache/fedcba9876543210.bin.partial", "of a process that was killed");
    Data data =
        data_open(dataset_open, "data.cache=cache data.cache_gib=0 data.path=a,b data.weights=1,1");
    assert_int_equal(count_files("cache"), others + 6);
    run_moxie(0, "data data.cache=cache data.cache_gib=0 data.path=c --show 0");
    assert_int_equal(count_files("cache"), others + 9);
    data_close(&data);
    assert_contains(notes_of("data.cache=cache data.cache_gib=0 data.path=c"),
                    "removed the least recently used");
    assert_int_equal(count_files("cache"), others + 3);
    for (size_t i = 0; i < COUNT_OF(THEIRS); i++)
        assert_string_equal(read_file(THEIRS[i], NULL), "precious");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(the_cache_is_private_even_if_it_was_left_open),
        TEST(a_folder_with_other_uses_keeps_its_mode),
        TEST(a_dataset_is_no_more_readable_than_its_inputs),
        TEST(the_least_recently_used_entry_goes_first),
        TEST(entries_in_use_and_other_files_are_never_removed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
