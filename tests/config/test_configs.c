// Tests that a config.json is read as transformers reads it, with the defaults of its model type.
#include <unistd.h>

#include "support/model_files.h"
#include "support/process.h"
#include "support/rig.h"

#define YARN "'factor': 4, 'original_max_position_embeddings': 16"

static void write_config(const char *type, const char *members) {
    unlink("config.json");
    json_file_update("config.json", text_of("'model_type': '%s'", type));
    json_file_update("config.json", members);
}

static const char *value_of(const char *key, const char *settings) {
    Recipe recipe;
    assert_ok(load_settings(&recipe, NULL, settings, NULL, &error));
    const char *value = keep(setting_describe(setting_find(SETTINGS, key), &recipe));
    recipe_free(&recipe);
    return value;
}

static const char *refusal_of(const char *settings) {
    Recipe recipe;
    Error error;
    CHECK(!load_settings(&recipe, NULL, settings, NULL, &error), "%s was accepted", settings);
    assert_int_equal(error.kind, ERROR_INPUT);
    return text_of("%s", error.message);
}

static void unknown_keys_are_copied_into_exports(void **state) {
    copy_model("glm", "model");
    json_file_update("model/config.json",
                     "'unsloth_fixed': true, 'Hidden_Size': 3, 'weights': 'x', 'config': 1, "
                     "'rope_parameters.rope_theta': 5, 'task_specific_params': {'a': [{}]}");
    assert_arrays_agree(logits_of("model.weights=model"),
                        logits_of("model.weights=" FIXTURES "/glm"), 0);
    const char *train = "train data.mock=true train.seq_len=8 train.steps=1 train.threads=1";
    run_moxie(0, "%s model.weights=model out=tuned", train);
    run_moxie(0, "%s model.config=model/config.json out=new", train);
    for (const char *const *from = (const char *[]){"model", "tuned", "new", NULL}; *from; from++) {
        run_moxie(0, "export %s out --overwrite", *from);
        assert_string_equal(json_key("out/config.json", "unsloth_fixed"), "true");
        assert_string_equal(json_key("out/config.json", "task_specific_params"), "{\"a\":[{}]}");
    }
    assert_contains(refusal_of("model.config=model model.unsloth_fixed=true"), "unknown key");
    assert_contains(refusal_of("model.config=model model.hiden_size=8"), "model.hidden_size?");
}

static void one_key_overrides_another_as_in_transformers(void **state) {
    static const char *const CASES[][4] = {
        {"glm_moe_dsa", "'rope_parameters': {'rope_theta': 7}, 'rope_theta': 9",
         "rope_parameters.rope_theta", "7"},
        {"glm_moe_dsa", "'rope_scaling': {'type': 'default'}, 'rope_parameters': {'rope_theta': 7}",
         "rope_parameters.rope_theta", "10000"},
        {"glm_moe_dsa", "'rope_parameters': {'rope_theta': 7}, 'rope_scaling': {}",
         "rope_parameters.rope_theta", "7"},
        {"deepseek_v3", "'rope_scaling': {'rope_type': 'default', 'type': 'yarn', 'other': 1}",
         "rope_parameters.rope_type", "default"},
        {"deepseek_v3", "'rope_scaling': {'type': 'yarn', 'beta_fast': null, " YARN "}",
         "rope_parameters.beta_fast", "32"},
        {"deepseek_v3",
         "'original_max_position_embeddings': 9, 'rope_scaling': {'type': 'yarn', " YARN "}",
         "rope_parameters.original_max_position_embeddings", "9"},
        {"glm_moe_dsa", "'num_experts': 16, 'n_routed_experts': 32", "n_routed_experts", "16"},
        {"deepseek_v3", "'n_routed_experts': 32, 'num_experts': 16", "n_routed_experts", "32"},
        {"deepseek_v3", "'num_local_experts': 16, 'n_routed_experts': 32", "n_routed_experts",
         "16"},
        {"deepseek_v3", "'num_nextn_predict_layers': 2, 'num_mtp_layers': 1",
         "num_nextn_predict_layers", "2"},
        {"glm4_moe_lite", "'head_dim': 8, 'qk_rope_head_dim': 4", "qk_rope_head_dim", "8"},
        {"glm_moe_dsa", "'head_dim': 8, 'qk_rope_head_dim': 4", "qk_rope_head_dim", "4"},
        {"deepseek_v3", "'norm_topk_prob': null", "norm_topk_prob", "false"},
        {"glm_moe_dsa", "'num_hidden_layers': 2, 'index_topk_pattern': ['full', 'shared']",
         "indexer_types", "full, shared"},
        {"llama", "'hidden_size': 96, 'num_attention_heads': 6, 'head_dim': null", "head_dim",
         "16"},
        {"llama", "'num_attention_heads': 16", "num_key_value_heads", "16"},
        {"llama", "'pad_token_id': -1, 'kv_lora_rank': null", "pad_token_id", "null"},
        {"llama", "'rope_scaling': {'type': 'linear', 'factor': 2}", "rope_parameters.factor", "2"},
        {"qwen2", "'num_attention_heads': 64", "num_key_value_heads", "32"},
        {"qwen2", "'num_attention_heads': 64, 'num_key_value_heads': null", "num_key_value_heads",
         "64"},
        {"qwen3", "'hidden_size': 1024", "head_dim", "128"},
        {"qwen3_moe", "'hidden_size': 1024", "head_dim", "32"},
        {"qwen3_moe", "'num_experts': 16", "n_routed_experts", "16"},
        {"qwen3_moe", "'num_local_experts': 16, 'num_experts': 32", "n_routed_experts", "16"},
        {"qwen3_moe", "'router_aux_loss_coef': 0.5", "aux_loss_alpha", "0.5"},
        {"qwen3_moe", "'num_hidden_layers': 4, 'decoder_sparse_step': 2, 'mlp_only_layers': [3]",
         "mlp_layer_types", "dense, sparse, dense, dense"},
        {"glm4_moe", "'head_dim': 8, 'rope_parameters': {'rope_theta': 7}",
         "rope_parameters.partial_rotary_factor", "0.5"},
        {"glm4_moe", "'head_dim': 8, 'partial_rotary_factor': null",
         "rope_parameters.partial_rotary_factor", "1"},
        {"glm4_moe",
         "'head_dim': 8, 'partial_rotary_factor': 1, 'rope_parameters': {'partial_rotary_factor': "
         "0.25}",
         "rope_parameters.partial_rotary_factor", "0.25"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        write_config(CASES[i][0], CASES[i][1]);
        const char *value = value_of(text_of("model.%s", CASES[i][2]), "model.config=.");
        CHECK(strcmp(value, CASES[i][3]) == 0, "%s gave %s", CASES[i][1], value);
    }
}

static void all_problems_come_in_one_message(void **state) {
    static const char *const PROBLEMS[][2] = {
        {"'hidden_act': 'gelu'", "model.hidden_act: 'gelu'"},
        {"'attention_bias': true", "model.attention_bias"},
        {"'is_causal': false", "model.is_causal"},
        {"'sliding_window': 128", "model.sliding_window"},
        {"'per_layer_config': {'1': {'hidden_size': 8}}", "model.per_layer_config"},
        {"'configuration_files': ['config.5.0.0.json']", "model.configuration_files"},
        {"'rope_parameters': {'full_attention': {'rope_theta': 7}}", "rope_parameters.rope_type"},
        {"'num_key_value_heads': 2", "must equal num_attention_heads"},
        {"'qk_rope_head_dim': 7", "must be even"},
        {"'n_group': 3", "must divide"},
        {"'q_lora_rank': null", "cannot be null"},
    };
    write_config("glm_moe_dsa", "'attention_chunk_size': null");
    for (size_t i = 0; i < COUNT_OF(PROBLEMS); i++)
        json_file_update("config.json", PROBLEMS[i][0]);
    const char *message = refusal_of("model.config=.");
    size_t lines = 1;
    for (const char *end = message; (end = strchr(end + 1, '\n'));)
        lines++;
    for (size_t i = 0; i < COUNT_OF(PROBLEMS); i++)
        assert_contains(message, PROBLEMS[i][1]);
    assert_int_equal(lines, COUNT_OF(PROBLEMS));

    // A problem that is only a consequence of another one is not reported.
    assert_lacks(refusal_of("model.qk_rope_head_dim=wide"), "\n");
    json_file_update("config.json", "'model_type': 'qwen3_next'");
    assert_lacks(refusal_of("model.config=."), "\n");
    assert_contains(refusal_of("model.config=."), "'qwen3_next' is not supported");
}

static void a_gqa_models_problems_come_in_one_message(void **state) {
    write_config("qwen3",
                 "'num_key_value_heads': 5, 'head_dim': 7, 'mlp_bias': true, 'hidden_act': 'gelu', "
                 "'layer_types': ['full_attention', 'linear_attention'], "
                 "'rope_scaling': {'rope_type': 'llama3', 'factor': 8}");
    const char *message = refusal_of("model.config=.");
    static const char *const CAUSES[] = {
        "num_key_value_heads (5)",      "head_dim (7)",   "mlp_bias", "'gelu'",
        "layer 1 has linear_attention", "low_freq_factor"};
    for (size_t i = 0; i < COUNT_OF(CAUSES); i++)
        assert_contains(message, CAUSES[i]);
    assert_contains(refusal_of("model.config=qwen3-8b model.partial_rotary_factor=0.5"),
                    "must be 1");
    assert_contains(refusal_of("model.config=qwen3-8b model.rope_scaling.type=dynamic"),
                    "'dynamic'");
    assert_contains(refusal_of("model.config=deepseek-v3 model.rope_scaling.type=linear"),
                    "in MLA");
}

static void each_type_has_its_own_biases_and_norms(void **state) {
    static const struct {
        const char *type, *members;
        bool qkv_bias, o_bias, qk_norm;
    } CASES[] = {
        {"llama", "'use_qk_norm': true", false, false, false},
        {"llama", "'attention_bias': true", true, true, false},
        {"qwen2", "'attention_bias': false", true, false, false},
        {"qwen2", "'attention_bias': true", true, false, false},
        {"qwen3", "'attention_bias': true, 'use_qk_norm': false", true, true, true},
        {"qwen3_moe", "'attention_bias': null", false, false, true},
        {"glm4_moe", "'head_dim': 8, 'attention_bias': true", true, false, false},
        {"glm4_moe", "'head_dim': 8, 'use_qk_norm': true", false, false, true},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        Recipe r;
        write_config(CASES[i].type, CASES[i].members);
        assert_ok(load_settings(&r, NULL, "model.config=.", NULL, &error));
        CHECK(r.model.qkv_bias == CASES[i].qkv_bias && r.model.o_bias == CASES[i].o_bias &&
                  r.model.use_qk_norm == CASES[i].qk_norm,
              "%s with %s", CASES[i].type, CASES[i].members);
        recipe_free(&r);
    }
}

static void a_sliding_window_is_refused_only_if_a_layer_uses_it(void **state) {
    static const char *const CASES[][3] = {
        {"qwen2", "'sliding_window': 64"},
        {"qwen2", "'use_sliding_window': true, 'max_window_layers': 32"},
        {"qwen2", "'use_sliding_window': true, 'sliding_window': null"},
        {"qwen2", "'use_sliding_window': true, 'sliding_window': 32768"},
        {"qwen3", "'use_sliding_window': true, 'max_window_layers': 0, 'num_hidden_layers': 1, "
                  "'layer_types': ['full_attention']"},
        {"qwen2", "'use_sliding_window': true", "sliding-window attention"},
        {"qwen3", "'layer_types': ['sliding_attention']", "sliding_attention"},
        {"qwen3_moe", "'use_sliding_window': true, 'max_window_layers': 24", "sliding-window"},
        {"llama", "'sliding_window': 64", "sliding-window"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        write_config(CASES[i][0], CASES[i][1]);
        if (CASES[i][2])
            assert_contains(refusal_of("model.config=."), CASES[i][2]);
        else
            assert_string_equal(value_of("model.model_type", "model.config=."), CASES[i][0]);
    }
}

static void only_kimis_wrapper_gives_its_text_model(void **state) {
    static const char TEXT[] =
        "'hidden_size': 8, 'text_config': {'model_type': 'kimi_k2', 'hidden_size': 24}";
    write_config("kimi_k25", TEXT);
    assert_string_equal(value_of("model.model_type", "model.config=."), "kimi_k2");
    assert_string_equal(value_of("model.hidden_size", "model.config=."), "24");
    write_config("kimi_vl", TEXT);
    assert_contains(refusal_of("model.config=."), "'kimi_vl' is not supported");
}

static void a_setting_of_another_type_is_noted_and_left_out(void **state) {
    static const char *const CASES[][3] = {
        {"smollm2-135m", "model.kv_lora_rank", "8"},
        {"smollm2-135m", "model.n_routed_experts", "8"},
        {"smollm2-135m", "loss.balance", "0.1"},
        {"smollm2-135m", "train.attention", "absorbed"},
        {"qwen3-30b-a3b", "model.n_shared_experts", "1"},
        {"qwen3-8b optimizer.name=muon", "optimizer.qk_clip", "50"},
        {"glm-5.2", "model.use_qk_norm", "true"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const char *key = CASES[i][1],
                   *output = run_moxie(0, "recipes %s %s=%s", CASES[i][0], key, CASES[i][2]);
        assert_contains(output, text_of("%s has no effect", key));
        assert_lacks(output, text_of("  %s:", strchr(key, '.') + 1));
    }
}

static void lora_targets_are_those_of_the_model(void **state) {
    assert_string_equal(value_of("lora.targets", "model.config=qwen3-8b lora.rank=2"),
                        "attention, mlp");
    assert_string_equal(
        value_of("lora.targets", "model.config=glm-4.5 lora.rank=2 lora.targets=v_proj,q_proj"),
        "q_proj, v_proj");
    static const char *const REFUSED[][3] = {
        {"qwen3-8b", "kv_b_proj", "no kv_b_proj"},
        {"qwen3-8b", "experts", "no experts"},
        {"glm-5.2 model.num_hidden_layers=3", "experts", "no experts"}, // all 3 layers are dense
        {"qwen3-30b-a3b", "mlp", "no dense MLPs"},
        {"deepseek-v2-lite", "q_proj,v_proj", "no v_proj"},
    };
    for (size_t i = 0; i < COUNT_OF(REFUSED); i++)
        assert_contains(refusal_of(text_of("model.config=%s lora.rank=2 lora.targets=%s",
                                           REFUSED[i][0], REFUSED[i][1])),
                        REFUSED[i][2]);
    assert_contains(run_moxie(0, "recipes qwen3-8b lora.rank=2 lora.targets=mlp,experts"),
                    "no experts");
    assert_lacks(run_moxie(0, "recipes qwen3-30b-a3b lora.rank=2"), "this model has no");
    assert_lacks(run_moxie(0, "recipes glm-5.2 model.num_hidden_layers=3 lora.rank=2 "
                              "lora.targets=experts loss.mtp=0.1"),
                 "this model has no");
}

static void a_key_on_which_readers_disagree_must_be_given(void **state) {
    static const char *const CASES[][3] = {
        {"glm", "'rope_interleave': false", "model.rope_interleave=false"},
        {"deepseek_v32", "'indexer_rope_interleave': true", "model.indexer_rope_interleave=true"},
        {"deepseek_v3", "'scoring_func': 'softmax'", "model.scoring_func=softmax"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        copy_model(CASES[i][0], "model");
        json_file_update("model/config.json", CASES[i][1]);
        assert_contains(refusal_of("model.weights=model"), CASES[i][2]);
        assert_arrays_agree(
            logits_of(text_of("model.weights=model %s", CASES[i][2])),
            logits_of(text_of("model.weights=" FIXTURES "/%s %s", CASES[i][0], CASES[i][2])), 0);
    }
    assert_string_equal(value_of("model.scoring_func", "model.config=model"), "softmax");
}

static double number_of(const char *key, const char *settings) {
    return strtod(value_of(key, settings), NULL);
}

static void glms_latent_epsilon_is_that_of_its_other_norms(void **state) {
    static const struct {
        const char *settings;
        double eps;
    } CASES[] = {
        {"", 1e-5},
        {"model.config=glm-5.1", 1e-5},
        {"model.config=glm-4.7-flash model.rms_norm_eps=1e-4", 1e-4},
        {"model.config=glm-5.2 model.latent_norm_eps=1e-6", 1e-6},
        {"model.config=.", 1e-5},
        {"model.config=kimi-k2 model.rms_norm_eps=1e-5", 1e-6},
        {"model.config=" FIXTURES "/glm", 1e-6},    // this model was created in transformers
        {"model.config=" FIXTURES "/run_v2", 1e-6}, // a stored run keeps its own epsilon
    };
    write_config("glm_moe_dsa", "'transformers_version': '5.4.0', 'topk_method': 'noaux_tc'");
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        CHECK(number_of("model.latent_norm_eps", CASES[i].settings) == CASES[i].eps, "%s",
              CASES[i].settings);
}

static void deepseek_v3_and_its_descendants_have_their_balance_loss(void **state) {
    static const char *const MODELS[] = {"deepseek-v3", "deepseek-v3.1", "deepseek-r1",
                                         "deepseek-v3.2", "."};
    write_config("deepseek_v3", "'n_group': 8");
    for (size_t i = 0; i < COUNT_OF(MODELS); i++)
        assert_true(number_of("loss.balance", text_of("model.config=%s", MODELS[i])) == 1e-4);
    assert_true(number_of("loss.balance", "model.config=kimi-k2") == 1e-3);
    assert_true(number_of("loss.balance", "model.config=glm-5.2") == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(unknown_keys_are_copied_into_exports),
        TEST(one_key_overrides_another_as_in_transformers),
        TEST(all_problems_come_in_one_message),
        TEST(a_gqa_models_problems_come_in_one_message),
        TEST(each_type_has_its_own_biases_and_norms),
        TEST(a_sliding_window_is_refused_only_if_a_layer_uses_it),
        TEST(only_kimis_wrapper_gives_its_text_model),
        TEST(a_setting_of_another_type_is_noted_and_left_out),
        TEST(lora_targets_are_those_of_the_model),
        TEST(a_key_on_which_readers_disagree_must_be_given),
        TEST(glms_latent_epsilon_is_that_of_its_other_norms),
        TEST(deepseek_v3_and_its_descendants_have_their_balance_loss),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
