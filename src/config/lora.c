#include "config/lora.h"

#include <stdlib.h>
#include <string.h>

#include "config/recipe.h"

// The matrix's place in LORA_TARGET_CHOICES, or -1.
static int64_t target_of(const char *matrix) {
    const size_t length = strcspn(matrix, ".");
    int64_t target = 0;
    for (const char *choice = LORA_TARGET_CHOICES; *choice; target++) {
        const size_t own = strcspn(choice, "|");
        if (own == length && strncmp(choice, matrix, length) == 0)
            return target;
        choice += own + (choice[own] == '|');
    }
    return -1;
}

static bool has_target(const LoraSettings *lora, int64_t target) {
    for (size_t i = 0; i < lora->targets.count; i++) {
        if (lora->targets.items[i] == target)
            return true;
    }
    return false;
}

bool lora_adapts(const LoraSettings *lora, LoraGroup group, const char *matrix) {
    return lora && lora->rank && (has_target(lora, group) || has_target(lora, target_of(matrix)));
}

// Each target once and in order, so that the same adapters have the same list.
static void sort_targets(LoraSettings *lora) {
    int64_t end = lora->targets.count ? 0 : LORA_GROUPS;
    for (size_t i = 0; i < lora->targets.count; i++)
        end = max_i64(end, lora->targets.items[i] + 1);
    IntegerList sorted = {allocate((size_t)end, sizeof(int64_t))};
    for (int64_t target = 0; target < end; target++) {
        if (!lora->targets.count || has_target(lora, target))
            sorted.items[sorted.count++] = target;
    }
    free(lora->targets.items);
    lora->targets = sorted;
}

static bool check_query_targets(const Recipe *r, Error *error) {
    const LoraSettings *lora = &r->lora;
    if (r->model.q_lora_rank)
        return !has_target(lora, target_of("q_proj")) ||
               fail_input(error, "lora.targets: this model has no q_proj; its queries come from "
                                 "q_a_proj and q_b_proj");
    return !(has_target(lora, target_of("q_a_proj")) || has_target(lora, target_of("q_b_proj"))) ||
           fail_input(error, "lora.targets: this model has no q_a_proj or q_b_proj; its queries "
                             "come from q_proj");
}

// Nothing but the adapters may change, or they would not give the same model with their base.
bool recipe_resolve_lora(Recipe *r, Error *error) {
    LoraSettings *lora = &r->lora;
    if (!lora->rank)
        return true;
    if (r->optimizer.name == OPTIMIZER_MUON)
        return fail_input(error, "lora.rank needs optimizer.name=adamw");
    if (model_has_indexer(&r->model) && r->indexer.warmup_steps)
        return fail_input(
            error, "with lora.rank the indexer is frozen, so indexer.warmup_steps must be 0");
    if (r->loss.indexer < 0)
        r->loss.indexer = 0;
    if (r->loss.mtp < 0 && !r->mtp.depth)
        r->loss.mtp = 0;
    lora->alpha = lora->alpha > 0 ? lora->alpha : 2 * (double)lora->rank;
    sort_targets(lora);
    return check_query_targets(r, error);
}
