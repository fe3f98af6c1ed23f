// Import and export of blockwise FP8 weights.
#include "support/layouts.h"
#include "support/model_files.h"
#include "support/rig.h"

#define NO_UPDATES TWO_MOCK_STEPS "optimizer.lr=0 optimizer.router_bias_rate=0 "
#define EMBEDDING "model.embed_tokens.weight"
#define PROJECTION "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"

static double value_of_e4m3(uint8_t code) {
    const int exponent = code >> 3 & 15, mantissa = code & 7;
    return (code >> 7 ? -1 : 1) *
           (exponent ? ldexp(8 + mantissa, exponent - 10) : ldexp(mantissa, -9));
}

static void narrow_types_round_to_the_nearest_even(void **state) {
    for (uint8_t code = 0; code < 126; code++) {
        const float low = (float)value_of_e4m3(code),
                    middle = (low + (float)value_of_e4m3(code + 1)) / 2;
        float values[] = {low, nextafterf(middle, 0), middle, nextafterf(middle, 500), -low, 1e9F};
        narrow_from_f32(values, DTYPE_E4M3, COUNT_OF(values));
        const uint8_t expected[] = {code,     code,       (uint8_t)(code + code % 2),
                                    code + 1, code | 128, 126};
        assert_memory_equal(values, expected, sizeof expected);
    }
    float halves[] = {1, 65504, 65520, 0x1p-24F, 0x1p-25F, 1 + 0x1p-11F, -1 - 0x3p-11F};
    narrow_from_f32(halves, DTYPE_F16, COUNT_OF(halves));
    const uint16_t expected[] = {0x3C00, 0x7BFF, 0x7C00, 1, 0, 0x3C00, 0xBC02};
    assert_memory_equal(halves, expected, sizeof expected);
}

// PROJECTION is 576 x 256, so its last row of blocks is short, and each block has its own scale.
static ModelFiles fp8_model(void) {
    train_on(1,
             SMALL_MODEL NO_UPDATES "train.steps=1 model.num_hidden_layers=1 model.hidden_size=256 "
                                    "model.kv_lora_rank=560 model.vocab_size=20 precision=fp32",
             "wide");
    run_moxie(0, "export wide quantized --precision fp8");
    ModelFiles model = model_files_read("quantized");
    Blob *codes = blob_named(&model, PROJECTION),
         *scales = blob_named(&model, PROJECTION "_scale_inv");
    assert_true(shape_equal(scales->shape, (Shape){2, {5, 2}}));
    uint64_t counter = 2;
    for (int i = 0; i < 576 * 256; i++)
        codes->bytes[i] = (uint8_t)(draw(&counter, 0, 120) + 128 * (i % 2));
    float values[10];
    for (int i = 0; i < 10; i++)
        values[i] = 1e-4F * (1.37F + (float)i);
    blob_set(scales, DTYPE_F32, values);
    return model;
}

static void fp8_is_read_with_its_scales(void **state) {
    ModelFiles model = fp8_model();
    model_files_write(&model, "model", 3);
    train_on(2, NO_UPDATES "model.weights=model parallel.tp=2", "split");
    run_moxie(0, "export split widened --precision fp32");
    const ModelFiles widened = model_files_read("widened");
    const float *values = blob_values(blob_named(&widened, PROJECTION)).values,
                *scales = blob_values(blob_named(&model, PROJECTION "_scale_inv")).values;
    const uint8_t *codes = blob_named(&model, PROJECTION)->bytes;
    for (int i = 0; i < 576 * 256; i++)
        assert_true(values[i] ==
                    (float)value_of_e4m3(codes[i]) * scales[i / 256 / 128 * 2 + i % 256 / 128]);
    assert_string_equal(json_key("widened/config.json", "quantization_config"), "absent");

    train_on(1, NO_UPDATES "model.weights=split optimizer.state=lean", "lean");
    train_on(1, NO_UPDATES "model.weights=model lora.rank=2", "lora");
    for (const char *const *from = (const char *[]){"model", "lean", "lora", NULL}; *from; from++) {
        run_moxie(0, "export %s again --precision fp8 --overwrite", *from);
        assert_same_model("again", "model");
    }
    assert_contains(run_moxie(0, "export split usual"), "imported as FP8 are exported as BF16");

    blob_named(&model, PROJECTION "_scale_inv")->shape.sizes[0] = 4;
    model_files_write(&model, "short", 1);
    assert_contains(run_moxie(2, "export short out"), "_scale_inv has shape [4, 2]");
    blob_remove(&model, PROJECTION "_scale_inv");
    model_files_write(&model, "bare", 1);
    assert_contains(run_moxie(2, "export bare out"), "no tensor " PROJECTION "_scale_inv");
}

static void fp8_is_written_within_half_a_step(void **state) {
    fp8_model();
    run_moxie(0, "export wide exact");
    const ModelFiles exact = model_files_read("exact"), fp8 = model_files_read("quantized");
    const float *values = blob_values(blob_named(&exact, PROJECTION)).values,
                *codes = blob_values(blob_named(&fp8, PROJECTION)).values,
                *scales = blob_values(blob_named(&fp8, PROJECTION "_scale_inv")).values;
    float largest[10] = {0};
    for (int i = 0; i < 576 * 256; i++) {
        const int block = i / 256 / 128 * 2 + i % 256 / 128;
        largest[block] = fmaxf(largest[block], fabsf(codes[i]));
        assert_near(codes[i], (double)(values[i] / scales[block]),
                    fmaxf(fabsf(codes[i]) / 16, 0x1p-10F));
    }
    for (int block = 0; block < 10; block++)
        assert_true(largest[block] == 448);
    assert_int_equal(blob_named(&fp8, EMBEDDING)->dtype, DTYPE_BF16);
    assert_int_equal(
        blob_named(&fp8, "model.layers.0.self_attn.indexer.weights_proj.weight")->dtype,
        DTYPE_BF16);
    assert_contains(json_key("quantized/config.json", "quantization_config"), "\"lm_head\"");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(narrow_types_round_to_the_nearest_even),
        TEST(fp8_is_read_with_its_scales),
        TEST(fp8_is_written_within_half_a_step),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
