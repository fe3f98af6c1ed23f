// Tests that tokenizer and generation configs are applied as in transformers.
// tests/oracle/companions_parity.py compares them with transformers itself.
#include <unistd.h>

#include "io/chat/chat.h"
#include "run/infer/sampling.h"
#include "support/process.h"
#include "support/tokenizers.h"

static void put(const char *file, const char *json) {
    write_text(text_of("model/%s", file), double_quoted(json));
}

// The ids of the added tokens in `texts`, and then that of the EOS.
static const char *ids_in(const char *folder, int64_t data_version, const char *texts) {
    Tokenizer *tokenizer;
    assert_ok(tokenizer = tokenizer_open_for(folder, data_version, NULL, &error));
    const StringList words = split_words(texts);
    const char *ids = "";
    for (size_t i = 0; i < words.count; i++)
        ids = text_of("%s%d ", ids, tokenizer_added_token(tokenizer, words.items[i]));
    ids = text_of("%seos %d", ids, tokenizer_eos(tokenizer));
    tree_remove(".", "saved");
    assert_ok(tokenizer_save(tokenizer, NULL, "saved", &error));
    tokenizer_close(tokenizer);
    return ids;
}

// Also checks that the saved tokenizer gives the same ids under the newest data.version.
static void assert_ids(int64_t data_version, const char *texts, const char *expected) {
    assert_string_equal(ids_in("model", data_version, texts), expected);
    assert_string_equal(ids_in("saved", 2, texts), expected);
}

static void the_config_files_add_tokens(void **state) {
    write_tokenizer("model", "<s>");
    put("added_tokens.json", "{'<a>': 281, '<hidden>': 280}");
    put("special_tokens_map.json",
        "{'eos_token': {'content': '<m>'}, 'additional_special_tokens': ['<x>']}");
    put("tokenizer_config.json", "{'eos_token': '<s>', 'pad_token': '<p>'}");
    assert_ids(2, "<hidden> <a> <m> <p> <x>", "-1 281 282 283 284 eos 282");
    assert_ids(1, "<a> <m> <p> <x>", "-1 -1 -1 -1 eos 280");

    put("tokenizer_config.json",
        "{'eos_token': '<s>', 'extra_special_tokens': ['<y>'], 'image_token': '<i>', "
        "'added_tokens_decoder': {'282': {'content': '<c>'}, '281': {'content': '<b>'}}}");
    assert_ids(2, "<a> <m> <b> <c> <i> <y>", "-1 -1 281 282 283 284 eos 280");
    assert_ids(1, "<b> <c> <i> <y>", "-1 -1 -1 -1 eos 280");
}

static void what_would_change_the_ids_otherwise_is_refused(void **state) {
    write_tokenizer("model", "<s>");
    put("tokenizer_config.json", "{'split_special_tokens': true}");
    assert_refused(tokenizer_open("model", NULL, &error), "split_special_tokens");
    put("tokenizer_config.json",
        "{'added_tokens_decoder': {'280': {'content': '<s>', 'lstrip': true}}}");
    assert_refused(tokenizer_open("model", NULL, &error), "lstrip");
}

static void make_model(void) {
    write_tokenizer("words", "<s>");
    write_corpus("book.txt");
    run_moxie(0, "train " SMALL_MODEL "model.vocab_size=290 train.steps=1 train.threads=1 "
                 "data.path=book.txt data.cache=cache data.tokenizer=words out=run");
    run_moxie(0, "export run model");
}

static const char *generated(const char *model, const char *options) {
    return after_notes(run_moxie(
        0, "generate %s train.threads=1 --prompt 12 --max-tokens 12 --json %s", model, options));
}

static void set_in_config(const char *json) {
    json_t *config = json_load_file("model/config.json", 0, NULL);
    json_object_update_new(config, json_loads(double_quoted(json), 0, NULL));
    write_json_file("model/config.json", config);
    json_decref(config);
}

static void the_generation_config_overrides_the_config(void **state) {
    make_model();
    const long first = strtol(strstr(generated("model", ""), "\"ids\": [") + 8, NULL, 10);
    const char *stops = text_of("\"ids\": [%ld], \"stopped\": true", first);
    const char *ends_there = text_of("{'eos_token_id': %ld}", first);
    const char *ends_elsewhere = text_of("{'eos_token_id': [%ld]}", (first + 1) % 290);

    put("generation_config.json", ends_there);
    assert_contains(generated("model", "--no-model-defaults"), stops);
    put("generation_config.json", ends_elsewhere);
    set_in_config(ends_there);
    assert_lacks(generated("model", ""), stops);
    run_moxie(0, "export model copy");
    assert_string_equal(read_file("copy/generation_config.json", NULL),
                        double_quoted(ends_elsewhere));

    unlink("model/generation_config.json");
    assert_contains(generated("model", ""), stops);
    run_moxie(0, "export model copy --overwrite");
    assert_contains(generated("copy", ""), stops);

    set_in_config("{'eos_token_id': null}");
    run_moxie(0, "export model copy --overwrite");
    assert_contains(read_file("copy/generation_config.json", NULL), "280");
}

static void sampling_defaults_are_the_models(void **state) {
    make_model();
    const char *greedy = generated("model", "");
    const char *sampled = generated("model", "--temperature 9 --top-k 50 --top-p 0.9");
    assert_string_not_equal(sampled, greedy);
    put("generation_config.json", "{'temperature': 9, 'top_p': 0.9}");
    assert_string_equal(generated("model", ""), greedy);
    assert_string_equal(generated("model", "--top-k 50"), sampled);
    put("generation_config.json", "{'do_sample': true, 'temperature': 9, 'top_p': 0.9}");
    assert_string_equal(generated("model", ""), sampled);
    assert_string_equal(generated("model", "--temperature 0"), greedy);

    put("generation_config.json", "{'do_sample': true, 'num_beams': 4}");
    assert_contains(run_moxie(2, "generate model"), "num_beams is not supported");
    assert_string_equal(generated("model", "--no-model-defaults"), greedy);
}

static void a_run_of_version_1_generates_as_it_did(void **state) {
    assert_int_equal(finish(start_command("cp -r " FIXTURES "/base_v1 run")).status, 0);
    const char *command = "generate run train.threads=1 --prompt \x01 --max-tokens 12 --json";
    const char *before = run_moxie(0, "%s", command);
    write_text("run/base/generation_config.json", "{\"do_sample\": true, \"num_beams\": 4}");
    assert_string_equal(run_moxie(0, "%s", command), before);
}

static void the_penalty_and_min_p_are_applied(void **state) {
    float logits[] = {4, -1, 3};
    penalize_repetition(logits, 3, (int32_t[]){0, 1, 0}, 3, 2);
    assert_memory_equal(logits, ((float[]){2, -2, 3}), sizeof logits);
    const SamplingParams sampling = {.temperature = 1, .top_p = 1, .min_p = 0.3};
    bool drawn[3] = {0};
    for (uint64_t i = 0; i < 1024; i++)
        drawn[sample_token(&sampling, logits, 3, i << 54)] = true;
    assert_true(drawn[0] && !drawn[1] && drawn[2]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(the_config_files_add_tokens),
        TEST(what_would_change_the_ids_otherwise_is_refused),
        TEST(the_generation_config_overrides_the_config),
        TEST(sampling_defaults_are_the_models),
        TEST(a_run_of_version_1_generates_as_it_did),
        TEST(the_penalty_and_min_p_are_applied),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
