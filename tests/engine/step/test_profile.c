// `train.profile` and `moxie machine`. Nothing here depends on how fast the machine is.
#include <sched.h>

#include "base/host.h"
#include "support/process.h"

#define TRAIN "train " SMALL_MODEL "data.mock=true train.steps=3 train.threads=1 "

static double number(json_t *object, const char *key) {
    CHECK(json_is_number(json_object_get(object, key)), "%s is missing", key);
    return json_number_value(json_object_get(object, key));
}

static bool is(json_t *object, const char *key, const char *text) {
    const char *value = json_string_value(json_object_get(object, key));
    return value && strcmp(value, text) == 0;
}

static void check_trace(const char *path, const char *step_name) {
    json_t *trace = json_loads(read_file(path, NULL), JSON_REJECT_DUPLICATES, NULL),
           *events = json_object_get(trace, "traceEvents"), *event;
    json_t *step = json_array_get(events, json_array_size(events) - 1);
    assert_true(is(step, "name", step_name) && number(step, "ts") == 0);
    double last_end = 0;
    int layers = 0, matmuls = 0;
    size_t i;
    json_array_foreach (events, i, event) {
        layers += is(event, "name", "forward, layer 3") + is(event, "name", "backward, layer 0");
        if (!is(event, "cat", "op"))
            continue;
        assert_true(is(event, "ph", "X") && number(event, "ts") >= last_end - 0.002);
        last_end = number(event, "ts") + number(event, "dur");
        json_t *args = json_object_get(event, "args");
        if (is(event, "name", "matmul") && ++matmuls)
            assert_near(number(args, "flops"),
                        2 * number(args, "count") * number(args, "rows") * number(args, "cols") *
                            number(args, "depth"),
                        0.5);
    }
    assert_true(layers == 2 && matmuls > 50 && last_end <= number(step, "dur") + 0.002);
    json_decref(trace);
}

static void a_profile_has_each_op_and_changes_no_result(void **state) {
    const char *output = run_moxie(0, TRAIN "precision=mxfp8 train.profile=true out=profiled");
    static const char *const PARTS[] = {
        "the average step", "page faults",  "roofline: ",         "\ngrouped_weight_grad ",
        "\nadamw ",         "\nwhole step", "profiled/trace.json"};
    for (size_t i = 0; i < COUNT_OF(PARTS); i++)
        assert_contains(output, PARTS[i]);
    // Step 3 collects MXFP8 statistics, which is extra work, so the profile leaves it out.
    check_trace("profiled/trace.json", "step 2");

    assert_null(strstr(run_moxie(0, TRAIN "precision=mxfp8 out=plain"), "roofline"));
    assert_false(path_exists("plain/trace.json"));
    assert_same_metric("profiled", "plain", "loss");
    assert_null(strstr(read_file("profiled/recipe.yaml", NULL), "profile:"));
}

static void a_resumed_run_on_the_reference_back_end_can_be_profiled(void **state) {
    run_moxie(0, TRAIN "train.stop_after=2 out=run");
    const char *output = run_moxie(0, TRAIN "train.profile=true train.backend=ref out=run");
    assert_contains(output, "the first step");
    assert_null(strstr(output, "roofline: "));
    check_trace("run/trace.json", "step 3");
}

static void machine_reports_its_limits_and_refuses_other_settings(void **state) {
    json_t *machine = json_loads(run_moxie(0, "machine --json Train.Threads=1"), 0, NULL);
    assert_true(number(machine, "threads") == 1 && number(machine, "bf16_flops_per_s") > 0 &&
                number(machine, "fp32_flops_per_s") > 0 &&
                number(machine, "memory_bytes_per_s") > 0);
    json_decref(machine);
    assert_contains(run_moxie(2, "machine precision=fp32"), "only train.threads, train.backend");
    assert_contains(run_moxie(2, "machine train.backend=ref"), "no peak");
    assert_contains(run_moxie(2, "machine --json=yes"), "takes no value");
}

static const char *device_line(const char *out) {
    return run_moxie(0, "train " SMALL_MODEL "data.mock=true train.steps=1 out=%s", out);
}

static void the_thread_count_follows_the_affinity_mask(void **state) {
    const char *all = text_of("kernels on %d thread", host_cores());
    setenv("OMP_PROC_BIND", "true", 1); // OpenMP then pins the main thread to one core at startup
    assert_contains(device_line("bound"), all);
    unsetenv("OMP_PROC_BIND");

    cpu_set_t before, one;
    assert_int_equal(sched_getaffinity(0, sizeof before, &before), 0);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    const char *output = device_line("confined");
    sched_setaffinity(0, sizeof before, &before);
    assert_contains(output, "kernels on 1 thread,");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_profile_has_each_op_and_changes_no_result),
        TEST(a_resumed_run_on_the_reference_back_end_can_be_profiled),
        TEST(machine_reports_its_limits_and_refuses_other_settings),
        TEST(the_thread_count_follows_the_affinity_mask),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
