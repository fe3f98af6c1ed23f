// Stored runs resume under data.version=1, so it must give what the first release gave.
#include <unistd.h>

#include "support/datasets.h"
#include "support/process.h"

#define VERSION_1 "data.version=1 data.too_long=drop "
#define TOKENIZED "data.tokenizer=" FIXTURES "/data_v1 train.seq_len=64 "

static void write_lines(const char *path, bool are_chats, int first, int count) {
    FILE *file = fopen(path, "w");
    for (int i = first; i < first + count; i++)
        fprintf(file,
                are_chats ? "{\"prompt\": \"%d\", \"completion\": \"%0*d\"}\n"
                          : "{\"text\": \"%d and %0*d\"}\n",
                i % 50, i * 7 % 50, 0);
    fclose(file);
}

// Each number is the first release's order_of(): a hash of the fingerprint, the first training
// samples and the validation samples.
static void it_finds_reads_and_splits_as_the_first_release(void **state) {
    static const struct {
        const char *settings;
        uint64_t order;
    } CASES[] = {
        {"data.path=text/train.txt", 0xfb975a9056b9b82f},
        {"data.path=text/train.txt data.validation=0", 0x36cb3d98f57f8222},
        {"data.path=text", 0xebb1ced7dc7d2007},
        {"data.path=text/*.txt,text/train.txt data.isolate_documents=true data.validation=0.5",
         0xa1827014a16f69e7},
        {TOKENIZED "data.path=text data.isolate_documents=true", 0x94ef0342c33e6fe4},
        {TOKENIZED "data.path=chats", 0xcc034838dd92c03c},
        {TOKENIZED "data.path=chats,chats/test.jsonl data.validation=0.3 eval.sequences=5",
         0xcd33d5505fe5fb84},
        {TOKENIZED "data.path=chats,text,chats data.weights=3,2,1 train.seed=7",
         0xde6b0ec8cec369dd},
    };
    assert_ok(folder_create("text", &error) && folder_create("chats", &error));
    write_corpus("text/train.txt");
    write_lines("text/validation.jsonl", false, 0, 70);
    write_lines("text/test.txt", false, 3, 9);
    write_text("text/README.md", "\xEF\xBB\xBF# A dataset\n");
    write_text("text/wide.txt", "\xFF\xFE\x3B\x04");
    write_text("text/rows.csv", "a,b\n1,2\n");
    write_text("text/rows.json", "[{\"text\": \"a\"}]");
    assert_int_equal(symlink("rows.csv", "text/same"), 0);
    write_lines("chats/train.jsonl", true, 0, 200);
    write_lines("chats/test.jsonl", true, 200, 20);
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_int_equal(order_of(text_of(VERSION_1 "%s", CASES[i].settings)), CASES[i].order);
    assert_data_refused(VERSION_1 "data.path=chats data.validation_path=text", "data.version=2");
}

int main(void) {
    const struct CMUnitTest tests[] = {TEST(it_finds_reads_and_splits_as_the_first_release)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
