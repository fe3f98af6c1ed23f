// A vocabulary that is larger than the one of model.weights.
#include "support/layouts.h"
#include "support/model_files.h"
#include "support/tokenizers.h"

#define EMBEDDING "model.embed_tokens.weight"
#define ON_TEXT                                                                                  \
    TWO_STEPS "data.mock=false data.path=text.txt data.tokenizer=tokenizer model.weights=model " \
              "optimizer.lr=0.03 "

enum { OLD_SIZE = 43, NEW_SIZE = FIRST_SPECIAL + 3 };

static void write_inputs(const char *fixture) {
    copy_model(fixture, "model");
    write_tokenizer("tokenizer", CHATML_SPECIALS);
    write_corpus("text.txt");
}

static void new_rows_are_the_mean_in_every_layout(void **state) {
    static const Split SPLITS[] = {
        {2, "parallel.tp=2"}, {2, "parallel.shard=parameters"}, {2, "parallel.pp=2 lora.rank=2"}};
    train_on(1, SMALL_MODEL TWO_STEPS "model.num_hidden_layers=2 model.vocab_size=43", "seed");
    run_moxie(0, "export seed model");
    assert_contains(run_moxie(0, "export model grown model.vocab_size=100 --precision fp32"),
                    "from 43 to 100 tokens");
    const ModelFiles before = model_files_read("model"), after = model_files_read("grown");
    for (const char *const *name = (const char *[]){EMBEDDING, "lm_head.weight", NULL}; *name;
         name++) {
        const Array old = blob_values(blob_named(&before, *name)),
                    grown = blob_values(blob_named(&after, *name));
        const int64_t cols = old.count / OLD_SIZE;
        assert_int_equal(grown.count, 100 * cols);
        assert_memory_equal(grown.values, old.values, (size_t)old.count * sizeof(float));
        for (int64_t i = old.count; i < grown.count; i++) {
            double sum = 0;
            for (int64_t row = 0; row < OLD_SIZE; row++)
                sum += (double)old.values[row * cols + i % cols];
            assert_true(grown.values[i] == (float)(sum / OLD_SIZE));
        }
    }
    for (size_t i = 0; i < COUNT_OF(SPLITS); i++) {
        train_on(SPLITS[i].ranks,
                 text_of(TWO_STEPS "model.weights=model model.vocab_size=100 optimizer.lr=0 %s",
                         SPLITS[i].settings),
                 text_of("run%zu", i));
        run_moxie(0, "export run%zu out --precision fp32 --overwrite", i);
        assert_same_model("out", "grown");
    }
}

static void assert_new_rows_differ(const char *folder, const char *name) {
    const ModelFiles model = model_files_read(folder);
    const Array table = blob_values(blob_named(&model, name));
    const size_t cols = (size_t)table.count / NEW_SIZE;
    size_t different = 0;
    for (size_t row = OLD_SIZE + 1; row < NEW_SIZE; row++)
        different +=
            relative_error((Array){name, table.values + row * cols, (int64_t)cols},
                           (Array){name, table.values + OLD_SIZE * cols, (int64_t)cols}) > 0.01;
    CHECK(different, "the new rows of %s have learned nothing", name);
}

static void check_tuning(const char *fixture, const char *settings) {
    write_inputs(fixture);
    assert_contains(run_moxie(0, "train " ON_TEXT "%s out=straight", settings), "to 283 tokens");
    run_moxie(0, "train " ON_TEXT "%s train.stop_after=1 out=resumed", settings);
    run_moxie(0, "train " ON_TEXT "%s train.stop_after=2 out=resumed", settings);
    run_moxie(0, "export straight expected --precision fp32");
    run_moxie(0, "export resumed out --precision fp32");
    assert_same_model("out", "expected");
    assert_string_equal(json_key("out/config.json", "vocab_size"), "283");
    assert_new_rows_differ("out", EMBEDDING);
    assert_arrays_agree(logits_of("model.weights=out"), logits_of("model.weights=straight"), 0);
}

static void full_tuning_grows_to_the_tokenizer(void **state) {
    check_tuning("qwen2", "");
    assert_new_rows_differ("out", "lm_head.weight");
}

static void check_lora(const char *fixture) {
    check_tuning(fixture, "lora.rank=2");
    run_moxie(0, "export straight adapter --adapters peft");
    assert_arrays_agree(logits_of("model.weights=adapter"), logits_of("model.weights=straight"), 0);
    train_on(1, TWO_STEPS "model.weights=adapter optimizer.lr=0", "more");
    run_moxie(0, "export more again --adapters peft");
    assert_same_model("again", "adapter");
    assert_string_equal(read_file("again/adapter_config.json", NULL),
                        read_file("adapter/adapter_config.json", NULL));
}

static void lora_learns_the_new_tokens(void **state) {
    check_lora("glm");
    assert_new_rows_differ("out", "lm_head.weight");
}

static void lora_learns_the_new_tokens_of_tied_embeddings(void **state) {
    check_lora("llama");
    train_on(2, ON_TEXT "lora.rank=2 parallel.pp=2 " STEADY_UPDATES, "split");
    train_on(1, ON_TEXT "lora.rank=2 " STEADY_UPDATES, "alone");
    assert_arrays_agree(logits_of("model.weights=split"), logits_of("model.weights=alone"), 1e-3);
}

static void the_mtp_layers_copies_grow_too(void **state) {
    ModelFiles model = model_files_read(FIXTURES "/mtp");
    const char *copy = "model.layers.2.embed_tokens.weight";
    if (!blob_find(&model, copy)) {
        const Blob embedding = *blob_named(&model, EMBEDDING);
        blob_add(&model, copy, embedding.dtype, embedding.shape)->bytes = embedding.bytes;
    }
    model_files_write(&model, "model", 1);
    train_on(1, TWO_STEPS "model.weights=model model.vocab_size=50 lora.rank=2", "run");
    run_moxie(0, "export run out");
    const ModelFiles out = model_files_read("out");
    assert_int_equal(blob_named(&out, copy)->shape.sizes[0], 50);
    assert_true(blobs_equal(blob_named(&out, copy), blob_named(&out, EMBEDDING)));
}

static void a_plan_includes_the_new_tokens(void **state) {
    write_inputs("qwen2");
    const char *plan = "plan " ON_TEXT "lora.rank=2 --hardware H100 --json %s",
               *grown = strchr(run_moxie(0, plan, ""), '{');
    assert_string_equal(
        grown, strchr(run_moxie(0, plan, "model.vocab_size=283 lora.train_embeddings=true"), '{'));
    assert_string_not_equal(grown, strchr(run_moxie(0, plan, "model.vocab_size=43"), '{'));
}

static void a_vocabulary_that_cannot_work_is_refused(void **state) {
    write_inputs("qwen2");
    assert_contains(run_moxie(2, "train " ON_TEXT "lora.rank=2 lora.train_embeddings=false"),
                    "grows by 240 tokens, which could not be learned");
    assert_contains(run_moxie(2, "train " ON_TEXT "model.vocab_size=43"), "model.vocab_size is 43");
    assert_contains(run_moxie(2, "export model out model.vocab_size=40"), "has shape [43, 19]");
    json_file_update("model/config.json", "'vocab_size': 50");
    assert_contains(run_moxie(2, "export model out"), "has shape [43, 19]");
}

static void the_data_command_expects_the_growth(void **state) {
    write_inputs("qwen2");
    assert_lacks(run_moxie(0, "data " ON_TEXT), "would fail");
    assert_contains(run_moxie(0, "data " ON_TEXT "model.vocab_size=43"), "would fail");
    assert_ok(file_replace("fixed.yaml", "model:\n  vocab_size: 50\n", &error));
    assert_contains(run_moxie(0, "data fixed.yaml " ON_TEXT), "would fail");
    assert_contains(run_moxie(2, "train fixed.yaml " ON_TEXT), "model.vocab_size is 50");
}

#define ON_CHAT                                                                          \
    TWO_STEPS "data.mock=false data.path=chat.jsonl data.validation=0 data.chat=chatml " \
              "train.seq_len=32 lora.rank=2 optimizer.lr=0.03 "

// Writes padded/, whose rows from `trained` on are copies of each other, and a conversation. Its
// tokenizer has the special tokens of ChatML, and then <foo>.
static void write_padded_model(int trained, const char *question, const char *reply) {
    train_on(
        1, text_of(SMALL_MODEL TWO_STEPS "model.num_hidden_layers=2 model.vocab_size=%d", trained),
        "seed");
    write_tokenizer("tokenizer", CHATML_SPECIALS " <foo>");
    run_moxie(0, "export seed padded model.vocab_size=288 data.tokenizer=tokenizer");
    assert_ok(file_replace("chat.jsonl",
                           double_quoted(text_of("{'messages': [{'role': 'user', 'content': '%s'}, "
                                                 "{'role': 'assistant', 'content': '%s'}]}\n",
                                                 question, reply)),
                           &error));
}

static void lora_learns_a_token_in_a_spare_row(void **state) {
    write_padded_model(NEW_SIZE, "a", "<foo>");
    assert_contains(
        run_moxie(2, "train " ON_CHAT "model.weights=padded lora.train_embeddings=false"),
        "token <foo> could not be learned");
    assert_contains(run_moxie(0, "train " ON_CHAT "model.weights=padded out=alone"),
                    "token <foo> can be learned");
    train_on(2, ON_CHAT "model.weights=padded parallel.pp=2 train.stop_after=1", "split");
    train_on(2, ON_CHAT "model.weights=padded parallel.pp=2 train.stop_after=2", "split");
    run_moxie(0, "export split out --precision fp32");
    const ModelFiles out = model_files_read("out");
    const Array head = blob_values(blob_named(&out, "lm_head.weight"));
    const size_t cols = (size_t)head.count / 288;
    assert_memory_not_equal(head.values + NEW_SIZE * cols, head.values + 287 * cols,
                            cols * sizeof(float));
}

static void a_spare_row_that_is_no_target_leaves_the_embeddings_frozen(void **state) {
    write_padded_model(NEW_SIZE, "<foo>", "a");
    run_moxie(0, "train " ON_CHAT "model.weights=padded out=run");
    assert_lacks(read_file("run/recipe.yaml", NULL), "train_embeddings: true");
}

static void lora_learns_tokens_that_the_models_tokenizer_lacks(void **state) {
    write_padded_model(288, "a", "<foo> <bar>");
    write_tokenizer("larger", CHATML_SPECIALS " <foo> <bar>");
    const char *train = "train " ON_CHAT "model.weights=padded data.tokenizer=%s";
    assert_lacks(run_moxie(0, train, "tokenizer out=same"), "lora.train_embeddings is true");
    assert_contains(run_moxie(0, train, "larger out=run"), "lacks 1 of the tokens");
    assert_contains(read_file("run/recipe.yaml", NULL), "train_embeddings: true");
    run_moxie(0, train, "larger lora.train_embeddings=false out=frozen");
    assert_contains(
        run_moxie(0, "plan " ON_CHAT "model.weights=padded data.tokenizer=larger --hardware H100"),
        "lora.train_embeddings=true");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(new_rows_are_the_mean_in_every_layout),
        TEST(full_tuning_grows_to_the_tokenizer),
        TEST(lora_learns_the_new_tokens),
        TEST(lora_learns_the_new_tokens_of_tied_embeddings),
        TEST(the_mtp_layers_copies_grow_too),
        TEST(a_plan_includes_the_new_tokens),
        TEST(a_vocabulary_that_cannot_work_is_refused),
        TEST(the_data_command_expects_the_growth),
        TEST(lora_learns_a_token_in_a_spare_row),
        TEST(a_spare_row_that_is_no_target_leaves_the_embeddings_frozen),
        TEST(lora_learns_tokens_that_the_models_tokenizer_lacks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
