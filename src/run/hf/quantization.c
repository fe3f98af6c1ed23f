#include "run/hf/quantization.h"

#include <stdlib.h>

#include "base/json.h"

enum { DEFAULT_BLOCK = 128, MAX_BLOCK = 1 << 16 };

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

static const char *last_part(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

bool name_quantizes_activations(const char *name) {
    return ends_with(name, "activation_scale") ||
           text_is_among(last_part(name),
                         WORDS("input_scale", "input_global_scale", "input_zero_point",
                               "output_scale", "output_zero_point", "q_scale", "k_scale", "v_scale",
                               "kv_scale", "prob_scale", "q_zero_point", "k_zero_point",
                               "v_zero_point", "k_bias", "v_bias"));
}

// Whether an unquantized model could have a tensor of this name.
static bool is_ordinary(const char *name) {
    return text_is_among(last_part(name), WORDS("weight", "bias", "e_score_correction_bias",
                                                "inv_freq", "gate_up_proj", "down_proj"));
}

// Returns the quantization that has tensors of this name, if it is one that Moxie cannot decode.
static const char *method_of_tensor(const char *name) {
    static const char *const SUFFIXES[][2] = {
        {".qweight", "GPTQ or AWQ"}, {".absmax", "bitsandbytes"},
        {".SCB", "bitsandbytes"},    {"_proj_blocks", "MXFP4 in gpt-oss's layout"},
        {".biases", "MLX"},          {".W_q", "HQQ"},
        {".trellis", "EXL3"},        {".pre_quant_scale", "AWQ or SmoothQuant"},
    };
    for (size_t i = 0; i < COUNT_OF(SUFFIXES); i++) {
        if (ends_with(name, SUFFIXES[i][0]))
            return SUFFIXES[i][1];
    }
    return NULL;
}

// Whether the key is absent from the object, or its value is one of `words`.
static bool allows(const json_t *object, const char *key, const char *const *words) {
    const char *value = json_get_string(object, key);
    return !value || text_is_among_any_case(value, words);
}

// Whether the transform_config rotates activations at run time, which Moxie does not do. A
// transform at weight_input or weight_output is harmless, since it is already folded into the
// weights.
static bool transforms_activations(const json_t *config) {
    const char *key;
    json_t *group;
    json_object_foreach (
        json_object_get(json_object_get(config, "transform_config"), "config_groups"), key, group) {
        const json_t *uses = json_object_get(group, "apply");
        for (size_t i = 0; i < json_array_size(uses); i++) {
            if (!allows(json_array_get(uses, i), "location",
                        WORDS("weight_input", "weight_output")))
                return true;
        }
    }
    return false;
}

// Adds to `words` whatever in the config Moxie cannot decode.
static void find_unsupported(const json_t *config, StringList *words) {
    const char *const *formats =
        WORDS("dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized",
              "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision");
    const char *const *algorithms =
        WORDS("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION");
    const json_t *sparsity = json_object_get(config, "sparsity_config");
    if (!allows(config, "quant_method",
                WORDS("fp8", "compressed-tensors", "modelopt", "modelopt_fp4"))) {
        string_list_add(words, json_get_string(config, "quant_method"));
        return;
    }
    if (!allows(config, "format", formats))
        string_list_add(words, json_get_string(config, "format"));
    if (!allows(config, "quant_algo", algorithms))
        string_list_add(words, json_get_string(config, "quant_algo"));
    if (!allows(sparsity, "format", WORDS("dense")))
        string_list_add(words, json_get_string(sparsity, "format"));
    if (transforms_activations(config))
        string_list_add(words, "a transform_config that rotates activations");
    const char *key;
    json_t *item;
    json_object_foreach (json_object_get(config, "config_groups"), key, item) {
        const int64_t bits = json_get_integer(json_object_get(item, "weights"), "num_bits");
        if (!allows(item, "format", formats))
            string_list_add(words, json_get_string(item, "format"));
        else if (bits && bits != 4 && bits != 8)
            string_list_take(words, string_format("%lld-bit weights", (long long)bits));
    }
    json_object_foreach (json_object_get(config, "quantized_layers"), key, item) {
        if (!allows(item, "quant_algo", algorithms))
            string_list_add(words, json_get_string(item, "quant_algo"));
    }
}

// Refuses a quantization that Moxie cannot decode. Tools that dequantize a model often leave its
// quantization_config in place, so the config is checked only if some tensor's name shows that the
// model is still quantized.
static bool check_supported(const Quantization *quantization, const Archive *files, Error *error) {
    const char *method = NULL;
    bool looks_quantized = false;
    for (size_t i = 0; !method && i < files->tensor_count; i++) {
        const char *name = files->tensors[i].name;
        if (!name_is_vision_tensor(name) && !is_ordinary(name)) {
            looks_quantized = true;
            method = method_of_tensor(name);
        }
    }
    StringList words = {0};
    if (looks_quantized)
        find_unsupported(quantization->config, &words);
    if (words.count)
        method = words.items[0];
    const bool ok =
        !method || fail_input(error,
                              "%s is quantized with %s, which Moxie cannot decode; use the model's "
                              "BF16, FP8 or NVFP4 weights, or compressed-tensors' INT4 or INT8",
                              files->folder.name, method);
    string_list_free(&words);
    return ok;
}

static bool read_block_size(Quantization *quantization, const char *folder, Error *error) {
    const json_t *sizes = json_object_get(quantization->config, "weight_block_size");
    for (size_t axis = 0; sizes && !json_is_null(sizes) && axis < 2; axis++) {
        const int64_t size = json_integer_value(json_array_get(sizes, axis));
        if (json_array_size(sizes) != 2 || size < 1 || size > MAX_BLOCK)
            return fail_input(error,
                              "%s: quantization_config.weight_block_size must be two sizes, such "
                              "as [128, 128]",
                              folder);
        quantization->block[axis] = size;
    }
    return true;
}

// ModelOpt's earlier releases state the quantization only in a file of their own.
static bool read_modelopt_file(Quantization *quantization, ModelFolder *folder, Error *error) {
    char *path;
    json_t *file = NULL;
    const bool ok = model_folder_find(folder, "hf_quant_config.json", &path, error) &&
                    (!path || (file = json_object_read(path, 16 << 20, error)));
    quantization->config = json_incref(json_object_get(file, "quantization"));
    json_decref(file);
    free(path);
    return ok;
}

Quantization quantization_default(void) {
    return (Quantization){.block = {DEFAULT_BLOCK, DEFAULT_BLOCK}};
}

bool quantization_read(Quantization *quantization, const json_t *model_config, Archive *files,
                       Error *error) {
    *quantization = quantization_default();
    json_t *const places[] = {json_object_get(model_config, "quantization_config"),
                              json_object_get(model_config, "compression_config")};
    for (size_t i = 0; !quantization->config && i < COUNT_OF(places); i++)
        quantization->config = json_object_size(places[i]) ? json_incref(places[i]) : NULL;
    for (size_t i = 0; i < files->tensor_count; i++)
        quantization->is_decoded |= ends_with(files->tensors[i].name, ".weight_scale");
    return (quantization->config || !quantization->is_decoded ||
            read_modelopt_file(quantization, &files->folder, error)) &&
           check_supported(quantization, files, error) &&
           read_block_size(quantization, files->folder.name, error);
}

void quantization_free(Quantization *quantization) {
    json_decref(quantization->config);
    *quantization = (Quantization){0};
}

char *quantization_describe(const Quantization *quantization) {
    StringList words = {0};
    for (const char *const *key = WORDS("quant_method", "format", "quant_algo"); *key; key++) {
        if (json_get_string(quantization->config, *key))
            string_list_add(&words, json_get_string(quantization->config, *key));
    }
    char *text = words.count ? string_list_join(&words, ", ") : string_copy("no method is named");
    string_list_free(&words);
    return text;
}

json_t *quantization_schemes(const Quantization *quantization) {
    json_t *schemes = json_array(), *group;
    const char *key;
    json_object_foreach (json_object_get(quantization->config, "config_groups"), key, group) {
        if (json_is_object(json_object_get(group, "weights")))
            json_array_append(schemes, json_object_get(group, "weights"));
    }
    return schemes;
}
