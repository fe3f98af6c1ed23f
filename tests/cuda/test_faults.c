// Tests that the emulator catches faults injected into the real kernels, or into their arguments.
#include <signal.h>

#include "cuda/support/gpus.h"
#include "cuda/support/remote.h"

typedef struct {
    Op op;
    int number; // the index of the op's test case
    int barrier;
} Drop;

static void run_without_barrier(const void *context) {
    const Drop *drop = context;
    const Case *c = case_of(drop->op, drop->number);
    CaseRun expected = {.dtype = DTYPE_BF16};
    run_op_case(&expected, c, ref_backend());
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    emulation()->dropped_barrier = drop->barrier;
    for (int reversed = 0; reversed < 2; reversed++) {
        emulation()->reversed = reversed;
        CaseRun trial = {.dtype = DTYPE_BF16, .aligns = true};
        run_case_on_gpu(&trial, c, gpu_backend());
        assert_results_agree("without a barrier", &trial, &expected);
    }
}

static void a_dropped_barrier_is_caught(void **state) {
    static const Drop DROPS[] = {{OP_grouped_matmul, 1, 1},  {OP_grouped_matmul, 3, 2},
                                 {OP_flash_attention, 1, 1}, {OP_attention, 1, 1},
                                 {OP_indexer_topk, 2, 1},    {OP_reduce, 1, 1}};
    for (size_t i = 0; i < COUNT_OF(DROPS); i++) {
        const Drop none = {DROPS[i].op, DROPS[i].number};
        assert_string_equal(failure_output(run_without_barrier, &none), "no error");
        CHECK(strcmp(failure_output(run_without_barrier, &DROPS[i]), "no error") != 0,
              "%s passes without its barrier %d", op_name(DROPS[i].op), DROPS[i].barrier);
    }
}

enum { SIDE = 24 };

static Tensor ones(Device *gpu) {
    const Tensor tensor = saved_tensor(gpu, "square", DTYPE_BF16, SIDE, SIDE);
    op_fill(gpu, &(FillArgs){tensor, 1});
    return tensor;
}

// The overread stays within the GPU's allocation, so only AddressSanitizer can detect it.
static void read_from(const void *shift) {
    Device gpu = gpu_open(1 << 20);
    const Tensor x = tensor_advance(ones(&gpu), *(const int *)shift);
    op_convert(&gpu, &(ConvertArgs){ones(&gpu), x});
}

static void an_overread_of_one_element_is_caught(void **state) {
#ifndef __SANITIZE_ADDRESS__
    skip();
#endif
    assert_string_equal(failure_output(read_from, &(int){0}), "no error");
    const char *message = failure_output(read_from, &(int){1});
    assert_contains(message, "AddressSanitizer");
    assert_contains(message, "READ of size");
}

static void multiply_with(const void *stride) {
    Device gpu = gpu_open(256 << 20);
    MatmulArgs args = {ones(&gpu), ones(&gpu), ones(&gpu)};
    args.a.stride = *(const int *)stride;
    op_matmul(&gpu, &args);
}

static void a_wrong_leading_dimension_is_caught(void **state) {
    assert_string_equal(failure_output(multiply_with, &(int){SIDE}), "no error");
    const char *message = failure_output(multiply_with, &(int){SIDE - 8});
    assert_contains(message, "leading dimension");
}

static void touch_from_the_host(const void *context) {
    Device gpu = gpu_open(1 << 20);
    (void)*(volatile const char *)ones(&gpu).data;
}

static void the_host_cannot_touch_the_gpus_memory(void **state) {
    assert_string_equal(failure_output(touch_from_the_host, NULL), strsignal(SIGSEGV));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_dropped_barrier_is_caught),
        TEST(an_overread_of_one_element_is_caught),
        TEST(a_wrong_leading_dimension_is_caught),
        TEST(the_host_cannot_touch_the_gpus_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
