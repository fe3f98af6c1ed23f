// Import of quantized checkpoints. tests/oracle/quantized_parity.py checks the same bit layouts
// against the libraries that define them.
#include "support/layouts.h"
#include "support/model_files.h"

#define DOWN "model.layers.0.mlp.down_proj.weight"
#define SCHEME(format, weights)                                      \
    "'quant_method': 'compressed-tensors', 'format': '" format "', " \
    "'config_groups': {'group_0': {'weights': {" weights "}}}"

typedef struct {
    const char *config;
    const char *codes, *scales, *global_scale; // the suffixes of their names
    Dtype code_type, scale_type;
    int bits;
    int64_t block[2]; // 0 for the whole axis
    bool has_zero_points, has_g_idx;
} Format;

// clang-format off
static const Format FORMATS[] = {
    {SCHEME("pack-quantized", "'group_size': 6, 'symmetric': false"), "_packed", "_scale", NULL,
     DTYPE_I32, DTYPE_BF16, 4, {1, 6}, .has_zero_points = true, .has_g_idx = true},
    {SCHEME("nvfp4-pack-quantized", "'group_size': 16"), "_packed", "_scale", "_global_scale",
     DTYPE_U8, DTYPE_E4M3, 4, {1, 16}},
    {SCHEME("pack-quantized", "'group_size': 8"), "_packed", "_scale", NULL, DTYPE_I32, DTYPE_F16, 4, {1, 8}},
    {SCHEME("pack-quantized", ""), "_packed", "_scale", NULL, DTYPE_I32, DTYPE_F32, 8, {1, 0}, true},
    {SCHEME("int-quantized", ""), "", "_scale", NULL, DTYPE_I8, DTYPE_F32, 8, {1, 0}},
    {SCHEME("float-quantized", ""), "", "_scale", NULL, DTYPE_E4M3, DTYPE_F32, 8, {0, 0}},
    {SCHEME("float-quantized", ""), "", "_scale", NULL, DTYPE_E4M3, DTYPE_BF16, 8, {1, 0}},
    {SCHEME("float-quantized", "'block_structure': [12, 7]"), "", "_scale", NULL, DTYPE_E4M3, DTYPE_F32, 8, {12, 7}},
    {SCHEME("mxfp4-pack-quantized", "'group_size': 32"), "_packed", "_scale", NULL, DTYPE_U8, DTYPE_U8, 4, {1, 32}},
    {"'quant_method': 'modelopt', 'quant_algo': 'NVFP4'", "", "_scale", "_scale_2", DTYPE_U8, DTYPE_E4M3, 4, {1, 16}},
    {"'quant_method': 'fp8', 'weight_block_size': [16, 16]", "", "_scale_inv", NULL, DTYPE_E4M3, DTYPE_E8M0, 8, {16, 16}},
};
// clang-format on
static const Format *const INT4 = &FORMATS[0], *const NVFP4 = &FORMATS[1];

static float value_of_code(const Format *format, int code) {
    static const float E2M1[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    if (format->code_type == DTYPE_U8)
        return code & 8 ? -E2M1[code & 7] : E2M1[code];
    if (format->code_type == DTYPE_E4M3)
        return blob_values(&(Blob){"", DTYPE_E4M3, {1, {1}}, &(uint8_t){(uint8_t)code}}).values[0];
    return (float)(format->code_type == DTYPE_I8 ? (int8_t)code : code - (1 << format->bits) / 2);
}

static void put_code(uint8_t *bytes, int64_t index, int bits, int code) {
    bytes[index * bits / 8] |= (uint8_t)(code << (index * bits % 8));
}

// Adds random scales, and returns their values.
static float *add_scales(ModelFiles *model, const Format *format, const char *name, Shape grid,
                         uint64_t *counter) {
    Blob *blob = blob_add(model, text_of("%s%s", name, format->scales), format->scale_type, grid);
    const bool are_exponents = !dtype_widens_to_f32(format->scale_type);
    float *scales = keep(allocate((size_t)shape_elements(grid), sizeof *scales));
    for (int64_t i = 0; i < shape_elements(grid); i++) {
        const int number = (int)draw(counter, 8, 15);
        scales[i] = are_exponents ? ldexpf(1, -number) : (float)number / 512;
        blob->bytes[i] = (uint8_t)(127 - number);
    }
    if (!are_exponents)
        blob_set(blob, format->scale_type, scales);
    if (format->global_scale)
        blob_set(
            blob_add(model, text_of("%s%s", name, format->global_scale), DTYPE_F32, (Shape){0}),
            DTYPE_F32, &(float){1.3F});
    for (int64_t i = 0; format->global_scale && i < shape_elements(grid); i++)
        scales[i] = *format->codes ? scales[i] / 1.3F : scales[i] * 1.3F;
    return scales;
}

// Adds random zero points if the format has any, and returns their values.
static float *add_zero_points(ModelFiles *model, const Format *format, const char *name, Shape grid,
                              uint64_t *counter) {
    float *zeros = keep(allocate((size_t)shape_elements(grid), sizeof *zeros));
    if (!format->has_zero_points)
        return zeros;
    const int64_t per_word = 32 / format->bits, groups = grid.sizes[1];
    uint8_t *bytes = blob_add(model, text_of("%s_zero_point", name), DTYPE_I32,
                              (Shape){2, {ceil_div(grid.sizes[0], per_word), groups}})
                         ->bytes;
    for (int64_t i = 0; i < shape_elements(grid); i++) {
        const int code = (int)draw(counter, 0, (1 << format->bits) - 1);
        const int64_t row = i / groups, word = row / per_word * groups + i % groups;
        put_code(bytes, word * per_word + row % per_word, format->bits, code);
        zeros[i] = value_of_code(format, code);
    }
    return zeros;
}

// Replaces a matrix with random codes and scales, and returns the values that they stand for.
static float *quantize(ModelFiles *model, const Format *format, const char *name) {
    uint64_t counter = strlen(name);
    const Shape shape = blob_named(model, name)->shape;
    const int64_t rows = shape.sizes[0], cols = shape.sizes[1],
                  height = format->block[0] ? format->block[0] : rows,
                  width = format->block[1] ? format->block[1] : cols,
                  per_word = 8 * dtype_size(format->code_type) / format->bits,
                  words = ceil_div(cols, per_word);
    const Shape grid = {2, {ceil_div(rows, height), ceil_div(cols, width)}};
    blob_remove(model, name);
    uint8_t *codes = blob_add(model, text_of("%s%s", name, format->codes), format->code_type,
                              (Shape){2, {rows, words}})
                         ->bytes;
    if (format->code_type == DTYPE_I32)
        memcpy(blob_add(model, text_of("%s_shape", name), DTYPE_I64, (Shape){1, {2}})->bytes,
               shape.sizes, 2 * sizeof(int64_t));
    int32_t *groups = keep(allocate((size_t)cols, sizeof *groups));
    for (int64_t col = 0; col < cols; col++)
        groups[col] = (int32_t)((format->has_g_idx ? col * 7 % cols : col) / width);
    if (format->has_g_idx)
        blob_add(model, text_of("%s_g_idx", name), DTYPE_I32, (Shape){1, {cols}})->bytes =
            (uint8_t *)groups;
    const float *scales = add_scales(model, format, name, grid, &counter),
                *zeros = add_zero_points(model, format, name, grid, &counter);
    float *values = keep(allocate((size_t)(rows * cols), sizeof *values));
    for (int64_t i = 0; i < rows * cols; i++) {
        int code = (int)draw(&counter, 0, (1 << format->bits) - 1);
        code &= format->code_type == DTYPE_E4M3 ? 0xBF : 0xFF; // small, and never NaN
        put_code(codes, i / cols * words * per_word + i % cols, format->bits, code);
        const int64_t block = i / cols / height * grid.sizes[1] + groups[i % cols];
        values[i] = (value_of_code(format, code) - zeros[block]) * scales[block];
    }
    return values;
}

// With two tensor-parallel ranks, DOWN's second half starts inside a byte, a word and a group.
static void write_seed_model(void) {
    train_on(1,
             SMALL_MODEL TWO_STEPS "train.steps=1 model.num_hidden_layers=2 model.vocab_size=20 "
                                   "model.intermediate_size=38 model.first_k_dense_replace=1",
             "seed");
    run_moxie(0, "export seed plain");
}

static void write_model(const ModelFiles *model, const char *config) {
    model_files_write(model, "model", 3);
    json_file_update("model/config.json", text_of("'quantization_config': {%s}", config));
}

// Writes model/ in the format, and decoded/ with the same values in F32.
static ModelFiles write_quantized(const Format *format) {
    static const char *const NAMES[] = {DOWN, "model.layers.0.mlp.up_proj.weight",
                                        "model.layers.1.mlp.experts.1.down_proj.weight"};
    ModelFiles model = model_files_read("plain"), decoded = model_files_read("plain");
    for (size_t i = 0; i < COUNT_OF(NAMES); i++)
        blob_set(blob_named(&decoded, NAMES[i]), DTYPE_F32, quantize(&model, format, NAMES[i]));
    blob_add(&model, "model.layers.0.mlp.down_proj.input_scale", DTYPE_F32, (Shape){0});
    blob_add(&model, "model.layers.0.self_attn.k_scale", DTYPE_F32, (Shape){0});
    write_model(&model, format->config);
    model_files_write(&decoded, "decoded", 1);
    return model;
}

static void every_format_is_decoded_in_any_shard_and_in_a_lora_base(void **state) {
    write_seed_model();
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++) {
        write_quantized(&FORMATS[i]);
        run_moxie(0, "export model out --precision fp32 --overwrite");
        assert_same_model("out", "decoded");
        assert_string_equal(json_key("out/config.json", "quantization_config"), "absent");
        train_on(2, TWO_STEPS "model.weights=model optimizer.lr=0 parallel.tp=2",
                 text_of("full%zu", i));
        run_moxie(0, "export full%zu out --precision fp32 --overwrite", i);
        assert_same_model("out", "decoded");

        const char *run = text_of("lora%zu", i);
        train_on(2, TWO_STEPS "model.weights=model lora.rank=2 parallel.ep=2", run);
        run_moxie(0, "export %s out --precision fp32 --adapters none --overwrite", run);
        assert_same_model("out", "decoded");
        assert_contains(read_file(text_of("%s/base/model.safetensors.index.json", run), NULL),
                        text_of(DOWN "%s\"", FORMATS[i].scales));
    }
}

static void lora_on_a_quantized_base_resumes_and_merges(void **state) {
    const char *settings = TWO_STEPS "lora.rank=2 optimizer.lr=0.03";
    write_seed_model();
    write_quantized(INT4);
    train_on(1, text_of("%s model.weights=decoded", settings), "expected");
    train_on(1, text_of("%s model.weights=model train.stop_after=1", settings), "run");
    train_on(1, text_of("%s model.weights=model train.stop_after=2", settings), "run");
    run_moxie(0, "export expected wanted --precision fp32");
    run_moxie(0, "export run merged --precision fp32");
    assert_same_model("merged", "wanted");

    assert_contains(run_moxie(0, "export model usual"), "compressed-tensors, pack-quantized");
    const ModelFiles usual = model_files_read("usual");
    assert_int_equal(blob_named(&usual, DOWN)->dtype, DTYPE_BF16);
    run_moxie(0, "export model fp8 --precision fp8");
    run_moxie(0, "export decoded wanted --precision fp8 --overwrite");
    assert_same_model("fp8", "wanted");
    assert_contains(json_key("fp8/config.json", "quantization_config"), "\"fp8\"");
}

static void e8m0_scales_keep_their_bits(void **state) {
    write_seed_model();
    const ModelFiles model = write_quantized(&FORMATS[COUNT_OF(FORMATS) - 1]);
    run_moxie(0, "export model out");
    const ModelFiles out = model_files_read("out");
    assert_true(
        blobs_equal(blob_named(&out, DOWN "_scale_inv"), blob_named(&model, DOWN "_scale_inv")));
    assert_true(e8m0_to_f32(127) == 1 && e8m0_to_f32(254) == 0x1p127F && isnan(e8m0_to_f32(255)));
    assert_int_equal(f32_bits(e8m0_to_f32(0)), 1 << 22);
}

static void a_malformed_tensor_is_named(void **state) {
    write_seed_model();
    for (const Format *format = INT4; format <= NVFP4; format++) {
        const ModelFiles intact = write_quantized(format);
        for (const Blob *blob = intact.items; blob < intact.items + intact.count; blob++) {
            for (int fault = 0; starts_with(blob->name, DOWN) && fault < 4; fault++) {
                ModelFiles model = write_quantized(format);
                const Shape shapes[] = {blob->shape, {2, {3, 1}}, {3, {0, 1, 1}}};
                const bool is_optional = ends_with(blob->name, "_g_idx");
                blob_remove(&model, blob->name);
                if (fault < 3)
                    blob_add(&model, blob->name, fault ? blob->dtype : DTYPE_F64, shapes[fault]);
                write_model(&model, format->config);
                if (fault < 3 || !is_optional)
                    assert_contains(run_moxie(2, "export model out"), DOWN);
            }
        }
    }
    const ModelFiles model = write_quantized(INT4);
    blob_named(&model, DOWN "_g_idx")->bytes[4] = 7;
    write_model(&model, INT4->config);
    assert_contains(run_moxie(2, "export model out"), "names the group 7, but there are 7");
    memset(blob_named(&model, DOWN "_shape")->bytes, 0x7F, 16);
    write_model(&model, INT4->config);
    assert_contains(run_moxie(2, "export model out"), "quantized to 4 or 8 bits");
}

static void another_quantization_is_refused_by_name(void **state) {
    static const char *const CASES[][3] = {
        {"'quant_method': 'gptq'", "qweight", "with gptq,"},
        {"'quant_method': 'awq'", "qweight", "with awq,"},
        {"", "qweight", "with GPTQ or AWQ,"},
        {"'quant_method': 'bitsandbytes'", "weight.absmax", "with bitsandbytes,"},
        {"'quant_method': 'quark'", "weight_scale", "with quark,"},
        {"'quant_method': 'modelopt', 'quant_algo': 'W4A8_AWQ'", "weight_scale", "with W4A8_AWQ,"},
        {SCHEME("marlin-24", ""), "weight_packed", "with marlin-24,"},
        {SCHEME("pack-quantized", "'num_bits': 3"), "weight_packed", "with 3-bit weights,"},
        {"'sparsity_config': {'format': 'sparse-bitmask'}", "bitmask", "with sparse-bitmask,"},
        {"'transform_config': {'config_groups': {'v': {'apply': [{'location': 'input'}]}}}",
         "weight_packed", "rotates activations"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        ModelFiles model = model_files_read(FIXTURES "/glm");
        write_model(&model, CASES[i][0]); // the config is stale, since the tensors are plain
        run_moxie(0, "export model out --overwrite");
        blob_named(&model, DOWN)->name = text_of("model.layers.0.mlp.down_proj.%s", CASES[i][1]);
        write_model(&model, CASES[i][0]);
        const char *message = run_moxie(2, "export model new");
        assert_contains(message, CASES[i][2]);
        assert_lacks(message, "no tensor");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(every_format_is_decoded_in_any_shard_and_in_a_lora_base),
        TEST(lora_on_a_quantized_base_resumes_and_merges),
        TEST(e8m0_scales_keep_their_bits),
        TEST(a_malformed_tensor_is_named),
        TEST(another_quantization_is_refused_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
