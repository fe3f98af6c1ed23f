// Making cards with `moxie verify`: every item can be verified, and can fail.
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/host.h"
#include "io/storage/safetensors.h"
#include "support/model_files.h"
#include "support/process.h"

#define MODEL                                                                                 \
    SMALL_MODEL "model.num_hidden_layers=2 model.num_nextn_predict_layers=1 train.threads=1 " \
                "train.global_batch=2 optimizer.lr=0.003 "
#define VERIFY "verify " MODEL "data.mock=true --steps 4 --out card "
#define GLM "model.weights=" FIXTURES "/glm train.threads=1 train.seq_len=16 "

static void assert_item(const char *output, const char *item, const char *status) {
    assert_contains(output, text_of("%-17s  %s", item, status));
}

// Steps of a millisecond may be too noisy to verify, but the item may have no other problem.
static bool assert_timed(const char *output, const char *item) {
    const bool verified = strstr(output, text_of("%-17s  verified", item));
    if (!verified)
        assert_item(output, item, "unverified  the runs' step times differ");
    return verified;
}

static void assert_card(const char *counts) {
    assert_contains(run_moxie(0, "verify check card"), text_of("valid; %s", counts));
}

static void assert_no_local_path_or_host(void) {
    const Outcome found = finish(start_command(
        text_of("grep -rF -e %s -e " ROOT " card", (char *)keep(path_absolute(".")))));
    CHECK(found.status == 1, "%s", found.output);
    if (strlen(host_name().text) > 8) // A short host name could also be a word in the card.
        assert_int_equal(
            finish(start_command(text_of("grep -rFw %s card", host_name().text))).status, 1);
}

static void every_item_is_verified_and_a_stop_loses_none(void **state) {
    assert_int_equal(mkdir("scratch", 0777), 0);
    const Process process =
        start_command(text_of("env TMPDIR=scratch %s " VERIFY, moxie_program()));
    for (const double start = monotonic_seconds(); !path_exists("card/evidence/round_trip");
         usleep(500))
        CHECK(monotonic_seconds() - start < 600, "the first item never ended");
    kill(process.id, SIGTERM);
    assert_int_equal(finish(process).status, 128 + SIGTERM);
    assert_int_equal(rmdir("scratch"), 0);
    assert_contains(run_moxie(0, "verify check card"), "0 failed");
    const char *record = read_file("card/evidence/round_trip/record.json", NULL);

    const char *output = run_moxie(0, VERIFY "--work work");
    assert_item(output, "forward_match", "unverified  no reference logits");
    const int timed =
        assert_timed(output, "performance_bf16") + assert_timed(output, "performance_mxfp8");
    assert_card(text_of("%d verified, 0 failed, %d unverified", 7 + timed, 3 - timed));
    assert_string_equal(read_file("card/evidence/round_trip/record.json", NULL), record);
    assert_false(path_exists("work/round_trip-run"));
    assert_no_local_path_or_host();

    double seconds = 0;
    for (int run = 1; run <= 2; run++) {
        const Series times = read_metric(text_of("work/performance_bf16-%d", run), "step_time_s");
        assert_int_equal(times.count, 20);
        for (int step = 10; step < 20; step++)
            seconds += times.values[step] / 20;
    }
    const char *item = strstr(read_file("card/card.yaml", NULL), "  performance_bf16:");
    assert_near(strtod(strstr(item, "tokens_per_s:") + strlen("tokens_per_s:"), NULL), 32 / seconds,
                1e-5 * 32 / seconds);
    assert_contains(run_moxie(2, VERIFY "train.seed=3"), "another recipe (train.seed is 3");
}

static void a_run_that_does_not_learn_fails(void **state) {
    assert_item(run_moxie(1, VERIFY "optimizer.lr=0 optimizer.router_bias_rate=0 --only pretrain"),
                "pretrain", "failed      a criterion is not met: the held-out loss fell");
    assert_card("0 verified, 1 failed");
}

static void a_run_that_diverges_fails(void **state) {
    assert_item(run_moxie(1, VERIFY "optimizer.lr=1e30 --only performance_bf16"),
                "performance_bf16", "failed");
    assert_card("0 verified, 1 failed");
    assert_null(strstr(read_file("card/card.yaml", NULL), "nan_steps: 0"));
    assert_no_local_path_or_host();
}

static void what_cannot_run_here_is_unverified(void **state) {
    const char *output = run_moxie(
        0, VERIFY "model.hidden_size=1000000 model.intermediate_size=1000000 --only pretrain");
    assert_item(output, "pretrain", "unverified  the model is too large");
    assert_card("0 verified, 0 failed, 10 unverified");
    assert_contains(read_file("card/card.md", NULL), "too large");
}

// Writes a reference file from the fixture's logits, which transformers computed.
static void write_reference(const char *fixture, const char *path, float scale) {
    static const char *const NAMES[] = {"logits", "input_ids", "position_ids"};
    SafetensorsWriter writer = {0};
    void *data[3];
    int64_t counts[3];
    const size_t tensors = strcmp(fixture, "glm") == 0 ? 2 : 3; // the others pack documents
    for (size_t i = 0; i < tensors; i++) {
        const char *file =
            text_of(FIXTURES "/%s/%s.safetensors", fixture, i ? "batch" : "expected");
        SafetensorsReader reader = {0};
        StoredTensor tensor;
        assert_ok(safetensors_open(&reader, file, &error) &&
                  safetensors_find(&reader, NAMES[i], &tensor, &error));
        counts[i] = shape_elements(tensor.shape);
        data[i] = keep(allocate((size_t)counts[i], sizeof(int64_t)));
        assert_ok(safetensors_read(&reader, &tensor, 0, counts[i], data[i], &error));
        safetensors_declare(&writer, NAMES[i], tensor.dtype, tensor.shape);
        safetensors_close(&reader);
    }
    for (int64_t i = 0; i < counts[0]; i++)
        ((float *)data[0])[i] *= scale;
    assert_ok(safetensors_begin(&writer, path, &error));
    for (size_t i = 0; i < tensors; i++)
        assert_ok(safetensors_write(&writer, i, 0, counts[i], data[i], &error));
    assert_ok(safetensors_commit(&writer, &error));
    safetensors_writer_close(&writer);
}

static void given_weights_match_transformers_and_nothing_else(void **state) {
    write_reference("glm", "right", 1);
    write_reference("glm", "scaled", 1.01f); // which has the same cosine and next tokens
    run_moxie(0, "verify " GLM "--out card --only round_trip,forward_match --reference right");
    assert_card("2 verified, 0 failed");
    assert_no_local_path_or_host();
    assert_int_equal(finish(start_command("cp -r card earlier")).status, 0);

    assert_contains(run_moxie(2, "verify rerun card forward_match --reference scaled"),
                    "given again with model.weights=");
    assert_contains(run_moxie(2, "verify rerun card model.weights=" FIXTURES "/mtp"),
                    "differs from the input that the card was made with");
    assert_card("2 verified, 0 failed");
    assert_contains(
        run_moxie(1, "verify rerun card forward_match --reference scaled model.weights=" FIXTURES
                     "/glm"),
        "relative error");
    assert_card("1 verified, 1 failed");
    assert_contains(run_moxie(1, "verify compare earlier card"),
                    "REGRESSION   forward_match     was verified, and is now failed");
}

static void a_dense_model_with_tied_embeddings_gets_a_whole_card(void **state) {
    const char *output = run_moxie(
        0, "verify smollm2-135m model.vocab_size=256 model.hidden_size=32 "
           "model.intermediate_size=64 model.num_hidden_layers=2 model.num_attention_heads=2 "
           "model.num_key_value_heads=1 model.head_dim=16 train.seq_len=16 train.global_batch=2 "
           "train.threads=1 optimizer.lr=0.003 --steps 4 --out card");
    const int timed =
        assert_timed(output, "performance_bf16") + assert_timed(output, "performance_mxfp8");
    assert_card(text_of("%d verified, 0 failed, %d unverified", 7 + timed, 3 - timed));
    assert_lacks(read_file("card/card.yaml", NULL), "latent");
    assert_lacks(read_file("card/card.md", NULL), "MLA");

    write_reference("llama", "right", 1);
    run_moxie(0, "verify model.weights=" FIXTURES
                 "/llama train.threads=1 train.seq_len=16 --out given "
                 "--only round_trip,forward_match --reference right");
    assert_contains(run_moxie(0, "verify check given"), "2 verified, 0 failed");
}

static void conversations_keep_their_column_mapping(void **state) {
    FILE *rows = fopen("rows.jsonl", "w");
    for (int i = 0; i < 100; i++)
        fprintf(rows, "{\"q\": \"%d?\", \"a\": \"yes, yes\"}\n", i);
    fclose(rows);
    assert_item(run_moxie(0, "verify " MODEL "train.seq_len=80 --steps 4 --out card --only sft "
                             "data.path=rows.jsonl data.columns=prompt:q,completion:a"),
                "sft", "verified");
    assert_item(run_moxie(0, "verify rerun card sft data.path=rows.jsonl"), "sft", "verified");
}

static void a_chat_template_file_is_an_input(void **state) {
    FILE *file = fopen("own.jinja", "w");
    fputs("{% for m in messages %}<{{ m.role }}>{{ m.content }}</end>{% endfor %}"
          "{% if add_generation_prompt %}<assistant>{% endif %}",
          file);
    fclose(file);
    const char *path = keep(path_absolute("own.jinja"));
    assert_item(run_moxie(0, VERIFY "--only sft data.chat=%s", path), "sft", "verified");
    assert_no_local_path_or_host();
    assert_contains(run_moxie(2, "verify rerun card sft"), "given again with data.chat=");
    assert_item(run_moxie(0, "verify rerun card sft data.chat=own.jinja"), "sft", "verified");
    assert_card("1 verified, 0 failed");
}

// Moxie reads a multimodal wrapper's tensors, but exports them under the text model's names.
static void weights_that_moxie_does_not_write_are_converted_first(void **state) {
    ModelFiles model = model_files_read(FIXTURES "/kimi_k2");
    for (size_t i = 0; i < model.count; i++)
        model.items[i].name = text_of("language_model.%s", model.items[i].name);
    model_files_write(&model, "wrapped", 1);
    assert_item(run_moxie(0, "verify model.weights=wrapped train.threads=1 train.seq_len=16 "
                             "--out card --only round_trip"),
                "round_trip", "verified");
    assert_contains(read_file("card/card.md", NULL), "first converted");
    assert_card("1 verified, 0 failed");
}

static void tuning_stays_apart_from_the_cards_figures(void **state) {
    run_moxie(0, VERIFY "--only none");
    assert_timed(run_moxie(0, "verify tune card lean train.recompute=full"), "tuning-lean");
    assert_card("0 verified, 0 failed, 10 unverified");
    assert_contains(read_file("card/card.md", NULL), "train.recompute is full, not none");
    assert_contains(run_moxie(2, "verify rerun card train.recompute=full"), "moxie verify tune");
    assert_contains(run_moxie(2, "verify tune card ../up train.recompute=full"),
                    "a tuning run's name");
}

static void a_card_lists_each_loss_that_is_turned_off(void **state) {
    static const char *const CASES[][2] = {
        {"loss.indexer=0", "loss.indexer is 0, not 0.001"},
        {"loss.mtp=0", "loss.mtp is 0, not 0.1"},
        {"model.aux_loss_alpha=0.01 loss.balance=0", "loss.balance is 0, not 0.01"}};
    run_moxie(0, "verify " MODEL "--only none --out whole");
    assert_contains(read_file("whole/card.yaml", NULL), "train_equivalent: true");
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        run_moxie(0, "verify " MODEL "%s --only none --out card%zu", CASES[i][0], i);
        const char *card = read_file(text_of("card%zu/card.yaml", i), NULL);
        assert_contains(card, CASES[i][1]);
        assert_contains(card, "train_equivalent: false");
    }
    run_moxie(0, "verify tune whole frozen loss.indexer=0");
    const char *tuning = strstr(read_file("whole/card.yaml", NULL), "\ntuning:");
    assert_contains(strstr(tuning, "differences:"), CASES[0][1]);
}

static void a_timed_run_on_text_keeps_the_cards_forced_balance(void **state) {
    write_corpus("text.txt");
    assert_timed(run_moxie(0, "verify " MODEL "data.path=text.txt train.force_balance=true "
                              "--only performance_bf16 --out card"),
                 "performance_bf16");
    assert_contains(read_file("card/evidence/performance_bf16/recipe.yaml", NULL),
                    "force_balance: true");
}

static void runs_made_elsewhere_are_recorded(void **state) {
    run_moxie(0, VERIFY "--only none");
    run_moxie(0, "train card/recipe.yaml train.stop_after=20 out=a");
    run_moxie(0, "train card/recipe.yaml train.stop_after=20 out=b");
    assert_item(run_moxie(0, "verify record card performance_bf16 a"), "performance_bf16",
                "unverified");
    assert_contains(run_moxie(2, "verify record card performance_bf16 a a"), "given twice");
    assert_contains(run_moxie(2, "verify record card performance_mxfp8 a b"), "precision is bf16");
    assert_contains(run_moxie(2, "verify record card pretrain a"),
                    "needs a held-out loss at step 4");
    const bool timed =
        assert_timed(run_moxie(0, "verify record card performance_bf16 a b"), "performance_bf16");

    write_corpus("text.txt");
    run_moxie(0, "train card/recipe.yaml data.mock=false data.path=text.txt data.validation=0.1 "
                 "eval.every=2 train.stop_after=20 out=c");
    assert_contains(run_moxie(2, "verify record card performance_bf16 c"), "--as-tuning");
    assert_item(run_moxie(0, "verify record card on-text c --as-tuning"), "tuning-on-text",
                "verified");
    const Series losses = read_metric("c", "val_loss");
    assert_contains(run_moxie(0, "verify record card pretrain c"),
                    text_of("from %.4f to %.4f", losses.values[1], losses.values[3]));
    assert_card(text_of("%d verified, 0 failed", 1 + timed));
    assert_contains(read_file("card/card.md", NULL), "only the first 4 steps");
    assert_contains(read_file("card/card.md", NULL),
                    "data.path is text.txt, which is not the card's");
    assert_no_local_path_or_host();

    run_moxie(0, "train card/recipe.yaml train.stop_after=21 out=a");
    assert_contains(run_moxie(2, "verify record card performance_bf16 a b"), "it was resumed");
    run_moxie(0, "train card/recipe.yaml train.stop_after=20 indexer.warmup_steps=30 out=d");
    assert_contains(run_moxie(2, "verify record card performance_bf16 d"), "warmup_steps is 30");
    assert_item(run_moxie(0, "verify rerun card"), "pretrain", "kept");
}

static void a_cards_recipe_launches_as_the_recipe_itself_does(void **state) {
    run_moxie(0, "verify deepseek-v3-gb300 --only none --out card");
    const char *script = run_moxie(0, "launch card/recipe.yaml --target slurm --dry-run");
    assert_contains(script, "device: cuda\n");
    assert_lacks(script, "chunk:"); // The nodes then use the default for a GPU.
}

static void a_fine_tuning_recipe_is_verified_on_its_own_conversations(void **state) {
    const char *chats = "";
    for (int i = 0; i < 60; i++)
        chats = text_of("%s{\"prompt\": \"%d\", \"completion\": \"yes\"}\n", chats, i);
    write_text("mine.jsonl", chats);
    const char *verify =
        "verify " MODEL "train.seq_len=80 data.path=mine.jsonl optimizer.warmup=2000 "
        "train.steps=1e5 --steps 4 --out card";
    assert_contains(run_moxie(2, "%s --chats mine.jsonl", verify), "has conversations already");
    assert_item(run_moxie(0, "%s --only sft", verify), "sft", "verified");
    const char *card = read_file("card/card.yaml", NULL);
    assert_contains(card, "data.path=given-chats/mine.jsonl");
    assert_contains(card, "optimizer.warmup is 0.1, not 2000");
    flip_byte("mine.jsonl", 12);
    assert_contains(run_moxie(2, "verify rerun card sft data.path=mine.jsonl"),
                    "differs from the input that the card");
}

static void bad_input_writes_nothing(void **state) {
    write_text("notes.txt", "mine");
    assert_contains(run_moxie(2, "verify tiny"), "--out CARD is required");
    assert_contains(run_moxie(2, VERIFY "--only pretrian"), "did you mean pretrain?");
    assert_contains(run_moxie(2, VERIFY "--repeats 1"), "--repeats must be");
    assert_contains(run_moxie(2, VERIFY "--chats absent.jsonl"), "absent.jsonl");
    assert_contains(run_moxie(2, VERIFY "--reference notes.txt"), "notes.txt");
    assert_contains(run_moxie(2, VERIFY "--summary It\tconverges."), "mentions convergence");
    assert_contains(run_moxie(2, VERIFY "env.PLUGINS=/opt/site"), "contain a local path");
    assert_contains(run_moxie(2, VERIFY "data.validation_path=notes.txt"),
                    "take their validation split");
    assert_false(path_exists("card"));
    assert_contains(run_moxie(2, "verify " MODEL "--out ."), "and has no card");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(every_item_is_verified_and_a_stop_loses_none),
        TEST(a_run_that_does_not_learn_fails),
        TEST(a_run_that_diverges_fails),
        TEST(what_cannot_run_here_is_unverified),
        TEST(given_weights_match_transformers_and_nothing_else),
        TEST(a_dense_model_with_tied_embeddings_gets_a_whole_card),
        TEST(conversations_keep_their_column_mapping),
        TEST(a_chat_template_file_is_an_input),
        TEST(weights_that_moxie_does_not_write_are_converted_first),
        TEST(tuning_stays_apart_from_the_cards_figures),
        TEST(a_card_lists_each_loss_that_is_turned_off),
        TEST(a_timed_run_on_text_keeps_the_cards_forced_balance),
        TEST(runs_made_elsewhere_are_recorded),
        TEST(a_cards_recipe_launches_as_the_recipe_itself_does),
        TEST(a_fine_tuning_recipe_is_verified_on_its_own_conversations),
        TEST(bad_input_writes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
