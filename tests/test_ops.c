// Runs every op's cases on every back end, against `ref`.
#include "ops/cases.h"
#include "support/backends.h"

static const Case *const LISTS[] = {PRODUCT_CASES, ROW_CASES,    ATTENTION_CASES,
                                    EXPERT_CASES,  UPDATE_CASES, MXFP8_CASES};

// FP32 sums in another order, against the largest value of the result.
static const double SUM_TOLERANCE = 2e-5;
// One BF16 step: such a difference can tip a rounding the other way.
static const double BF16_STEP = 0x1p-7;

static Trial run_case(const Case *c, Backend backend, Dtype dtype) {
    Trial trial = {.dtype = dtype};
    assert_ok(device_open(&trial.device, backend, 32 << 20, &error));
    trial.device.poison = true;
    c->run(&trial, c->n);
    CHECK(trial.device.totals[c->op].calls > 0 && trial.result_count > 0,
          "a case of %s tests nothing", op_name(c->op));
    return trial;
}

// Padding included, so `col` may be past the last.
static double element(Tensor t, int64_t row, int64_t col) {
    const void *at = tensor_at(t, row, col);
    switch (t.dtype) {
    case DTYPE_BF16:
        return bf16_to_f32(*(const uint16_t *)at);
    case DTYPE_U8:
        return *(const uint8_t *)at;
    case DTYPE_F64:
        return *(const double *)at;
    case DTYPE_I32:
        return *(const int32_t *)at;
    case DTYPE_I64:
        return (double)*(const int64_t *)at;
    default:
        return *(const float *)at;
    }
}

static double largest_magnitude(Tensor t) {
    double largest = 0;
    for (int64_t i = 0; i < tensor_elements(t); i++)
        largest = fmax(largest, fabs(element(t, i / t.cols, i % t.cols)));
    return largest;
}

static void compare(const char *label, const Trial *trial, Tensor got, Tensor expected) {
    const bool exact = (trial->exact && got.dtype == DTYPE_BF16) || got.dtype == DTYPE_U8 ||
                       got.dtype == DTYPE_I32 || got.dtype == DTYPE_I64;
    const bool rounded_inside = trial->rounds_inside && trial->dtype == DTYPE_BF16;
    const double absolute =
        exact ? 0 : largest_magnitude(expected) * (rounded_inside ? BF16_STEP / 2 : SUM_TOLERANCE);
    for (int64_t row = 0; row < got.rows; row++) {
        for (int64_t col = 0; col < got.stride; col++) {
            const double value = element(got, row, col), wanted = element(expected, row, col);
            const double allowed =
                absolute + (got.dtype == DTYPE_BF16 && !exact ? BF16_STEP * fabs(wanted) : 0);
            CHECK(col < got.cols ? fabs(value - wanted) <= allowed : isnan(value),
                  "%s [%lld, %lld] is %.9g, not %.9g", label, (long long)row, (long long)col, value,
                  wanted);
        }
    }
}

// More threads, and another processor's cache: both change how the work is cut up.
static Backend crowded(const CpuKernels *kernels) {
    Backend backend = cpu_backend(kernels, 5);
    backend.cache_bytes = 128 << 10;
    return backend;
}

static void check_case(const Case *c, int number, Dtype dtype) {
    Trial expected = run_case(c, ref_backend(), dtype);
    const CpuKernels *kernels;
    for (int i = 0; (kernels = testable_kernels(i)); i++) {
        Trial one = run_case(c, cpu_backend(kernels, 1), dtype),
              many = run_case(c, crowded(kernels), dtype);
        for (int r = 0; r < expected.result_count; r++) {
            const char *label = text_of("%s case %d in %s on %s: result %d", op_name(c->op), number,
                                        dtype_name(dtype), cpu_kernels_name(kernels), r);
            const Tensor got = one.results[r];
            compare(label, &one, got, expected.results[r]);
            CHECK(memcmp(got.data, many.results[r].data,
                         (size_t)(got.rows * got.stride * dtype_size(got.dtype))) == 0,
                  "%s depends on the thread count", label);
        }
        device_close(&one.device);
        device_close(&many.device);
    }
    device_close(&expected.device);
}

// With the argument I/N, this process takes every Nth case from the Ith on.
static long share = 1, shares = 1;

static bool is_ours(void) {
    static long seen;
    return seen++ % shares == share - 1;
}

static Op next_op;

static void test_op(void **state) {
    const Op op = next_op++;
    int count = 0;
    for (size_t list = 0; list < COUNT_OF(LISTS); list++) {
        for (const Case *c = LISTS[list]; c->run; c++) {
            if (c->op == op && is_ours()) {
                check_case(c, count, DTYPE_F32);
                check_case(c, count, DTYPE_BF16);
            }
            count += c->op == op;
        }
    }
    CHECK(count >= 2, "%s needs cases", op_name(op));
}

static void products_of_random_shape(void **state) {
    uint64_t counter = 0;
    for (int trial = 0; trial < 60; trial++) {
        const Case c = random_matmul(&counter);
        if (is_ours())
            check_case(&c, trial, trial % 3 ? DTYPE_BF16 : DTYPE_F32);
    }
}

int main(int count, char **arguments) {
    if (count > 1) {
        char *rest;
        share = strtol(arguments[1], &rest, 10);
        shares = *rest == '/' ? strtol(rest + 1, NULL, 10) : 0;
        REQUIRE(share >= 1 && share <= shares);
    }
    for (int i = 0; testable_kernels(i); i++)
        printf("kernels under test: %s\n", cpu_kernels_name(testable_kernels(i)));
    struct CMUnitTest tests[OP_COUNT + 1] = {[OP_COUNT] = TEST(products_of_random_shape)};
    for (int op = 0; op < OP_COUNT; op++) {
        tests[op] = (struct CMUnitTest)TEST(test_op);
        tests[op].name = op_name((Op)op);
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
