#include "support/model_files.h"

#include "base/json.h"
#include "support/rig.h"

enum { MAX_BLOBS = 2048 };

static size_t size_of(const Blob *blob) {
    return (size_t)(shape_elements(blob->shape) * dtype_size(blob->dtype));
}

json_t *json_file(const char *path) {
    json_t *json;
    assert_ok(json = json_object_read(path, 1 << 24, &error));
    return json;
}

void json_file_update(const char *path, const char *members) {
    char *text = keep(string_format("{%s}", members));
    for (char *quote; (quote = strchr(text, '\''));)
        *quote = '"';
    json_t *json = path_exists(path) ? json_file(path) : json_object(), *more;
    assert_ok(more = json_object_parse(text, path, 1 << 20, &error));
    json_object_update(json, more);
    write_text(path, keep(json_dumps(json, 0)));
    json_decref(more);
    json_decref(json);
}

void copy_model(const char *fixture, const char *folder) {
    const ModelFiles model = model_files_read(text_of(FIXTURES "/%s", fixture));
    model_files_write(&model, folder, 1);
}

Arrays logits_of(const char *settings) {
    return arrays_without(
        probe_with(text_of("precision=fp32 train.threads=1 train.seq_len=12 train.global_batch=1 "
                           "loss.mtp=0 loss.indexer=0 loss.balance=0 %s",
                           settings),
                   NULL),
        "grad.");
}

const char *json_key(const char *path, const char *key) {
    json_t *json = json_file(path);
    const json_t *value = json_object_get(json, key);
    const char *text = value ? keep(json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY)) : "absent";
    json_decref(json);
    return text;
}

Blob *blob_find(const ModelFiles *model, const char *name) {
    for (size_t i = 0; i < model->count; i++) {
        if (strcmp(model->items[i].name, name) == 0)
            return &model->items[i];
    }
    return NULL;
}

Blob *blob_named(const ModelFiles *model, const char *name) {
    Blob *blob = blob_find(model, name);
    CHECK(blob, "there is no %s", name);
    return blob;
}

Blob *blob_add(ModelFiles *model, const char *name, Dtype dtype, Shape shape) {
    CHECK(model->count < MAX_BLOBS && !blob_find(model, name), "cannot add %s", name);
    Blob *blob = &model->items[model->count++];
    *blob = (Blob){text_of("%s", name), dtype, shape};
    blob->bytes = keep(allocate(size_of(blob), 1));
    return blob;
}

void blob_remove(ModelFiles *model, const char *name) {
    Blob *blob = blob_named(model, name);
    *blob = model->items[--model->count];
}

static void read_shard(ModelFiles *model, const char *folder, const char *file,
                       const json_t *index) {
    SafetensorsReader reader;
    assert_ok(safetensors_open(&reader, text_of("%s/%s", folder, file), &error));
    const char *name;
    json_t *entry;
    json_object_foreach (reader.tensors, name, entry) {
        const char *listed =
            json_string_value(json_object_get(json_object_get(index, "weight_map"), name));
        CHECK(!index || (listed && strcmp(listed, file) == 0), "the index misplaces %s", name);
        StoredTensor stored;
        assert_ok(safetensors_find(&reader, name, &stored, &error) &&
                  safetensors_read(&reader, &stored, 0, shape_elements(stored.shape),
                                   blob_add(model, name, stored.dtype, stored.shape)->bytes,
                                   &error));
    }
    safetensors_close(&reader);
}

ModelFiles model_files_read(const char *folder) {
    const char *config = text_of("%s/config.json", folder),
               *index_path = text_of("%s/model.safetensors.index.json", folder);
    ModelFiles model = {keep(allocate(MAX_BLOBS, sizeof(Blob))), 0,
                        path_exists(config) ? read_file(config, NULL) : NULL};
    json_t *index = path_exists(index_path) ? json_file(index_path) : NULL;
    StringList files;
    assert_ok(folder_list(folder, &files, &error));
    for (size_t i = 0; i < files.count; i++) {
        const char *extension = strrchr(files.items[i], '.');
        const bool is_of_fixture =
            strstr(files.items[i], "batch") || strstr(files.items[i], "steps_") ||
            strstr(files.items[i], "errors") || strstr(files.items[i], "expected");
        if (extension && strcmp(extension, ".safetensors") == 0 && !is_of_fixture)
            read_shard(&model, folder, files.items[i], index);
    }
    string_list_free(&files);
    size_t bytes = 0;
    for (size_t i = 0; i < model.count; i++)
        bytes += size_of(&model.items[i]);
    const json_t *total = json_object_get(json_object_get(index, "metadata"), "total_size");
    assert_true(!index || json_object_size(json_object_get(index, "weight_map")) == model.count);
    assert_true(!total || (size_t)json_integer_value(total) == bytes);
    json_decref(index);
    return model;
}

void model_files_write(const ModelFiles *model, const char *folder, int shards) {
    assert_ok(folder_create(folder, &error));
    write_text(text_of("%s/config.json", folder), model->config);
    json_t *files = json_object();
    for (int shard = 0; shard < shards; shard++) {
        const Range run = split_range((int64_t)model->count, shards, shard);
        const Blob *blobs = model->items + run.first;
        const char *file = text_of("%d.safetensors", shard);
        SafetensorsWriter writer = {0};
        for (int64_t i = 0; i < run.count; i++) {
            safetensors_declare(&writer, blobs[i].name, blobs[i].dtype, blobs[i].shape);
            json_object_set_new(files, blobs[i].name, json_string(file));
        }
        assert_ok(safetensors_begin(&writer, text_of("%s/%s", folder, file), &error));
        for (int64_t i = 0; i < run.count; i++)
            assert_ok(safetensors_write(&writer, (size_t)i, 0, shape_elements(blobs[i].shape),
                                        blobs[i].bytes, &error));
        assert_ok(safetensors_commit(&writer, &error));
        safetensors_writer_close(&writer);
    }
    json_t *index = json_pack("{s:o}", "weight_map", files);
    write_text(text_of("%s/model.safetensors.index.json", folder), keep(json_dumps(index, 0)));
    json_decref(index);
}

Array blob_values(const Blob *blob) {
    const int64_t count = shape_elements(blob->shape);
    float *values = keep(allocate((size_t)count, sizeof *values));
    memcpy(values, blob->bytes, size_of(blob));
    widen_to_f32(values, blob->dtype, count);
    return (Array){blob->name, values, count};
}

void blob_set(Blob *blob, Dtype dtype, const float *values) {
    const int64_t count = shape_elements(blob->shape);
    float *codes = keep(allocate((size_t)count, sizeof *codes));
    memcpy(codes, values, (size_t)count * sizeof *codes);
    narrow_from_f32(codes, dtype, count);
    blob->dtype = dtype;
    blob->bytes = (uint8_t *)codes;
}

bool blobs_equal(const Blob *a, const Blob *b) {
    return a->dtype == b->dtype && shape_equal(a->shape, b->shape) &&
           memcmp(a->bytes, b->bytes, size_of(a)) == 0;
}

void assert_same_model(const char *folder, const char *expected) {
    const ModelFiles got = model_files_read(folder), wanted = model_files_read(expected);
    assert_true(wanted.count > 0);
    for (const Blob *blob = wanted.items; blob < wanted.items + wanted.count; blob++)
        CHECK(blobs_equal(blob_named(&got, blob->name), blob), "%s differs in %s and %s",
              blob->name, folder, expected);
    assert_int_equal(got.count, wanted.count);
}
