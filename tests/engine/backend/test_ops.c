// Runs every op's cases on every back end, against `ref`.
#include "base/text.h"
#include "engine/backend/cpu/kernels.h"
#include "engine/backend/ops/cases.h"
#include "support/backends.h"

// A back end with five threads and a small cache. Both change how the work is split, and neither
// may change a result.
static Backend many_threads(const CpuKernels *kernels) {
    Backend backend = cpu_backend(kernels, 5);
    backend.cache_bytes = 128 << 10;
    return backend;
}

// The program's second argument, such as neon, limits the test to the kernel sets whose names start
// with it.
static const char *chosen_kernels = "";

static const CpuKernels *tested_kernels(int index) {
    const CpuKernels *kernels;
    for (int i = 0; (kernels = testable_kernels(i)); i++) {
        if (starts_with(cpu_kernels_name(kernels), chosen_kernels) && index-- == 0)
            break;
    }
    return kernels;
}

// Some kernel sets differ from the previous one only in their GEMM for BF16 operands.
static bool same_as_previous_set(int set, const CaseRun *expected, Op op) {
    return set > 0 && tested_kernels(set)->rows == tested_kernels(set - 1)->rows &&
           (expected->dtype == DTYPE_F32 || expected->totals.flops[op] == 0);
}

static void check_case(const Case *c, int number, Dtype dtype) {
    InputCache cache = {0};
    const CaseRun fresh = {.dtype = dtype, .cache = &cache};
    CaseRun expected = fresh;
    run_op_case(&expected, c, ref_backend());
    const CpuKernels *kernels;
    for (int i = 0; (kernels = tested_kernels(i)); i++) {
        if (same_as_previous_set(i, &expected, c->op))
            continue;
        CaseRun one = fresh, many = fresh;
        run_op_case(&one, c, cpu_backend(kernels, 1));
        run_op_case(&many, c, many_threads(kernels));
        const char *label = text_of("%s case %d in %s on %s", op_name(c->op), number,
                                    dtype_name(dtype), cpu_kernels_name(kernels));
        assert_results_agree(label, &one, &expected);
        assert_same_bits(label, &one, &many);
        device_close(&one.device);
        device_close(&many.device);
    }
    device_close(&expected.device);
    free(cache.bytes);
}

static Op next_op;

static void test_op(void **state) {
    const Op op = next_op++;
    int count = 0;
    for (const Case *c; (c = case_of(op, count)); count++) {
        if (c->reach == EVERYWHERE && is_in_test_shard()) {
            check_case(c, count, DTYPE_F32);
            check_case(c, count, DTYPE_BF16);
        }
    }
    CHECK(count >= 2, "%s needs cases", op_name(op));
}

static void matmuls_of_random_shape(void **state) {
    uint64_t counter = 0;
    for (int number = 0; number < 60; number++) {
        const Case c = random_matmul(&counter);
        if (is_in_test_shard())
            check_case(&c, number, number % 3 ? DTYPE_BF16 : DTYPE_F32);
    }
}

int main(int count, char **arguments) {
    if (count > 1)
        select_test_shard(arguments[1]);
    if (count > 2)
        chosen_kernels = arguments[2];
    REQUIRE(tested_kernels(0));
    for (int i = 0; tested_kernels(i); i++)
        printf("kernels under test: %s\n", cpu_kernels_name(tested_kernels(i)));
    struct CMUnitTest tests[OP_COUNT + 1] = {[OP_COUNT] = TEST(matmuls_of_random_shape)};
    for (int op = 0; op < OP_COUNT; op++) {
        tests[op] = (struct CMUnitTest)TEST(test_op);
        tests[op].name = op_name((Op)op);
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
