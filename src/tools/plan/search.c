// There are tens of thousands of candidates, so the search is local. It starts from one for each
// number of stages, and again and again plans the neighbours of the best so far.
#include "tools/plan/search.h"

#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "tools/plan/space.h"

static const double LONGEST_SECONDS = 20;

// How much worse than the best a candidate may be, and still have its neighbours planned: if it
// leads those with its number of stages, and otherwise.
static const double LEADER_SLACK = 2, SLACK = 1.15;

typedef struct {
    Point point;
    double score; // the forecast step, made worse by as much as it does not fit
    int64_t peak_bytes;
    bool fits, expanded;
} Trial;

typedef struct {
    const Space *space;
    const Hardware *hardware;
    Trial *trials;
    int count, planned, budget;
    double deadline;
} Walk;

static void offer(Walk *walk, Point point) {
    for (int i = 0; i < walk->count; i++) {
        if (memcmp(&walk->trials[i].point, &point, sizeof point) == 0)
            return;
    }
    if (walk->count < walk->budget)
        walk->trials[walk->count++] = (Trial){point, INFINITY, INT64_MAX};
}

static void plan_trial(const Walk *walk, Trial *trial) {
    Draft draft = space_draft(walk->space, trial->point);
    Plan plan;
    if (plan_create(&plan, &draft, walk->hardware, PLAN_FORECAST, &(Error){0})) {
        const double over = (double)plan_peak_bytes(&plan) / fmax((double)plan.capacity_bytes, 1);
        trial->fits = plan.fits;
        trial->peak_bytes = plan_peak_bytes(&plan);
        trial->score = plan.forecast.step_seconds * (plan.fits ? 1 : 1.1 * over * over);
    }
    plan_free(&plan);
    draft_free(&draft);
}

// The first is planned however late it is.
static void plan_new_trials(Walk *walk) {
    int skipped = 0;
#pragma omp parallel for schedule(dynamic) reduction(+ : skipped)
    for (int i = walk->planned; i < walk->count; i++) {
        if (i == 0 || monotonic_seconds() < walk->deadline)
            plan_trial(walk, &walk->trials[i]);
        else
            skipped++;
    }
    walk->planned = walk->count - skipped;
}

static bool is_better(const Trial *a, const Trial *b) {
    return a->score != b->score ? a->score < b->score
                                : memcmp(&a->point, &b->point, sizeof a->point) < 0;
}

// `stages` is a position of that knob, or -1 for any.
static Trial *find_best(const Walk *walk, int stages, bool unexpanded) {
    Trial *best = NULL;
    for (Trial *t = walk->trials; t < walk->trials + walk->planned; t++) {
        if (!(unexpanded && t->expanded) && (stages < 0 || t->point.at[KNOB_PP] == stages) &&
            (!best || is_better(t, best)))
            best = t;
    }
    return best;
}

static bool expand(Walk *walk, Trial *trial, double worst_score) {
    if (!trial || trial->expanded || trial->score > worst_score)
        return false;
    trial->expanded = true;
    Point neighbours[MAX_NEIGHBOURS];
    const int count = space_neighbours(walk->space, trial->point, neighbours);
    for (int i = 0; i < count; i++)
        offer(walk, neighbours[i]);
    return true;
}

// Each number of stages climbs on its own too, so that no early lead decides.
static void explore(Walk *walk) {
    const int stage_counts = walk->space->knobs[KNOB_PP].count;
    Point start;
    for (int stages = 0; stages < stage_counts; stages++) {
        if (space_start(walk->space, stages, &start))
            offer(walk, start);
    }
    for (bool more = walk->count > 0; more;) {
        plan_new_trials(walk);
        if (walk->count == walk->budget || monotonic_seconds() >= walk->deadline)
            return;
        const double best = find_best(walk, -1, false)->score;
        more = expand(walk, find_best(walk, -1, true), SLACK * best);
        for (int stages = 0; stages < stage_counts; stages++)
            more |= expand(walk, find_best(walk, stages, false), LEADER_SLACK * best);
    }
}

static int fitting_and_best_first(const void *first, const void *second) {
    const Trial *a = first, *b = second;
    if (a->fits != b->fits)
        return b->fits - a->fits;
    if (!a->fits && a->peak_bytes != b->peak_bytes)
        return a->peak_bytes < b->peak_bytes ? -1 : 1;
    return is_better(b, a) - is_better(a, b);
}

static void free_finalist(Finalist *finalist) {
    plan_free(&finalist->plan);
    draft_free(&finalist->draft);
}

static bool is_ahead(const Plan *a, const Plan *b) {
    return a->fits != b->fits ? a->fits
           : a->fits          ? a->forecast.step_seconds < b->forecast.step_seconds
                              : plan_peak_bytes(a) < plan_peak_bytes(b);
}

// Takes the draft, and plans it exactly.
static void consider(Search *search, Draft draft, const Hardware *hardware) {
    Finalist entrant = {draft};
    const bool planned = plan_create(&entrant.plan, &draft, hardware, PLAN_WHOLE, &(Error){0});
    for (Finalist *f = search->finalists; planned && f < search->finalists + search->count; f++) {
        if (is_ahead(&entrant.plan, &f->plan)) {
            const Finalist displaced = *f;
            *f = entrant;
            entrant = displaced;
        }
    }
    if (planned && search->count < MAX_FINALISTS && (entrant.plan.fits || !search->count))
        search->finalists[search->count++] = entrant;
    else
        free_finalist(&entrant);
}

bool search_layouts(Search *search, const Draft *draft, const Recipe *recipe,
                    const Hardware *hardware, int budget, Error *error) {
    Space space = space_create(draft, recipe);
    Walk walk = {&space, hardware, allocate((size_t)budget, sizeof(Trial)), .budget = budget,
                 .deadline = monotonic_seconds() + LONGEST_SECONDS};
    explore(&walk);
    *search = (Search){.tried = walk.planned};
    qsort(walk.trials, (size_t)walk.count, sizeof(Trial), fitting_and_best_first);
    for (int i = 0; i < walk.count && i < 2 * MAX_FINALISTS && search->count < MAX_FINALISTS; i++)
        consider(search, space_draft(&space, walk.trials[i].point), hardware);
    if (recipe->parallel.layout && !recipe_pins(recipe, "parallel.layout")) // it is no candidate
        consider(search, draft_copy(&space.base), hardware);

    Plan given = {0};
    Draft example =
        walk.count ? space_draft(&space, walk.trials[0].point) : draft_copy(&space.base);
    if (!search->count && plan_create(&given, &example, hardware, PLAN_EXPLAINED, error))
        error_set(error, ERROR_INPUT, "the command line leaves no layout to try");
    plan_free(&given);
    draft_free(&example);
    free(walk.trials);
    space_free(&space);
    return search->count > 0;
}

void search_free(Search *search) {
    for (int i = 0; i < search->count; i++)
        free_finalist(&search->finalists[i]);
    search->count = 0;
}
