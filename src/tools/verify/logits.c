#include "tools/verify/logits.h"

#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "io/data/batch_file.h"
#include "io/storage/safetensors.h"
#include "run/infer/sampling.h"

// Read a token's at a time.
typedef struct {
    SafetensorsReader reader;
    StoredTensor tensor;
    int64_t width;
    float *row;
} LogitsFile;

// Close them whether or not this succeeds.
static bool logits_open(LogitsFile *logits, const char *path, Shape shape, Error *error) {
    logits->width = shape.sizes[2];
    logits->row = allocate((size_t)logits->width, sizeof(double)); // room for any type
    if (!safetensors_open(&logits->reader, path, error) ||
        !safetensors_find(&logits->reader, "logits", &logits->tensor, error))
        return false;
    if (!dtype_widens_to_f32(logits->tensor.dtype))
        return fail_input(error, "%s: logits cannot be %s", path, dtype_name(logits->tensor.dtype));
    return shape_equal(logits->tensor.shape, shape) ||
           fail_input(error, "%s: logits has shape %s, but its input_ids and this model give %s",
                      path, format_shape(logits->tensor.shape).text, format_shape(shape).text);
}

static void logits_close(LogitsFile *logits) {
    if (logits->row)
        safetensors_close(&logits->reader);
    free(logits->row);
}

static bool read_row(LogitsFile *logits, int64_t token, Error *error) {
    return safetensors_read_f32(&logits->reader, &logits->tensor, token * logits->width,
                                logits->width, logits->row, error);
}

static int64_t argmax(const LogitsFile *logits) {
    int64_t top = 0;
    for (int64_t id = 1; id < logits->width; id++)
        top = logits->row[id] > logits->row[top] ? id : top;
    return top;
}

static Shape shape_for(const Batch *batch, int64_t vocab_size) {
    return (Shape){3, {batch->sequences, batch->seq_len, vocab_size}};
}

bool reference_check(const char *path, int64_t vocab_size, bool *is_exact, Error *error) {
    enum { BEYOND_16_BITS = (1 << 13) - 1 }; // of an FP32 number; F16 has the longer fraction
    Batch batch;
    LogitsFile logits = {0};
    int64_t unpadded = 0;
    bool ok = batch_file_read(&batch, path, vocab_size, NULL, error) &&
              logits_open(&logits, path, shape_for(&batch, vocab_size), error);
    *is_exact = false;
    for (int64_t t = 0; ok && t < batch.sequences * batch.seq_len; t++) {
        if (batch.positions[t] == PADDING)
            continue;
        unpadded++;
        ok = read_row(&logits, t, error);
        for (int64_t id = 0; ok && id < vocab_size; id++) {
            *is_exact |= (f32_bits(logits.row[id]) & BEYOND_16_BITS) != 0;
            ok = isfinite(logits.row[id]) || fail_input(error, "%s: a logit is not finite", path);
        }
    }
    logits_close(&logits);
    batch_free(&batch);
    return ok && (unpadded || fail_input(error, "%s has only padding", path));
}

typedef struct {
    double ours, theirs, products, errors;
    int64_t sequences, positions, same_top, same_next;
} LogitSums;

static bool add_sequence(LogitSums *sums, LogitsFile *ours, LogitsFile *theirs, const Batch *batch,
                         int64_t sequence, Error *error) {
    bool any = false, same = false;
    for (int64_t t = sequence * batch->seq_len; t < (sequence + 1) * batch->seq_len; t++) {
        if (batch->positions[t] == PADDING)
            continue;
        if (!read_row(ours, t, error) || !read_row(theirs, t, error))
            return false;
        for (int64_t id = 0; id < ours->width; id++) {
            const double x = ours->row[id], y = theirs->row[id];
            sums->ours += x * x, sums->theirs += y * y;
            sums->products += x * y, sums->errors += (x - y) * (x - y);
        }
        // In 16 bits the reference's best may be a tie.
        same = theirs->row[argmax(ours)] == theirs->row[argmax(theirs)];
        any = true;
        sums->positions++, sums->same_top += same;
    }
    sums->sequences += any, sums->same_next += same;
    return true;
}

bool logits_compare(json_t *observed, const char *path, const char *reference, int64_t vocab_size,
                    Error *error) {
    Batch batch;
    LogitsFile ours = {0}, theirs = {0};
    LogitSums sums = {0};
    bool ok = batch_file_read(&batch, reference, vocab_size, NULL, error) &&
              logits_open(&theirs, reference, shape_for(&batch, vocab_size), error) &&
              logits_open(&ours, path, shape_for(&batch, vocab_size), error);
    for (int64_t i = 0; ok && i < batch.sequences; i++)
        ok = add_sequence(&sums, &ours, &theirs, &batch, i, error);
    json_put_integer(observed, "sequences", sums.sequences);
    json_put_integer(observed, "seq_len", batch.seq_len);
    json_put_integer(observed, "positions", sums.positions);
    json_put_integer(observed, "same_top_token", sums.same_top);
    json_put_integer(observed, "same_next_token", sums.same_next);
    // One that is not finite is left out, and so meets no criterion.
    json_object_set_new(observed, "sum_of_squares", json_real(sums.ours));
    json_object_set_new(observed, "reference_sum_of_squares", json_real(sums.theirs));
    json_object_set_new(observed, "sum_of_products", json_real(sums.products));
    json_object_set_new(observed, "sum_of_squared_errors", json_real(sums.errors));
    logits_close(&ours);
    logits_close(&theirs);
    batch_free(&batch);
    return ok;
}

bool batch_write_ids(const char *path, const int32_t *ids, int64_t count, Error *error) {
    SafetensorsWriter writer = {0};
    const size_t number =
        safetensors_declare(&writer, "input_ids", DTYPE_I32, (Shape){2, {1, count}});
    const bool ok = safetensors_begin(&writer, path, error) &&
                    safetensors_write(&writer, number, 0, count, ids, error) &&
                    safetensors_commit(&writer, error);
    safetensors_writer_close(&writer);
    return ok;
}

// A token's id rises with its draw. The margin is for the rounding in which two passes differ.
static bool could_draw(const LogitsFile *logits, uint64_t bits, int32_t id) {
    const uint64_t margin = UINT64_MAX / 100000, low = bits > margin ? bits - margin : 0,
                   high = bits < UINT64_MAX - margin ? bits + margin : UINT64_MAX;
    const Sampling plain = {.temperature = 1, .top_p = 1};
    return sample_token(&plain, logits->row, logits->width, low) <= id &&
           id <= sample_token(&plain, logits->row, logits->width, high);
}

bool logits_replay(int64_t *agreeing, const char *path, const Tokens *tokens, int64_t first,
                   int64_t vocab_size, Error *error) {
    const uint64_t key = random_bits(sampling_key(0), 0); // of a file's first prompt
    const int64_t count = (int64_t)tokens->count;
    LogitsFile logits = {0};
    bool ok = logits_open(&logits, path, (Shape){3, {1, count, vocab_size}}, error);
    *agreeing = 0;
    for (int64_t t = first; ok && t < count; t++) {
        ok = read_row(&logits, t - 1, error);
        *agreeing += could_draw(&logits, random_bits(key, (uint64_t)(t - first)), tokens->ids[t]);
    }
    logits_close(&logits);
    return ok;
}
