// Under any limit on its address space, a command works or says that memory ran out.
#include "support/process.h"
#include "support/tokenizers.h"

enum { MIB = 1024, LARGEST_LIMIT = 512 * MIB }; // in KiB, as ulimit counts

static Outcome run_within(int limit, const char *arguments) {
    tree_remove(".", "cache");
    write_text("limited.sh", text_of("ulimit -c 0; ulimit -v %d; exec timeout 60 '%s' %s\n", limit,
                                     moxie_program(), arguments));
    return finish(start_command("sh limited.sh"));
}

// Raises the limit by `step` until the command works.
static void sweep(int step, const char *arguments) {
    if (run_within(LARGEST_LIMIT / 4, "--version").status != 0)
        skip(); // a sanitizer or an emulator reserves more than that
    int limit = 4 * MIB;
    while (run_within(limit, "--version").status != 0)
        limit += MIB;
    const int least = limit;
    for (Outcome outcome; (outcome = run_within(limit, arguments)).status != 0; limit += step)
        CHECK(outcome.status == 1 && strstr(outcome.output, "memory ran out") &&
                  limit < LARGEST_LIMIT,
              "moxie %s\nexited with %d under %d KiB:\n%s", arguments, outcome.status, limit,
              outcome.output);
    assert_true(limit > least);
}

static void write_long(const char *path, const char *start, const char *end) {
    enum { SIZE = 2200000 }; // a little over a power of two, where buffers double
    char *text = keep(allocate(SIZE + 1, 1));
    for (int i = 0; i < SIZE; i++)
        text[i] = "word "[i % 5];
    write_text(path, text_of("%s%s%s\n", start, text, end));
}

#define DATA "data data.cache=cache --show 0 data.path="

static void a_long_line(void **state) {
    write_long("line.jsonl", "{\"text\": \"", "\"}");
    sweep(2 * MIB, DATA "line.jsonl train.threads=1");
}

// A frame whose one raw block is "text\n", and whose window of 32 MiB the decoder allocates.
static void a_compressed_file(void **state) {
    static const char FRAME[] = "\x28\xB5\x2F\xFD\x00\x78\x29\x00\x00text\n";
    write_bytes("text.zst", FRAME, sizeof FRAME - 1);
    sweep(8 * MIB, DATA "text.zst train.threads=1 train.seq_len=2 data.validation=0");
}

static void a_tokenizers_config(void **state) {
    write_tokenizer("words", "<s>");
    write_long("words/tokenizer_config.json", "{\"chat_template\": \"", "\"}");
    sweep(2 * MIB, "tokenize --tokenizer words");
}

static void threads(void **state) {
    write_tokenizer("words", "<s>");
    write_corpus("book.txt");
    sweep(12 * MIB, DATA "book.txt data.tokenizer=words train.threads=3");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_long_line),
        TEST(a_compressed_file),
        TEST(a_tokenizers_config),
        TEST(threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
