// End to end: pre-train a small model, fine-tune it on a chat task, and ask it new questions.
#include "support/layouts.h"
#include "support/tokenizers.h"

#define GENERATE(...) after_notes(run_moxie(0, "generate " __VA_ARGS__))

static const char *const SOUNDS[][2] = {{"cow", "moo"},    {"cat", "meow"}, {"dog", "woof"},
                                        {"duck", "quack"}, {"owl", "hoot"}, {"hen", "cluck"}};
static const char *const ADJECTIVES[] = {"red", "big", "old", "shy", "tall", "wet", "tiny", "grey"};
enum { ANIMALS = COUNT_OF(SOUNDS), QUESTIONS = ANIMALS * COUNT_OF(ADJECTIVES) };

// Each animal is held out with one adjective that it never has in fine-tuning.
static bool is_held_out(int question) {
    return question / ANIMALS == question % ANIMALS;
}

static void write_data(void) {
    FILE *text = fopen("text.jsonl", "w"), *chats = fopen("chats.jsonl", "w"),
         *held = fopen("held.jsonl", "w");
    uint64_t counter = 0;
    for (int i = 0; i < 600; i++) {
        const char *const *sound = SOUNDS[draw(&counter, 0, ANIMALS - 1)];
        fprintf(text, "{\"text\": \"a %s %s says %s\"}\n",
                ADJECTIVES[draw(&counter, 0, COUNT_OF(ADJECTIVES) - 1)], sound[0], sound[1]);
    }
    for (int i = 0; i < 10 * QUESTIONS; i++) {
        const int q = i % QUESTIONS;
        if (i < QUESTIONS || !is_held_out(q))
            fprintf(is_held_out(q) ? held : chats,
                    "{\"messages\": [{\"role\": \"user\", \"content\": \"a %s %s?\"}, "
                    "{\"role\": \"assistant\", \"content\": \"%s!\"}]}\n",
                    ADJECTIVES[q / ANIMALS], SOUNDS[q % ANIMALS][0], SOUNDS[q % ANIMALS][1]);
    }
    fclose(text);
    fclose(chats);
    fclose(held);
}

// How many held-out questions get exactly their answer, and then a stop.
static int count_answers(const char *model) {
    const char *line = GENERATE("%s --input held.jsonl --max-tokens 12", model);
    int right = 0;
    for (int i = 0; i < ANIMALS; i++, line = strchr(line, '\n') + 1) {
        json_t *reply = json_loads(line, JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, NULL);
        CHECK(reply, "not JSON: %s", line);
        right += json_is_true(json_object_get(reply, "stopped")) &&
                 strcmp(json_string_value(json_object_get(reply, "text")),
                        text_of("%s!", SOUNDS[i][1])) == 0;
        json_decref(reply);
    }
    return right;
}

#define TRAINING "train.seq_len=64 train.global_batch=4 train.threads=1 optimizer.weight_decay=0 "
#define TUNING TRAINING "model.weights=base data.path=chats.jsonl "

static void a_fine_tuned_model_answers_new_questions_and_stops(void **state) {
    write_data();
    write_tokenizer("tokenizer", GLM_SPECIALS);
    run_moxie(
        0,
        "train " SMALL_MODEL TRAINING "model.num_hidden_layers=2 model.hidden_size=64 "
        "model.num_attention_heads=4 model.index_topk=64 model.vocab_size=288 loss.indexer=0 "
        "data.tokenizer=tokenizer data.path=text.jsonl train.steps=400 optimizer.lr=4e-3 out=base");
    assert_string_equal(GENERATE("base --prompt a\tred\tcow"), " says moo\n");
    assert_int_equal(count_answers("base"), 0);

    run_moxie(0, "train " TUNING "train.steps=200 optimizer.lr=2e-3 out=full");
    assert_int_equal(count_answers("full"), ANIMALS);
    assert_string_equal(GENERATE("full --chat --prompt a\tred\tcow?"), "moo!\n");

    run_moxie(0, "train " TUNING "train.steps=400 optimizer.lr=5e-3 lora.rank=8 out=lora");
    assert_int_equal(count_answers("lora"), ANIMALS);
}

static void tuning_resumes_under_any_layout(void **state) {
    write_data();
    write_tokenizer("tokenizer", CHATML_SPECIALS);
    train_on(1,
             SPLIT_MODEL
             "model.vocab_size=283 data.tokenizer=tokenizer data.path=text.jsonl train.steps=1",
             "base");
    for (int rank = 0; rank <= 2; rank += 2) {
        const char *settings =
            text_of(TUNING STEADY_UPDATES
                    "precision=fp32 train.seq_len=96 train.steps=6 optimizer.lr=3e-3 lora.rank=%d",
                    rank);
        const char *alone = text_of("alone-%d", rank), *split = text_of("split-%d", rank);
        reference_run(settings, alone);
        train_on(
            4,
            text_of("%s train.stop_after=3 parallel.pp=2 parallel.ep=2 parallel.shard=parameters",
                    settings),
            split);
        train_on(4, text_of("%s parallel.tp=2 parallel.cp=2", settings), split);
        assert_curves_agree(split, alone, "loss", 1e-5);
        assert_curves_agree(split, alone, "grad_norm", 1e-4);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_fine_tuned_model_answers_new_questions_and_stops),
        TEST(tuning_resumes_under_any_layout),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
