// Checks that transformers would compute the same results from an export as Moxie does, and that an
// export overwrites no file that Moxie did not write.
#include <unistd.h>

#include "support/layouts.h"
#include "support/model_files.h"
#include "support/rig.h"

#define GLM FIXTURES "/glm"
#define HALVES "model.rope_interleave=false model.indexer_rope_interleave=false "
#define PROJECTION "model.layers.0.self_attn.o_proj.weight"

// The fixture's config has the RoPE layouts that transformers always uses, so it must fit the
// export.
static void rope_is_permuted_into_transformers_layouts(void **state) {
    static const char *const CASES[][2] = {
        {"glm", HALVES},
        {"mtp", HALVES},
        {"deepseek_v32", "model.rope_interleave=false model.indexer_rope_interleave=true"},
        {"deepseek_v2_lite", "model.rope_interleave=false"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const char *model = text_of(FIXTURES "/%s", CASES[i][0]),
                   *loss = strcmp(CASES[i][0], "mtp") ? "" : "loss.mtp=1";
        run_moxie(0, "export %s out --overwrite %s", model, CASES[i][1]);
        const Arrays expected =
            logits_of(text_of("model.weights=%s %s %s", model, CASES[i][1], loss));
        assert_arrays_agree(logits_of(text_of("model.weights=out %s", loss)), expected, 1e-5);
        assert_arrays_agree(logits_of(text_of("model.weights=out model.config=%s %s", model, loss)),
                            expected, 1e-5);
    }
}

static void rope_is_permuted_in_adapters_and_their_base(void **state) {
    train_on(1, TWO_STEPS HALVES "model.weights=" GLM " lora.rank=2 optimizer.lr=0.03", "run");
    run_moxie(0, "export run adapter --adapters peft");
    assert_string_equal(json_key("adapter/adapter_config.json", "base_model_name_or_path"), "null");
    run_moxie(0, "export run base --adapters none");
    assert_int_equal(rename("adapter/adapter_config.json", "base/adapter_config.json"), 0);
    assert_int_equal(rename("adapter/adapter_model.safetensors", "base/adapter_model.safetensors"),
                     0);
    assert_arrays_agree(logits_of("model.weights=base"), logits_of("model.weights=run"), 1e-5);
}

static void what_transformers_would_compute_otherwise_is_refused(void **state) {
    static const char *const CASES[][2] = {
        {"deepseek_v3", "model.scoring_func=softmax"},
        {"deepseek_v2", "model.scoring_func=sigmoid"},
        {"glm", "model.topk_method=greedy"},
        {"deepseek_v3", "model.mlp_layer_types=sparse,dense"},
        {"deepseek_v32", "model.indexer_types=full,shared"},
        {"deepseek_v3", "model.n_group=6"},
        {"deepseek_v2", "model.hidden_size=28"},
        {"glm", "model.latent_norm_eps=1e-3"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const char *run = text_of("run%zu", i), *key = CASES[i][1];
        train_on(1, text_of(TWO_STEPS "model.config=" FIXTURES "/%s %s", CASES[i][0], key), run);
        const char *output = run_moxie(2, "export %s out", run);
        assert_contains(output, "transformers would not run an export");
        assert_contains(output, text_of("%.*s", (int)strcspn(key, "="), key));
        assert_false(path_exists("out"));
    }
    // The model types that those messages recommend can be exported.
    run_moxie(0, "export run3 lite model.model_type=glm4_moe_lite");
    assert_arrays_agree(logits_of("model.weights=lite"), logits_of("model.weights=run3"), 0);
    run_moxie(0, "export run4 glm model.model_type=glm_moe_dsa");
    assert_arrays_agree(logits_of("model.weights=glm"), logits_of("model.weights=run4"), 1e-5);
}

static void the_config_has_a_version_and_keeps_the_latent_epsilon(void **state) {
    train_on(1, SMALL_MODEL TWO_STEPS, "run");
    assert_contains(run_moxie(0, "export run out"), "transformers always uses 1e-6");
    assert_contains(json_key("out/config.json", "transformers_version"), "\"5.");
    assert_arrays_agree(logits_of("model.weights=out"), logits_of("model.weights=run"), 0);
    train_on(1, SMALL_MODEL TWO_STEPS "model.latent_norm_eps=1e-6", "theirs");
    assert_lacks(run_moxie(0, "export theirs same"), "transformers");
    assert_arrays_agree(logits_of("model.weights=same"), logits_of("model.weights=theirs"), 0);

    copy_model("deepseek_v3", "model");
    json_file_update("model/config.json",
                     "'transformers_version': null, 'head_dim': 99, 'pad_token_id': 99, "
                     "'num_key_value_heads': null, 'layer_types': ['full_attention']");
    run_moxie(0, "export model mended");
    const char *config = "mended/config.json";
    assert_contains(json_key(config, "transformers_version"), "\"5.");
    assert_string_equal(json_key(config, "head_dim"), "absent");
    assert_string_equal(json_key(config, "layer_types"), "absent");
    assert_string_equal(json_key(config, "pad_token_id"), "null");
    assert_string_equal(json_key(config, "num_key_value_heads"), "3");
}

static void a_stale_quantization_config_has_no_effect(void **state) {
    static const char *const STALE[] = {"'quant_method': 'fp8', 'modules_to_not_convert': ['x']",
                                        "'quant_method': 'compressed-tensors'"};
    run_moxie(0, "export " GLM " expected --precision fp8");
    const ModelFiles expected = model_files_read("expected");
    assert_int_equal(blob_named(&expected, PROJECTION)->dtype, DTYPE_E4M3);
    copy_model("glm", "model");
    for (size_t i = 0; i < COUNT_OF(STALE); i++) {
        json_file_update("model/config.json", text_of("'quantization_config': {%s}", STALE[i]));
        run_moxie(0, "export model out --overwrite --precision fp8");
        assert_same_model("out", "expected");
        assert_string_equal(json_key("out/config.json", "quantization_config"),
                            json_key("expected/config.json", "quantization_config"));
        run_moxie(0, "export model out --overwrite");
        assert_string_equal(json_key("out/config.json", "quantization_config"), "absent");
    }
}

// The matrix has 144 rows, which are stored as blocks of 128 and 16 rows. transformers would read
// them as two blocks of 72.
static void a_matrix_whose_blocks_are_ambiguous_has_one_scale(void **state) {
    train_on(1, SMALL_MODEL TWO_STEPS "model.hidden_size=144 model.num_hidden_layers=1", "run");
    run_moxie(0, "export run out --precision fp8");
    const ModelFiles out = model_files_read("out");
    const Array scales = blob_values(blob_named(&out, PROJECTION "_scale_inv"));
    assert_true(scales.count == 2 && scales.values[0] == scales.values[1]);
}

static void weights_that_are_not_finite_are_refused(void **state) {
    static const Dtype TYPES[] = {DTYPE_F32, DTYPE_BF16, DTYPE_F16};
    static const char *const PRECISIONS[] = {"auto", "fp32", "fp8"};
    ModelFiles model = model_files_read(GLM);
    Blob *blob = blob_named(&model, PROJECTION);
    const Array values = blob_values(blob);
    for (size_t i = 0; i < COUNT_OF(TYPES); i++) {
        values.values[values.count - 1] = i % 2 ? NAN : -INFINITY;
        blob_set(blob, TYPES[i], values.values);
        model_files_write(&model, "model", 1);
        for (size_t j = 0; j < COUNT_OF(PRECISIONS); j++)
            assert_contains(run_moxie(2, "export model out --precision %s", PRECISIONS[j]),
                            PROJECTION " is not finite");
        assert_false(path_exists("out"));
    }
}

static void only_an_exports_own_files_are_overwritten(void **state) {
    static const char *const THEIRS[] = {"config.json", "tokenizer.json", "LICENSE",
                                         "adapter_config.json", "model-1-of-9.safetensors"};
    copy_model("glm", "licensed");
    write_text("licensed/LICENSE", "terms");
    for (size_t i = 0; i < COUNT_OF(THEIRS); i++) {
        const char *path = text_of("out/%s", THEIRS[i]);
        run_moxie(0, "export " GLM " out --overwrite");
        write_text(path, "mine");
        assert_contains(run_moxie(2, "export licensed out --overwrite"),
                        text_of("remove them: %s\n", THEIRS[i]));
        assert_string_equal(read_file(path, NULL), "mine");
        assert_int_equal(unlink(path), 0);
    }
    run_moxie(0, "export licensed out --overwrite");
    run_moxie(0, "export " GLM " out --overwrite");
    assert_false(path_exists("out/LICENSE"));

    assert_contains(run_moxie(2, "export " FIXTURES "/mtp licensed --overwrite"), "config.json");
    assert_same_model("licensed", GLM);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(rope_is_permuted_into_transformers_layouts),
        TEST(rope_is_permuted_in_adapters_and_their_base),
        TEST(what_transformers_would_compute_otherwise_is_refused),
        TEST(the_config_has_a_version_and_keeps_the_latent_epsilon),
        TEST(a_stale_quantization_config_has_no_effect),
        TEST(a_matrix_whose_blocks_are_ambiguous_has_one_scale),
        TEST(weights_that_are_not_finite_are_refused),
        TEST(only_an_exports_own_files_are_overwritten),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
