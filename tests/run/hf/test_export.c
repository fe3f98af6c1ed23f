// Hugging Face import and export: round trips, parallel layouts, truncation and bad input.
#include <unistd.h>

#include "run/hf/export.h"
#include "support/layouts.h"
#include "support/model_files.h"
#include "support/ranks.h"
#include "support/rig.h"
#include "support/tokenizers.h"

#define MTP FIXTURES "/mtp" // two layers, and two more for MTP
#define NO_UPDATES TWO_MOCK_STEPS "optimizer.lr=0 optimizer.router_bias_rate=0 "
#define EMBEDDING "model.embed_tokens.weight"
#define EMBEDDING_COPY "model.layers.2.embed_tokens.weight"
#define HEAD_COPY "model.layers.2.shared_head.head.weight"
#define BIAS "model.layers.1.mlp.gate.e_score_correction_bias"
#define PROJECTION "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"

// The MTP fixture with full-precision values in each dtype, and with the extra tensors that
// released models have: an exact copy of the embedding, a copy of the head that differs, and an
// empty tensor.
static ModelFiles mixed_model(void) {
    static const Dtype TYPES[] = {DTYPE_F32, DTYPE_BF16, DTYPE_F16};
    ModelFiles model = model_files_read(MTP);
    uint64_t counter = 1;
    for (size_t i = 0; i < model.count; i++) {
        const Array array = blob_values(&model.items[i]);
        for (int64_t j = 0; j < array.count; j++)
            array.values[j] *= 1 + (float)draw(&counter, 0, 99999) * 1e-7F;
        array.values[0] = -0.0F;
        blob_set(&model.items[i], TYPES[i % 3], array.values);
    }
    const Blob embedding = *blob_named(&model, EMBEDDING);
    blob_add(&model, EMBEDDING_COPY, embedding.dtype, embedding.shape)->bytes = embedding.bytes;
    blob_add(&model, HEAD_COPY, DTYPE_BF16, embedding.shape);
    blob_add(&model, "model.layers.0.self_attn.rotary_emb.inv_freq", DTYPE_F32, (Shape){1, {3}});
    blob_add(&model, "model.layers.0.mlp.shared_experts.up_proj.weight", DTYPE_BF16,
             (Shape){2, {0, 26}});
    return model;
}

static void import_then_export_is_bit_identical(void **state) {
    static const Split SPLITS[] = {
        {1, ""},
        {1, "precision=fp32 optimizer.name=muon"},
        {4, "parallel.pp=2 optimizer.state=bf16"},
        {2, "lora.rank=2 parallel.shard=parameters"},
    };
    const ModelFiles model = mixed_model();
    model_files_write(&model, "model", 5);
    for (size_t i = 0; i < COUNT_OF(SPLITS); i++)
        train_on(SPLITS[i].ranks,
                 text_of(NO_UPDATES "model.weights=model loss.mtp=0 %s", SPLITS[i].settings),
                 text_of("run%zu", i));
    train_on(1, NO_UPDATES "model.weights=run0 loss.mtp=0", "run4");
    assert_int_equal(rename("model", "moved"), 0);
    for (size_t i = 0; i <= COUNT_OF(SPLITS); i++) {
        run_moxie(0, "export run%zu out%zu --shard-size 40KB", i, i);
        assert_same_model(text_of("out%zu", i), "moved");
    }
    assert_string_equal(json_key("out0/config.json", "num_nextn_predict_layers"), "2");
    assert_false(path_exists("out0/model.safetensors"));
}

static void a_conversion_changes_only_what_is_asked(void **state) {
    static const char *const MODELS[] = {"glm_grouped", "deepseek_v2"};
    for (size_t i = 0; i < COUNT_OF(MODELS); i++) {
        const char *source = text_of(FIXTURES "/%s", MODELS[i]);
        run_moxie(0, "export %s %s", source, MODELS[i]);
        assert_same_model(MODELS[i], source);
        json_t *before = json_file(text_of("%s/config.json", source)),
               *after = json_file(text_of("%s/config.json", MODELS[i]));
        assert_true(json_equal(before, after));
        json_decref(before);
        json_decref(after);
    }
    // This model's config declares an MTP layer, but its weights have none.
    assert_contains(
        run_moxie(0, "export " FIXTURES "/kimi_k2 kimi precision=FP32 model.rope_theta=77"),
        "no weights for multi-token");
    assert_string_equal(json_key("kimi/config.json", "num_nextn_predict_layers"), "0");
    assert_string_equal(json_key("kimi/config.json", "dtype"), "\"float32\"");
    assert_arrays_agree(logits_of("model.weights=kimi"),
                        logits_of("model.rope_theta=77 model.weights=" FIXTURES "/kimi_k2"), 0);
}

static void a_trained_model_is_exported_as_its_checkpoint_has_it(void **state) {
    const ModelFiles model = mixed_model();
    model_files_write(&model, "model", 2);
    train_on(1,
             TWO_MOCK_STEPS
             "model.weights=model loss.mtp=0.3 precision=fp32 optimizer.router_bias_rate=1e-3 "
             "checkpoint.every=1",
             "run");
    run_moxie(0, "export run out --precision fp32");
    const ModelFiles out = model_files_read("out");
    const Arrays saved = arrays_without(
        arrays_read("run/checkpoints/step-000000000002/rank-00000.safetensors"), "adam_");
    for (const Array *a = saved.items; a < saved.items + saved.count; a++)
        CHECK(relative_error(blob_values(blob_named(&out, a->name)), *a) == 0, "%s", a->name);
    assert_true(blobs_equal(blob_named(&out, EMBEDDING_COPY), blob_named(&out, EMBEDDING)));
    assert_true(blobs_equal(blob_named(&out, HEAD_COPY), blob_named(&out, "lm_head.weight")));
    assert_arrays_agree(logits_of("model.weights=out loss.mtp=1"),
                        logits_of("model.weights=run loss.mtp=1"), 0);

    run_moxie(0, "export run rounded --precision bf16");
    const ModelFiles rounded = model_files_read("rounded");
    assert_int_equal(blob_named(&rounded, PROJECTION)->dtype, DTYPE_BF16);
    assert_true(blobs_equal(blob_named(&rounded, BIAS), blob_named(&out, BIAS)));

    run_moxie(0, "export run first --step 1");
    flip_byte("run/checkpoints/step-000000000002/manifest.json", -20);
    assert_contains(run_moxie(0, "export run fallback"), "skipping the checkpoint of step 2");
    assert_same_model("fallback", "first");
}

static void export_as_rank(Job *job, void *request) {
    Error error;
    CHECK(export_write(request, &job->comm, &(ExportResult){0}, NULL, &error), "%s", error.message);
}

static void every_layout_saves_and_loads_the_same_model(void **state) {
    const char *layout = "parallel.tp=2 parallel.pp=2 parallel.ep=2 parallel.shard=parameters";
    train_on(1, SPLIT_MODEL NO_UPDATES "loss.mtp=0.1", "alone");
    train_on(8, text_of(SPLIT_MODEL NO_UPDATES "loss.mtp=0.1 %s", layout), "split");
    train_on(8, text_of(NO_UPDATES "model.weights=alone precision=fp32 lora.rank=2 %s", layout),
             "lora");
    run_moxie(0, "export alone expected");
    run_moxie(0, "export lora merged");
    Recipe recipe;
    assert_ok(load_settings(&recipe, NULL, "model.weights=split", NULL, &error));
    run_ranks(3, export_as_rank, &(ExportRequest){&recipe, "out", .shard_bytes = 50000});
    recipe_free(&recipe);
    assert_same_model("out", "expected");
    assert_same_model("merged", "expected");
    assert_arrays_agree(logits_of("model.weights=out loss.mtp=1"),
                        logits_of("model.weights=alone loss.mtp=1"), 0);
}

static void truncation_keeps_the_first_layers_and_experts(void **state) {
    const char *cuts = "model.num_hidden_layers=1 model.n_routed_experts=3";
    const ModelFiles whole = model_files_read(MTP);
    run_moxie(0, "export " MTP " cut %s", cuts);
    const ModelFiles cut = model_files_read("cut");
    for (const Blob *blob = cut.items; blob < cut.items + cut.count; blob++) {
        const bool is_mtp = strncmp(blob->name, "model.layers.", 13) == 0 && blob->name[13] != '0';
        Blob expected = *blob_named(
            &whole, is_mtp ? text_of("model.layers.%c%s", blob->name[13] + 1, blob->name + 14)
                           : blob->name);
        if (strstr(blob->name, ".mlp.gate."))
            expected.shape.sizes[0] = 3;
        CHECK(blobs_equal(blob, &expected), "%s", blob->name);
    }
    assert_non_null(blob_find(&cut, "model.layers.2.eh_proj.weight"));
    assert_null(blob_find(&cut, "model.layers.1.mlp.experts.3.up_proj.weight"));
    assert_string_equal(json_key("cut/config.json", "indexer_types"), "[\"full\"]");
    assert_string_equal(json_key("cut/config.json", "layer_types"), "absent");
    assert_arrays_agree(logits_of("model.weights=cut loss.mtp=1"),
                        logits_of(text_of("model.weights=" MTP " loss.mtp=1 %s", cuts)), 0);
    train_on(1, text_of(NO_UPDATES "model.weights=" MTP " %s", cuts), "run");
    run_moxie(0, "export run trained");
    assert_same_model("trained", "cut");
}

// Each tensor gets its own shard, so that one layer's shards can be removed.
static void only_the_shards_that_are_needed_are_opened(void **state) {
    ModelFiles model = model_files_read(FIXTURES "/deepseek_v2");
    model_files_write(&model, "model", (int)model.count);
    for (size_t i = 0; i < model.count; i++) {
        if (strstr(model.items[i].name, "layers.1."))
            assert_int_equal(unlink(text_of("model/%zu.safetensors", i)), 0);
    }
    run_moxie(0, "export model cut model.num_hidden_layers=1");
    train_on(1, TWO_MOCK_STEPS "model.weights=model model.num_hidden_layers=1", "run");
    assert_contains(run_moxie(2, "export model whole"), "cannot read model.layers.1.");
}

static void tensors_that_do_not_fit_are_named(void **state) {
    static const char *const CASES[][2] = {
        {"model.layers.1.mlp.experts.4.up_proj.weight", "has no tensor"},
        {"model.layers.3.hnorm.weight", "has no tensor"},
        {"model.layers.1.mlp.experts.5.up_proj.weight", "config does not"},
        {"model.layers.7.stray.weight", "config does not"},
        {"model.layers.2.eh_proj.weight", "has shape"},
        {"model.norm.weight", "has type I32"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        ModelFiles model = model_files_read(MTP);
        Blob *blob = blob_find(&model, CASES[i][0]);
        if (!blob)
            blob_add(&model, CASES[i][0], DTYPE_F32, (Shape){2, {9, 26}});
        else if (strstr(CASES[i][1], "shape"))
            blob->shape.sizes[0]--;
        else if (strstr(CASES[i][1], "type"))
            *blob = (Blob){blob->name, DTYPE_I32, blob->shape, (uint8_t *)blob_values(blob).values};
        else
            blob_remove(&model, blob->name);
        model_files_write(&model, "model", 1);
        const char *outputs[] = {
            run_moxie(2, "export model out"),
            run_moxie(2, "train " TWO_MOCK_STEPS "model.weights=model out=out")};
        for (size_t j = 0; j < COUNT_OF(outputs); j++) {
            assert_contains(outputs[j], CASES[i][0]);
            assert_contains(outputs[j], CASES[i][1]);
        }
        assert_false(path_exists("out"));
    }
}

static void the_tokenizer_template_and_stop_tokens_are_exported(void **state) {
    write_tokenizer("words", CHATML_SPECIALS);
    FILE *file = fopen("chat.jsonl", "w");
    for (int i = 0; i < 20; i++)
        fprintf(file,
                "{\"messages\": [{\"role\": \"user\", \"content\": \"%d\"}, "
                "{\"role\": \"assistant\", \"content\": \"yes\"}]}\n",
                i);
    assert_int_equal(fclose(file), 0);
    run_moxie(0, "train " SMALL_MODEL
                 "train.seq_len=48 model.vocab_size=290 train.steps=1 train.threads=1 "
                 "data.path=chat.jsonl data.tokenizer=words out=run");
    assert_int_equal(rename("words", "moved"), 0);
    run_moxie(0, "export run out");
    run_moxie(0, "export out again");
    assert_string_equal(read_file("again/tokenizer.json", NULL),
                        read_file("moved/tokenizer.json", NULL));
    assert_contains(read_file("again/chat_template.jinja", NULL), "<|im_start|>");
    assert_string_equal(json_key("again/generation_config.json", "eos_token_id"), "[280,282]");
    assert_contains(run_moxie(2, "export " MTP " small data.tokenizer=moved"), "has 283 tokens");
}

static void an_older_config_keeps_its_style_and_its_code(void **state) {
    ModelFiles model = model_files_read(FIXTURES "/deepseek_v2");
    json_t *config = json_file(FIXTURES "/deepseek_v2/config.json");
    json_object_del(config, "rope_parameters");
    json_object_set_new(config, "rope_theta", json_integer(50));
    json_object_set_new(config, "auto_map", json_pack("{s:s}", "AutoModel", "modeling.Model"));
    model.config = text_of("\xEF\xBB\xBF%s\r\n", (char *)keep(json_dumps(config, 0)));
    json_decref(config);
    model_files_write(&model, "model", 1);
    const char *yarn = "model.rope_scaling.type=yarn model.rope_scaling.factor=4";
    run_moxie(0, "export model bare %s", yarn);
    assert_string_equal(json_key("bare/config.json", "auto_map"), "absent");
    assert_string_equal(json_key("bare/config.json", "rope_parameters"), "absent");
    assert_contains(json_key("bare/config.json", "rope_scaling"), "\"type\":\"yarn\"");
    assert_arrays_agree(logits_of("model.weights=bare"),
                        logits_of(text_of("model.weights=model %s", yarn)), 0);

    write_text("model/modeling.py", "pass\n");
    run_moxie(0, "export model coded");
    assert_contains(json_key("coded/config.json", "auto_map"), "modeling.Model");
    assert_string_equal(read_file("coded/modeling.py", NULL), "pass\n");
}

// These fixtures have a checkpoint but no base/ folder, so the test gives them the base/ folder of
// a run that started from random weights.
static void a_checkpoint_of_each_version_is_exported_with_a_base(void **state) {
    run_moxie(0, "train " SMALL_MODEL TWO_MOCK_STEPS "out=new");
    for (int version = 1; version <= 2; version++) {
        const char *run = text_of("run%d", version), *out = text_of("v%d", version);
        assert_int_equal(
            symlink(text_of(FIXTURES "/run_v%d", version), text_of("stored%d", version)), 0);
        assert_int_equal(finish(start_command(text_of("cp -rL stored%d %s", version, run))).status,
                         0);
        assert_contains(run_moxie(2, "export %s %s", run, out), "`base` folder must be copied");
        assert_int_equal(symlink("../new/base", text_of("%s/base", run)), 0);
        run_moxie(0, "export %s %s --precision fp32", run, out);
        assert_arrays_agree(logits_of(text_of("model.weights=%s", out)),
                            logits_of(text_of("model.weights=%s", run)), 0);
        assert_true(path_exists(text_of("%s/tokenizer.json", out)));
    }
}

static void bad_input_is_refused_and_loses_nothing(void **state) {
    static const char *const CASES[][2] = {
        {"run", "SOURCE and a DEST"},
        {"run new more", "'more'"},
        {"nowhere new", "nowhere is not"},
        {"run run --overwrite", "the source itself"},
        {"run run/base --overwrite", "belongs to a run"},
        {"run my\tmodel", "--overwrite"},
        {"run my\tmodel --overwrite --step 7", "no checkpoint of step 7"},
        {"run new --precision int4", "bf16, fp8 or fp32"},
        {"run new --adapters peft", "needs a LoRA run"},
        {"run new --shard-size lots", "'lots'"},
        {"run new train.steps=3", "does not apply to export"},
        {"run new model.hidden_size=30", "has shape"},
    };
    train_on(1, TWO_MOCK_STEPS "model.weights=" MTP, "run");
    run_moxie(0, "export " MTP " my\tmodel --shard-size=30KB");
    write_text("my model/README.md", "mine");
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_contains(run_moxie(2, "export %s", CASES[i][0]), CASES[i][1]);
    assert_false(path_exists("new"));

    assert_int_equal(symlink(MOXIE, "moxie"), 0);
    write_text("limited.sh", "ulimit -f 40; exec ./moxie export run 'my model' --overwrite\n");
    assert_int_equal(finish(start_command("sh limited.sh")).status, 1);
    assert_same_model("my model", MTP);
    assert_false(path_exists("my model/.moxie-partial"));
    run_moxie(0, "export run my\tmodel --overwrite");
    run_moxie(0, "export run ./lr=3/model");
    assert_same_model("my model", "lr=3/model");
    assert_string_equal(read_file("my model/README.md", NULL), "mine");

    assert_ok(folder_create("theirs/base/model", &error));
    assert_contains(run_moxie(2, "train " TWO_MOCK_STEPS "out=theirs"),
                    "`base` that Moxie did not write");
    write_text("run/base/moxie-base.json", "{\"version\": 3}");
    assert_contains(run_moxie(2, "export run new"), "needs a newer Moxie");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(import_then_export_is_bit_identical),
        TEST(a_conversion_changes_only_what_is_asked),
        TEST(a_trained_model_is_exported_as_its_checkpoint_has_it),
        TEST(every_layout_saves_and_loads_the_same_model),
        TEST(truncation_keeps_the_first_layers_and_experts),
        TEST(only_the_shards_that_are_needed_are_opened),
        TEST(tensors_that_do_not_fit_are_named),
        TEST(the_tokenizer_template_and_stop_tokens_are_exported),
        TEST(an_older_config_keeps_its_style_and_its_code),
        TEST(a_checkpoint_of_each_version_is_exported_with_a_base),
        TEST(bad_input_is_refused_and_loses_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
