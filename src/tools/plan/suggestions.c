#include "tools/plan/suggestions.h"

#include <stdlib.h>

#include "tools/plan/largest.h"

// In order of what they cost: first nothing or a little speed, and at the end precision.
typedef enum {
    LEVER_MICRO_BATCH,
    LEVER_EXPERT_RANKS,
    LEVER_SELECTIVE,
    LEVER_FULL_RECOMPUTE,
    LEVER_SHARD,
    LEVER_BF16_STATE,
    LEVER_LEAN_STATE,
    LEVER_COUNT,
} Lever;

typedef struct {
    const Draft *asked, *draft;
    const Plan *plan;
    Suggestions found;
} Inquiry;

static bool set_if(bool helps, Draft *draft, const char *setting) {
    if (helps)
        draft_set(draft, "%s", setting);
    return helps;
}

// Returns whether there was anything to pull.
static bool pull(Lever lever, const Recipe *r, int64_t devices, Draft *draft) {
    const int64_t stage = devices / r->parallel.pp,
                  most_ep = common_divisor(stage, r->model.n_routed_experts);
    const bool has_experts = recipe_has_experts(r);
    switch (lever) {
    case LEVER_MICRO_BATCH: // the global batch's default would follow it
        if (r->train.micro_batch > 1 && !recipe_gives(r, "train.global_batch"))
            draft_set_integer(draft, "train.global_batch", round_up(r->train.global_batch, stage));
        return set_if(r->train.micro_batch > 1, draft, "train.micro_batch=1");
    case LEVER_EXPERT_RANKS:
        if (has_experts && most_ep > r->parallel.ep)
            draft_set_integer(draft, "parallel.ep", most_ep);
        return has_experts && most_ep > r->parallel.ep;
    case LEVER_SELECTIVE:
        return set_if(r->train.recompute == RECOMPUTE_NONE, draft, "train.recompute=selective");
    case LEVER_FULL_RECOMPUTE:
        return set_if(r->train.recompute != RECOMPUTE_FULL, draft, "train.recompute=full");
    case LEVER_SHARD:
        return set_if(r->parallel.shard == SHARD_OPTIMIZER && stage > 1, draft,
                      "parallel.shard=parameters");
    case LEVER_BF16_STATE:
        return set_if(r->optimizer.state == STATE_FP32, draft, "optimizer.state=bf16");
    default:
        return set_if(r->optimizer.state != STATE_LEAN, draft, "optimizer.state=lean");
    }
}

// Frees the trial.
static bool keep_if_it_fits(Inquiry *inquiry, Draft trial) {
    Plan plan;
    const bool fits =
        plan_create(&plan, &trial, inquiry->plan->hardware, PLAN_PEAK_RANK, &(Error){0}) &&
        plan.fits;
    if (fits)
        inquiry->found.items[inquiry->found.count++] =
            (Suggestion){draft_changes(&trial, inquiry->asked), plan_peak_bytes(&plan)};
    plan_free(&plan);
    draft_free(&trial);
    return fits;
}

// `levers` has a bit for each. Those that go further replace the milder ones.
static bool try_levers(Inquiry *inquiry, unsigned levers, int64_t devices) {
    const Recipe *recipe = &inquiry->plan->recipe;
    Draft trial = draft_copy(inquiry->draft);
    if (devices != inquiry->plan->devices) {
        const int64_t data_ranks =
            inquiry->plan->layout.data.size * (devices / inquiry->plan->devices);
        draft_set_integer(&trial, "cluster.devices", devices);
        if (recipe_gives(recipe, "train.global_batch") && recipe->train.global_batch % data_ranks)
            draft_set_integer(&trial, "train.global_batch",
                              round_up(recipe->train.global_batch, data_ranks));
    }
    if (levers & 1U << LEVER_FULL_RECOMPUTE)
        levers &= ~(1U << LEVER_SELECTIVE);
    if (levers & 1U << LEVER_LEAN_STATE)
        levers &= ~(1U << LEVER_BF16_STATE);
    bool pulled = false; // the last of them, without which this trial has been made already
    for (Lever lever = 0; lever < LEVER_COUNT; lever++) {
        if (levers & 1U << lever)
            pulled = pull(lever, recipe, devices, &trial);
    }
    if (pulled || devices != inquiry->plan->devices)
        return keep_if_it_fits(inquiry, trial);
    draft_free(&trial);
    return false;
}

// All levers up to `first`, and then one more at a time.
static bool try_together(Inquiry *inquiry, Lever first, Lever last) {
    for (Lever lever = first; lever <= last; lever++) {
        if (try_levers(inquiry, (2U << lever) - 1, inquiry->plan->devices))
            return true;
    }
    return false;
}

// More ranks on one host have no more memory.
static void try_more_devices(Inquiry *inquiry) {
    enum { MAX_DEVICES = 4096 };
    const Plan *plan = inquiry->plan;
    for (int64_t devices = 2 * (int64_t)plan->devices;
         plan->hardware->kind != HARDWARE_CPU && devices <= MAX_DEVICES; devices *= 2) {
        if (try_levers(inquiry, (2U << LEVER_SHARD) - 1, devices))
            return;
    }
}

static void try_fewer_layers(Inquiry *inquiry) {
    static const char KEY[] = "model.num_hidden_layers";
    const Plan *plan = inquiry->plan;
    Draft trial = draft_copy(inquiry->draft);
    if (plan->layout.chunks_given)
        draft_set(&trial, "parallel.layout=null");
    const Bounds fewer = {1, plan->recipe.model.num_hidden_layers - 1};
    draft_set_integer(&trial, KEY,
                      largest_value(&trial, KEY, fewer, memory_judge(plan->hardware)).value);
    keep_if_it_fits(inquiry, trial);
}

Suggestions suggestions_find(const Draft *asked, const Draft *draft, const Plan *plan) {
    Inquiry inquiry = {asked, draft, plan};
    for (Lever lever = 0; lever < LEVER_COUNT && inquiry.found.count < MAX_SUGGESTIONS - 1;
         lever++) {
        const bool fits = try_levers(&inquiry, 1U << lever, plan->devices);
        lever +=
            fits && (lever == LEVER_SELECTIVE || lever == LEVER_BF16_STATE); // no need to go on
    }
    if (!inquiry.found.count && !try_together(&inquiry, LEVER_EXPERT_RANKS, LEVER_SHARD)) {
        try_together(&inquiry, LEVER_BF16_STATE, LEVER_LEAN_STATE);
        try_more_devices(&inquiry);
    }
    try_fewer_layers(&inquiry);
    return inquiry.found;
}

void suggestions_free(Suggestions *suggestions) {
    for (int i = 0; i < suggestions->count; i++)
        free(suggestions->items[i].settings);
    suggestions->count = 0;
}
