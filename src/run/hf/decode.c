#include "run/hf/decode.h"

#include <stdlib.h>

static Range range_blocks(Range items, int64_t block) {
    return (Range){items.first / block, ceil_div(range_end(items), block) - items.first / block};
}

Region blocks_touched(Region region, const int64_t block[2]) {
    return (Region){range_blocks(region.rows, block[0]), range_blocks(region.cols, block[1])};
}

// Converts the elements to floats in place. U8 elements are read as E8M0 scales, which is how some
// checkpoints store those.
static void widen_numbers(float *values, Dtype dtype, int64_t count) {
    if (dtype_widens_to_f32(dtype)) {
        widen_to_f32(values, dtype, count);
        return;
    }
    const uint8_t *codes = (const uint8_t *)values;
    for (int64_t i = count - 1; i >= 0; i--)
        values[i] = dtype == DTYPE_I8 ? (float)(int8_t)codes[i] : e8m0_to_f32(codes[i]);
}

float *numbers_read(Archive *archive, ArchiveTensor *tensor, Region region, Error *error) {
    float *values = reallocate(NULL, (size_t)region_elements(region), sizeof *values);
    if (!archive_read(archive, tensor, region, values, error)) {
        free(values);
        return NULL;
    }
    widen_numbers(values, tensor->dtype, region_elements(region));
    return values;
}

// Converts row numbers within the weight's matrix to row numbers within the stored tensor. A 3-D
// tensor of fused experts is read as one tall matrix, with the experts one after another.
static Range rows_in_stack(const EncodedTensor *encoded, const ArchiveTensor *tensor, Range rows) {
    return (Range){encoded->matrix * tensor->shape.sizes[1] + rows.first, rows.count};
}

// Returns element `index` of a little-endian sequence of 4-bit or 8-bit codes.
static uint8_t code_at(const uint8_t *bytes, int64_t index, int bits) {
    return (uint8_t)(bits == 8 ? bytes[index] : bytes[index / 2] >> (index % 2 * 4) & 0xF);
}

static bool read_packed_codes(const EncodedTensor *encoded, Region region, float *out,
                              Error *error) {
    const int bits = encoded->bits;
    const int64_t word_size = dtype_size(encoded->values->dtype), per_word = 8 * word_size / bits;
    const Region words = {region.rows, range_blocks(region.cols, per_word)};
    float value_of_code[UINT8_MAX + 1];
    for (int code = 0; code < 1 << bits; code++)
        value_of_code[code] = encoded->encoding == ENCODING_FP4 ? e2m1_to_f32((uint8_t)code)
                                                                : (float)(code - (1 << (bits - 1)));
    uint8_t *bytes = reallocate(NULL, (size_t)region_elements(words), (size_t)word_size);
    const bool ok = archive_read(encoded->archive, encoded->values, words, bytes, error);
    for (int64_t row = 0; ok && row < region.rows.count; row++) {
        const int64_t first = row * words.cols.count * per_word + region.cols.first % per_word;
        for (int64_t col = 0; col < region.cols.count; col++)
            out[row * region.cols.count + col] = value_of_code[code_at(bytes, first + col, bits)];
    }
    free(bytes);
    return ok;
}

// Returns the scale or zero point of each of the blocks, or NULL. Per-row values may be stored as a
// 1-D tensor. That is read as a single row, so rows and columns are swapped.
static float *read_per_block(const EncodedTensor *encoded, ArchiveTensor *tensor, Region blocks,
                             Error *error) {
    const Region stored = tensor->shape.rank == 1
                              ? (Region){blocks.cols, blocks.rows}
                              : (Region){rows_in_stack(encoded, tensor, blocks.rows), blocks.cols};
    return numbers_read(encoded->archive, tensor, stored, error);
}

static float *read_zero_points(const EncodedTensor *encoded, Region blocks, Error *error) {
    ArchiveTensor *stored = encoded->zero_points;
    if (stored && stored->dtype != DTYPE_I32)
        return read_per_block(encoded, stored, blocks, error);
    float *zeros = allocate((size_t)region_elements(blocks), sizeof *zeros);
    if (!stored)
        return zeros;
    REQUIRE(encoded->bits);
    const int64_t per_word = 32 / encoded->bits;
    const Region words = {range_blocks(blocks.rows, per_word), blocks.cols};
    uint32_t *packed = reallocate(NULL, (size_t)region_elements(words), sizeof *packed);
    const bool ok = archive_read(encoded->archive, stored, words, packed, error);
    for (int64_t row = blocks.rows.first; ok && row < range_end(blocks.rows); row++) {
        for (int64_t col = blocks.cols.first; col < range_end(blocks.cols); col++) {
            const uint32_t *word = &packed[region_index(words, row / per_word, col)];
            zeros[region_index(blocks, row, col)] =
                (float)(code_at((const uint8_t *)word, row % per_word, encoded->bits) -
                        (1 << (encoded->bits - 1)));
        }
    }
    free(packed);
    if (!ok)
        free(zeros);
    return ok ? zeros : NULL;
}

static bool apply_global_scale(const EncodedTensor *encoded, float *scales, int64_t count,
                               Error *error) {
    float *global = numbers_read(encoded->archive, encoded->global_scale,
                                 region_of_shape(encoded->global_scale->shape), error);
    for (int64_t i = 0; global && i < count; i++)
        scales[i] = encoded->divides ? scales[i] / *global : scales[i] * *global;
    const bool ok = global;
    free(global);
    return ok;
}

// Sets `out[i]` to the index of the scale block that column i of `cols` uses, relative to the first
// of `blocks`. g_idx gives that index if it is present. A g_idx that was never filled in holds -1,
// which means that each block has consecutive columns as usual.
static bool find_column_blocks(const EncodedTensor *encoded, Range cols, Range blocks, int32_t *out,
                               Error *error) {
    ArchiveTensor *groups = encoded->column_groups;
    if (groups && !archive_read(encoded->archive, groups, (Region){{0, 1}, cols}, out, error))
        return false;
    for (int64_t i = 0; i < cols.count; i++) {
        if (!groups || out[i] == -1)
            out[i] = (int32_t)((cols.first + i) / encoded->block[1] - blocks.first);
        else if (!range_has(blocks, out[i]))
            return fail_input(error, "%s: %s names the group %d, but there are %lld groups",
                              archive_path(encoded->archive, groups), groups->name, out[i],
                              (long long)blocks.count);
    }
    return true;
}

static bool dequantize(const EncodedTensor *encoded, Region region, float *values, Error *error) {
    Region blocks = blocks_touched(region, encoded->block);
    if (encoded->column_groups)
        blocks.cols = range_blocks((Range){0, encoded->shape.sizes[1]}, encoded->block[1]);
    const int64_t cols = region.cols.count;
    int32_t *block_of = reallocate(NULL, (size_t)cols, sizeof *block_of);
    float *scales = read_per_block(encoded, encoded->scales, blocks, error),
          *zeros = scales ? read_zero_points(encoded, blocks, error) : NULL;
    const bool ok = zeros &&
                    find_column_blocks(encoded, region.cols, blocks.cols, block_of, error) &&
                    (!encoded->global_scale ||
                     apply_global_scale(encoded, scales, region_elements(blocks), error));
    for (int64_t row = 0; ok && row < region.rows.count; row++) {
        const int64_t first =
            region_index(blocks, (region.rows.first + row) / encoded->block[0], blocks.cols.first);
        float *codes = values + row * cols;
        // Consecutive columns in the same block are handled together, so that the inner loop
        // vectorizes.
        for (int64_t col = 0, end; col < cols; col = end) {
            const int64_t block = block_of[col];
            const float zero = zeros[first + block], scale = scales[first + block];
            end = encoded->column_groups
                      ? col + 1
                      : min_i64(cols, (blocks.cols.first + block + 1) * encoded->block[1] -
                                          region.cols.first);
            for (int64_t i = col; i < end; i++)
                codes[i] = (codes[i] - zero) * scale;
        }
    }
    free(zeros);
    free(scales);
    free(block_of);
    return ok;
}

// A checkpoint stores an FP32 master weight as a BF16 value and a signed 16-bit remainder. Adding
// the remainder to the value's bit pattern restores the FP32 weight.
static bool add_remainder(const EncodedTensor *encoded, Region region, float *values,
                          Error *error) {
    int16_t *low = reallocate(NULL, (size_t)region_elements(region), sizeof *low);
    const bool ok = archive_read(encoded->archive, encoded->remainder, region, low, error);
    for (int64_t i = 0; ok && i < region_elements(region); i++) {
        const uint32_t change = (uint32_t)low[i];
        values[i] = f32_from_bits(f32_bits(values[i]) + change);
    }
    free(low);
    return ok;
}

// Here `region` is in the coordinates of the stored matrix, of which the weight may be only a part.
static bool read_stored(const EncodedTensor *encoded, Region region, float *out, Error *error) {
    ArchiveTensor *values = encoded->values;
    if (encoded->bits)
        return read_packed_codes(encoded, region, out, error) &&
               dequantize(encoded, region, out, error);
    const Region stored = {rows_in_stack(encoded, values, region.rows), region.cols};
    if (!archive_read(encoded->archive, values, stored, out, error))
        return false;
    widen_numbers(out, values->dtype, region_elements(region));
    return (!encoded->scales || dequantize(encoded, region, out, error)) &&
           (!encoded->remainder || add_remainder(encoded, region, out, error));
}

static bool read_every_nth_column(const EncodedTensor *encoded, Region span, int64_t cols,
                                  float *out, Error *error) {
    const int64_t step = region_chunk_rows(span);
    float *rows = reallocate(NULL, (size_t)(step * span.cols.count), sizeof *rows);
    bool ok = true;
    for (int64_t first = span.rows.first; ok && first < range_end(span.rows); first += step) {
        const Region chunk = region_chunk(span, first, step);
        ok = read_stored(encoded, chunk, rows, error);
        for (int64_t i = 0; ok && i < chunk.rows.count * cols; i++)
            *out++ = rows[i / cols * span.cols.count + i % cols * encoded->col_step];
    }
    free(rows);
    return ok;
}

bool encoded_read(const EncodedTensor *encoded, Region region, float *out, Error *error) {
    if (!region_elements(region))
        return true;
    const int64_t step = encoded->col_step;
    const Region span = {
        {encoded->first_row + region.rows.first, region.rows.count},
        {encoded->first_col + region.cols.first * step, (region.cols.count - 1) * step + 1}};
    return step == 1 ? read_stored(encoded, span, out, error)
                     : read_every_nth_column(encoded, span, region.cols.count, out, error);
}

// A run's checkpoint stores a tensor in several slices, each with its own checksum, so only the
// slices that overlap the region are verified. Any other tensor has at most one checksum, and is
// verified whole.
bool encoded_verify(const EncodedTensor *encoded, Region region, Error *error) {
    ArchiveTensor *tensors[MAX_ENCODED_TENSORS];
    const size_t count = region_elements(region) ? encoded_tensors(encoded, tensors) : 0;
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = archive_verify(
            encoded->archive, tensors[i],
            encoded->archive->is_checkpoint ? region : region_of_shape(tensors[i]->shape), error);
    return ok;
}
