// Which of a folder's files make the model: the weights that transformers reads, and an adapter.
#include <unistd.h>

#include "support/hub_server.h"
#include "support/layouts.h"
#include "support/model_files.h"
#include "support/rig.h"

#define GLM FIXTURES "/glm"
#define LLAMA FIXTURES "/llama"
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

// The fixture is an adapter that PEFT saved. It adapts fused experts, a router and the embedding,
// replaces the whole output head, and uses per-module patterns and rsLoRA.
static void an_adapter_beside_the_weights_is_applied(void **state) {
    copy_model("glm", "model");
    add_adapter(ADAPTER, "model");
    assert_has_pefts_logits("model");
    run_moxie(0, "export model merged --precision fp32");
    assert_false(path_exists("merged/adapter_config.json"));
    assert_has_pefts_logits("merged");

    const char *still = TWO_STEPS "model.weights=model optimizer.lr=0 optimizer.router_bias_rate=0";
    train_on(2, text_of("%s lora.rank=0 parallel.shard=parameters", still), "full");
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
    add_adapter("adapter", "model");
    assert_arrays_agree(logits_of("model.weights=model"), logits_of("model.weights=run"), 0);
    run_moxie(0, "export model from_folder");
    run_moxie(0, "export run from_run");
    assert_same_model("from_folder", "from_run");

    json_file_update("model/adapter_config.json", "'use_rslora': true"); // PEFT would rescale it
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
                    "the base model of the PEFT adapter");
}

static void an_adapter_that_would_mean_something_else_is_refused(void **state) {
    static const char *const CASES[][2] = {
        {"'peft_type': 'IA3'", "must be LORA"},
        {"'use_dora': true, 'lora_bias': true", "use_dora=true (DoRA)"},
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

// Stacks each layer's experts into gate_up_proj and down_proj, and does the same to their scales.
static void fuse_experts(ModelFiles *model, const char *suffix) {
    static const char *const PARTS[][3] = {{"gate_up", "gate", "up"}, {"down", "down"}};
    enum { EXPERTS = 5 };
    for (int i = 2; i < 8; i++) {
        const char *const *parts = PARTS[i % 2],
                          *stem = text_of("model.layers.%d.mlp.experts", i / 2);
        const int count = parts[2] ? 2 : 1;
        const Blob first =
            *blob_named(model, text_of("%s.0.%s_proj.weight%s", stem, parts[1], suffix));
        const size_t size = (size_t)(shape_elements(first.shape) * dtype_size(first.dtype));
        uint8_t *bytes =
            blob_add(model, text_of("%s.%s_proj%s", stem, parts[0], suffix), first.dtype,
                     (Shape){3, {EXPERTS, count * first.shape.sizes[0], first.shape.sizes[1]}})
                ->bytes;
        for (int j = 0; j < EXPERTS * count; j++, bytes += size) {
            const char *name =
                text_of("%s.%d.%s_proj.weight%s", stem, j / count, parts[1 + j % count], suffix);
            memcpy(bytes, blob_named(model, name)->bytes, size);
            blob_remove(model, name);
        }
    }
}

static void fused_experts_are_read_as_separate_ones(void **state) {
    ModelFiles model = model_files_read(GLM);
    fuse_experts(&model, "");
    model_files_write(&model, "fused", 3);
    run_moxie(0, "export fused out");
    assert_same_model("out", GLM);
    train_on(5, TWO_STEPS "model.weights=fused lora.rank=2 parallel.ep=5 train.global_batch=5",
             "run");
    run_moxie(0, "export run base --adapters none");
    assert_same_model("base", GLM);
    run_moxie(0, "export fused cut model.n_routed_experts=3 model.num_hidden_layers=2");
    run_moxie(0, "export " GLM " expected model.n_routed_experts=3 model.num_hidden_layers=2");
    assert_same_model("cut", "expected");

    const Shape wrong[] = {
        {3, {5, 26, 18}}, {3, {4, 18, 26}}, {2, {90, 26}}, {3, {5, 17, 26}}, {0}};
    for (size_t i = 0; i < COUNT_OF(wrong); i++) {
        blob_named(&model, "model.layers.2.mlp.experts.gate_up_proj")->shape = wrong[i];
        model_files_write(&model, "fused", 1);
        assert_contains(run_moxie(2, "export fused new"), "layers.2.mlp.experts.gate_up_proj ha");
    }
}

static void fused_experts_may_be_fp8(void **state) {
    copy_model("glm", "model");
    json_file_update("model/config.json", "'quantization_config': {'weight_block_size': [3, 8]}");
    run_moxie(0, "export model separate --precision fp8");
    ModelFiles model = model_files_read("separate");
    fuse_experts(&model, "");
    fuse_experts(&model, "_scale_inv");
    model_files_write(&model, "fused", 2);
    run_moxie(0, "export separate expected --precision fp32");
    train_on(1, TWO_STEPS "model.weights=fused lora.rank=2", "run");
    run_moxie(0, "export run out --adapters none --precision fp32");
    assert_same_model("out", "expected");
}

static void the_text_model_is_read_from_a_wrapper(void **state) {
    static const char *const PREFIXES[][2] = {{"language_model.model.", "language_model."},
                                              {"model.language_model.", ""}};
    for (size_t i = 0; i < COUNT_OF(PREFIXES); i++) {
        ModelFiles model = model_files_read(FIXTURES "/kimi_k2");
        for (Blob *blob = model.items; blob < model.items + model.count; blob++) {
            const bool is_head = !starts_with(blob->name, "model.");
            blob->name = text_of("%s%s", PREFIXES[i][is_head], blob->name + (is_head ? 0 : 6));
        }
        blob_add(&model, "vision_tower.encoder.blocks.0.wo.weight", DTYPE_BF16, (Shape){2, {2, 2}});
        blob_add(&model, "model.mm_projector.pre_norm.bias", DTYPE_BF16, (Shape){1, {2}});
        model.config = text_of("{\"model_type\": \"kimi_k25\", \"text_config\": %s}", model.config);
        model_files_write(&model, "model", 2);
        assert_contains(run_moxie(0, "export model out --overwrite"), "vision tower's 2 tensors");
        assert_same_model("out", FIXTURES "/kimi_k2");
        train_on(1, TWO_STEPS "model.weights=model lora.rank=2", text_of("run%zu", i));
        run_moxie(0, "export run%zu out --overwrite --adapters none", i);
        assert_same_model("out", FIXTURES "/kimi_k2");
    }
    assert_contains(run_moxie(0, "export run0 adapter --adapters peft"), "--adapters none");
}

static void tied_embeddings_are_read_as_transformers_reads_them(void **state) {
    const Arrays expected = logits_of("model.weights=" LLAMA);
    ModelFiles model = model_files_read(LLAMA);
    const Blob embedding = *blob_named(&model, "model.embed_tokens.weight");
    Blob *head = blob_add(&model, "lm_head.weight", embedding.dtype, embedding.shape);
    blob_set(head, DTYPE_F32, blob_values(&embedding).values);
    model_files_write(&model, "both", 2);
    run_moxie(0, "export both out");
    assert_same_model("out", LLAMA);
    run_moxie(0, "export " LLAMA " untied model.tie_word_embeddings=false");
    assert_arrays_agree(logits_of("model.weights=untied"), expected, 0);

    head->bytes[3] ^= 0x80;
    model_files_write(&model, "different", 2);
    const char *train = "train " TWO_STEPS "model.weights=different optimizer.lr=0 out=run";
    assert_contains(run_moxie(0, "%s train.stop_after=1", train), "so they are not tied");
    run_moxie(0, "%s train.stop_after=2", train);
    run_moxie(0, "export run out --overwrite");
    assert_same_model("out", "different");
    assert_string_equal(json_key("out/config.json", "tie_word_embeddings"), "false");
    assert_contains(run_moxie(2, "export out new model.tie_word_embeddings=true"), "must be false");

    head->bytes[3] ^= 0x80;
    blob_remove(&model, "model.embed_tokens.weight");
    model_files_write(&model, "head", 1);
    assert_arrays_agree(logits_of("model.weights=head"), expected, 0);
}

static void f16_weights_and_stale_rope_buffers_are_read(void **state) {
    ModelFiles model = model_files_read(LLAMA);
    for (Blob *blob = model.items; blob < model.items + model.count; blob++)
        blob_set(blob, DTYPE_F16, blob_values(blob).values);
    blob_add(&model, "model.rotary_emb.inv_freq", DTYPE_F32, (Shape){1, {5}});
    blob_add(&model, "model.layers.1.self_attn.rotary_emb.inv_freq", DTYPE_F32, (Shape){1, {5}});
    model_files_write(&model, "model", 1);
    assert_arrays_agree(logits_of("model.weights=model"), logits_of("model.weights=" LLAMA), 1e-5);
}

static void only_the_models_own_files_are_downloaded(void **state) {
    HubServer *hub = hub_server_start();
    serve_model(FIRST_COMMIT, LLAMA);
    serve_file(FIRST_COMMIT, "training_args.bin", "x", 1);
    serve_file(FIRST_COMMIT, "model.onnx", "x", 1);
    run_moxie(0, "export org/model out");
    const char *log = hub_server_log(hub);
    assert_contains(log, "GET model.safetensors");
    assert_lacks(log, "onnx");
    assert_lacks(log, "training_args");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(an_adapter_beside_the_weights_is_applied),
        TEST(an_adapter_that_moxie_exported_is_applied_also_over_fp8),
        HUB_TEST(an_adapter_on_the_hub_or_in_its_cache_is_applied),
        TEST(an_adapter_that_would_mean_something_else_is_refused),
        TEST(the_named_file_comes_before_the_single_file_and_the_index),
        TEST(fused_experts_are_read_as_separate_ones),
        TEST(fused_experts_may_be_fp8),
        TEST(the_text_model_is_read_from_a_wrapper),
        TEST(tied_embeddings_are_read_as_transformers_reads_them),
        TEST(f16_weights_and_stale_rope_buffers_are_read),
        HUB_TEST(only_the_models_own_files_are_downloaded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
