// Where a recipe's model and tokenizer come from, when they are on this machine.
#include <sys/stat.h>
#include <unistd.h>

#include "run/recipe/load.h"
#include "support/process.h"
#include "support/rig.h"
#include "support/tokenizers.h"

static const char *located(const char *file, const char *settings) {
    Recipe recipe;
    assert_ok(load_settings(&recipe, file, settings, NULL, &error) &&
              recipe_locate(&recipe, NULL, &error));
    const char *yaml = keep(recipe_to_yaml(&recipe));
    recipe_free(&recipe);
    return yaml;
}

static const char *shape_of(const char *yaml) {
    return strstr(yaml, "  model_type:");
}

static const char *tokenizer_line(const char *path) {
    return text_of("tokenizer: \"%s\"\n", (char *)keep(path_absolute(path)));
}

static void write_model(const char *folder, const char *tokenizer) {
    mkdir(folder, 0777);
    write_text(text_of("%s/config.json", folder), read_file(FIXTURES "/glm/config.json", NULL));
    if (tokenizer)
        write_text(text_of("%s/%s", folder, tokenizer), "{}");
}

static void a_run_gives_its_model(void **state) {
    run_moxie(0, "train " SMALL_MODEL "data.mock=true train.steps=1 model.index_topk_pattern=FSFS "
                 "model.num_hidden_layers=4 model.rope_scaling={type:\tyarn,factor:\t4} out=run");
    const char *shape = shape_of(read_file("run/recipe.yaml", NULL));
    assert_string_equal(shape_of(located(NULL, "model.weights=run")), shape);
    assert_string_equal(shape_of(located(NULL, "model.config=run")), shape);
    assert_contains(located(NULL, "model.config=run"), "weights: null");
    assert_contains(located(NULL, "model.weights=run"), "  steps: 1000\n");
    const char *cut = located(NULL, "model.weights=run model.num_hidden_layers=2");
    assert_contains(cut, "indexer_types: [full, shared]");
    assert_contains(cut, "model.num_hidden_layers was 4");
    assert_contains(located(NULL, "model.config=" FIXTURES "/run_v1"), "model_type");

    assert_contains(run_moxie(2, "train model.weights=run data.mock=true out=./run/"),
                    "model.weights and `out` are both");
    write_text("run/recipe.yaml", "model: {hidden_size: 8}\n");
    assert_contains(run_moxie(2, "plan model.config=run"), "Moxie did not write it");
}

static void the_tokenizer_is_that_of_the_weights(void **state) {
    write_model("plain", NULL);
    write_model("json", "tokenizer.json");
    write_model("ranks", "tiktoken.model");
    assert_contains(located(NULL, "model.config=json"), "tokenizer: \"bytes\"");
    assert_contains(located(NULL, "model.weights=plain"), "tokenizer: \"bytes\"");
    assert_contains(located(NULL, "model.weights=json"), tokenizer_line("json"));
    assert_contains(located(NULL, "model.weights=ranks"), tokenizer_line("ranks"));
    assert_contains(located(NULL, "model.weights=json data.tokenizer=Bytes"), "tokenizer: \"bytes");

    mkdir("run", 0777);
    write_text("run/recipe.yaml",
               text_of("%s\n%s", RUN_RECIPE_HEADING,
                       located(NULL, "model.weights=json data.tokenizer=bytes")));
    Recipe resumed;
    const StringList words = split_words("model.weights=json out=run");
    assert_ok(recipe_load_to_resume(&resumed, NULL, &words, 1, NULL, &error));
    assert_string_equal(resumed.data.tokenizer, "bytes");
    recipe_free(&resumed);
    assert_contains(located(NULL, "model.weights=run"), "tokenizer: \"bytes\"");
    write_model("run/base", "tokenizer.json");
    assert_contains(located(NULL, "model.weights=run"), tokenizer_line("run"));
}

static void a_large_vocabulary_is_not_given_bytes_in_silence(void **state) {
    write_model("plain", NULL);
    write_corpus("text");
    const char *data = "data model.weights=plain data.path=text";
    assert_contains(run_moxie(2, "%s model.vocab_size=300", data), "set data.tokenizer");
    run_moxie(0, "%s model.vocab_size=300 data.tokenizer=bytes", data);
    run_moxie(0, "%s model.vocab_size=256", data);
}

static void a_run_outlives_the_source_of_its_tokenizer(void **state) {
    const char *begin = "train " SMALL_MODEL "model.vocab_size=290 data.path=text.txt "
                        "data.tokenizer=words train.threads=1 out=first";
    write_corpus("text.txt");
    write_tokenizer("words", CHATML_SPECIALS);
    run_moxie(0, "%s train.steps=1", begin);
    run_moxie(0, "export first model");
    run_moxie(0, "train model.weights=model data.path=text.txt lora.rank=2 train.seq_len=16 "
                 "train.threads=1 train.steps=1 out=tuned");

    assert_int_equal(rename("first/base", "base"), 0);
    assert_contains(located(NULL, "model.weights=first"), tokenizer_line("words"));
    assert_int_equal(rename("words", "gone"), 0);
    assert_contains(run_moxie(2, "generate first"), "/words is not a file");
    assert_int_equal(rename("base", "first/base"), 0);
    for (int steps = 2; steps <= 3; steps++)
        assert_contains(run_moxie(0, "%s train.steps=%d", begin, steps), "the run's own copy");

    assert_int_equal(rename("model", "bare"), 0);
    assert_contains(run_moxie(0, "train tuned/recipe.yaml train.steps=2"), "step 2/2");
    assert_int_equal(rename("tuned", "moved"), 0);
    assert_contains(run_moxie(0, "train moved/recipe.yaml train.steps=3"), "step 3/3");

    assert_int_equal(unlink("bare/tokenizer.json"), 0);
    assert_contains(run_moxie(2, "generate bare --max-tokens 1"), "set data.tokenizer");
}

static void a_tokenizer_may_be_beside_its_recipe(void **state) {
    write_model("project", "tokenizer.json");
    write_text("project/a.yaml", "data: {tokenizer: tokenizer.json}\n");
    assert_contains(located("project/a.yaml", ""), tokenizer_line("project/tokenizer.json"));
    write_text("project/bytes", "not meant");
    write_text("project/a.yaml", "data: {tokenizer: bytes}\n");
    assert_contains(located("project/a.yaml", ""), "tokenizer: \"bytes\"");

    assert_int_equal(symlink("project/tokenizer.json", "link.json"), 0);
    assert_contains(located(NULL, "data.tokenizer=link.json"), "/link.json\"");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_run_gives_its_model),
        TEST(the_tokenizer_is_that_of_the_weights),
        TEST(a_large_vocabulary_is_not_given_bytes_in_silence),
        TEST(a_run_outlives_the_source_of_its_tokenizer),
        TEST(a_tokenizer_may_be_beside_its_recipe),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
