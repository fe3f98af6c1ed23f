// Exports of the model types with grouped-query attention.
#include "support/layouts.h"
#include "support/model_files.h"
#include "support/rig.h"
#include "support/tokenizers.h"

#define SMALL                                                                             \
    TWO_STEPS "model.vocab_size=64 model.pad_token_id=null model.hidden_size=24 "         \
              "model.intermediate_size=40 model.num_hidden_layers=3 "                     \
              "model.num_attention_heads=4 model.num_key_value_heads=2 model.head_dim=8 " \
              "model.initializer_range=0.2 optimizer.lr=0.03 "
#define EXPERTS \
    "model.n_routed_experts=4 model.num_experts_per_tok=2 model.moe_intermediate_size=8 "
#define CONFIG "out/config.json"

// Trains a small model into `run`, and exports it to `out`.
static void train_and_export(const char *settings, const char *run) {
    train_on(1, text_of(SMALL "model.config=%s", settings), run);
    run_moxie(0, "export %s out --overwrite", run);
}

static void each_type_keeps_its_logits_and_then_its_bits(void **state) {
    static const char *const MODELS[] = {
        "llama-3.2-1b model.attention_bias=true model.mlp_bias=true",
        "qwen2.5-7b model.rope_scaling.type=yarn model.rope_scaling.factor=4",
        "qwen3-0.6b model.rope_scaling.type=linear model.rope_scaling.factor=2",
        "qwen3-30b-a3b " EXPERTS "model.decoder_sparse_step=2",
        "glm-4.5 " EXPERTS "model.first_k_dense_replace=2 model.partial_rotary_factor=0.25",
    };
    for (size_t i = 0; i < COUNT_OF(MODELS); i++) {
        const char *run = text_of("run%zu", i);
        train_and_export(MODELS[i], run);
        assert_arrays_agree(logits_of("model.weights=out"),
                            logits_of(text_of("model.weights=%s", run)), 0);
        run_moxie(0, "export out again --overwrite");
        assert_same_model("again", "out");
        assert_string_equal(read_file("again/config.json", NULL), read_file(CONFIG, NULL));
        assert_string_equal(json_key(CONFIG, "kv_lora_rank"), "absent");
        assert_string_equal(json_key(CONFIG, "latent_norm_eps"), "absent");
        assert_string_equal(json_key(CONFIG, "num_key_value_heads"), "2");
    }
    // transformers 4 reads these keys, and not rope_parameters.
    assert_string_equal(json_key(CONFIG, "partial_rotary_factor"), "0.25");
    assert_string_equal(json_key(CONFIG, "rope_theta"), "1000000.0");
}

static void qwen3_moe_gets_its_own_keys(void **state) {
    train_and_export("qwen3-30b-a3b " EXPERTS "model.mlp_layer_types=sparse,dense,sparse", "run");
    assert_string_equal(json_key(CONFIG, "num_experts"), "4");
    assert_string_equal(json_key(CONFIG, "mlp_only_layers"), "[1]");
    assert_string_equal(json_key(CONFIG, "n_routed_experts"), "absent");

    json_file_update(CONFIG, "'num_local_experts': 4");
    run_moxie(0, "export out cut model.num_experts=3");
    assert_string_equal(json_key("cut/config.json", "num_experts"), "3");
    assert_string_equal(json_key("cut/config.json", "num_local_experts"), "absent");
}

static void a_tied_table_is_written_once_and_never_quantized(void **state) {
    train_and_export("qwen2.5-0.5b", "run");
    assert_string_equal(json_key(CONFIG, "tie_word_embeddings"), "true");
    run_moxie(0, "export run fp8 --precision fp8");
    const ModelFiles fp8 = model_files_read("fp8");
    assert_null(blob_find(&fp8, "lm_head.weight"));
    assert_contains(json_key("fp8/config.json", "quantization_config"), "\"lm_head\"");
    assert_int_equal(blob_named(&fp8, "model.embed_tokens.weight")->dtype, DTYPE_BF16);
    assert_int_equal(blob_named(&fp8, "model.layers.0.self_attn.v_proj.weight")->dtype, DTYPE_E4M3);
    assert_int_equal(blob_named(&fp8, "model.layers.0.self_attn.v_proj.bias")->dtype, DTYPE_BF16);
}

static void adapters_of_a_dense_model_have_pefts_usual_targets(void **state) {
    train_and_export("qwen2.5-0.5b", "base");
    train_on(1, TWO_STEPS "model.weights=out lora.rank=2 optimizer.lr=0.03", "run");
    assert_lacks(run_moxie(0, "export run adapter --adapters peft"), "kv_b_proj");
    assert_string_equal(
        json_key("adapter/adapter_config.json", "target_modules"),
        "[\"q_proj\",\"k_proj\",\"v_proj\",\"o_proj\",\"gate_proj\",\"up_proj\",\"down_proj\"]");
    run_moxie(0, "export run merged");
    assert_arrays_agree(logits_of("model.weights=merged"), logits_of("model.weights=run"), 1e-5);
}

static void a_window_that_no_layer_used_does_not_come_into_use(void **state) {
    train_and_export("qwen2.5-0.5b", "run");
    json_file_update(CONFIG,
                     "'use_sliding_window': true, 'sliding_window': 4, 'max_window_layers': 0, "
                     "'layer_types': ['full_attention', 'full_attention', 'full_attention']");
    run_moxie(0, "export out cut model.num_hidden_layers=2");
    assert_string_equal(json_key("cut/config.json", "sliding_window"), "null");
}

static void what_transformers_cannot_build_is_refused(void **state) {
    static const char *const CASES[][2] = {
        {"llama-3.2-1b", "model.hidden_size=22"},
        {"glm-4.5 " EXPERTS, "model.mlp_layer_types=sparse,dense,sparse"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const char *run = text_of("run%zu", i), *key = CASES[i][1];
        train_on(1, text_of(SMALL "model.config=%s %s", CASES[i][0], key), run);
        assert_contains(run_moxie(2, "export %s out", run),
                        text_of("%.*s", (int)strcspn(key, "="), key));
    }
}

static void qwen2_keeps_a_tokenizer_that_is_not_qwens(void **state) {
    const char *config = "out/tokenizer_config.json", *module = "out/tokenization_generic.py",
               *export = "export run out model.vocab_size=283 data.tokenizer=tokenizer --overwrite";
    train_and_export("qwen2.5-0.5b", "run");
    assert_false(path_exists(config));
    write_tokenizer("tokenizer", CHATML_SPECIALS);
    run_moxie(0, "%s", export);
    assert_contains(json_key(config, "auto_map"), "tokenization_generic.GenericTokenizer");
    run_moxie(0, "export out again");
    assert_contains(read_file("again/tokenization_generic.py", NULL), "class GenericTokenizer");

    json_t *qwen = json_file("tokenizer/tokenizer.json");
    json_object_set_new(qwen, "normalizer", json_pack("{ss}", "type", "NFC"));
    json_object_set_new(
        qwen, "pre_tokenizer",
        json_pack("{ss s[{ss ss s{ss}} {ss sb}]}", "type", "Sequence", "pretokenizers", "type",
                  "Split", "behavior", "Isolated", "pattern", "Regex",
                  "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}|"
                  " ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+",
                  "type", "ByteLevel", "use_regex", false));
    write_json_file("tokenizer/tokenizer.json", qwen);
    json_decref(qwen);
    run_moxie(0, "%s", export);
    assert_string_equal(json_key(config, "auto_map"), "absent");
    assert_false(path_exists(module));
}

static void a_copied_tokenizer_gets_the_generic_class(void **state) {
    copy_model("llama", "model");
    write_tokenizer("model", CHATML_SPECIALS);
    json_file_update("model/tokenizer_config.json", "'tokenizer_class': 'Qwen2Tokenizer'");
    run_moxie(0, "export model out");
    assert_contains(json_key("out/tokenizer_config.json", "tokenizer_class"),
                    "PreTrainedTokenizerFast");
    assert_string_equal(json_key("out/tokenizer_config.json", "auto_map"), "absent");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(each_type_keeps_its_logits_and_then_its_bits),
        TEST(qwen3_moe_gets_its_own_keys),
        TEST(a_tied_table_is_written_once_and_never_quantized),
        TEST(adapters_of_a_dense_model_have_pefts_usual_targets),
        TEST(a_window_that_no_layer_used_does_not_come_into_use),
        TEST(qwen2_keeps_a_tokenizer_that_is_not_qwens),
        TEST(a_copied_tokenizer_gets_the_generic_class),
        TEST(what_transformers_cannot_build_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
