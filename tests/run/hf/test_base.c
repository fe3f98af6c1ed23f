// A run's base folder stays valid whatever happens to the model that the run started from.
#include <sys/stat.h>
#include <unistd.h>

#include "base/json.h"
#include "support/hub_server.h"
#include "support/layouts.h"
#include "support/model_files.h"
#include "support/rig.h"

#define MTP FIXTURES "/mtp" // two layers, and two more for MTP
#define LORA                                                                             \
    "data.mock=true train.seq_len=8 train.global_batch=2 train.threads=1 train.steps=2 " \
    "optimizer.warmup=0 optimizer.lr=0.03 precision=fp32 lora.rank=2 "
#define MTP_MATRIX "model.layers.2.self_attn.o_proj.weight"

static void shell(const char *command) {
    const Outcome outcome = finish(start_command(command));
    CHECK(outcome.status == 0, "%s", outcome.output);
}

static const char *base_file_of(const char *run, const char *tensor) {
    json_t *index = json_file(text_of("%s/base/model.safetensors.index.json", run));
    const char *path =
        text_of("%s/base/%s", run,
                json_string_value(json_object_get(json_object_get(index, "weight_map"), tensor)));
    json_decref(index);
    return path;
}

static ino_t inode_of(const char *path) {
    struct stat status;
    assert_int_equal(stat(path, &status), 0);
    return status.st_ino;
}

static void overwriting_the_model_in_place_leaves_the_run_whole(void **state) {
    const ModelFiles model = model_files_read(MTP);
    model_files_write(&model, "model", 2);
    train_on(1, LORA "model.weights=model train.steps=4", "whole");
    train_on(1, LORA "model.weights=model train.steps=4 train.stop_after=2", "run");
    train_on(4, LORA "model.weights=model parallel.pp=2", "ranks");
    for (int shard = 0; shard < 2; shard++)
        flip_byte(text_of("model/%d.safetensors", shard), -3);

    train_recipe_on(1, "run/recipe.yaml", "train.stop_after=4", "run");
    assert_same_metric("run", "whole", "loss");
    run_moxie(0, "export ranks frozen --adapters none");
    assert_same_model("frozen", MTP);
}

static void only_immutable_files_are_hard_linked(void **state) {
    hub_server_start();
    serve_model(FIRST_COMMIT, MTP);
    run_moxie(0, "train " LORA "model.weights=org/model out=first");
    struct stat status;
    assert_true(stat(base_file_of("first", MTP_MATRIX), &status) == 0 && status.st_nlink == 2);
    run_moxie(0, "train " LORA "model.weights=first out=second");
    assert_int_equal(inode_of(base_file_of("second", MTP_MATRIX)), status.st_ino);

    // A base/ folder of format version 1 may hold hard links to the user's model, so its files are
    // not hard-linked again.
    assert_int_equal(symlink(FIXTURES "/base_v1", "stored"), 0);
    shell("cp -rL stored old");
    run_moxie(0, "train " LORA "model.weights=old out=third");
    assert_true(stat("old/base/linked-00000.safetensors", &status) == 0 && status.st_nlink == 1);
}

// Each case flips one byte in the middle of a tensor.
static void an_edit_of_any_tensor_is_seen(void **state) {
    train_on(1, LORA "model.weights=" MTP " train.steps=4 train.stop_after=2", "run");
    static const char *const NAMES[] = {"model.embed_tokens.weight", "model.norm.weight",
                                        "model.layers.1.mlp.experts.1.up_proj.weight", MTP_MATRIX};
    for (size_t i = 0; i < COUNT_OF(NAMES); i++) {
        const char *path = base_file_of("run", NAMES[i]),
                   *refusal = text_of("%s does not match its checksum", NAMES[i]);
        SafetensorsReader reader;
        StoredTensor tensor;
        assert_ok(safetensors_open(&reader, path, &error) &&
                  safetensors_find(&reader, NAMES[i], &tensor, &error));
        safetensors_close(&reader);
        const int64_t middle =
            tensor.start + shape_elements(tensor.shape) / 2 * dtype_size(tensor.dtype);
        flip_byte(path, middle);
        assert_contains(run_moxie(2, "export run out"), refusal);
        assert_contains(run_moxie(2, "train run/recipe.yaml train.stop_after=4"), refusal);
        flip_byte(path, middle);
    }
    run_moxie(0, "export run out");
}

// The model's extra tensor is a hole in a sparse file, so it takes no disk space until it is
// copied.
static void a_copy_that_does_not_fit_is_refused_before_the_first_step(void **state) {
    static const char NAME[] = "model.layers.0.self_attn.rotary_emb.inv_freq";
    if (disk_free_bytes(".") > 1LL << 42)
        skip(); // no file may be larger than what is free
    const int64_t elements = disk_free_bytes(".") / 2;
    const ModelFiles model = model_files_read(MTP);
    model_files_write(&model, "model", 2);
    SafetensorsWriter writer = {0};
    safetensors_declare(&writer, NAME, DTYPE_F32, (Shape){1, {elements}});
    assert_ok(safetensors_begin(&writer, "model/hole.safetensors", &error) &&
              safetensors_write(&writer, 0, elements - 1, 1, &(float){0}, &error) &&
              safetensors_commit(&writer, &error));
    safetensors_writer_close(&writer);
    json_t *index = json_file("model/model.safetensors.index.json");
    json_object_set_new(json_object_get(index, "weight_map"), NAME,
                        json_string("hole.safetensors"));
    write_text("model/model.safetensors.index.json", keep(json_dumps(index, 0)));
    json_decref(index);

    assert_contains(run_moxie(2, "train " LORA "model.weights=model out=run"),
                    "the run needs its own copy");
    assert_false(path_exists("run/base") || path_exists("run/checkpoints"));
}

static Array mtp_matrix_of(const char *run) {
    run_moxie(0, "export %s %s-model --precision fp32", run, run);
    const ModelFiles model = model_files_read(text_of("%s-model", run));
    return blob_values(blob_named(&model, MTP_MATRIX));
}

static void what_the_mtp_layers_adapters_learned_is_kept(void **state) {
    train_on(1, LORA "model.weights=" MTP " loss.mtp=0.5", "run");
    const ModelFiles model = model_files_read(MTP);
    const Array tuned = mtp_matrix_of("run");
    assert_true(relative_error(tuned, blob_values(blob_named(&model, MTP_MATRIX))) > 1e-3);
    static const char *const SAME = "precision=fp32 train.threads=1 train.seq_len=8 loss.mtp=1 "
                                    "loss.indexer=0 train.global_batch=1";
    const Arrays adapted = probe_with(text_of("%s model.weights=run lora.rank=2", SAME), NULL),
                 merged = probe_with(text_of("%s model.weights=run-model", SAME), NULL);
    assert_true(relative_error(array_named(merged, "mtp_loss"), array_named(adapted, "mtp_loss")) <
                1e-5);

    // This run continues those adapters, and does not train the MTP layer.
    train_on(1, LORA "model.weights=run", "next");
    assert_true(relative_error(mtp_matrix_of("next"), tuned) == 0);
}

static void adapters_do_not_name_a_base_that_has_changed(void **state) {
    const char *usual = "data.mock=true train.steps=2 train.seq_len=16 train.threads=1";
    run_moxie(0, "train " SMALL_MODEL "%s out=first", usual);
    run_moxie(0, "export first model");
    run_moxie(0, "train model.weights=model %s lora.rank=2 optimizer.lr=0.1 out=tuned", usual);
    assert_lacks(run_moxie(0, "export tuned before --adapters peft"), "--adapters none");
    run_moxie(0, "export tuned model --overwrite");
    assert_contains(run_moxie(0, "export tuned after --adapters peft"), "--adapters none");
    assert_string_equal(json_key("after/adapter_config.json", "base_model_name_or_path"), "null");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(overwriting_the_model_in_place_leaves_the_run_whole),
        HUB_TEST(only_immutable_files_are_hard_linked),
        TEST(an_edit_of_any_tensor_is_seen),
        TEST(a_copy_that_does_not_fit_is_refused_before_the_first_step),
        TEST(what_the_mtp_layers_adapters_learned_is_kept),
        TEST(adapters_do_not_name_a_base_that_has_changed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
