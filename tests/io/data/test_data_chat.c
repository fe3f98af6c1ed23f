// Tests the packing of conversations, and their loss mask.
#include "base/json.h"
#include "support/conversations.h"
#include "support/datasets.h"
#include "support/process.h"
#include "support/rig.h"
#include "support/tokenizers.h"

#define CHATS "data.path=chats.jsonl data.tokenizer=bpe "

// In ChatML a conversation has this many tokens besides its prompt and completion, and `PROMPT_AT`
// before them.
enum { COUNT = 120, FRAME = 20, PROMPT_AT = 5, SEQ_LEN = 96, IM_START = FIRST_SPECIAL + 1, IM_END };

// Conversation i has its number, in three digits, for a prompt, and lengths[i] tokens in all.
static void write_chats(int lengths[COUNT], int longest, uint64_t counter) {
    write_tokenizer("bpe", CHATML_SPECIALS);
    FILE *file = fopen("chats.jsonl", "w");
    for (int i = 0; i < COUNT; i++) {
        lengths[i] = (int)draw(&counter, FRAME + 4, longest);
        fprintf(file, "{\"prompt\": \"%03d\", \"completion\": \"%0*d\"}\n", i,
                lengths[i] - FRAME - 3, 0);
    }
    fclose(file);
}

static int number_of(const int32_t *ids) {
    const int32_t *digits = ids + PROMPT_AT;
    const int number = (digits[0] - '0') * 100 + (digits[1] - '0') * 10 + digits[2] - '0';
    assert_in_range(number, 0, COUNT - 1);
    return number;
}

// Checks each conversation of a sequence, and counts it in `seen`. Returns the first one's number.
static int check_packed(const Batch *batch, const int *lengths, int *seen) {
    int at = 0, first = -1;
    while (at < batch->seq_len && batch->positions[at] != PADDING) {
        const int32_t *ids = batch->ids + at;
        const int number = number_of(ids);
        const int length = lengths[number], stop = length - 2, reply = stop - (length - FRAME - 3);
        assert_true(at + length <= batch->seq_len);
        assert_int_equal(ids[0], IM_START);
        for (int t = 0; t < length; t++) {
            assert_int_equal(batch->positions[at + t], t);
            assert_int_equal(batch->targets[at + t], t + 1 == stop                ? IM_END
                                                     : t + 1 >= reply && t < stop ? '0'
                                                                                  : NO_TARGET);
        }
        seen[number]++;
        first = at ? first : number;
        at += length;
    }
    for (; at < batch->seq_len; at++)
        assert_true(batch->positions[at] == PADDING && batch->targets[at] == NO_TARGET);
    return first;
}

static int compare_descending(const void *a, const void *b) {
    return *(const int *)b - *(const int *)a;
}

// Returns how many samples first-fit decreasing needs for the conversations in `seen`.
static int first_fit_decreasing(const int *lengths, const int *seen) {
    int sorted[COUNT], used[COUNT] = {0}, sequences = 0, count = 0;
    for (int i = 0; i < COUNT; i++) {
        if (seen[i])
            sorted[count++] = lengths[i];
    }
    qsort(sorted, (size_t)count, sizeof *sorted, compare_descending);
    for (int i = 0; i < count; i++) {
        int sequence = 0;
        while (used[sequence] + sorted[i] > SEQ_LEN)
            sequence++;
        sequences += !used[sequence];
        used[sequence] += sorted[i];
    }
    return sequences;
}

static void an_epoch_has_each_conversation_once_with_only_its_reply_learned(void **state) {
    for (int longest = FRAME + 6; longest <= SEQ_LEN; longest += 10) {
        int lengths[COUNT], seen[COUNT] = {0}, firsts[3][COUNT] = {0};
        write_chats(lengths, longest, (uint64_t)longest * 1000);
        Data data = data_open(dataset_open, CHATS "train.seq_len=96 data.validation=0.1");
        const int64_t epoch = data.dataset.components->epoch,
                      held_out = dataset_counts(&data.dataset).held_out_conversations;
        assert_in_range(held_out, 2, 22); // 12 expected, within three standard deviations
        for (int pass = 0; pass < 3; pass++) {
            for (int64_t i = 0; i < epoch; i++)
                firsts[pass][i] = check_packed(
                    data_fetch(&data, dataset_training, pass * epoch + i), lengths, seen);
            int trained = 0;
            for (int i = 0; i < COUNT; i++)
                trained += seen[i] == pass + 1;
            assert_int_equal(trained, COUNT - held_out);
        }
        assert_int_equal(epoch, first_fit_decreasing(lengths, seen));
        assert_memory_not_equal(firsts[0], firsts[1], sizeof firsts[0]);
        for (int64_t i = 0; i < data.dataset.validation_sequences; i++)
            check_packed(data_fetch(&data, dataset_validation, i), lengths, seen);
        for (int i = 0; i < COUNT; i++)
            assert_true(seen[i] == 3 || seen[i] == 1);
        data_close(&data);
    }
}

static void long_conversations_are_dropped_only_on_request(void **state) {
    int lengths[COUNT], seen[COUNT] = {0}, too_long = 0, longest = 0;
    write_chats(lengths, 2 * SEQ_LEN, 0);
    Data data =
        data_open(dataset_open, CHATS "train.seq_len=96 data.validation=0 data.too_long=drop");
    for (int64_t i = 0; i < data.dataset.components->epoch; i++)
        check_packed(data_fetch(&data, dataset_training, i), lengths, seen);
    for (int i = 0; i < COUNT; i++) {
        assert_int_equal(seen[i], lengths[i] <= SEQ_LEN);
        too_long += !seen[i];
        longest = lengths[i] > longest ? lengths[i] : longest;
    }
    assert_contains(data.notes,
                    text_of("left out %d of 120 conversations for being longer", too_long));
    assert_contains(data.notes, text_of("with train.seq_len=%d all fit", longest));
    data_close(&data);
    assert_data_refused(CHATS "train.seq_len=96",
                        text_of("%d of 120 conversations are longer", too_long));
    assert_data_refused(CHATS "train.seq_len=96", "set data.too_long=drop or truncate");
    assert_data_refused(CHATS "train.seq_len=20", "no conversation fits train.seq_len (20)");
}

static void a_truncated_conversation_keeps_the_start_of_its_reply(void **state) {
    enum { FIRST_TARGET = FRAME };
    int lengths[COUNT], seen[COUNT] = {0}, too_long = 0;
    write_chats(lengths, 2 * SEQ_LEN, 0);
    Data data = data_open(dataset_open, CHATS "train.seq_len=96 data.too_long=truncate");
    const int64_t epoch = dataset_epoch(&data.dataset);
    for (int64_t i = 0; i < epoch + data.dataset.validation_sequences; i++) {
        const Batch *batch = i < epoch ? data_fetch(&data, dataset_training, i)
                                       : data_fetch(&data, dataset_validation, i - epoch);
        const int number = number_of(batch->ids);
        if (lengths[number] <= SEQ_LEN) {
            check_packed(batch, lengths, seen);
            continue;
        }
        for (int t = 0; t < SEQ_LEN; t++) {
            assert_int_equal(batch->positions[t], t);
            if (t < lengths[number] - 3)
                assert_int_equal(batch->targets[t], t < FIRST_TARGET ? NO_TARGET : '0');
        }
        seen[number]++;
        too_long++;
    }
    for (int i = 0; i < COUNT; i++)
        assert_int_equal(seen[i], 1);
    assert_contains(data.notes, text_of("truncated %d of 120", too_long));
    data_close(&data);
    assert_data_refused(CHATS "train.seq_len=20 data.too_long=truncate", "no conversation fits");
}

// Appends distinct conversations of `length` tokens each, under the byte tokenizer.
static void append_chats(const char *path, int count, int length) {
    static int number;
    const int frame =
        (int)strlen("<|im_start|>user\n000000<|im_end|>\n<|im_start|>assistant\n<|im_end|>\n");
    FILE *file = fopen(path, "a");
    for (int i = 0; i < count; i++)
        fprintf(file, "{\"prompt\": \"%06d\", \"completion\": \"%0*d\"}\n", number++,
                length - frame, 0);
    fclose(file);
}

static int64_t default_length(const char *settings) {
    Recipe recipe;
    Dataset dataset;
    assert_ok(
        load_settings(&recipe, NULL, text_of("model.vocab_size=300 %s", settings), NULL, &error) &&
        dataset_open(&dataset, &recipe, NULL, &error));
    const int64_t seq_len = recipe.train.seq_len;
    dataset_close(&dataset);
    recipe_free(&recipe);
    return seq_len;
}

static void the_default_length_follows_the_conversations_and_the_model(void **state) {
    append_chats("a.jsonl", 100, 100);
    assert_int_equal(default_length("data.path=a.jsonl"), 256);
    append_chats("a.jsonl", 1, 50000);
    assert_int_equal(default_length("data.path=a.jsonl"), 256);
    append_chats("a.jsonl", 3, 3000);
    assert_int_equal(default_length("data.path=a.jsonl"), 3008);
    assert_int_equal(default_length("data.path=a.jsonl model.max_position_embeddings=1000"), 960);
    assert_int_equal(default_length("data.path=a.jsonl train.seq_len=100"), 100);
    assert_int_equal(default_length("data.path=a.jsonl data.version=1"), 256);

    append_chats("few.jsonl", 5, 100);
    append_chats("few.jsonl", 1, 5000);
    assert_int_equal(default_length("data.path=few.jsonl"), 5056);

    // An input file is never dropped entirely, even if it is under 5% of the data.
    append_chats("short.jsonl", 100, 100);
    append_chats("mine.jsonl", 1, 5000);
    assert_int_equal(default_length("data.path=short.jsonl,mine.jsonl"), 5056);
    assert_data_refused("data.path=short.jsonl,mine.jsonl train.seq_len=256",
                        "mine.jsonl: 1 of 1 conversations are longer");
}

static void up_to_5_percent_may_be_dropped_unasked(void **state) {
    append_chats("a.jsonl", 95, 100);
    append_chats("a.jsonl", 5, 101);
    Data data = data_open(dataset_open, "data.path=a.jsonl train.seq_len=100");
    assert_contains(data.notes, "left out 5 of 100");
    data_close(&data);
    append_chats("a.jsonl", 1, 101);
    assert_data_refused("data.path=a.jsonl train.seq_len=100", "6 of 101 conversations are longer");
}

static void text_gets_a_longer_default_only_for_a_trained_model(void **state) {
    FILE *file = fopen("text.jsonl", "w");
    for (int i = 0; i < 200; i++)
        fprintf(file, "{\"text\": \"%0700d\"}\n", i);
    fclose(file);
    write_text("book.txt", read_file("text.jsonl", NULL) + 10);
    write_corpus("short.txt");
    assert_int_equal(default_length("data.path=text.jsonl"), 256);
#define TUNING \
    "model.weights=" FIXTURES "/glm data.tokenizer=bytes model.max_position_embeddings=8192 "
    assert_int_equal(default_length(TUNING "data.path=text.jsonl"), 704);
    assert_int_equal(default_length(TUNING "data.path=book.txt"), 2048);
    assert_int_equal(default_length(TUNING "data.path=short.txt"), 256);
    run_moxie(0, "train " SMALL_MODEL
                 "model.vocab_size=300 data.path=short.txt train.steps=1 train.threads=1 out=run");
    assert_int_equal(default_length("model.weights=run data.path=book.txt"), 256);
}

static void the_whole_data_gives_each_learned_token_once_at_any_length(void **state) {
    int lengths[COUNT];
    write_chats(lengths, 2 * SEQ_LEN, 0);
    for (int seq_len = 1; seq_len < 3 * SEQ_LEN; seq_len += seq_len / 2 + 1) {
        Data data = data_open(dataset_open_for_eval, text_of(CHATS "train.seq_len=%d", seq_len));
        int finished = 0, zeros = 0;
        for (int64_t i = 0; i < data.dataset.validation_sequences; i++) {
            const Batch *batch = data_fetch(&data, dataset_validation, i);
            for (int t = 0; t < seq_len; t++) {
                if (batch->targets[t] == NO_TARGET)
                    continue;
                assert_int_equal(batch->ids[t], zeros ? '0' : '\n');
                const bool ends = zeros == lengths[finished] - FRAME - 3;
                assert_int_equal(batch->targets[t], ends ? IM_END : '0');
                zeros = ends ? 0 : zeros + 1;
                finished += ends;
            }
        }
        assert_int_equal(finished, COUNT);
        data_close(&data);
    }
}

static void bad_conversations_are_named(void **state) {
    static const char GOOD[] = "{\"prompt\": \"a\", \"completion\": \"b\"}\n";
    write_text("role.jsonl",
               text_of("%s\n{\"messages\": [{\"role\": \"robot\", \"content\": \"a\"}]}", GOOD));
    assert_data_refused("data.path=role.jsonl", "role.jsonl:3: ");
    write_text("mixed.jsonl", text_of("%s{\"text\": \"a\"}", GOOD));
    assert_data_refused("data.path=mixed.jsonl", "mixed.jsonl:2: expected a conversation");
    write_text("good.jsonl", GOOD);
    write_corpus("text");
    assert_data_refused("data.path=text,good.jsonl", "good.jsonl holds conversations, but");
    assert_data_refused("data.path=good.jsonl data.chat=llama", "data.chat: 'llama'");
}

static void the_fingerprint_covers_the_mask(void **state) {
    static const char TURNS[] =
        "{\"role\": \"user\", \"content\": \"a\"}, {\"role\": \"assistant\", \"content\": \"b\"}",
                      LAST[] = "{\"role\": \"assistant\", \"content\": \"c\"}",
                      ASK[] = "{\"role\": \"user\", \"content\": \"d\"}";
    write_text("all.jsonl", text_of("{\"messages\": [%s, %s, %s]}", TURNS, ASK, LAST));
    write_text("last.jsonl",
               text_of("{\"prompt\": [%s, %s], \"completion\": [%s]}", TURNS, ASK, LAST));
    assert_string_equal(documents_of("data.path=all.jsonl"), documents_of("data.path=last.jsonl"));
    Data all = data_open(dataset_open, "data.path=all.jsonl train.seq_len=256"),
         last = data_open(dataset_open, "data.path=last.jsonl train.seq_len=256");
    assert_int_not_equal(all.dataset.fingerprint, last.dataset.fingerprint);
    data_close(&all);
    data_close(&last);
}

static void a_blend_with_conversations_resumes_exactly_from_its_prepared_form(void **state) {
    int lengths[COUNT];
    write_chats(lengths, 36, 0);
    write_corpus("text");
    const char *train = "train " SMALL_MODEL
                        "train.seq_len=64 model.vocab_size=283 data.tokenizer=bpe data.weights=3,1 "
                        "train.global_batch=2 train.steps=4 train.threads=1 eval.sequences=2 "
                        "data.path=chats.jsonl,text";
    assert_contains(run_moxie(0, "%s out=whole", train), "tokens in a blend of 2");
    run_moxie(0, "%s out=parts train.stop_after=2", train);
    assert_contains(run_moxie(2, "%s out=parts data.weights=1,1", train), "data.weights");
    assert_contains(run_moxie(2, "%s out=parts data.chat=glm", train),
                    "has changed since this run began");
    run_moxie(0, "data " CHATS "--out prepared");
    assert_contains(run_moxie(0, "train parts/recipe.yaml data.path=prepared,text"), "resuming");
    assert_same_metric("whole", "parts", "loss");
}

// The template marks the last turn, so each reply needs a sample of its own.
static void a_conversations_samples_stay_on_one_side_of_the_split(void **state) {
    write_text("last.jinja", "{% for m in messages %}{{ m.content }}{{ '!' if loop.last and "
                             "m.role == 'assistant' else ';' }}{% endfor %}");
    FILE *file = fopen("turns.jsonl", "w");
    for (int i = 0; i < COUNT; i++)
        fprintf(
            file, "%s\n",
            double_quoted(text_of(LINE(USER("%03d") "," REPLY("A") "," EXCHANGE "," EXCHANGE), i)));
    fclose(file);
    Data data = data_open(dataset_open, "data.path=turns.jsonl data.chat=last.jinja "
                                        "train.seq_len=64 data.validation=0.25");
    assert_contains(data.notes, "120 conversations became 360 samples");
    int held[COUNT] = {0}, conversations = 0;
    for (int64_t i = 0; i < data.dataset.validation_sequences; i++) {
        const Batch *batch = data_fetch(&data, dataset_validation, i);
        for (const int32_t *id = batch->ids; id < batch->ids + batch->seq_len; id++)
            if (batch->positions[id - batch->ids] == 0)
                held[(id[0] - '0') * 100 + (id[1] - '0') * 10 + id[2] - '0']++;
    }
    for (int i = 0; i < COUNT; i++) {
        CHECK(held[i] == 0 || held[i] == 3, "%d samples of line %d are held out", held[i], i);
        conversations += held[i] > 0;
    }
    assert_in_range(conversations, COUNT / 8, COUNT * 3 / 8);
    assert_int_equal(dataset_counts(&data.dataset).held_out_conversations, conversations);
    assert_int_equal(dataset_counts(&data.dataset).conversations, COUNT - conversations);
    data_close(&data);
    data = data_open(dataset_open, "data.path=turns.jsonl data.chat=last.jinja train.seq_len=11 "
                                   "data.too_long=drop data.validation=0");
    assert_contains(data.notes, "left out 120 of 360 samples");
    assert_int_equal(dataset_counts(&data.dataset).conversations, COUNT);
    data_close(&data);
    json_t *report = data_report("data.path=turns.jsonl data.chat=last.jinja --first 2");
    const json_t *spans =
        json_object_get(json_array_get(json_object_get(report, "samples"), 0), "spans");
    assert_int_equal(json_array_size(spans), 2);
    assert_string_equal(json_get_string(json_array_get(spans, 0), "text"), "000;A;U;");
    json_decref(report);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(an_epoch_has_each_conversation_once_with_only_its_reply_learned),
        TEST(a_conversations_samples_stay_on_one_side_of_the_split),
        TEST(long_conversations_are_dropped_only_on_request),
        TEST(the_whole_data_gives_each_learned_token_once_at_any_length),
        TEST(a_truncated_conversation_keeps_the_start_of_its_reply),
        TEST(the_default_length_follows_the_conversations_and_the_model),
        TEST(up_to_5_percent_may_be_dropped_unasked),
        TEST(text_gets_a_longer_default_only_for_a_trained_model),
        TEST(bad_conversations_are_named),
        TEST(the_fingerprint_covers_the_mask),
        TEST(a_blend_with_conversations_resumes_exactly_from_its_prepared_form),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
