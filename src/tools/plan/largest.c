#include "tools/plan/largest.h"

// After this many invalid values in a row, all larger values are assumed to be invalid too.
enum { MAX_GAP = 2048 };

static FitResult check_memory(const void *hardware, const Draft *draft) {
    Plan plan;
    const FitResult result = !plan_create(&plan, draft, hardware, PLAN_PEAK_RANK, &(Error){0})
                                 ? FIT_INVALID
                             : plan.fits ? FIT_OK
                                         : FIT_TOO_LARGE;
    plan_free(&plan);
    return result;
}

FitCheck memory_fit_check(const Hardware *hardware) {
    return (FitCheck){check_memory, hardware};
}

static FitResult check_value(const Draft *draft, const char *key, int64_t value, FitCheck check) {
    Draft candidate = draft_copy(draft);
    draft_set_integer(&candidate, key, value);
    const FitResult result = check.of(check.context, &candidate);
    draft_free(&candidate);
    return result;
}

// Doubles the value until it is too large, and then bisects.
Largest largest_value(const Draft *draft, const char *key, Bounds bounds, FitCheck check) {
    Largest found = {NONE_FITS};
    int64_t least = bounds.least, most = bounds.most, power = max_i64(bounds.start, 1);
    for (bool bounded = false; least <= most;) {
        while (power < least)
            power *= 2;
        const int64_t aim = bounded ? least + (most - least + 1) / 2 : min_i64(power, most);
        int64_t value = aim + 1;
        FitResult result = FIT_INVALID;
        while (result == FIT_INVALID && value > max_i64(least, aim + 1 - MAX_GAP))
            result = check_value(draft, key, --value, check);
        if (result == FIT_OK)
            found.value = value;
        found.overflows |= result == FIT_TOO_LARGE;
        if (result == FIT_OK || (result == FIT_INVALID && value == least)) {
            least = aim + 1;
        } else {
            most = value - 1;
            bounded = true;
        }
    }
    return found;
}
