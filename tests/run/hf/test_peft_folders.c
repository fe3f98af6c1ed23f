// A PEFT adapter in a folder of its own: reading it, and continuing to train it.
// tests/oracle/adapter_parity.py checks the folders that PEFT itself saves.
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/hub_server.h"
#include "support/layouts.h"
#include "support/model_files.h"
#include "support/tokenizers.h"

#define CONFIG "adapter/adapter_config.json"
#define NO_UPDATES TWO_STEPS "model.weights=adapter optimizer.lr=0 "

// Writes model/, a LoRA run on it in tuned/, and that run's adapter/.
static void write_adapter(const char *fixture, const char *lora) {
    copy_model(fixture, "model");
    train_on(1, text_of(TWO_STEPS "model.weights=model optimizer.lr=0.03 %s", lora), "tuned");
    run_moxie(0, "export tuned adapter --adapters peft");
}

static void write_adapter_tensors(ModelFiles *tensors) {
    tensors->config = "{}";
    model_files_write(tensors, "scratch", 1);
    assert_int_equal(rename("scratch/0.safetensors", "adapter/adapter_model.safetensors"), 0);
}

static void training_continues_the_same_adapters(void **state) {
    write_adapter("glm", "lora.rank=3 lora.alpha=5 lora.targets=o_proj,experts");
    assert_arrays_agree(logits_of("model.weights=adapter"), logits_of("model.weights=tuned"), 0);
    assert_contains(run_moxie(0, "train " NO_UPDATES "train.stop_after=1 out=more"),
                    "continuing the");
    train_on(2, NO_UPDATES "train.stop_after=2", "more");
    train_on(5, NO_UPDATES "lora.rank=3 parallel.ep=5 train.global_batch=5", "split");
    for (const char *const *run = (const char *[]){"more", "split", NULL}; *run; run++) {
        run_moxie(0, "export %s again --adapters peft --overwrite", *run);
        assert_same_model("again", "adapter");
        assert_string_equal(read_file("again/adapter_config.json", NULL), read_file(CONFIG, NULL));
    }
}

static void the_base_model_is_protected_like_the_source(void **state) {
    write_adapter("llama", "lora.rank=2");
    assert_contains(run_moxie(2, "export adapter model --overwrite"), "holds the base model");
    assert_int_equal(chmod("model/0.safetensors", 0600), 0);
    train_on(1, NO_UPDATES, "run");
    struct stat status;
    assert_true(stat("run", &status) == 0 && !(status.st_mode & (S_IRWXG | S_IRWXO)));
}

static void other_lora_settings_merge_the_adapter(void **state) {
    static const char *const SETTINGS[] = {"lora.rank=0", "lora.rank=2", "lora.alpha=1",
                                           "lora.targets=attention"};
    write_adapter("llama", "lora.rank=3 lora.targets=q_proj,v_proj");
    for (size_t i = 0; i < COUNT_OF(SETTINGS); i++) {
        assert_contains(run_moxie(0, "train " NO_UPDATES "%s out=run%zu", SETTINGS[i], i),
                        "merging the");
        assert_arrays_agree(logits_of(text_of("model.weights=run%zu", i)),
                            logits_of("model.weights=tuned"), 0);
    }
    json_file_update(CONFIG, "'alpha_pattern': {'v_proj': 2}");
    assert_contains(run_moxie(0, "train " NO_UPDATES "out=uneven"), "new adapters of rank 3");
    json_file_update(CONFIG, "'alpha_pattern': {}, 'use_rslora': true");
    assert_contains(run_moxie(0, "train " NO_UPDATES "out=rslora"), "continuing the");
    assert_arrays_agree(logits_of("model.weights=rslora"), logits_of("model.weights=adapter"), 0);
}

static void add_random(ModelFiles *tensors, const char *name, int64_t rows, int64_t cols) {
    uint64_t counter = tensors->count << 20;
    Blob *blob = blob_add(tensors, text_of("base_model.model.model.%s", name), DTYPE_F32,
                          (Shape){2, {rows, cols}});
    float *values = keep(allocate((size_t)(rows * cols), sizeof *values));
    for (int64_t i = 0; i < rows * cols; i++)
        values[i] = (float)draw(&counter, -100, 100) / 500;
    blob_set(blob, DTYPE_F32, values);
}

static void an_adapter_on_fused_experts_is_continued_for_each_expert(void **state) {
    write_adapter("glm", "lora.rank=2 lora.targets=o_proj");
    ModelFiles tensors = model_files_read("adapter");
    for (int layer = 1; layer < 4; layer++) {
        add_random(&tensors, text_of("layers.%d.mlp.experts.base_layer.lora_A.weight", layer), 10,
                   26);
        add_random(&tensors, text_of("layers.%d.mlp.experts.base_layer.lora_B.weight", layer), 18,
                   10);
        add_random(&tensors, text_of("layers.%d.mlp.experts.lora_A.weight", layer), 10, 9);
        add_random(&tensors, text_of("layers.%d.mlp.experts.lora_B.weight", layer), 26, 10);
    }
    write_adapter_tensors(&tensors);
    json_file_update(CONFIG, "'target_parameters': ['experts.gate_up_proj', 'experts.down_proj']");
    train_on(2, NO_UPDATES, "run");
    assert_arrays_agree(logits_of("model.weights=run"), logits_of("model.weights=adapter"), 0);
    run_moxie(0, "export run base --adapters none");
    assert_same_model("base", "model");
}

static void trainable_tokens_replace_rows_of_tied_embeddings(void **state) {
    write_adapter("llama", "lora.rank=2");
    ModelFiles tensors = model_files_read("adapter");
    add_random(&tensors, "embed_tokens.token_adapter.trainable_tokens_delta", 2, 18);
    const float *rows = blob_values(&tensors.items[tensors.count - 1]).values;
    write_adapter_tensors(&tensors);
    assert_contains(run_moxie(2, "export adapter out"), "does not target");
    json_file_update(CONFIG, "'trainable_token_indices': [43, 2]");
    assert_contains(run_moxie(2, "export adapter out"), "trainable_token_indices does not fit");
    json_file_update(CONFIG, "'trainable_token_indices': [40, 2]");
    assert_contains(run_moxie(0, "train " NO_UPDATES "out=run"), "lora.train_embeddings is true");
    run_moxie(0, "export run out --precision fp32");
    const ModelFiles out = model_files_read("out");
    const float *table = blob_values(blob_named(&out, "model.embed_tokens.weight")).values;
    assert_memory_equal(&table[(size_t)40 * 18], rows, 18 * sizeof *rows);
    assert_memory_equal(&table[(size_t)2 * 18], rows + 18, 18 * sizeof *rows);
    assert_null(blob_find(&out, "lm_head.weight"));
}

static void another_safetensors_file_is_not_taken_for_the_base_model(void **state) {
    write_adapter("llama", "lora.rank=2");
    assert_int_equal(symlink("adapter_model.safetensors", "adapter/value_head.safetensors"), 0);
    assert_arrays_agree(logits_of("model.weights=adapter"), logits_of("model.weights=tuned"), 0);
}

static void the_base_model_is_found_by_path_or_on_the_hub(void **state) {
    write_adapter("llama", "lora.rank=2");
    const Arrays expected = logits_of("model.weights=tuned");
    hub_server_start();
    serve_model(SECOND_COMMIT, FIXTURES "/llama");
    json_file_update(CONFIG,
                     "'base_model_name_or_path': 'org/model', 'revision': '" SECOND_COMMIT "'");
    assert_arrays_agree(logits_of("model.weights=adapter"), expected, 0);
    for (const char *const *file =
             (const char *[]){"adapter_config.json", "adapter_model.safetensors", NULL};
         *file; file++) {
        int64_t size;
        const char *bytes = read_file(text_of("adapter/%s", *file), &size);
        serve_file(FIRST_COMMIT, *file, bytes, size);
    }
    assert_arrays_agree(logits_of("model.weights=org/model"), expected, 0);
    train_on(1, NO_UPDATES "model.weights=org/model", "more");
    run_moxie(0, "export more again --adapters peft");
    assert_string_equal(json_key("again/adapter_config.json", "revision"), "\"" SECOND_COMMIT "\"");

    json_file_update(CONFIG, "'base_model_name_or_path': 'model', 'revision': null");
    assert_ok(folder_create("moved", &error));
    assert_true(rename("adapter", "moved/adapter") == 0 && rename("model", "moved/model") == 0);
    assert_arrays_agree(logits_of("model.weights=moved/adapter"), expected, 0);

    static const char *const CASES[][2] = {{"null", "is empty, which is not a folder"},
                                           {"'/no/such/model'", "is /no/such/model, which"},
                                           {"'adapter'", "the base model of the PEFT adapter"}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        json_file_update("moved/" CONFIG, text_of("'base_model_name_or_path': %s", CASES[i][0]));
        assert_contains(run_moxie(2, "export moved/adapter out"), CASES[i][1]);
    }
}

static void the_base_model_supplies_the_files_that_the_adapter_lacks(void **state) {
    write_tokenizer("tokenizer", CHATML_SPECIALS);
    write_corpus("text.txt");
    const char *on_text = SMALL_MODEL TWO_STEPS "data.mock=false data.path=text.txt";
    train_on(1, text_of("%s model.vocab_size=290 data.tokenizer=tokenizer", on_text), "seed");
    run_moxie(0, "export seed model");
    json_file_update("model/generation_config.json", "'max_new_tokens': 5");
    train_on(1, text_of("%s model.weights=model lora.rank=2 optimizer.lr=0.03", on_text), "tuned");
    run_moxie(0, "export tuned full --adapters peft");
    assert_ok(folder_create("adapter", &error));
    assert_true(rename("full/adapter_config.json", CONFIG) == 0 &&
                rename("full/adapter_model.safetensors", "adapter/adapter_model.safetensors") == 0);
    const char *generate = "generate %s --prompt the --json precision=fp32 train.threads=1";
    run_moxie(0, "export adapter merged");
    assert_string_equal(strchr(run_moxie(0, generate, "adapter"), '{'),
                        strchr(run_moxie(0, generate, "merged"), '{'));
    assert_true(path_exists("merged/tokenizer.json"));
    assert_string_equal(json_key("merged/generation_config.json", "max_new_tokens"), "5");
    run_moxie(0, "eval adapter data.path=text.txt train.seq_len=16 train.threads=1");
}

static const char *plan_of(const char *settings) {
    return strchr(run_moxie(0, "plan " TWO_STEPS "%s --hardware H100 --json", settings), '{');
}

static void a_plan_has_the_adapters_settings(void **state) {
#define LORA "lora.rank=3 lora.alpha=5 lora.targets=o_proj,experts lora.train_embeddings=true"
    write_adapter("glm", LORA);
    const char *plan = plan_of("model.weights=adapter");
    assert_string_equal(plan, plan_of("model.weights=adapter " LORA));
    assert_string_not_equal(plan, plan_of("model.weights=adapter lora.rank=0"));
    assert_string_not_equal(plan, plan_of("model.weights=adapter lora.targets=attention"));
    assert_string_not_equal(plan, plan_of("model.weights=adapter lora.train_embeddings=false"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(training_continues_the_same_adapters),
        TEST(a_plan_has_the_adapters_settings),
        TEST(the_base_model_is_protected_like_the_source),
        TEST(other_lora_settings_merge_the_adapter),
        TEST(an_adapter_on_fused_experts_is_continued_for_each_expert),
        TEST(trainable_tokens_replace_rows_of_tied_embeddings),
        TEST(another_safetensors_file_is_not_taken_for_the_base_model),
        HUB_TEST(the_base_model_is_found_by_path_or_on_the_hub),
        TEST(the_base_model_supplies_the_files_that_the_adapter_lacks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
