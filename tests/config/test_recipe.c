// Reading recipes, overrides and config.json files.
#include "base/yaml_tree.h"
#include "config/shipped.h"
#include "engine/optim/lr_schedule.h"
#include "run/recipe/load.h"
#include "support/rig.h"

static const char *resolved(const char *file, const char *settings) {
    Recipe recipe;
    assert_ok(load_settings(&recipe, file, settings, NULL, &error));
    const char *yaml = keep(recipe_to_yaml(&recipe));
    recipe_free(&recipe);
    return yaml;
}

static void assert_load_refused(const char *file, const char *settings, const char *message) {
    Recipe recipe;
    assert_refused(load_settings(&recipe, file, settings, NULL, &error), message);
}

static void write_utf16(const char *path, const char *ascii, bool big_endian, bool marked) {
    char *bytes = keep(allocate(strlen(ascii) + 1, 2));
    size_t size = marked ? 2 : 0;
    bytes[big_endian] = marked ? '\xFF' : 0;
    bytes[!big_endian] = marked ? '\xFE' : 0;
    for (; *ascii; ascii++, size += 2)
        bytes[size + big_endian] = *ascii;
    write_bytes(path, bytes, size);
}

static void a_recipe_reads_the_same_however_it_is_saved(void **state) {
    const char *clean = "precision: fp32\ntrain:\n  steps: 2000\n  force_balance: true\n";
    static const char *const FORMS[] = {
        "\xEF\xBB\xBFprecision: fp32\r\n\r\ntrain:\r\n  steps: 2e3\r\n  force_balance: Yes\r\n",
        "---\nPrecision: 'FP32'  # note\ntrain.steps: \"2_000\"\nTRAIN: {Force_Balance: "
        "on}\nmodel:\n...\n",
        "{\"precision\": \"fp32\", \"train\": {\"steps\": 2000.0, \"force_balance\": true}}",
        "precision: fp32\ntrain: {steps: 2000, force_balance: &on true}\nmodel: {norm_topk_prob: "
        "*on}",
    };
    const char *expected =
        resolved(NULL, "train.steps=5 precision=fp32 train.force_balance=true train.steps=2000");
    assert_contains(expected, "  steps: 2000\n");
    for (size_t i = 0; i < COUNT_OF(FORMS); i++) {
        write_text("recipe.yaml", FORMS[i]);
        assert_string_equal(resolved("recipe.yaml", ""), expected);
    }
    for (int big_endian = 0; big_endian < 2; big_endian++) {
        write_utf16("recipe.yaml", clean, big_endian, false);
        assert_load_refused("recipe.yaml", "", "UTF-16 with a byte-order mark");
        write_utf16("recipe.yaml", clean, big_endian, true);
        assert_string_equal(resolved("recipe.yaml", ""), expected);
    }
    assert_contains(resolved("recipe.yaml", "train.steps=7"), "  steps: 7\n");
}

static void a_bad_recipe_is_refused_with_its_line(void **state) {
    static const char *const CASES[][2] = {
        {"train:\n  steps: 5\n  seqlen: 9\n",
         "recipe.yaml:3: unknown key train.seqlen; did you mean train.seq_len?"},
        {"train:\n  lr: 1\n", "did you mean optimizer.lr?"},
        {"train:\n  steps: 5\ntrain.steps: 6\n", "recipe.yaml:3: train.steps is set twice"},
        {"train:\n\tsteps: 5\n", "recipe.yaml:2: invalid YAML: indent with spaces"},
        {"train:\n  steps:\n", "recipe.yaml:2: train.steps: needs a value"},
        {"train:\n  steps: 1,000\n", "not '1,000'"},
        {"train:\n  steps: [1]\n", "not a list"},
        {"train: 5\n", "train is a section"},
        {"train.steps=5\n", "key: value"},
        {"out: a\n---\nout: b\n", "second YAML document"},
        {"# nothing\n", "holds no settings"},
        {"", "the file is empty"},
        {"out: caf\xE9\n", "not UTF-8"},
        {"version: 3\nnew_key: 1\n", "needs a newer Moxie"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        write_text("recipe.yaml", CASES[i][0]);
        assert_load_refused("recipe.yaml", "", CASES[i][1]);
    }
    assert_load_refused("tinny", "", "tiny");
}

static void strict_yaml_refuses_what_a_reader_could_miss(void **state) {
    static const char *const CASES[][2] = {
        {"a: 1\nb: {c: 2,\n c: 3}\n", "card:3: this key is repeated: c"},
        {"a: 1\nb: &x [2]\n", "card:2: this file may have no anchors, aliases or tags"},
        {"a: !!str 1\n", "no anchors, aliases or tags"},
        {"1: a\n", "a key must be text"},
        {"a: \"x\\0y\"\n", "it has a zero byte"},
        {"a: 1\n---\n", "second YAML document"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_refused(yaml_mapping_parse(CASES[i][0], "card", &error), CASES[i][1]);
}

static void bad_values_and_impossible_shapes_are_refused(void **state) {
    static const char *const CASES[][2] = {
        {"train.steps=0", "at least 1"},
        {"train.steps=2.5", "whole number"},
        {"train.steps=99999999999999999999", "whole number"},
        {"optimizer.lr=nan", "expected a number"},
        {"optimizer.lr=-1", "at least 0"},
        {"optimizer.beta2=1", "below 1"},
        {"optimizer.warmup=1.5", "whole number of steps"},
        {"precision=fp16", "fp32|bf16"},
        {"data.mock=maybe", "true or false"},
        {"parallel.tp=0", "parallel.tp: must be at least 1"},
        {"parallel.dp=2", "the data-parallel size is"},
        {"out=\xFF", "not valid UTF-8"},
        {"model.config=glm-6", "glm-5.2"},
        {"model.qk_rope_head_dim=7", "must be even"},
        {"model.index_head_dim=8", "at least qk_rope_head_dim"},
        {"model.num_experts_per_tok=9", "exceeds n_routed_experts"},
        {"model.n_group=3", "must divide"},
        {"model.topk_group=2", "exceeds n_group"},
        {"model.n_group=8", "groups that a token may use"},
        {"model.num_key_value_heads=2", "must equal"},
        {"model.index_topk_pattern=SFFF", "layer 0 must be full"},
        {"model.index_topk_pattern=FX", "F or S"},
        {"model.indexer_types=[full,shared]", "covers 2 layers"},
        {"model.mlp_layer_types=dense,dense,dense,dense model.first_k_dense_replace=1",
         "contradicts"},
        {"model.attention_bias=true", "model.attention_bias"},
        {"model.mlp_bias=true", "model.mlp_bias"},
        {"model.hidden_act=gelu", "model.hidden_act"},
        {"model.rope_scaling={type:\tlongrope}", "longrope"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_load_refused(NULL, CASES[i][0], CASES[i][1]);
}

static void overrides_reshape_a_config_file(void **state) {
    write_text(
        "config.json",
        "\xEF\xBB\xBF{\"model_type\": \"glm_moe_dsa\", \"num_hidden_layers\": 4, \"head_dim\": 192,"
        "\"num_attention_heads\": 8, \"num_key_value_heads\": 8, \"rope_scaling\": null, "
        "\"rope_theta\": 5e5,"
        "\"quantization_config\": {\"fmt\": \"e4m3\"}, \"eos_token_id\": 4, "
        "\"index_topk_pattern\": null,"
        "\"index_topk_freq\": 2, \"indexer_types\": [\"full\", \"full\", \"shared\", \"full\"],"
        "\"mlp_layer_types\": [\"sparse\", \"dense\", \"sparse\", \"sparse\"]}");
    const char *plain = resolved(NULL, "model.config=config.json");
    assert_contains(plain, "rope_theta: 500000\n");
    assert_contains(plain, "mlp_layer_types: [sparse, dense, sparse, sparse]");
    assert_contains(
        resolved(NULL, "model.config=. model.num_hidden_layers=3 model.num_attention_heads=5"),
        "indexer_types: [full, full, shared]");
    assert_load_refused(NULL, "model.config=. model.num_hidden_layers=6",
                        "mlp_layer_types covers 4 layers");
    const char *longer =
        resolved(NULL, "model.config=. model.num_hidden_layers=6 model.first_k_dense_replace=1");
    assert_contains(longer, "indexer_types: [full, full, shared, full, shared, full]");
    assert_contains(longer, "mlp_layer_types: [dense, sparse, sparse, sparse, sparse, sparse]");
    assert_contains(resolved(NULL, "model.config=. model.index_topk_freq=1"),
                    "indexer_types: [full, full, full, full]");
    assert_contains(resolved(NULL, "model.config=glm-5.2 model.num_hidden_layers=8"),
                    "[full, full, full, shared, shared, shared, full, shared]");

    write_text("config.json", "{\"model_type\": \"glm_moe_dsa\", \"sliding_window\": 128}");
    assert_load_refused(NULL, "model.config=.", "model.sliding_window is 128");
    write_text("config.json", "{\"sliding_window\": 128, \"model_type\": \"mistral\"}");
    assert_load_refused(NULL, "model.config=.", "'mistral' is not supported");
    write_text("config.json", "{\n\"model_type\": \"glm_moe_dsa\",\n}");
    assert_load_refused(NULL, "model.config=.", "config.json:3: invalid JSON");
}

static void the_resolved_recipe_loads_to_itself(void **state) {
    const char *awkward = "a: b #c, 'd' \"e\" $(f)\n\\g é [h].txt";
    write_text(awkward, "text");
    Recipe recipe;
    const char *overrides[] = {text_of("data.path=%s", awkward), "optimizer.lr=0.30000000000000004",
                               "out=007"};
    assert_ok(recipe_load(&recipe, "tiny", overrides, COUNT_OF(overrides), NULL, &error));
    write_text("resolved.yaml", keep(recipe_to_yaml(&recipe)));
    Recipe again;
    assert_ok(load_settings(&again, "resolved.yaml", "", NULL, &error) &&
              recipe_check_resume(&recipe, &again, &error));
    assert_string_equal(strrchr(again.data.path.items[0], '/') + 1, awkward);
    assert_true(again.optimizer.lr == 0.1 + 0.2);
    assert_string_equal(resolved("resolved.yaml", ""), read_file("resolved.yaml", NULL));
    recipe_free(&recipe);
    recipe_free(&again);
}

static void every_shipped_file_loads(void **state) {
    for (const ShippedFile *file = SHIPPED_PRESETS; file->name; file++)
        assert_contains(resolved(NULL, text_of("model.config=%s", file->name)), "hidden_size");
    for (const ShippedFile *file = SHIPPED_RECIPES; file->name; file++)
        assert_contains(resolved(file->name, ""), "hidden_size");
}

static void remember(void *context, const char *message) {
    *(const char **)context = text_of("%s", message);
}

static void a_setting_without_effect_gets_a_note(void **state) {
    static const char *const SETTINGS_WITHOUT_EFFECT[] = {"model.head_dim", "optimizer.decay",
                                                          "model.pad_token_id"};
    for (size_t i = 0; i < COUNT_OF(SETTINGS_WITHOUT_EFFECT); i++) {
        const char *last = "";
        Recipe recipe;
        assert_ok(load_settings(&recipe, NULL, text_of("%s=300", SETTINGS_WITHOUT_EFFECT[i]),
                                &(Notes){remember, &last}, &error));
        assert_contains(last, SETTINGS_WITHOUT_EFFECT[i]);
        recipe_free(&recipe);
    }
}

static void schedules_have_their_shapes(void **state) {
    static const int64_t STEPS[] = {1, 20, 40, 80, 90, 100};
    static const double RATES[][6] = {
        [SCHEDULE_COSINE] = {0.05, 1, 0.868198, 0.231802, 0.134254, 0.1},
        [SCHEDULE_LINEAR] = {0.05, 1, 0.775, 0.325, 0.2125, 0.1},
        [SCHEDULE_CONSTANT] = {0.05, 1, 1, 1, 1, 1},
        [SCHEDULE_WSD] = {0.05, 1, 1, 1, 0.55, 0.1},
    };
    for (size_t kind = 0; kind < COUNT_OF(RATES); kind++) {
        EngineSettings settings = {.train.steps = 100};
        settings.optimizer = (OptimizerSettings){
            .lr = 1, .min_lr_ratio = 0.1, .warmup = 0.2, .decay = 20, .schedule = (LrSchedule)kind};
        for (size_t i = 0; i < COUNT_OF(STEPS); i++)
            assert_near(learning_rate_at(&settings, (ScheduleState){0}, STEPS[i]), RATES[kind][i],
                        1e-6);
        settings.train.steps = 1;
        assert_true(learning_rate_at(&settings, (ScheduleState){0}, 1) == 1);
    }
}

static void the_schedule_waits_for_the_indexers_warmup(void **state) {
    Recipe recipe;
    assert_ok(load_settings(
        &recipe, NULL,
        "train.steps=9 indexer.dense_steps=1 indexer.warmup_steps=3 indexer.warmup_lr=7 "
        "optimizer.lr=1 optimizer.warmup=4 optimizer.schedule=linear",
        NULL, &error));
    static const double RATES[] = {0.25, 7, 7, 7, 0.5, 0.75, 1, 0.55, 0.1};
    for (int i = 0; i < 9; i++)
        assert_near(learning_rate_at(&recipe.engine, (ScheduleState){0}, i + 1), RATES[i], 1e-12);
    recipe_free(&recipe);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_recipe_reads_the_same_however_it_is_saved),
        TEST(a_bad_recipe_is_refused_with_its_line),
        TEST(strict_yaml_refuses_what_a_reader_could_miss),
        TEST(bad_values_and_impossible_shapes_are_refused),
        TEST(overrides_reshape_a_config_file),
        TEST(the_resolved_recipe_loads_to_itself),
        TEST(every_shipped_file_loads),
        TEST(a_setting_without_effect_gets_a_note),
        TEST(schedules_have_their_shapes),
        TEST(the_schedule_waits_for_the_indexers_warmup),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
