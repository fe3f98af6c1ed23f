#include "support/check.h"

#include <ftw.h>
#include <pthread.h>
#include <unistd.h>

#include "base/random.h"
#include "base/text.h"
#include "support/choices.h"

static StringList kept;
static pthread_mutex_t kept_lock = PTHREAD_MUTEX_INITIALIZER;

void fail_test(const char *file, int line, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vprint_error(format, arguments);
    va_end(arguments);
    print_error("\n");
    if (gettid() == getpid()) // cmocka can leave only the main thread
        _fail(file, line);
    print_error("at %s:%d\n", file, line);
    abort();
}

void *keep(void *memory) {
    pthread_mutex_lock(&kept_lock);
    string_list_take(&kept, memory);
    pthread_mutex_unlock(&kept_lock);
    return memory;
}

// A path that does not exist may look like a model's name. No test asks the real hub about it, or
// sees the user's own cache or token.
static bool shut_out_hub(const char *folder) {
    static const char *const VARIABLES[] = {"HF_HUB_CACHE",
                                            "HUGGINGFACE_HUB_CACHE",
                                            "HF_TOKEN",
                                            "HUGGING_FACE_HUB_TOKEN",
                                            "HF_TOKEN_PATH",
                                            "HF_ENDPOINT",
                                            "HF_HUB_DISABLE_IMPLICIT_TOKEN",
                                            "HF_HUB_DISABLE_PROGRESS_BARS",
                                            "HF_HUB_ETAG_TIMEOUT",
                                            "HF_HUB_DOWNLOAD_TIMEOUT"};
    for (size_t i = 0; i < COUNT_OF(VARIABLES); i++)
        unsetenv(VARIABLES[i]);
    return setenv("HF_HUB_OFFLINE", "1", 1) == 0 && setenv("HF_HOME", folder, 1) == 0;
}

int enter_scratch_folder(void **state) {
    const char *parent = getenv("TMPDIR");
    *state = keep(string_format("%s/moxie-test-XXXXXX", parent ? parent : "/tmp"));
    // No test reads or writes the user's own hardware profiles or caches.
    if (!mkdtemp(*state) || setenv("XDG_CONFIG_HOME", *state, 1) ||
        setenv("XDG_CACHE_HOME", *state, 1) || !shut_out_hub(*state))
        return -1;
    return chdir(*state);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    return remove(path);
}

int leave_scratch_folder(void **state) {
    const int status = chdir("/") || nftw(*state, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    forget_choices();
    string_list_free(&kept);
    return status;
}

const char *text_of(const char *format, ...) {
    char *text;
    va_list arguments;
    va_start(arguments, format);
    const int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    CHECK(length >= 0, "out of memory");
    return keep(text);
}

char *read_file(const char *path, int64_t *size) {
    char *data;
    assert_ok((data = file_read(path, INT64_MAX, size ? size : &(int64_t){0}, &error)));
    return keep(data);
}

StringList split_words(const char *text) {
    StringList words = {.items = keep(allocate(strlen(text) + 2, sizeof(char *)))};
    char *rest = keep(string_copy(text));
    for (char *word; (word = strsep(&rest, " "));) {
        for (char *tab; (tab = strchr(word, '\t'));)
            *tab = ' ';
        if (*word)
            words.items[words.count++] = word;
    }
    return words;
}

void write_bytes(const char *path, const void *bytes, size_t size) {
    FILE *file = fopen(path, "wb");
    CHECK(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0, "cannot write %s",
          path);
}

void write_text(const char *path, const char *text) {
    write_bytes(path, text, strlen(text));
}

size_t count_files(const char *folder) {
    StringList names;
    assert_ok(folder_list(folder, &names, &error));
    const size_t count = names.count;
    string_list_free(&names);
    return count;
}

void flip_byte(const char *path, int64_t offset) {
    int64_t size;
    char *data = read_file(path, &size);
    data[offset < 0 ? size + offset : offset] ^= 1;
    write_bytes(path, data, (size_t)size);
}

// NULL if it is unset or empty.
static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

int64_t test_seed(void) {
    const char *text = variable("MOXIE_TEST_SEED");
    int64_t seed = 7;
    CHECK(!text || text_to_integer(text, &seed), "MOXIE_TEST_SEED is '%s', not a number", text);
    return seed;
}

const char *seed_setting(void) {
    return variable("MOXIE_TEST_SEED") ? text_of("train.seed=%lld", (long long)test_seed()) : "";
}

const char *test_kernels(void) {
    return variable("MOXIE_TEST_KERNELS");
}

const char *kernels_setting(void) {
    return test_kernels() ? text_of("train.backend=%s", test_kernels()) : "";
}

int64_t draw(uint64_t *counter, int64_t least, int64_t most) {
    const uint64_t bits = random_bits((uint64_t)test_seed(), (*counter)++);
    return least + (int64_t)(bits % (uint64_t)(most - least + 1));
}
