// `moxie eval` and `moxie generate` as users see them.
#include "run/infer/evaluation.h"
#include "run/infer/inference_recipe.h"
#include "run/infer/prompts.h"
#include "support/choices.h"
#include "support/process.h"
#include "support/ranks.h"
#include "support/rig.h"
#include "support/tokenizers.h"

#define GENERATE(...) after_notes(run_moxie(0, "generate " __VA_ARGS__))
#define TRAIN                                                                                    \
    "train " SMALL_MODEL "model.num_hidden_layers=2 train.threads=1 data.path=text.txt out=run " \
    "precision=fp32 optimizer.lr=1e-2 "

// The last line of the output.
static json_t *json_of(const char *output) {
    const char *line = strstr(output, "\n{");
    json_t *json = json_loads(line && *output != '{' ? line : output, 0, NULL);
    CHECK(json, "no JSON in: %s", output);
    return json;
}

static double field_of(const char *output, const char *field) {
    json_t *json = json_of(output);
    CHECK(json_is_number(json_object_get(json, field)), "no %s in: %s", field, output);
    const double value = json_number_value(json_object_get(json, field));
    json_decref(json);
    return value;
}

static void a_run_is_evaluated_on_what_it_held_out(void **state) {
    write_corpus("text.txt");
    run_moxie(0, TRAIN "train.steps=20 eval.sequences=7 model.num_nextn_predict_layers=1");
    const double expected = read_metric("run", "val_loss").values[19];
    const char *output = run_moxie(0, "eval run --json");
    assert_near(field_of(output, "loss"), expected, 1e-6);
    assert_near(field_of(output, "perplexity"), exp(expected), 1e-4);
    assert_near(field_of(output, "tokens"), 7 * 16, 0);
    assert_near(field_of(run_moxie(0, "eval out=run train.micro_batch=3 --json"), "loss"), expected,
                1e-6);
    assert_near(field_of(run_moxie(0, "eval run precision=bf16 --json"), "loss"), expected, 0.02);
    assert_contains(run_moxie(0, "eval run"), text_of("loss %.4f  perplexity", expected));
    assert_contains(run_moxie(0, "eval run optimizer.lr=1"), "optimizer.lr has no effect");
}

static void trained_tokens_are_never_called_held_out(void **state) {
    write_corpus("corpus.txt");
    write_bytes("text.txt", read_file("corpus.txt", NULL), 2000);
    run_moxie(0, TRAIN "train.steps=1");
    assert_contains(run_moxie(0, "eval run train.seq_len=48"), "100 held-out tokens");
    assert_contains(run_moxie(0, "eval run train.seq_len=200"), "100 held-out tokens");
    assert_contains(run_moxie(2, "eval run data.validation=0.02"), "split differently");
    assert_contains(run_moxie(2, "eval run data.validation=0.5"), "data.validation is larger");
    write_bytes("text.txt", read_file("corpus.txt", NULL), 1000);
    assert_contains(run_moxie(2, "eval run"), "data has changed");
}

static void a_run_is_evaluated_on_its_validation_files(void **state) {
    write_corpus("text.txt");
    write_text("held.txt", "Thirty-nine bytes, in three sequences.\n");
    run_moxie(0, TRAIN "train.steps=2 data.validation_path=held.txt");
    const char *output = run_moxie(0, "eval run --json");
    assert_near(field_of(output, "tokens"), 38, 0);
    assert_near(field_of(output, "loss"), read_metric("run", "val_loss").values[1], 1e-6);
    write_text("held.txt", "Other bytes.\n");
    assert_contains(run_moxie(2, "eval run"), "data has changed");
    assert_contains(run_moxie(2, TRAIN "train.steps=3 data.validation_path=held.txt"),
                    "has changed since this run began");
}

// Reading the held-out conversations needs the run's own tokenizer.
static void a_run_is_evaluated_on_the_conversations_that_it_held_out(void **state) {
    write_tokenizer("bpe", CHATML_SPECIALS);
    FILE *file = fopen("chats.jsonl", "w");
    for (int i = 0; i < 60; i++)
        fprintf(file, "{\"prompt\": \"%d\", \"completion\": \"%0*d\"}\n", i, 1 + i, 0);
    fclose(file);
    run_moxie(0, TRAIN
              "data.path=chats.jsonl data.tokenizer=bpe model.vocab_size=283 train.seq_len=48 "
              "data.too_long=drop data.validation=0.2 train.steps=1");
    const char *output = run_moxie(0, "eval run --json");
    assert_near(field_of(output, "loss"), read_metric("run", "val_loss").values[0], 1e-6);
    for (int seq_len = 8; seq_len < 200; seq_len *= 16)
        assert_near(field_of(run_moxie(0, "eval run train.seq_len=%d --json", seq_len), "tokens"),
                    field_of(output, "tokens"), 0);
}

static void settings_that_do_not_apply_are_noted(void **state) {
    write_corpus("text.txt");
    run_moxie(0, TRAIN "train.steps=2 lora.rank=2");
    const char *output = run_moxie(0, "generate run lora.alpha=9 train.seed=3 --max-tokens 1");
    assert_contains(output, "lora.alpha has no effect");
    assert_contains(output, "train.seed has no effect on generating; use --seed");
    assert_null(strstr(output, "merging"));
}

static void a_run_that_is_not_yet_sparse_is_noted(void **state) {
    write_corpus("text.txt");
    run_moxie(0, TRAIN "train.steps=2 indexer.dense_steps=1 checkpoint.every=1");
    assert_null(strstr(run_moxie(0, "eval run"), "used dense attention"));
    assert_int_equal(rename("run/checkpoints/step-000000000002", "later"), 0);
    assert_contains(run_moxie(0, "eval run"), "at step 1 the run still used dense attention");
}

static void named_data_is_evaluated_whole(void **state) {
    static const char TEXT[] = "Thirty-nine bytes, in three sequences.\n";
    write_text("short.txt", TEXT);
    write_corpus("text.txt");
    run_moxie(0, TRAIN "train.steps=10");
    const char *output = run_moxie(0, "eval run data.path=short.txt --json");
    assert_near(field_of(output, "tokens"), 38, 0);

    // The probe's loss, on the same windows.
    int32_t ids[3][17] = {0}, labels[3][17];
    for (int i = 0; i < 3 * 17; i++) {
        const int at = i / 17 * 16 + i % 17;
        ids[i / 17][i % 17] = at < 39 ? TEXT[at] : 0;
        labels[i / 17][i % 17] = at < 39 ? TEXT[at] : -100;
    }
    write_tensors("batch.st", DTYPE_I32, (Shape){2, {3, 17}}, 2,
                  (const char *[]){"input_ids", "labels"}, (const void *[]){ids, labels});
    const Arrays probe = probe_with("model.weights=run precision=fp32", "batch.st");
    assert_near(field_of(output, "loss"), array_named(probe, "lm_loss").values[0], 1e-5);
}

typedef struct {
    const char *settings;
    Evaluation result;
} RankEvaluation;

static void evaluate_as_rank(Job *job, void *context) {
    RankEvaluation *evaluation = context;
    const Draft draft = {"run", split_words(evaluation->settings)};
    Recipe recipe;
    Evaluation result;
    bool held_out;
    assert_ok(inference_recipe_load(&recipe, &draft, &held_out, NULL, &error) &&
              evaluate(&result, &recipe, held_out, job, NULL, &error));
    if (job_is_rank_zero(job))
        evaluation->result = result;
    recipe_free(&recipe);
}

static Evaluation evaluate_on(int ranks, const char *settings) {
    RankEvaluation evaluation = {text_of("data.path=part.txt train.threads=1 %s", settings)};
    run_ranks(ranks, evaluate_as_rank, &evaluation);
    return evaluation.result;
}

static void the_loss_does_not_depend_on_the_layout(void **state) {
    static const char *const LAYOUTS[] = {
        "", "parallel.ep=4 parallel.capacity=0.3", "parallel.pp=2 parallel.tp=2",
        "parallel.cp=2 parallel.shard=parameters train.micro_batch=3"};
    write_corpus("text.txt");
    write_bytes("part.txt", read_file("text.txt", NULL), 1500);
    run_moxie(0, TRAIN "train.steps=5");
    record_choices(FP32_DRIFT);
    const Evaluation alone = evaluate_on(1, "");
    replay_choices();
    for (size_t i = 0; i < COUNT_OF(LAYOUTS); i++) {
        const Evaluation split = evaluate_on(4, LAYOUTS[i]);
        assert_int_equal(split.tokens, 1499);
        assert_near(split.loss, alone.loss, 1e-6);
    }
}

static void a_trained_model_continues_its_text(void **state) {
    FILE *file = fopen("text.txt", "w");
    for (int i = 0; i < 200; i++)
        fputs("one two three. ", file);
    fclose(file);
    run_moxie(0, TRAIN "train.steps=250 optimizer.lr=5e-3");
    assert_string_equal(GENERATE("run --prompt one\ttw --max-tokens 10"), "o three. o\n");
    assert_string_equal(GENERATE("run --prompt one\ttw --stop ee."), "o thr\n");
    assert_string_equal(
        GENERATE("run --prompt=one --max-tokens 2 --json"),
        "{\"text\": \" t\", \"ids\": [32, 116], \"stopped\": false, \"prompt_tokens\": 3}\n");

    const char *hot = GENERATE("run --temperature 3 --seed 4 --json");
    assert_string_equal(GENERATE("run --temperature 3 --seed 4 --json train.threads=2"), hot);
    assert_string_not_equal(GENERATE("run --temperature 3 --seed 5 --json"), hot);
    assert_contains(hot, "\xEF\xBF\xBD"); // it draws bytes that are not UTF-8
    json_decref(json_of(hot));

    write_text("prompts.jsonl", "\xEF\xBB\xBF{\"text\": \"one\"}\r\n\r\n{\"text\": \"two\"}\r\n");
    const char *both = GENERATE("run --input prompts.jsonl --max-tokens 3");
    assert_contains(both, "{\"text\": \" tw\"");
    assert_contains(both, "}\n{\"text\": \" th\"");
}

static void a_plain_prompt_starts_as_a_training_document_does(void **state) {
    enum { EOS = 256, BOS };
    json_t *file = tokenizer_json("", "<|endoftext|> <s>");
    json_object_set_new(
        file, "post_processor",
        json_loads(double_quoted("{'type': 'TemplateProcessing', 'single': [{'SpecialToken': "
                                 "{'id': '<s>'}}, {'Sequence': {'id': 'A'}}], "
                                 "'special_tokens': {'<s>': {'ids': [257]}}}"),
                   0, NULL));
    write_json_file("tokenizer.json", file);
    json_decref(file);
    // data.version 1 ignores the post-processor, in training as well.
    static const struct {
        int version;
        const char *text;
        size_t count;
        int32_t ids[2];
    } CASES[] = {{2, "a", 2, {BOS, 'a'}}, {2, "", 1, {BOS}}, {1, "a", 1, {'a'}}, {1, "", 1, {EOS}}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        Tokenizer *tokenizer;
        assert_ok(tokenizer = tokenizer_open_for(".", CASES[i].version, NULL, &error));
        Prompts prompts = {encoder_create(tokenizer), "auto", BOS + 1};
        assert_ok(prompts_add_text(&prompts, CASES[i].text, &error));
        assert_int_equal(prompts.items->tokens.count, CASES[i].count);
        assert_memory_equal(prompts.items->tokens.ids, CASES[i].ids,
                            CASES[i].count * sizeof(int32_t));
        prompts_free(&prompts);
        encoder_free(prompts.encoder);
        tokenizer_close(tokenizer);
    }
}

static void bad_input_is_refused(void **state) {
    static const char *const CASES[][2] = {
        {"eval", "no trained model"},
        {"eval nowhere", "nowhere"},
        {"eval run", "nothing to evaluate on"},
        {"eval run data.path=absent.txt", "absent.txt"},
        {"generate run --max-tokens 0", "--max-tokens must be"},
        {"generate run --top-p 1.5", "--top-p must be"},
        {"generate run --temperature warm", "'warm'"},
        {"generate run --chat", "needs --prompt"},
        {"generate run --prompt a --think data.chat=deepseek-v3", "has no thinking mode"},
        {"generate run --prompt a --prompt b", "twice"},
        {"generate run --prompt a --input bad.jsonl", "cannot be used with"},
        {"generate run --input bad.jsonl", "bad.jsonl:2"},
        {"generate run --prompt é", "model.vocab_size is 128"},
        {"generate run parallel.tp=2", "parallel.tp"},
    };
    write_text("bad.jsonl", "{\"text\": \"a\"}\n{\"txet\": \"b\"}\n");
    run_moxie(0, "train " SMALL_MODEL "model.vocab_size=128 data.mock=true train.steps=1 out=run");
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_contains(run_moxie(2, "%s", CASES[i][0]), CASES[i][1]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_run_is_evaluated_on_what_it_held_out),
        TEST(trained_tokens_are_never_called_held_out),
        TEST(a_run_is_evaluated_on_its_validation_files),
        TEST(a_run_is_evaluated_on_the_conversations_that_it_held_out),
        TEST(settings_that_do_not_apply_are_noted),
        TEST(a_run_that_is_not_yet_sparse_is_noted),
        TEST(named_data_is_evaluated_whole),
        TEST(the_loss_does_not_depend_on_the_layout),
        TEST(a_trained_model_continues_its_text),
        TEST(a_plain_prompt_starts_as_a_training_document_does),
        TEST(bad_input_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
