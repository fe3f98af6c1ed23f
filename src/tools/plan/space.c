#include "tools/plan/space.h"

#include "engine/model/divisibility.h"
#include "tools/plan/plan.h"

enum { MAX_VIRTUAL_STAGES = 16, MAX_TOKENS_A_PASS = 1 << 17 };

static const char *const KEYS[KNOB_COUNT] = {
    "parallel.tp", "parallel.cp",       "parallel.pp",     "parallel.ep",
    "parallel.vp", "train.micro_batch", "train.recompute", "parallel.shard"};

static Positions divisors(int64_t number, int64_t most) {
    Positions p = {{1}, 1};
    for (int64_t d = 2; d <= min_i64(number, most) && p.count < MAX_POSITIONS; d++) {
        if (number % d == 0)
            p.values[p.count++] = d;
    }
    return p;
}

static Positions counting(int64_t first, int64_t last) {
    Positions p = {{first}, 1};
    for (; first + p.count <= last; p.count++)
        p.values[p.count] = first + p.count;
    return p;
}

Space space_create(const Draft *draft, const Recipe *recipe) {
    const ModelConfig *c = &recipe->model;
    const ParallelSettings *p = &recipe->parallel;
    const int64_t devices = recipe_devices(recipe), length = recipe->train.seq_len;
    Space s = {draft_copy(draft), *recipe, devices};
    if (!recipe->cluster.devices)
        draft_set_integer(&s.base, "cluster.devices", devices);
    if (!recipe->train.global_batch) { // its default would differ from layout to layout
        s.recipe.train.global_batch = global_batch_size(&recipe->engine, recipe_data_ranks(recipe));
        draft_set_integer(&s.base, "train.global_batch", s.recipe.train.global_batch);
    }
    s.knobs[KNOB_TP] = divisors(devices, attention_shape(c).tp_heads);
    s.knobs[KNOB_CP] = divisors(devices, length);
    s.knobs[KNOB_PP] = divisors(devices, chunks_limit(&recipe->engine));
    s.knobs[KNOB_EP] = divisors(devices, recipe_has_experts(recipe) ? c->n_routed_experts : 1);
    s.knobs[KNOB_VP] = counting(1, MAX_VIRTUAL_STAGES);
    s.knobs[KNOB_MICRO_BATCH] = divisors(s.recipe.train.global_batch, MAX_TOKENS_A_PASS / length);
    s.knobs[KNOB_RECOMPUTE] = counting(RECOMPUTE_NONE, RECOMPUTE_FULL);
    s.knobs[KNOB_SHARD] =
        counting(SHARD_OPTIMIZER, devices > 1 ? SHARD_PARAMETERS : SHARD_OPTIMIZER);

    const int64_t given[KNOB_COUNT] = {p->tp,
                                       p->cp,
                                       p->pp,
                                       p->ep,
                                       max_i64(p->vp, 1),
                                       max_i64(recipe->train.micro_batch, 1),
                                       recipe->train.recompute,
                                       p->shard};
    const bool chunks_pinned = p->layout && recipe_pins(recipe, "parallel.layout");
    for (Knob knob = 0; knob < KNOB_COUNT; knob++) {
        if (recipe_pins(recipe, KEYS[knob]) ||
            (chunks_pinned && (knob == KNOB_PP || knob == KNOB_VP)))
            s.knobs[knob] = (Positions){{given[knob]}, 1, true};
    }
    return s;
}

void space_free(Space *space) {
    draft_free(&space->base);
}

static int64_t value_at(const Space *s, Point p, Knob knob) {
    return s->knobs[knob].values[p.at[knob]];
}

static bool divides(const Space *s, Point p) {
    const Sizes sizes = {{value_at(s, p, KNOB_TP), value_at(s, p, KNOB_CP), value_at(s, p, KNOB_PP),
                          value_at(s, p, KNOB_EP), value_at(s, p, KNOB_VP)}};
    const int64_t copy = sizes.n[TP] * sizes.n[CP] * sizes.n[PP];
    return check_divisible(&s->recipe.engine, sizes, s->devices, 0, &(Error){0}) &&
           s->recipe.train.global_batch / (s->devices / copy) % value_at(s, p, KNOB_MICRO_BATCH) ==
               0;
}

// These three divide at their least if they do at all, and whatever the other two are.
static const Knob FOLLOWERS[] = {KNOB_EP, KNOB_VP, KNOB_MICRO_BATCH};

// Lowers the followers, other than `kept`, as little as it can.
static bool give_way(const Space *s, Point *point, Knob kept) {
    const Point wanted = *point;
    for (size_t i = 0; i < COUNT_OF(FOLLOWERS); i++)
        point->at[FOLLOWERS[i]] = FOLLOWERS[i] == kept ? wanted.at[kept] : 0;
    if (!divides(s, *point))
        return false;
    for (size_t i = 0; i < COUNT_OF(FOLLOWERS); i++) {
        uint8_t *at = &point->at[FOLLOWERS[i]];
        for (*at = wanted.at[FOLLOWERS[i]]; !divides(s, *point);)
            --*at;
    }
    return true;
}

// With few tensor and context ranks, which a small batch may force, and many expert ranks.
bool space_start(const Space *s, int stages, Point *point) {
    const int tps = s->knobs[KNOB_TP].count, cps = s->knobs[KNOB_CP].count;
    for (int sum = 0; sum < tps + cps; sum++) {
        for (int tp = (int)max_i64(0, sum - cps + 1); tp <= sum && tp < tps; tp++) {
            *point = (Point){{[KNOB_TP] = (uint8_t)tp,
                              [KNOB_CP] = (uint8_t)(sum - tp),
                              [KNOB_PP] = (uint8_t)stages,
                              [KNOB_EP] = (uint8_t)(s->knobs[KNOB_EP].count - 1),
                              [KNOB_RECOMPUTE] = (uint8_t)(s->knobs[KNOB_RECOMPUTE].count / 2)}};
            if (give_way(s, point, KNOB_COUNT))
                return true;
        }
    }
    return false;
}

int space_neighbours(const Space *s, Point point, Point neighbours[MAX_NEIGHBOURS]) {
    int count = 0;
    for (Knob knob = 0; knob < KNOB_COUNT; knob++) {
        for (int way = -1; way <= 1; way += 2) {
            bool found = false;
            for (int at = point.at[knob] + way; !found && at >= 0 && at < s->knobs[knob].count;
                 at += way) {
                neighbours[count] = point;
                neighbours[count].at[knob] = (uint8_t)at;
                found = give_way(s, &neighbours[count], knob);
            }
            count += found;
        }
    }
    return count;
}

Draft space_draft(const Space *s, Point point) {
    static const char *const RECOMPUTE[] = {"none", "selective", "full"};
    Draft draft = draft_copy(&s->base);
    for (Knob knob = 0; knob < KNOB_COUNT; knob++) {
        const int64_t value = value_at(s, point, knob);
        if (s->knobs[knob].pinned)
            continue;
        if (knob == KNOB_RECOMPUTE)
            draft_set(&draft, "%s=%s", KEYS[knob], RECOMPUTE[value]);
        else if (knob == KNOB_SHARD)
            draft_set(&draft, "%s=%s", KEYS[knob], value ? "parameters" : "optimizer");
        else
            draft_set_integer(&draft, KEYS[knob], value);
    }
    if (s->recipe.parallel.layout && !recipe_pins(&s->recipe, "parallel.layout"))
        draft_set(&draft, "parallel.layout=null");
    return draft;
}
