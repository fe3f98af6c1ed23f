// Number formats, safetensors files, and checkpoints under other layouts.
#include <errno.h>

#include "engine/backend/ref/ref.h"
#include "run/checkpoint/distributed_checkpoint.h"
#include "support/arrays.h"

static void narrow_floats_convert_exactly(void **state) {
    assert_int_equal(bf16_from_f32(f32_from_bits(0x3F808000)), 0x3F80); // ties go to even
    assert_int_equal(bf16_from_f32(f32_from_bits(0x3F818000)), 0x3F82);
    assert_int_equal(bf16_from_f32(f32_from_bits(0x3F808001)), 0x3F81);
    assert_true(isnan(bf16_to_f32(bf16_from_f32(f32_from_bits(0x7FFFFFFF)))));

    const uint16_t halves[] = {0x3C00, 0xC100, 0x0001, 0x7BFF, 0xFC00};
    write_tensors("f16.st", DTYPE_F16, (Shape){1, {5}}, 1, (const char *[]){"x"},
                  (const void *[]){halves});
    const float expected[] = {1, -2.5F, 0x1p-24F, 65504, -INFINITY};
    assert_memory_equal(arrays_read("f16.st").items[0].values, expected, sizeof expected);
}

static bool find_in_file_with_header(const char *header, Error *error) {
    char bytes[256] = {(char)strlen(header)};
    memcpy(bytes + 8, header, strlen(header) + 1);
    write_bytes("x.st", bytes, 8 + strlen(header) + 8);
    SafetensorsReader reader;
    const bool ok = safetensors_open(&reader, "x.st", error) &&
                    safetensors_find(&reader, "x", &(StoredTensor){0}, error);
    safetensors_close(&reader);
    return ok;
}

static void malformed_safetensors_are_refused(void **state) {
#define HEADER(dtype, shape, offsets) \
    "{\"x\":{\"dtype\":\"" dtype "\",\"shape\":" shape ",\"data_offsets\":" offsets "}}"
    static const char *const CASES[][2] = {
        {HEADER("F32", "[3]", "[0,12]"), "cut short"},
        {HEADER("F32", "[1]", "[0,8]"), "does not match its shape"},
        {HEADER("F32", "[-2]", "[8,0]"), "malformed"},
        {HEADER("F32", "[4294967296,4294967296]", "[0,0]"), "malformed"},
        {HEADER("F8_E5M2", "[8]", "[0,8]"), "F8_E5M2"},
        {"[1]", "not a safetensors file"},
    };
    assert_ok(find_in_file_with_header(HEADER("F32", "[2]", "[0,8]"), &error));
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_refused(find_in_file_with_header(CASES[i][0], &error), CASES[i][1]);

    Archive archive = archive_create("inner");
    archive_add(&archive, "x", "../x.st", (StoredSlice){0});
    assert_refused(archive_find(&archive, "x", &error), "is not a file in inner");
    archive_close(&archive);
}

enum { ROWS = 701, COLS = 1003 }; // larger than one transfer chunk

// The part of a global tensor whose every element is its own index.
static Slice part(Device *device, int64_t row, int64_t rows, int64_t col, int64_t cols,
                  bool filled) {
    const Slice slice = {
        "w", 2, {ROWS, COLS}, {row, col}, saved_tensor(device, "w", DTYPE_F32, rows, cols)};
    for (int64_t i = 0; i < rows * cols; i++) {
        const int64_t index = (row + i / cols) * COLS + col + i % cols;
        ((float *)slice.tensor.data)[i] = filled ? (float)index : -1;
    }
    return slice;
}

// Each slice is saved as the shard of one rank.
static json_t *save_parts(Device *device, Slice *slices, int ranks) {
    json_t *tensors = json_object(), *listings = json_array(), *state = json_object(), *manifest;
    for (int rank = 0; rank < ranks; rank++) {
        json_t *own = rank ? json_object() : json_incref(tensors);
        assert_ok(checkpoint_write_shard("saved", rank, device, &(SliceList){&slices[rank], 1}, own,
                                         listings, &error));
        json_decref(own);
    }
    assert_ok(checkpoint_commit("saved", tensors, listings, state, &error) &&
              checkpoint_read_manifest("saved", &manifest, &error) == CHECKPOINT_OK);
    json_decref(tensors);
    json_decref(listings);
    json_decref(state);
    return manifest;
}

static void a_checkpoint_loads_under_another_layout(void **state) {
    Device device;
    assert_ok(device_open(&device, ref_backend(), 32 << 20, &error));
    Slice stored[] = {part(&device, 0, 300, 0, COLS, true), part(&device, 300, 401, 0, 800, true),
                      part(&device, 300, 401, 800, 203, true)};
    json_t *manifest = save_parts(&device, stored, 3);
    static const int64_t WANTED[][4] = {
        {0, ROWS, 0, COLS}, {0, ROWS, 500, 503}, {299, 2, 0, COLS}, {650, 1, 799, 2}};
    for (size_t i = 0; i < COUNT_OF(WANTED); i++) {
        const int64_t *region = WANTED[i];
        Slice loaded = part(&device, region[0], region[1], region[2], region[3], false);
        assert_ok(checkpoint_load("saved", manifest, 0, &device, &(SliceList){&loaded, 1}, &error));
        const Slice expected = part(&device, region[0], region[1], region[2], region[3], true);
        assert_true(memcmp(loaded.tensor.data, expected.tensor.data,
                           (size_t)tensor_bytes(loaded.tensor)) == 0);
    }
    json_decref(manifest);

    manifest = save_parts(&device, stored, 2);
    Slice whole = part(&device, 0, ROWS, 0, COLS, false);
    assert_refused(checkpoint_load("saved", manifest, 0, &device, &(SliceList){&whole, 1}, &error),
                   "do not exactly cover");
    Archive archive;
    assert_refused(checkpoint_open_weights(&archive, "saved", manifest, &error),
                   "do not exactly cover");
    assert_true(archive.damaged);
    archive_close(&archive);
    json_decref(manifest);
    device_close(&device);
}

static void a_rank_needs_only_its_own_files_and_checks_them(void **state) {
    Device device;
    assert_ok(device_open(&device, ref_backend(), 32 << 20, &error));
    Slice stored[] = {part(&device, 0, 300, 0, COLS, true), part(&device, 300, 400, 0, COLS, true),
                      part(&device, 700, 1, 0, COLS, true)};
    json_t *manifest = save_parts(&device, stored, 3);
    assert_ok(file_remove("saved", "rank-00000.safetensors", &error) &&
              file_remove("saved", "rank-00002.json", &error));
    Slice loaded = part(&device, 300, 400, 0, COLS, false);
    const SliceList own = {&loaded, 1};
    assert_ok(checkpoint_load("saved", manifest, 1, &device, &own, &error));
    assert_memory_equal(loaded.tensor.data, stored[1].tensor.data,
                        (size_t)tensor_bytes(loaded.tensor));
    assert_refused(checkpoint_load("saved", manifest, 2, &device, &own, &error), "rank-00002.json");

    flip_byte("saved/rank-00001.safetensors", -1);
    assert_refused(checkpoint_load("saved", manifest, 1, &device, &own, &error),
                   "w does not match its checksum");
    loaded.shape[0]++;
    assert_refused(checkpoint_load("saved", manifest, 1, &device, &own, &error),
                   "wrong type or shape");
    json_decref(manifest);
    device_close(&device);
}

// Saving removes an old checkpoint and retries only if the errno says that the disk is full.
static void a_failed_write_keeps_its_errno(void **state) {
    FILE *full = fopen("/dev/full", "w");
    Error error;
    assert_false(file_write_at(fileno(full), "shard", 0, "x", 1, &error));
    fclose(full);
    error_prefix(&error, "rank 1");
    assert_int_equal(error.errno_value, ENOSPC);
    error_set(&error, ERROR_RUN, "another failure");
    assert_int_equal(error.errno_value, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(narrow_floats_convert_exactly),
        TEST(malformed_safetensors_are_refused),
        TEST(a_checkpoint_loads_under_another_layout),
        TEST(a_rank_needs_only_its_own_files_and_checks_them),
        TEST(a_failed_write_keeps_its_errno),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
