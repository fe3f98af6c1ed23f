// What a LoRA run saves, and its export as a merged model or as a PEFT adapter.
#include <unistd.h>

#include "support/choices.h"
#include "support/hub_server.h"
#include "support/layouts.h"
#include "support/model_files.h"
#include "support/rig.h"

#define MTP FIXTURES "/mtp" // two layers, and two more for MTP
#define LORA TWO_MOCK_STEPS "precision=fp32 lora.rank=2 lora.alpha=3 optimizer.lr=0.03 "

static void a_lora_run_saves_adapters_and_keeps_the_rest(void **state) {
    const ModelFiles model = model_files_read(MTP);
    model_files_write(&model, "model", 2);
    train_on(1, LORA "model.weights=model train.steps=4", "whole");
    train_on(1, LORA "model.weights=model train.steps=4 train.stop_after=2", "run");
    const ModelFiles saved = model_files_read("run/checkpoints/step-000000000002");
    for (size_t i = 0; i < saved.count; i++)
        assert_contains(saved.items[i].name, ".lora_");

    assert_int_equal(rename("model", "moved"), 0);
    train_recipe_on(1, "run/recipe.yaml", "train.stop_after=4", "run");
    assert_same_metric("run", "whole", "loss");
}

static void adapters_are_exported_merged_or_alone(void **state) {
    train_on(1, LORA "model.weights=" MTP, "run");
    run_moxie(0, "export run merged --precision fp32");
    run_moxie(0, "export run adapters --adapters peft");
    run_moxie(0, "export run frozen --adapters none");
    assert_same_model("frozen", MTP);
    record_choices(FP32_DRIFT);
    const Arrays adapted = logits_of("model.weights=run lora.rank=2 lora.alpha=3");
    replay_choices();
    assert_arrays_agree(logits_of("model.weights=merged"), adapted, 1e-5);
    forget_choices();
    assert_arrays_agree(logits_of("model.weights=run lora.rank=5"),
                        logits_of("model.weights=merged"), 0);
    assert_true(relative_error(array_named(logits_of("model.weights=frozen"), "logits"),
                               array_named(adapted, "logits")) > 0.01);

    const ModelFiles peft = model_files_read("adapters");
    const Arrays saved = arrays_without(
        arrays_read("run/checkpoints/step-000000000002/rank-00000.safetensors"), "adam_");
    assert_int_equal(peft.count, saved.count);
    for (const Array *a = saved.items; a < saved.items + saved.count; a++)
        assert_true(
            relative_error(blob_values(blob_named(&peft, text_of("base_model.model.%s", a->name))),
                           *a) == 0);
    const char *config = "adapters/adapter_config.json";
    assert_string_equal(json_key(config, "lora_alpha"), "3");
    assert_contains(json_key(config, "base_model_name_or_path"), "/fixtures/mtp");
    assert_contains(json_key(config, "target_modules"), "\"kv_b_proj\"");

    // A run with the same lora.* settings continues the adapters without merging them.
    train_on(1, LORA "model.weights=run optimizer.lr=0", "next");
    run_moxie(0, "export next again --adapters peft");
    assert_same_model("again", "adapters");
}

static void adapters_neither_replace_their_base_nor_name_a_wrong_one(void **state) {
    run_moxie(0, "export " MTP " model");
    train_on(1, LORA "model.weights=model model.rope_theta=77", "run");
    assert_contains(run_moxie(2, "export run model --adapters peft --overwrite"),
                    "the base model of these adapters");
    assert_same_model("model", MTP);
    assert_contains(run_moxie(0, "export run adapters --adapters peft"), "--adapters none");
    assert_string_equal(json_key("adapters/adapter_config.json", "base_model_name_or_path"),
                        "null");
}

static void a_model_on_the_hub_is_converted_and_named_as_a_base(void **state) {
    hub_server_start();
    serve_model(FIRST_COMMIT, MTP);
    serve_file(FIRST_COMMIT, "LICENSE", "terms", 5);
    assert_null(strstr(run_moxie(0, "export org/model copy"), "left out"));
    assert_same_model("copy", MTP);
    run_moxie(0, "train " LORA "model.weights=org/model out=run");
    run_moxie(0, "export run adapters --adapters peft");
    const char *config = "adapters/adapter_config.json";
    assert_string_equal(json_key(config, "base_model_name_or_path"), "\"org/model\"");
    assert_string_equal(json_key(config, "revision"), "\"" FIRST_COMMIT "\"");
    assert_string_equal(read_file("adapters/LICENSE", NULL), "terms");
}

// The fixture is a LoRA run after two steps, whose starting model is gone.
static void a_run_with_a_version_1_base_resumes(void **state) {
    static const double LOSSES[] = {2.7149243354797363, 2.7303690910339355};
    assert_int_equal(symlink(FIXTURES "/base_v1", "stored"), 0);
    assert_int_equal(finish(start_command("cp -rL stored run")).status, 0);
    const char *log = run_moxie(0, "train run/recipe.yaml train.stop_after=4");
    for (int i = 0; i < 2; i++)
        assert_near(read_metric("run", "loss").values[2 + i], LOSSES[i], 1e-5);

    run_moxie(0, "export run adapters --adapters peft");
    const Arrays saved = arrays_read("adapters/adapter_model.safetensors");
    long long elements = 0;
    for (size_t i = 0; i < saved.count; i++)
        elements += saved.items[i].count;
    assert_contains(log, text_of("(%lld trained)", elements));
    write_bytes("run/base/linked-00000.safetensors", "overwritten", 11);
    assert_contains(run_moxie(2, "export run out"), "has changed since the run began");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_lora_run_saves_adapters_and_keeps_the_rest),
        TEST(adapters_are_exported_merged_or_alone),
        TEST(adapters_neither_replace_their_base_nor_name_a_wrong_one),
        HUB_TEST(a_model_on_the_hub_is_converted_and_named_as_a_base),
        TEST(a_run_with_a_version_1_base_resumes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
