#include "tools/verify/figures.h"

#include <math.h>

#include "engine/model/flops.h"

static const char *const NUMERICS[] = {"loss", "lm_loss", "mtp_loss", "grad_norm"};

static double flops_at(const Recipe *recipe, size_t step) {
    return model_flops_per_token(&recipe->engine, dsa_phase_at(&recipe->engine, (int64_t)step));
}

RunFigures run_figures(const json_t *lines, const Recipe *recipe) {
    const size_t count = json_array_size(lines), window = count < MEAN_STEPS ? count : MEAN_STEPS;
    const json_t *first = json_array_get(lines, 0), *last = json_array_get(lines, count - 1);
    RunFigures f = {.steps = (int64_t)count,
                    .first_lm = number_in(first, "lm_loss"),
                    .last_lm = number_in(last, "lm_loss"),
                    .first_mtp = number_in(first, "mtp_loss"),
                    .last_mtp = number_in(last, "mtp_loss"),
                    .held_out = number_in(last, "val_loss")};
    for (size_t i = 0; i < count; i++) {
        const json_t *line = json_array_get(lines, i);
        bool finite = true;
        for (size_t k = 0; k < COUNT_OF(NUMERICS); k++)
            finite &= isfinite(number_in(line, NUMERICS[k])) != 0;
        f.nan_steps += !finite;
        f.skipped += json_is_true(json_object_get(line, "skipped"));
        f.peak_bytes = max_i64(f.peak_bytes, json_get_integer(line, "peak_bytes"));
        if (i >= count - window) {
            f.step_time_s += number_in(line, "step_time_s");
            f.flops_per_token += flops_at(recipe, i + 1);
        }
    }
    f.step_time_s = window ? f.step_time_s / (double)window : (double)NAN;
    f.flops_per_token = window ? f.flops_per_token / (double)window : (double)NAN;
    return f;
}

const json_t *first_held_out(const json_t *lines) {
    for (size_t i = 0; i < json_array_size(lines); i++) {
        if (json_object_get(json_array_get(lines, i), "val_loss"))
            return json_array_get(lines, i);
    }
    return NULL;
}

double tokens_per_s(const Recipe *recipe, double step_time_s) {
    return (double)(recipe->train.global_batch * recipe->train.seq_len) / step_time_s;
}

double tflops_per_device(double flops_per_token, double rate, double devices) {
    return flops_per_token * rate / 1e12 / devices;
}

static bool check_rate(const json_t *line, const char *key, double expected, Error *error) {
    const double stated = number_in(line, key);
    return fabs(stated - expected) <= 1e-9 * expected ||
           fail_input(error, "%s is %.9g, but its step time and the recipe give %.9g", key, stated,
                      expected);
}

static bool check_line(const json_t *line, size_t step, const Recipe *recipe, double devices,
                       Error *error) {
    const double time = number_in(line, "step_time_s"), rate = tokens_per_s(recipe, time);
    if (number_in(line, "step") != (double)step)
        return fail_input(error, "its metrics line is missing");
    if (!(time > 0) || json_get_integer(line, "peak_bytes") <= 0 ||
        !json_is_boolean(json_object_get(line, "skipped")))
        return fail_input(error, "it needs step_time_s, peak_bytes and skipped");
    // A run that failed has not recorded its number of devices.
    return check_rate(line, "tokens_per_s", rate, error) &&
           (devices == 0 ||
            check_rate(line, "model_tflops_per_device",
                       tflops_per_device(flops_at(recipe, step), rate, devices), error));
}

bool metrics_check(const json_t *lines, const Recipe *recipe, double devices, Error *error) {
    for (size_t i = 0; i < json_array_size(lines); i++) {
        if (!check_line(json_array_get(lines, i), i + 1, recipe, devices, error))
            return fail_with_context(error, "step %zu", i + 1);
    }
    return true;
}

double metrics_distance(const json_t *a, const json_t *b, size_t first) {
    if (json_array_size(a) != json_array_size(b) || json_array_size(a) < first)
        return INFINITY;
    double largest = 0;
    for (size_t i = first - 1; i < json_array_size(a); i++) {
        for (size_t k = 0; k < COUNT_OF(NUMERICS); k++) {
            const double x = number_in(json_array_get(a, i), NUMERICS[k]),
                         y = number_in(json_array_get(b, i), NUMERICS[k]);
            if (!isfinite(x) || !isfinite(y))
                return INFINITY;
            if (x != y)
                largest = fmax(largest, fabs(x - y) / fmax(fabs(x), fabs(y)));
        }
    }
    return largest;
}
