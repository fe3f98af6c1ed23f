#include "run/hf/weight.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "engine/optim/optimizer.h"

const char ORIGINAL_SCALES_PREFIX[] = "former_scales.";

float *scales_read(WeightSource *source, ArchiveTensor *scales, Region region, Error *error) {
    return numbers_read(&source->files, scales, blocks_touched(region, source->quantization.block),
                        error);
}

static bool find_encoded(EncodedTensor *encoded, WeightSource *source, const char *name,
                         Error *error) {
    const char *resolved = source_resolve(source, name),
               *stored = names_find(source->weights, resolved);
    if (!stored && !archive_has(&source->trained, resolved))
        return fail_input(error, "%s has no tensor %s", source->name, name);
    return encoded_find_weight(encoded, stored ? &source->files : &source->trained,
                               stored ? stored : resolved, resolved, &source->quantization, error);
}

static bool find_run_update(SourceWeight *weight, const char *name, Error *error) {
    WeightSource *source = weight->source;
    TensorName module = tensor_name("%s", name);
    if (!source->recipe.lora.rank || !name_strip(&module, ".weight"))
        return true;
    const TensorName a = tensor_name("%s.lora_A.weight", module.text),
                     b = tensor_name("%s.lora_B.weight", module.text);
    const Region whole = region_of_shape(weight->shape);
    const int64_t rank = source->recipe.lora.rank;
    LoraUpdate *update = &weight->update;
    update->scale = (float)(source->recipe.lora.alpha / (double)rank);
    return !source_has(source, a.text) ||
           (find_encoded(&update->a, source, a.text, error) &&
            find_encoded(&update->b, source, b.text, error) &&
            ((shape_equal(update->a.shape, (Shape){2, {rank, whole.cols.count}}) &&
              shape_equal(update->b.shape, (Shape){2, {whole.rows.count, rank}})) ||
             fail_input(error, "%s: the adapter of %s does not fit it", source->name, name)));
}

static bool find_original(SourceWeight *weight, const char *name, Error *error) {
    WeightSource *source = weight->source;
    const EncodedTensor *own = &weight->own;
    const char *type = json_get_string(json_object_get(source->record, "types"), name);
    const bool is_block_fp8 = own->encoding == ENCODING_BLOCK_FP8 && !encoded_is_part(own);
    weight->original.dtype = own->scales && !is_block_fp8 ? DTYPE_BF16 : own->values->dtype;
    weight->original.scales = is_block_fp8 ? own->scales : NULL;
    weight->original.is_known =
        !source->step || (type && dtype_from_name(type, &weight->original.dtype));
    if (!dtype_widens_to_f32(weight->original.dtype))
        return fail_input(error, "%s: %s gives %s the type %s", source->name, BASE_RECORD, name,
                          type);
    if (weight->original.dtype != DTYPE_E4M3 || weight->original.scales)
        return true;
    ArchiveTensor *scales = weight->original.scales =
        archive_find(&source->files, tensor_name("%s%s", ORIGINAL_SCALES_PREFIX, name).text, error);
    return scales && (block_scales_fit(scales, own->shape, source->quantization.block) ||
                      fail_input(error, "%s: %s has the wrong type or shape",
                                 archive_path(&source->files, scales), scales->name));
}

// A resized or replaced embedding no longer matches its FP8 scales, so its original dtype becomes
// BF16.
static void forget_fp8(SourceWeight *weight) {
    if (weight->original.scales)
        weight->original.dtype = DTYPE_BF16;
    weight->original.scales = NULL;
}

// Uses the adapter's tensor in place of the model's weight, if the adapter saved that weight whole.
// A saved embedding or output head may have been resized, so its row count may differ.
static bool find_replacement(SourceWeight *weight, const char *name, Error *error) {
    PeftAdapter *adapter = &weight->source->adapter;
    const char *stored = names_find(adapter->replacements, name);
    const Quantization none = quantization_default();
    Shape wanted = weight->own.shape;
    if (!stored)
        return true;
    if (!encoded_find_weight(&weight->own, &adapter->tensors, stored, name, &none, error))
        return false;
    if (name_spans_vocabulary(name)) {
        wanted.sizes[0] = adapter->vocab_size;
        forget_fp8(weight);
    }
    return shape_equal(weight->own.shape, wanted) ||
           fail_input(error, "%s: %s has shape %s, but the model's has %s",
                      archive_path(&adapter->tensors, weight->own.values), stored,
                      format_shape(weight->own.shape).text, format_shape(wanted).text);
}

static bool find_weight(SourceWeight *weight, WeightSource *source, const char *name, bool merges,
                        Error *error) {
    *weight = (SourceWeight){source};
    if (!find_encoded(&weight->own, source, name, error) || !find_original(weight, name, error) ||
        !find_replacement(weight, name, error))
        return false;
    weight->shape = weight->own.shape;
    if (!adapter_find_tokens(&source->adapter, name, weight->shape, &weight->tokens, error))
        return false;
    return !merges || (source->step ? find_run_update(weight, name, error)
                                    : adapter_find_update(&source->adapter, name, weight->shape,
                                                          &weight->update, error));
}

bool weight_find(SourceWeight *weight, WeightSource *source, const char *name, bool merges,
                 Error *error) {
    TensorName adapted;
    if (!source->adapter.config || !name_is_lora_matrix(name, &adapted))
        return find_weight(weight, source, name, merges, error);
    if (!find_weight(weight, source, adapted.text, true, error))
        return false;
    const EncodedTensor matrix = strstr(name, ".lora_A.") ? weight->update.a : weight->update.b;
    *weight = (SourceWeight){source, matrix, .shape = matrix.shape};
    return matrix.values || fail_input(error, "%s has no tensor %s", source->name, name);
}

void weight_resize(SourceWeight *weight, int64_t rows) {
    if (rows != weight->shape.sizes[0])
        forget_fp8(weight);
    weight->shape.sizes[0] = rows;
}

SourceWeight weight_of_stored(WeightSource *source, ArchiveTensor *tensor) {
    return (SourceWeight){source,
                          {&source->files, tensor, .shape = tensor->shape, .col_step = 1},
                          .shape = tensor->shape};
}

const ArchiveTensor *weight_adapter_tensor(const SourceWeight *weight) {
    return weight->update.a.values ? weight->update.a.values : weight->tokens.rows.values;
}

bool weight_is_as_stored(const SourceWeight *weight) {
    return weight->own.archive == &weight->source->files && !weight_adapter_tensor(weight) &&
           !encoded_is_part(&weight->own) && shape_equal(weight->shape, weight->own.shape);
}

bool weight_can_be_copied(const SourceWeight *weight) {
    return weight_is_as_stored(weight) && weight->own.encoding <= ENCODING_BLOCK_FP8;
}

bool name_is_auxiliary(const WeightSource *source, const char *stored) {
    if (source->step && (starts_with(stored, REMAINDER_PREFIX) ||
                         starts_with(stored, ORIGINAL_SCALES_PREFIX) || strstr(stored, ".lora_")))
        return true;
    return name_quantizes_activations(stored) ||
           json_object_get(source->weights, name_decoded_by(stored).text);
}

static Region region_of_a(const LoraUpdate *update, Region region) {
    return (Region){{0, update->a.shape.sizes[0]},
                    update->is_transposed ? region.rows : region.cols};
}

static Region region_of_b(const LoraUpdate *update, Region region) {
    return (Region){update->is_transposed ? region.cols : region.rows,
                    {0, update->b.shape.sizes[1]}};
}

// A new row of the vocabulary is the mean of all the stored rows. So if the region has a new row,
// the whole weight is verified.
bool weight_verify(const SourceWeight *weight, Region region, Error *error) {
    const Region stored = region_of_shape(weight->own.shape);
    if (range_end(region.rows) > stored.rows.count)
        region = stored;
    const LoraUpdate *update = &weight->update;
    return encoded_verify(&weight->own, region, error) &&
           encoded_verify(&update->a, region_of_a(update, region), error) &&
           encoded_verify(&update->b, region_of_b(update, region), error);
}

// The update is accumulated separately and added last, so that the weight is rounded only once.
static void add_low_rank_update(float *restrict row, const float *a, const float *b, int64_t rank,
                                int64_t cols, float scale, float *restrict change) {
    memset(change, 0, (size_t)cols * sizeof *change);
    for (int64_t k = 0; k < rank; k++) {
        for (int64_t j = 0; j < cols; j++)
            change[j] += b[k] * a[k * cols + j];
    }
    for (int64_t j = 0; j < cols; j++)
        row[j] -= 0 - scale * change[j]; // unlike +=, this preserves a negative zero
}

static float *transposed(float *matrix, Region region) {
    float *result = reallocate(NULL, (size_t)region_elements(region), sizeof *result);
    for (int64_t i = 0; i < region_elements(region); i++)
        result[i % region.cols.count * region.rows.count + i / region.cols.count] = matrix[i];
    free(matrix);
    return result;
}

static bool merge_update(const LoraUpdate *update, Region region, float *values, Error *error) {
    const Region of_a = region_of_a(update, region), of_b = region_of_b(update, region);
    const int64_t cols = region.cols.count, rank = of_a.rows.count;
    float *a = reallocate(NULL, (size_t)region_elements(of_a), sizeof *a),
          *b = reallocate(NULL, (size_t)region_elements(of_b), sizeof *b),
          *change = reallocate(NULL, (size_t)cols, sizeof *change);
    const bool ok =
        encoded_read(&update->a, of_a, a, error) && encoded_read(&update->b, of_b, b, error);
    if (ok && update->is_transposed) { // the transpose of B * A is A^T * B^T
        float *left = transposed(a, of_a);
        a = transposed(b, of_b);
        b = left;
    }
    for (int64_t row = 0; ok && row < region.rows.count; row++)
        add_low_rank_update(values + row * cols, a, b + row * rank, rank, cols, update->scale,
                            change);
    free(change);
    free(b);
    free(a);
    return ok;
}

static bool replace_token_rows(const TokenRows *tokens, Region region, float *values,
                               Error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(tokens->ids); i++) {
        const int64_t id = json_integer_value(json_array_get(tokens->ids, i));
        ok = !range_has(region.rows, id) ||
             encoded_read(&tokens->rows, (Region){{(int64_t)i, 1}, region.cols},
                          values + region_index(region, id, region.cols.first), error);
    }
    return ok;
}

static bool read_stored_rows(const SourceWeight *weight, Region region, float *out, Error *error) {
    return encoded_read(&weight->own, region, out, error) &&
           replace_token_rows(&weight->tokens, region, out, error) &&
           (!weight->update.a.values || merge_update(&weight->update, region, out, error));
}

// The rows are summed in order and in FP64, so every rank of every layout gets the same bits.
static bool compute_mean_row(const SourceWeight *weight, float *mean, Error *error) {
    const Region whole = region_of_shape(weight->own.shape);
    const int64_t step = region_chunk_rows(whole), cols = whole.cols.count;
    float *values = reallocate(NULL, (size_t)(step * cols), sizeof *values);
    double *sums = allocate((size_t)cols, sizeof *sums);
    bool ok = true;
    for (int64_t first = 0; ok && first < whole.rows.count; first += step) {
        const Region chunk = region_chunk(whole, first, step);
        ok = read_stored_rows(weight, chunk, values, error);
        for (int64_t row = 0; ok && row < chunk.rows.count; row++) {
            for (int64_t col = 0; col < cols; col++)
                sums[col] += (double)values[row * cols + col];
        }
    }
    for (int64_t col = 0; col < cols; col++)
        mean[col] = (float)(sums[col] / (double)whole.rows.count);
    free(sums);
    free(values);
    return ok;
}

// Returns the mean of the weight's stored rows, or NULL on failure. The source caches and frees it.
static const float *mean_row(const SourceWeight *weight, Error *error) {
    WeightSource *source = weight->source;
    MeanRow mean = {weight->own.values, weight_adapter_tensor(weight)};
    for (size_t i = 0; i < source->mean_count; i++) {
        if (source->means[i].values == mean.values &&
            source->means[i].of_adapter == mean.of_adapter)
            return source->means[i].row;
    }
    mean.row = allocate((size_t)weight->shape.sizes[1], sizeof *mean.row);
    if (!compute_mean_row(weight, mean.row, error)) {
        free(mean.row);
        return NULL;
    }
    source->means = grow(source->means, source->mean_count, sizeof mean);
    source->means[source->mean_count++] = mean;
    return mean.row;
}

bool weight_read(const SourceWeight *weight, Region region, float *out, Error *error) {
    const Region stored = region_overlap(region, region_of_shape(weight->own.shape));
    if (stored.rows.count && !read_stored_rows(weight, stored, out, error))
        return false;
    if (stored.rows.count == region.rows.count)
        return true;
    const float *mean = mean_row(weight, error);
    for (int64_t row = stored.rows.count; mean && row < region.rows.count; row++)
        memcpy(out + row * region.cols.count, mean + region.cols.first,
               (size_t)region.cols.count * sizeof *out);
    return mean;
}

bool weights_compare(const SourceWeight *a, const SourceWeight *b, bool *same, Error *error) {
    const Region whole = region_of_shape(a->shape);
    const int64_t step = region_chunk_rows(whole), capacity = step * whole.cols.count;
    float *values = reallocate(NULL, (size_t)capacity, 2 * sizeof *values);
    bool ok = true;
    *same = shape_equal(a->shape, b->shape);
    const bool is_one_tensor =
        a->own.values == b->own.values && weight_adapter_tensor(a) == weight_adapter_tensor(b);
    for (int64_t row = 0; ok && *same && !is_one_tensor && row < whole.rows.count; row += step) {
        const Region region = region_chunk(whole, row, step);
        ok = weight_read(a, region, values, error) &&
             weight_read(b, region, values + capacity, error);
        *same = ok && !memcmp(values, values + capacity,
                              (size_t)region_elements(region) * sizeof *values);
    }
    free(values);
    return ok;
}
