#include "tools/plan/largest.h"

// After so many impossible values in a row, all larger ones are taken to be so too.
enum { LONGEST_GAP = 2048 };

static Verdict judge_memory(const void *hardware, const Draft *draft) {
    Plan plan;
    const Verdict verdict = !plan_create(&plan, draft, hardware, PLAN_PEAK_RANK, &(Error){0})
                                ? VERDICT_IMPOSSIBLE
                            : plan.fits ? VERDICT_FITS
                                        : VERDICT_TOO_LARGE;
    plan_free(&plan);
    return verdict;
}

Judge memory_judge(const Hardware *hardware) {
    return (Judge){judge_memory, hardware};
}

static Verdict judge_value(const Draft *draft, const char *key, int64_t value, Judge judge) {
    Draft trial = draft_copy(draft);
    draft_set_integer(&trial, key, value);
    const Verdict verdict = judge.of(judge.context, &trial);
    draft_free(&trial);
    return verdict;
}

// It doubles until something is too large, and then bisects.
Largest largest_value(const Draft *draft, const char *key, Bounds bounds, Judge judge) {
    Largest found = {NONE_FITS};
    int64_t least = bounds.least, most = bounds.most, power = max_i64(bounds.start, 1);
    for (bool bounded = false; least <= most;) {
        while (power < least)
            power *= 2;
        const int64_t aim = bounded ? least + (most - least + 1) / 2 : min_i64(power, most);
        int64_t value = aim + 1;
        Verdict verdict = VERDICT_IMPOSSIBLE;
        while (verdict == VERDICT_IMPOSSIBLE && value > max_i64(least, aim + 1 - LONGEST_GAP))
            verdict = judge_value(draft, key, --value, judge);
        if (verdict == VERDICT_FITS)
            found.value = value;
        found.overflows |= verdict == VERDICT_TOO_LARGE;
        if (verdict == VERDICT_FITS || (verdict == VERDICT_IMPOSSIBLE && value == least)) {
            least = aim + 1;
        } else {
            most = value - 1;
            bounded = true;
        }
    }
    return found;
}
