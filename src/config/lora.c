#include "config/lora.h"

#include "config/recipe.h"

// Nothing but the adapters may change, or they would not give the same model with their base.
bool recipe_resolve_lora(Recipe *r, Error *error) {
    LoraSettings *lora = &r->lora;
    if (!lora->rank)
        return true;
    if (r->optimizer.name == OPTIMIZER_MUON)
        return fail_input(error, "lora.rank needs optimizer.name=adamw");
    if (model_has_indexer(&r->model) && (r->loss.indexer > 0 || r->indexer.warmup_steps))
        return fail_input(error, "with lora.rank the indexer is frozen, so loss.indexer and "
                                 "indexer.warmup_steps must be 0");
    if (r->loss.mtp > 0 || r->mtp.depth)
        return fail_input(error, "with lora.rank the multi-token prediction layer is left as it "
                                 "is, so loss.mtp must be 0, with no mtp.depth");
    r->loss.indexer = r->loss.mtp = 0;
    lora->alpha = lora->alpha > 0 ? lora->alpha : 2 * (double)lora->rank;
    bool given[LORA_TARGETS] = {0};
    for (size_t i = 0; i < lora->targets.count; i++)
        given[lora->targets.items[i]] = true;
    const bool all = !lora->targets.count;
    lora->targets = (IntegerList){reallocate(lora->targets.items, LORA_TARGETS, sizeof(int64_t))};
    for (LoraTarget target = 0; target < LORA_TARGETS; target++) {
        if (all || given[target])
            lora->targets.items[lora->targets.count++] = target;
    }
    return true;
}
