// Runs the op cases, and builds their input tensors.
#include "engine/backend/ops/cases.h"

const Case *case_of(Op op, int number) {
    static const Case *const LISTS[] = {MATMUL_CASES,    GROUPED_CASES,  ROW_CASES,
                                        ATTENTION_CASES, ABSORBED_CASES, EXPERT_CASES,
                                        UPDATE_CASES,    MXFP8_CASES};
    for (size_t list = 0; list < COUNT_OF(LISTS); list++) {
        for (const Case *c = LISTS[list]; c->run; c++) {
            if (c->op == op && number-- == 0)
                return c;
        }
    }
    return NULL;
}

static long share = 1, shares = 1;

void take_share(const char *argument) {
    char *rest;
    share = strtol(argument, &rest, 10);
    shares = *rest == '/' ? strtol(rest + 1, NULL, 10) : 0;
    REQUIRE(share >= 1 && share <= shares);
}

bool is_ours(void) {
    static long seen;
    return seen++ % shares == share - 1;
}

void trial_run(Trial *trial, const Case *c, Backend backend) {
    static const int64_t MIB[] = {[EVERYWHERE] = 32, [ON_GPUS] = 64, [ON_REAL_GPUS] = 512};
    assert_ok(device_open(&trial->device, backend, MIB[c->reach] << 20, &error));
    trial->device.poison = true;
    c->run(trial, c->n);
    CHECK(trial->device.totals[c->op].calls > 0 && trial->result_count > 0,
          "a case of %s tests nothing", op_name(c->op));
}

bool tape_play(Trial *trial, int first) {
    if (!trial->tape || trial->played == trial->tape->size)
        return false;
    for (const Tensor *t = trial->tensors + first; t < trial->tensors + trial->tensor_count; t++) {
        const size_t size = (size_t)tensor_bytes(*t);
        CHECK(trial->played + size <= trial->tape->size, "the runs of a case differ");
        memcpy(t->data, trial->tape->bytes + trial->played, size);
        trial->played += size;
    }
    return true;
}

void tape_record(Trial *trial, int first) {
    Tape *tape = trial->tape;
    for (int i = first; tape && i < trial->tensor_count; i++) {
        const size_t size = (size_t)tensor_bytes(trial->tensors[i]);
        tape->bytes = reallocate(tape->bytes, tape->size + size, 1);
        memcpy(tape->bytes + tape->size, trial->tensors[i].data, size);
        trial->played = tape->size += size;
    }
}

Tensor blank(Trial *trial, Dtype dtype, int64_t rows, int64_t cols, Spacing spacing) {
    const int64_t stride = spacing == DENSE ? cols
                           : trial->aligns  ? round_up(cols + 1, 8)
                                            : cols + 3;
    const Backend tested = trial->device.backend;
    trial->device.backend = ref_backend(); // which poisons it
    CHECK(trial->tensor_count < MAX_TENSORS, "too many tensors");
    const Tensor whole = trial->tensors[trial->tensor_count++] =
        saved_tensor(&trial->device, "case", dtype, rows, stride);
    trial->device.backend = tested;
    return tensor_cols(whole, 0, cols);
}

Tensor normal(Trial *trial, Dtype dtype, int64_t rows, int64_t cols, Spacing spacing,
              float deviation) {
    const FillNormalArgs args = {blank(trial, dtype, rows, cols, spacing), trial->counter++ << 32,
                                 0, deviation};
    PREPARE_FROM(trial, trial->tensor_count - 1, fill_normal, &args);
    return args.out;
}

Tensor integers(Trial *trial, Dtype dtype, int64_t rows, int64_t cols, int64_t min, int64_t max) {
    const Tensor tensor = blank(trial, dtype, rows, cols, DENSE);
    void *values = allocate((size_t)(rows * cols), 8);
    for (int64_t i = 0; i < rows * cols; i++) {
        const int64_t value = draw(&trial->counter, min, max);
        if (dtype == DTYPE_I32)
            ((int32_t *)values)[i] = (int32_t)value;
        else if (dtype == DTYPE_I64)
            ((int64_t *)values)[i] = value;
        else if (dtype == DTYPE_F64)
            ((double *)values)[i] = (double)value;
        else if (dtype == DTYPE_BF16)
            ((uint16_t *)values)[i] = bf16_from_f32((float)value);
        else
            ((float *)values)[i] = (float)value;
    }
    device_write(&trial->device, tensor, values);
    free(values);
    return tensor;
}

Tensor result(Trial *trial, Tensor tensor) {
    CHECK(trial->result_count < MAX_RESULTS, "too many results");
    return trial->results[trial->result_count++] = tensor;
}

Tensor document_starts(Trial *trial, int64_t sequences, int64_t seq_len, int64_t mean_length) {
    const Tensor tensor = blank(trial, DTYPE_I32, sequences * seq_len, 1, DENSE);
    int32_t *starts = allocate((size_t)tensor.rows, sizeof *starts);
    for (int32_t i = 0; i < tensor.rows; i++) {
        const bool begins =
            i % seq_len == 0 || (mean_length && draw(&trial->counter, 1, mean_length) == 1);
        starts[i] = begins ? i : starts[i - 1];
    }
    device_write(&trial->device, tensor, starts);
    free(starts);
    return tensor;
}

Tensor group_offsets(Trial *t, int64_t experts, int64_t rows, bool collapsed) {
    int32_t offsets[257] = {0};
    for (int64_t e = 1; e < experts; e++) {
        const int64_t left = rows - offsets[e - 1];
        const int64_t size =
            collapsed ? (e == 2) * left : (e % 3 != 1) * draw(&t->counter, 0, left / 2);
        offsets[e] = offsets[e - 1] + (int32_t)size;
    }
    offsets[experts] = (int32_t)rows;
    const Tensor tensor = blank(t, DTYPE_I32, 1, experts + 1, DENSE);
    device_write(&t->device, tensor, offsets);
    return tensor;
}
