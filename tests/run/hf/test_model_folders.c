// Which of a folder's files make the model: the weights that transformers reads, and an adapter.
#include <unistd.h>

#include "support/hub_server.h"
#include "support/layouts.h"
#include "support/model_files.h"
#include "support/rig.h"

#define GLM FIXTURES "/glm"
#define ADAPTER FIXTURES "/glm_adapter"

static void copy_file(const char *from, const char *to) {
    int64_t size;
    const char *bytes = read_file(from, &size);
    write_bytes(to, bytes, (size_t)size);
}

static void add_adapter(const char *adapter, const char *folder) {
    assert_ok(folder_create(folder, &error));
    copy_file(text_of("%s/adapter_config.json", adapter),
              text_of("%s/adapter_config.json", folder));
    copy_file(text_of("%s/adapter_model.safetensors", adapter),
              text_of("%s/adapter_model.safetensors", folder));
}

static void assert_has_pefts_logits(const char *weights) {
    const Arrays ours =
        probe_with(text_of("model.weights=%s precision=fp32 train.threads=1 loss.mtp=0", weights),
                   GLM "/batch.safetensors");
    const double error =
        relative_error(array_named(ours, "logits"),
                       array_named(arrays_read(ADAPTER "/expected.safetensors"), "logits"));
    CHECK(error < 1e-5, "the logits of %s are off by %g", weights, error);
}

// PEFT saved it, with fused experts, a router, an embedding, a whole head, patterns and rsLoRA.
static void an_adapter_beside_the_weights_is_applied(void **state) {
    copy_model("glm", "model");
    add_adapter(ADAPTER, "model");
    assert_has_pefts_logits("model");
    run_moxie(0, "export model merged --precision fp32");
    assert_false(path_exists("merged/adapter_config.json"));
    assert_has_pefts_logits("merged");

    const char *still = TWO_STEPS "model.weights=model optimizer.lr=0 optimizer.router_bias_rate=0";
    train_on(2, text_of("%s parallel.shard=parameters", still), "full");
    train_on(1, text_of("%s lora.rank=2", still), "lora");
    tree_remove(".", "model");
    assert_has_pefts_logits("full");
    run_moxie(0, "export lora base --adapters none --precision fp32");
    assert_has_pefts_logits("base");
    run_moxie(0, "export lora adapter --adapters peft");
    assert_string_equal(json_key("adapter/adapter_config.json", "base_model_name_or_path"), "null");
}

static void an_adapter_that_moxie_exported_is_applied_also_over_fp8(void **state) {
    run_moxie(0, "export " GLM " model --precision fp8");
    train_on(1, TWO_STEPS "model.weights=model lora.rank=2 lora.alpha=3 optimizer.lr=0.03", "run");
    run_moxie(0, "export run adapter --adapters peft");
    assert_contains(run_moxie(2, "export adapter out"), "a PEFT adapter but no config.json");
    add_adapter("adapter", "model");
    assert_arrays_agree(logits_of("model.weights=model"), logits_of("model.weights=run"), 0);
    run_moxie(0, "export model from_folder");
    run_moxie(0, "export run from_run");
    assert_same_model("from_folder", "from_run");

    json_file_update("model/adapter_config.json", "'use_rslora': true"); // PEFT would change it
    assert_contains(run_moxie(2, "export model out"), "rank and scale");
}

static void an_adapter_on_the_hub_or_in_its_cache_is_applied(void **state) {
    hub_server_start();
    serve_model(FIRST_COMMIT, GLM);
    add_adapter(ADAPTER, "served/" FIRST_COMMIT);
    assert_has_pefts_logits("org/model");
    setenv("HF_HUB_OFFLINE", "1", 1);
    assert_has_pefts_logits("org/model");
    unsetenv("HF_HUB_OFFLINE");

    serve_model(SECOND_COMMIT, GLM);
    add_adapter(ADAPTER, "served/" SECOND_COMMIT);
    json_file_update("served/" SECOND_COMMIT "/adapter_config.json",
                     "'base_model_name_or_path': 'org/other'");
    assert_contains(run_moxie(2, "export org/model@" SECOND_COMMIT " out"),
                    "another model, org/other");
}

static void an_adapter_that_would_mean_something_else_is_refused(void **state) {
    static const char *const CASES[][2] = {
        {"'peft_type': 'IA3'", "must be LORA"},
        {"'use_dora': true, 'lora_bias': true", "use_dora=true"},
        {"'use_dora': true, 'lora_bias': true", "lora_bias=true"},
        {"'init_lora_weights': 'pissa'", "init_lora_weights"},
        {"'layer_replication': [[0, 2]]", "layer_replication"},
        {"'a_later_variant': {'on': 1}", "a_later_variant"},
        {"'rank_pattern': {'(': 2}", "rank_pattern"},
        {"'r': 0", "r=0"},
        {"'r': 4", "does not match that weight"},
        {"'exclude_modules': ['wk']", "does not target"},
        {"'layers_to_transform': [0]", "does not target"},
        {"'target_modules': '.*_proj'", "does not target"},
    };
    copy_model("glm", "model");
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        add_adapter(ADAPTER, "model");
        json_file_update("model/adapter_config.json", CASES[i][0]);
        assert_contains(run_moxie(2, "export model out"), CASES[i][1]);
    }
    copy_model("deepseek_v3", "other");
    add_adapter(ADAPTER, "other");
    assert_contains(run_moxie(2, "export other out"), "the model does not have");
    assert_int_equal(unlink("other/adapter_model.safetensors"), 0);
    assert_contains(run_moxie(2, "export other out"), "has no adapter_model.safetensors");
}

static void the_named_file_comes_before_the_single_file_and_the_index(void **state) {
    copy_model("glm", "model"); // with an index
    train_on(1, TWO_STEPS "model.weights=model optimizer.lr=0.03", "run");
    run_moxie(0, "export run tuned");
    copy_file("tuned/model.safetensors", "model/model.safetensors");
    assert_arrays_agree(logits_of("model.weights=model"), logits_of("model.weights=tuned"), 0);

    json_file_update("model/config.json", "'transformers_weights': '0.safetensors'");
    train_on(1, TWO_STEPS "model.weights=model lora.rank=2", "lora");
    run_moxie(0, "export lora out --adapters none");
    assert_same_model("out", GLM);
    assert_string_equal(json_key("out/config.json", "transformers_weights"), "absent");

    json_file_update("model/config.json", "'transformers_weights': '../tuned/model.safetensors'");
    assert_contains(run_moxie(2, "export model new"), "is not a file in");
}

static void a_quantization_that_cannot_be_read_is_named(void **state) {
    ModelFiles model = model_files_read(GLM);
    blob_remove(&model, "model.layers.1.mlp.experts.0.up_proj.weight");
    blob_add(&model, "model.layers.1.mlp.experts.0.up_proj.weight_packed", DTYPE_I32,
             (Shape){2, {9, 4}});
    model_files_write(&model, "model", 1);
    json_file_update("model/config.json", "'quantization_config': {'quant_method': "
                                          "'compressed-tensors', 'format': 'pack-quantized'}");
    assert_contains(run_moxie(2, "train " TWO_STEPS "model.weights=model out=run"),
                    "is quantized (compressed-tensors, pack-quantized)");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(an_adapter_beside_the_weights_is_applied),
        TEST(an_adapter_that_moxie_exported_is_applied_also_over_fp8),
        HUB_TEST(an_adapter_on_the_hub_or_in_its_cache_is_applied),
        TEST(an_adapter_that_would_mean_something_else_is_refused),
        TEST(the_named_file_comes_before_the_single_file_and_the_index),
        TEST(a_quantization_that_cannot_be_read_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
