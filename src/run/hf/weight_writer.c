#include "run/hf/weight_writer.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "run/hf/inventory.h"

void write_list_add(WriteList *outputs, char *name, const SourceWeight *weight, Shape shape,
                    Dtype dtype) {
    outputs->items = grow(outputs->items, outputs->count, sizeof *outputs->items);
    WriteItem *item = &outputs->items[outputs->count++];
    *item = (WriteItem){.weight = *weight, .shape = shape, .dtype = dtype};
    item->name = name;
}

void write_list_free(WriteList *outputs) {
    for (size_t i = 0; i < outputs->count; i++)
        free(outputs->items[i].name);
    free(outputs->items);
    *outputs = (WriteList){0};
}

// LoRA's B matrix has the same rows as its weight, so it is permuted too. The A matrix is not.
static bool has_output_rows_of(const char *name, const char *module) {
    return strstr(name, module) && !strstr(name, ".lora_A.");
}

RopePermutation rope_permutation_of(const ModelConfig *model, const char *name) {
    const ModelConfig read = model_as_transformers_reads(model);
    const int64_t width = model->qk_rope_head_dim;
    if (read.rope_interleave != model->rope_interleave) {
        const int64_t before =
            has_output_rows_of(name, ".kv_a_proj_with_mqa.") ? model->kv_lora_rank
            : has_output_rows_of(name, ".q_b_proj.") || has_output_rows_of(name, ".q_proj.")
                ? model->qk_nope_head_dim
                : 0;
        if (before)
            return (RopePermutation){before + width, {before, width}, read.rope_interleave};
    }
    if (read.indexer_rope_interleave != model->indexer_rope_interleave &&
        (has_output_rows_of(name, ".indexer.wq_b.") || has_output_rows_of(name, ".indexer.wk.") ||
         has_output_rows_of(name, ".indexer.k_norm.")))
        return (RopePermutation){model->index_head_dim, {0, width}, read.indexer_rope_interleave};
    return (RopePermutation){0};
}

// Returns the index of the row (or vector element) that the permutation moves to index `place`.
static int64_t rope_order_source(RopePermutation order, int64_t place) {
    if (!order.head || !range_has(order.rotary, place % order.head))
        return place;
    const int64_t i = place % order.head - order.rotary.first, half = order.rotary.count / 2;
    // Interleaved positions 2k and 2k + 1 correspond to half-split positions k and half + k.
    return place - i + (order.interleaves ? i % 2 * half + i / 2 : i % half * 2 + i / half);
}

// Whether the item's stored bytes can be copied without conversion.
static bool is_copied(const WriteItem *item) {
    return weight_can_be_copied(&item->weight) && item->weight.own.values->dtype == item->dtype &&
           !item->order.head;
}

// Whether the item is written with a second tensor that holds its FP8 block scales. That is true of
// every FP8 item, except one that is a raw copy of a stored tensor with no scales attached.
static bool has_scales(const WriteItem *item) {
    return item->dtype == DTYPE_E4M3 && (!is_copied(item) || item->weight.own.scales);
}

static StoredTensor scales_of(const WriteItem *item) {
    return (StoredTensor){is_copied(item) ? item->weight.own.scales->dtype : DTYPE_F32,
                          shape_of_scales(item->shape, item->weight.source->quantization.block)};
}

int64_t write_item_bytes(const WriteItem *item) {
    const int64_t values = shape_elements(item->shape) * dtype_size(item->dtype);
    if (!has_scales(item))
        return values;
    const StoredTensor scales = scales_of(item);
    return values + shape_elements(scales.shape) * dtype_size(scales.dtype);
}

void write_list_index(const WriteItem *items, size_t count, const char *file, json_t *weight_map) {
    json_t *place = json_string(file);
    for (const WriteItem *item = items; item < items + count; item++) {
        json_object_set(weight_map, item->name, place);
        if (has_scales(item))
            json_object_set(weight_map, tensor_name("%s%s", item->name, SCALES_SUFFIX).text, place);
    }
    json_decref(place);
}

// A safetensors file stores the tensors with wider dtypes first. On a bucket the file must be
// written sequentially, which takes one pass over the items for each element size. A tensor that is
// quantized to FP8 is then read twice: once for its scales, and once for its values.
typedef struct {
    SafetensorsWriter file;
    int64_t width;              // the element size written in this pass; 0 for all
    const WeightSource *source; // the source of the tensor being written
} WritePass;

static bool is_in_pass(const WritePass *pass, size_t number) {
    return !pass->width || dtype_size(pass->file.tensors[number].dtype) == pass->width;
}

// Infinity and NaN have every exponent bit set. E4M3 has no infinity, and its NaN is all ones.
static bool is_finite(const void *data, Dtype dtype, int64_t count) {
    const uint16_t exponent = dtype == DTYPE_BF16 ? 0x7F80 : 0x7C00;
    int found = 0;
    for (int64_t i = 0; dtype == DTYPE_F32 && i < count; i++)
        found |= !isfinite(((const float *)data)[i]);
    for (int64_t i = 0; (dtype == DTYPE_BF16 || dtype == DTYPE_F16) && i < count; i++) {
        uint16_t code;
        memcpy(&code, (const uint16_t *)data + i, sizeof code);
        found |= (code & exponent) == exponent;
    }
    for (int64_t i = 0; dtype == DTYPE_E4M3 && i < count; i++)
        found |= (((const uint8_t *)data)[i] & 0x7F) == 0x7F;
    return !found;
}

static bool write_chunk(WritePass *pass, size_t number, Region region, const void *data,
                        Error *error) {
    const Dtype dtype = pass->file.tensors[number].dtype;
    if (!is_finite(data, dtype, region_elements(region)))
        return fail_input(error, "%s: %s is not finite as %s%s", pass->source->name,
                          pass->file.names.items[number], dtype_name(dtype),
                          pass->source->step ? "; use an earlier checkpoint" : "");
    return safetensors_write(&pass->file, number, region.rows.first * region.cols.count,
                             region_elements(region), data, error);
}

static bool copy_tensor(WritePass *pass, size_t number, Archive *archive, ArchiveTensor *tensor,
                        Error *error) {
    if (!is_in_pass(pass, number))
        return true;
    const Region whole = region_of_shape(pass->file.tensors[number].shape);
    const int64_t step = region_chunk_rows(whole);
    void *bytes =
        reallocate(NULL, (size_t)(step * whole.cols.count), (size_t)dtype_size(tensor->dtype));
    bool ok = true;
    for (int64_t row = 0; ok && row < whole.rows.count; row += step) {
        const Region region = region_chunk(whole, row, step);
        ok = archive_read(archive, tensor, region, bytes, error) &&
             write_chunk(pass, number, region, bytes, error);
    }
    free(bytes);
    return ok;
}

// Returns the bits of the largest magnitude. Comparing them as integers ranks NaN highest.
static uint32_t amax_bits(const float *values, int64_t stride, int64_t rows, int64_t cols) {
    uint32_t amax = 0;
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t col = 0; col < cols; col++) {
            const uint32_t bits = f32_bits(values[row * stride + col]) & 0x7FFFFFFF;
            amax = bits > amax ? bits : amax;
        }
    }
    return amax;
}

// A block keeps the scale that it was imported with while its values still fit. So unchanged
// weights get their original FP8 codes back, even if they have been rounded to BF16 in between.
static float choose_scale(float amax, float original, bool is_power_of_two) {
    if (original >= FLT_MIN && amax <= original * (E4M3_MAX + 4))
        return original;
    const float scale = amax > 0 ? fmaxf(amax / E4M3_MAX, FLT_MIN) : 1;
    // Adding the largest mantissa and then keeping only the exponent rounds up to a power of two.
    return is_power_of_two ? f32_from_bits((f32_bits(scale) + 0x7FFFFF) & 0x7F800000) : scale;
}

static bool read_item(const WriteItem *item, Region region, float *out, Error *error) {
    const bool is_vector = item->shape.rank == 1;
    const Range places = is_vector ? region.cols : region.rows;
    bool ok = weight_read(&item->weight, region, out, error);
    for (int64_t i = 0; ok && item->order.head && i < places.count; i++) {
        const Range from = {rope_order_source(item->order, places.first + i), 1};
        if (from.first != places.first + i)
            ok = weight_read(&item->weight,
                             is_vector ? (Region){region.rows, from} : (Region){from, region.cols},
                             out + i * (is_vector ? 1 : region.cols.count), error);
    }
    return ok;
}

// Whether all blocks must share one scale. transformers infers the FP8 block size as the matrix
// shape divided by the scales' shape, if that divides evenly. Where this differs from the config's
// block size, transformers dequantizes correctly only if all scales are equal.
static bool needs_one_scale(const WriteItem *item) {
    const int64_t *block = item->weight.source->quantization.block;
    const Shape scales = shape_of_scales(item->shape, block);
    bool divides = true, differs = false;
    for (int axis = 0; axis < 2; axis++) {
        divides &= item->shape.sizes[axis] % scales.sizes[axis] == 0;
        differs |= scales.sizes[axis] > 1 && item->shape.sizes[axis] % block[axis];
    }
    return divides && differs && !item->weight.original.scales;
}

// Divides each block in one row of blocks by its scale, and writes the scales to the file. An amax
// below `min_amax` is raised to `min_amax`.
static bool scale_blocks(WritePass *pass, size_t number, const WriteItem *item, Region region,
                         float min_amax, float *values, Error *error) {
    WeightSource *source = item->weight.source;
    const int64_t width = source->quantization.block[1], cols = region.cols.count,
                  blocks = ceil_div(cols, width);
    const char *format =
        json_get_string(json_object_get(source->config, "quantization_config"), "scale_fmt");
    ArchiveTensor *original = item->weight.original.scales;
    float *scales = original ? scales_read(source, original, region, error)
                             : allocate((size_t)blocks, sizeof *scales);
    bool ok = scales;
    for (int64_t block = 0; ok && block < blocks; block++) {
        float *first = values + block * width;
        const int64_t count = min_i64(width, cols - block * width);
        const float amax = f32_from_bits(amax_bits(first, cols, region.rows.count, count)),
                    scale = choose_scale(fmaxf(amax, min_amax), scales[block],
                                         format && !strcmp(format, "ue8m0"));
        for (int64_t row = 0; row < region.rows.count; row++) {
            for (int64_t col = 0; col < count; col++)
                first[row * cols + col] /= scale;
        }
        scales[block] = scale;
        ok = isfinite(amax) || fail_input(error, "%s: %s is not finite, so it cannot be FP8",
                                          source->name, item->name);
    }
    ok = ok && (!is_in_pass(pass, number) ||
                safetensors_write(&pass->file, number,
                                  region.rows.first / source->quantization.block[0] * blocks,
                                  blocks, scales, error));
    free(scales);
    return ok;
}

static bool convert_tensor(WritePass *pass, size_t number, const WriteItem *item, Error *error) {
    const bool is_fp8 = item->dtype == DTYPE_E4M3;
    if (!is_in_pass(pass, number) && !(is_fp8 && is_in_pass(pass, number + 1)))
        return true;
    const Region whole = region_of_shape(item->shape);
    const int64_t step = is_fp8
                             ? min_i64(item->weight.source->quantization.block[0], whole.rows.count)
                             : region_chunk_rows(whole);
    float *values = reallocate(NULL, (size_t)(step * whole.cols.count), sizeof *values);
    float amax = 0;
    bool ok = true;
    for (int64_t row = 0; ok && is_fp8 && needs_one_scale(item) && row < whole.rows.count;
         row += step) {
        const Region region = region_chunk(whole, row, step);
        ok = weight_read(&item->weight, region, values, error);
        if (ok)
            amax = fmaxf(amax, f32_from_bits(amax_bits(values, 0, 1, region_elements(region))));
    }
    for (int64_t row = 0; ok && row < whole.rows.count; row += step) {
        const Region region = region_chunk(whole, row, step);
        ok = read_item(item, region, values, error) &&
             (!is_fp8 || scale_blocks(pass, number + 1, item, region, amax, values, error));
        if (ok && is_in_pass(pass, number)) {
            narrow_from_f32(values, item->dtype, region_elements(region));
            ok = write_chunk(pass, number, region, values, error);
        }
    }
    free(values);
    return ok;
}

static bool write_item(WritePass *pass, size_t number, const WriteItem *item, Error *error) {
    const EncodedTensor *own = &item->weight.own;
    pass->source = item->weight.source;
    if (!is_copied(item))
        return convert_tensor(pass, number, item, error);
    return copy_tensor(pass, number, own->archive, own->values, error) &&
           (!own->scales || copy_tensor(pass, number + 1, own->archive, own->scales, error));
}

static bool write_items(WritePass *pass, const WriteItem *items, size_t count, Error *error) {
    bool ok = true;
    for (size_t i = 0, number = 0; ok && i < count; i++) {
        ok = write_item(pass, number, &items[i], error);
        number += has_scales(&items[i]) ? 2 : 1;
    }
    return ok;
}

bool write_list_save(const WriteItem *items, size_t count, const char *path, bool on_bucket,
                     Error *error) {
    WritePass pass = {.width = on_bucket ? 8 : 0};
    SafetensorsWriter *writer = &pass.file;
    for (const WriteItem *item = items; item < items + count; item++) {
        safetensors_declare(writer, item->name, item->dtype, item->shape);
        if (has_scales(item))
            safetensors_declare(writer, tensor_name("%s%s", item->name, SCALES_SUFFIX).text,
                                scales_of(item).dtype, scales_of(item).shape);
    }
    bool ok = (!on_bucket || atomic_file_open_in_place(&writer->file, path, error)) &&
              safetensors_begin(writer, path, error);
    do {
        ok = ok && write_items(&pass, items, count, error);
        pass.width /= 2;
    } while (pass.width);
    ok = ok && safetensors_commit(writer, error);
    safetensors_writer_close(writer);
    return ok;
}
