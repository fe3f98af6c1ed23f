#include "tools/plan/like_layout.h"

#include <math.h>

#include "tools/plan/plan.h"

const char *const AXIS_KEYS[AXES] = {"parallel.tp", "parallel.cp", "parallel.pp", "parallel.ep",
                                     "parallel.vp"};

Sizes sizes_of(const Recipe *r) {
    const ParallelSettings *p = &r->parallel;
    Chunks chunks;
    const bool given = p->layout && chunks_parse(&chunks, p->layout, &r->engine, &(Error){0});
    return (Sizes){{p->tp, p->cp, p->pp, p->ep,
                    p->vp   ? p->vp
                    : given ? max_i64(chunks.count / p->pp, 1)
                            : 1}};
}

int64_t data_ranks(Sizes s, int64_t devices) {
    return max_i64(devices / (s.n[TP] * s.n[CP] * s.n[PP]), 1);
}

// First by the kinds of parallelism that it keeps, then by its expert ranks, which cut the most.
static double likeness(const Recipe *recipe, int64_t devices, Sizes s, Sizes wanted) {
    double score = (double)s.n[EP] / (double)wanted.n[EP] / 2 + (data_ranks(s, devices) > 1);
    for (Axis axis = 0; axis < VP; axis++) {
        const bool allowed = recipe_pins(recipe, AXIS_KEYS[axis]) ? s.n[axis] == wanted.n[axis]
                             : axis == PP                         ? s.n[axis] <= wanted.n[axis]
                                                                  : wanted.n[axis] % s.n[axis] == 0;
        score += allowed ? 2.0 * (s.n[axis] > 1) : -HUGE_VAL;
    }
    return score;
}

Sizes likest_sizes(const Recipe *recipe, int64_t devices) {
    const Sizes wanted = sizes_of(recipe);
    Sizes best = wanted;
    double best_score = -INFINITY;
    for (int64_t pp = 1; pp; pp = next_divisor(devices, pp)) {
        const int64_t stage = devices / pp;
        for (int64_t tp = 1; tp; tp = next_divisor(common_divisor(stage, wanted.n[TP]), tp)) {
            for (int64_t cp = 1; cp;
                 cp = next_divisor(common_divisor(stage / tp, wanted.n[CP]), cp)) {
                const Sizes s = {{tp, cp, pp, common_divisor(stage, wanted.n[EP]),
                                  pp > 1 ? min_i64(wanted.n[VP], 2) : 1}};
                if (likeness(recipe, devices, s, wanted) > best_score) {
                    best_score = likeness(recipe, devices, s, wanted);
                    best = s;
                }
            }
        }
    }
    return best;
}

int64_t pinned_devices(const Recipe *r) {
    Recipe pinned = *r;
    int64_t *axes[] = {&pinned.parallel.tp, &pinned.parallel.cp, &pinned.parallel.pp,
                       &pinned.parallel.ep};
    pinned.cluster.devices = 0;
    for (Axis axis = 0; axis < VP; axis++)
        *axes[axis] = recipe_pins(r, AXIS_KEYS[axis]) ? *axes[axis] : 1;
    return recipe_devices(&pinned);
}
