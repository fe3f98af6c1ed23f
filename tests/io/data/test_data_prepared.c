// Tests Megatron's indexed datasets, and Moxie's sidecar.
#include <fcntl.h>
#include <unistd.h>

#include "io/data/indexed_builder.h"
#include "support/datasets.h"
#include "support/process.h"
#include "support/tokenizers.h"

#define STORED FIXTURES "/data_v1"

// "ab", "c" and "def", in two documents. Byte for byte as Megatron's builder writes them.
static void write_external(const char *prefix, int type, int64_t last_id) {
    const int64_t ids[] = {'a', 'b', 'c', 'd', 'e', last_id}, size = token_type_size(type);
    FILE *file = fopen(text_of("%s.bin", prefix), "w");
    for (size_t i = 0; i < COUNT_OF(ids); i++)
        fwrite(&ids[i], (size_t)size, 1, file);
    fclose(file);
    file = fopen(text_of("%s.idx", prefix), "w");
    fwrite("MMIDIDX\0\0\1\0\0\0\0\0\0\0", 17, 1, file);
    fputc(type, file);
    fwrite((int64_t[]){3, 3}, 8, 2, file);
    fwrite((int32_t[]){2, 1, 3}, 4, 3, file);
    fwrite((int64_t[]){0, 2 * size, 3 * size, 0, 2, 3}, 8, 6, file);
    fclose(file);
}

static void megatrons_datasets_open_by_any_of_their_names(void **state) {
    static const int TYPES[] = {1, 2, 3, 4, 5, 8};
    assert_ok(folder_create("folder", &error));
    for (size_t i = 0; i < COUNT_OF(TYPES); i++) {
        write_external("folder/set", TYPES[i], 'f');
        assert_string_equal(documents_of("data.path=folder/set"), "abc|def|");
    }
    assert_string_equal(documents_of("data.path=folder/set.bin,folder/set.idx,folder"), "abc|def|");
    write_external("folder/set.copy", 4, 'g');
    assert_string_equal(documents_of("data.path=folder/set*"), "abc|def|abc|deg|");
    assert_contains(notes_of("data.path=folder"), "does not say which tokenizer made it");
    write_text("folder/recipe.yaml", "data: {path: set}");
    assert_contains(run_moxie(0, "data folder/recipe.yaml"), "learned  \"abc\"");

    // As in the hub's cache.
    assert_int_equal(rename("folder/set.bin", "blob"), 0);
    assert_int_equal(symlink("../blob", "folder/set.bin"), 0);
    assert_string_equal(documents_of("data.path=folder/set.bin"), "abc|def|");
    write_text("folder/recipe.yaml", "data: {path: set.bin}");
    assert_contains(run_moxie(0, "data folder/recipe.yaml"), "learned  \"abc\"");
}

static void an_external_dataset_is_checked_in_full(void **state) {
    static const struct {
        int64_t offset;
        const char *message;
    } FLIPS[] = {{0, "not a Megatron index"},
                 {9, "of Megatron's format, not 1"},
                 {17, "set."},
                 {18, "its size does not fit"},
                 {34, "set."},
                 {54, "damaged at sequence 1"},
                 {70, "damaged at document 0"},
                 {-1, "damaged at document 2"}};
    for (size_t i = 0; i < COUNT_OF(FLIPS); i++) {
        write_external("set", 4, 'f');
        flip_byte("set.idx", FLIPS[i].offset);
        assert_data_refused("data.path=set train.seq_len=1", FLIPS[i].message);
    }
    write_external("set", 7, 'f');
    assert_data_refused("data.path=set", "floating-point");
    write_external("set", 4, -5);
    assert_data_refused("data.path=set", "it has the token id -5");
    write_external("set", 8, 300);
    assert_data_refused("data.path=set", "has the token id 300, but model.vocab_size is 300");
    write_tokenizer("bpe", CHATML_SPECIALS);
    assert_data_refused("data.path=set data.tokenizer=bpe model.vocab_size=999",
                        "was made with another tokenizer");
    write_external("narrow", 1, 'f');
    assert_data_refused("data.path=narrow data.tokenizer=bpe", "narrow holds ids up to 255, but");
    assert_int_equal(truncate("set.bin", 10), 0);
    assert_data_refused("data.path=set", "shorter than its index says");
    unlink("set.bin");
    assert_data_refused("data.path=set.idx", "set.bin: No such file");
}

static void put_id(const char *path, int64_t position, int32_t id) {
    const int fd = open(path, O_WRONLY);
    assert_int_equal(pwrite(fd, &id, sizeof id, position * (int64_t)sizeof id), sizeof id);
    close(fd);
}

// The file is sparse. Reading it through would find the bad id before the first step.
static void a_huge_dataset_opens_unread_and_its_ids_are_checked_as_they_come(void **state) {
    enum { DOCUMENTS = 2, LENGTH = 1 << 30 };
    const int64_t size = (int64_t)DOCUMENTS * LENGTH;
    FILE *file = fopen("huge.idx", "w");
    fwrite(&(IndexHeader){INDEX_MAGIC, 1, TOKEN_I32, DOCUMENTS, DOCUMENTS + 1}, sizeof(IndexHeader),
           1, file);
    for (int i = 0; i < DOCUMENTS; i++)
        fwrite(&(int32_t){LENGTH}, 4, 1, file);
    for (int64_t i = 0; i <= 2 * DOCUMENTS; i++)
        fwrite(&(int64_t){i < DOCUMENTS ? 4 * i * LENGTH : i - DOCUMENTS}, 8, 1, file);
    fclose(file);
    write_text("huge.bin", "");
    assert_int_equal(truncate("huge.bin", 4 * size - 4), 0);
    assert_data_refused("data.path=huge", "shorter than its index says");
    const int64_t held_out = size / 4 * 3 + size / 4096;
    put_id("huge.bin", size - 1, 0);
    put_id("huge.bin", held_out + 2, 7777);
    const char *output =
        run_moxie(2, "train " SMALL_MODEL "data.tokenizer=" STORED
                     " model.vocab_size=9999 data.version=1 data.path=huge "
                     "data.validation=0.249755859375 eval.sequences=1 "
                     "eval.every=2 train.steps=9 train.threads=1 checkpoint.every=2 out=run");
    assert_contains(output, "step 1/9");
    assert_contains(
        output, text_of("huge has the token id 7777 at position %lld", (long long)held_out + 2));
    assert_false(path_exists("run/checkpoints"));
}

// The file is sparse, so its documents are alike if their lengths are. Those of the second half are
// copies of those of the first, in a shifted order.
static void a_huge_dataset_gives_no_loss_to_copies_of_what_it_holds_out(void **state) {
    enum { HALF = 10000, SHIFT = 3, LENGTH = 1 << 16, SEQ_LEN = 64 };
    int32_t lengths[2 * HALF];
    int64_t offsets[2 * HALF + 1] = {0};
    for (int i = 0; i < 2 * HALF; i++) {
        lengths[i] = LENGTH + (i < HALF ? i : (i - SHIFT) % HALF);
        offsets[i + 1] = offsets[i] + (int64_t)sizeof(uint16_t) * lengths[i];
    }
    FILE *file = fopen("huge.idx", "w");
    const int64_t count = COUNT_OF(lengths);
    fwrite(&(IndexHeader){INDEX_MAGIC, 1, TOKEN_U16, count, count + 1}, sizeof(IndexHeader), 1,
           file);
    fwrite(lengths, sizeof lengths, 1, file);
    fwrite(offsets, sizeof *offsets, count, file);
    for (int64_t i = 0; i <= count; i++)
        fwrite(&i, sizeof i, 1, file);
    fclose(file);
    write_text("huge.bin", "");
    assert_int_equal(truncate("huge.bin", offsets[count]), 0);

    Data data = data_open(dataset_open, "data.path=huge train.seq_len=64");
    BlendComponent *component = data.dataset.components;
    assert_in_range(component->held_out_tokens, 15 << 20, 17 << 20);
    const int64_t piece = component->validation.items[5].numbers.first,
                  document = corpus_document_at(&component->corpus, piece),
                  copy = piece + (offsets[document + HALF + SHIFT] - offsets[document]) / 2;
    // Narrows training to one window: just before the duplicate of a held-out piece, or at its
    // start.
    for (int is_copy = 0; is_copy < 2; is_copy++) {
        ranges_free(&component->training);
        ranges_add(&component->training, (Range){is_copy ? copy : copy - SEQ_LEN, SEQ_LEN});
        ranges_sort(&component->training);
        component->epoch = 1;
        const Batch *batch = data_fetch(&data, dataset_training, 0);
        for (int t = 0; t < SEQ_LEN; t++)
            assert_int_equal(batch->targets[t], is_copy ? NO_TARGET : 0);
    }
    data_close(&data);
}

// A sequence's length has 32 bits, so a longer document is several.
static void we_write_what_megatrons_builder_writes(void **state) {
    static const int32_t IDS[] = {'a', 'b', 'c', 'd', 'e', 'f'};
    Data data = data_open(dataset_open, "data.mock=true");
    DataContext data_context = data_context_for(&data.recipe, data.dataset.tokenizer, NULL);
    for (int wide = 0; wide < 2; wide++) {
        IndexedBuilder builder;
        assert_ok(builder_open(&builder, "ours", 0600, 65499 + wide, false, &error));
        for (int first = 0; first < 6; first += 3) {
            builder.longest_sequence = first ? 3 : 2;
            assert_ok(builder_add(&builder, IDS + first, NULL, 3, &error) &&
                      builder_end_document(&builder, &error));
        }
        assert_ok(builder_finish(&builder, &data_context, &(Sidecar){"bytes"}, &error));
        builder_close(&builder);
        write_external("theirs", wide ? 4 : 8, 'f');
        for (int index = 0; index < 2; index++) {
            int64_t size, expected_size;
            const char *ours = read_file(index ? "ours.idx" : "ours.bin", &size),
                       *theirs = read_file(index ? "theirs.idx" : "theirs.bin", &expected_size);
            assert_int_equal(size, expected_size);
            assert_memory_equal(ours, theirs, (size_t)size);
        }
    }
    data_close(&data);
}

static void prepare_chats(void) {
    run_moxie(0, "data data.path=" STORED "/chats.jsonl data.tokenizer=" STORED " --out ours");
}

#define OURS "data.path=ours train.seq_len=64 data.tokenizer=" STORED

static void our_dataset_needs_its_tokenizer_and_chat_format(void **state) {
    prepare_chats();
    write_tokenizer("other", GLM_SPECIALS);
    assert_data_refused(OURS " data.tokenizer=other", "was made with another tokenizer");
    assert_data_refused(OURS " data.tokenizer=bytes", "was made with another tokenizer");
    assert_data_refused(OURS " data.chat=glm", "set data.chat=chatml");
    assert_data_refused(OURS " model.vocab_size=281", "has the token id 282");
}

static void damage_to_any_of_our_files_is_refused(void **state) {
    for (DatasetFile file = 0; file < FILE_KINDS; file++) {
        const char *path = text_of("ours%s", DATASET_EXTENSIONS[file]);
        prepare_chats();
        flip_byte(path, -2);
        assert_data_refused(OURS, path);
        unlink(path);
        assert_data_refused(OURS, DATASET_EXTENSIONS[file]);
    }
    write_text("ours.moxie.json", "{\"version\": 3}");
    assert_data_refused(OURS, "has version 3, which needs a newer Moxie");
    write_text("ours.moxie.json", "{\"version\": 1}");
    assert_data_refused(OURS, "ours.moxie.json is damaged");
}

// The expected hashes cover the sample order, on which resuming a stored run depends.
static void the_stored_datasets_of_version_1_open(void **state) {
    const char *settings = "data.version=1 data.too_long=drop data.tokenizer=" STORED
                           " train.seq_len=64 data.validation=0.2";
    assert_string_equal(documents_of(text_of("%s data.path=" STORED "/text", settings)),
                        documents_of(text_of("%s data.path=" STORED "/text.jsonl", settings)));
    const uint64_t chats = order_of(text_of("%s data.path=" STORED "/chats", settings));
    assert_int_equal(chats, order_of(text_of("%s data.path=" STORED "/chats.jsonl", settings)));
    assert_int_equal(
        order_of(text_of("%s data.version=2 data.path=" STORED "/chats", settings)),
        order_of(text_of("%s data.version=2 data.path=" STORED "/chats.jsonl", settings)));
    assert_int_equal(chats, 0xafe3367b358a73bb);
    assert_int_equal(
        order_of(
            text_of("%s data.path=" STORED "/text," STORED "/chats data.weights=2,1", settings)),
        0xbd1b36414d8cbacc);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(megatrons_datasets_open_by_any_of_their_names),
        TEST(an_external_dataset_is_checked_in_full),
        TEST(a_huge_dataset_opens_unread_and_its_ids_are_checked_as_they_come),
        TEST(a_huge_dataset_gives_no_loss_to_copies_of_what_it_holds_out),
        TEST(we_write_what_megatrons_builder_writes),
        TEST(our_dataset_needs_its_tokenizer_and_chat_format),
        TEST(damage_to_any_of_our_files_is_refused),
        TEST(the_stored_datasets_of_version_1_open),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
