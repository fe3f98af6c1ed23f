#include "run/hf/peft_training.h"

#include <math.h>
#include <stdlib.h>

// transformers has no MTP layers, so a PEFT adapter has no matrices for them.
static bool is_in_main_layers(const Recipe *recipe, const char *name) {
    return name_layer(name, NULL) < recipe->model.num_hidden_layers;
}

// If the tensor is an A matrix, sets `*weight` to the name of the weight that it adapts.
static bool find_adapted_weight(const char *name, TensorName *weight) {
    return ends_with(name, ".lora_A.weight") && name_is_lora_matrix(name, weight);
}

bool adapter_is_continued(const PeftAdapter *adapter, const Recipe *recipe,
                          const Inventory *inventory) {
    const LoraSettings *lora = &recipe->lora;
    int64_t peft_count = 0, recipe_count = 0;
    for (size_t i = 0; lora->rank && adapter->config && i < inventory->count; i++) {
        const char *name = inventory->items[i].name;
        TensorName weight;
        if (!is_in_main_layers(recipe, name))
            continue;
        if (!find_adapted_weight(name, &weight)) {
            peft_count += adapter_update_size(adapter, name).rank > 0;
            continue;
        }
        const LoraSize size = adapter_update_size(adapter, weight.text);
        if (size.rank != lora->rank || fabs(size.alpha - lora->alpha) > 1e-6 * lora->alpha)
            return false;
        recipe_count++;
    }
    // The counts show that both adapt the same weights. A tied output head is not in the inventory,
    // so the loop has not counted an update to it. Moxie cannot train such an update.
    return recipe_count && recipe_count == peft_count &&
           !adapter_update_size(adapter, HEAD_NAME).rank;
}

static bool is_adapted_by(int64_t target, TensorName weight) {
    const LoraGroup group = name_expert(weight.text) >= 0  ? LORA_EXPERTS
                            : strstr(weight.text, ".mlp.") ? LORA_MLP
                                                           : LORA_ATTENTION;
    name_strip(&weight, ".weight");
    return lora_adapts(&(LoraSettings){.rank = 1, .targets = {&target, 1}}, group,
                       strrchr(weight.text, '.') + 1);
}

// Returns a list for lora.targets. A target is included if the adapter updates all of its matrices,
// and no earlier target already covers them. Groups such as `attention` are tried before single
// projections such as `q_proj`. Sets `*alpha` to the alpha of one of the updates.
static IntegerList choose_targets(const PeftAdapter *adapter, const Recipe *recipe, double *alpha) {
    int64_t groups[] = {LORA_ATTENTION, LORA_MLP, LORA_EXPERTS}, choices = 1;
    for (const char *c = LORA_TARGET_CHOICES; *c; c++)
        choices += *c == '|';
    Recipe with_all = *recipe;
    with_all.lora.targets = (IntegerList){groups, COUNT_OF(groups)};
    const Inventory all = inventory_of(&with_all, false);
    bool *is_covered = allocate(all.count, sizeof *is_covered);
    IntegerList targets = {allocate((size_t)choices, sizeof(int64_t))};
    for (int64_t target = 0; target < choices; target++) {
        bool fits = true, adds = false;
        TensorName weight;
        for (size_t i = 0; fits && i < all.count; i++) {
            if (find_adapted_weight(all.items[i].name, &weight) && is_adapted_by(target, weight)) {
                const LoraSize size = adapter_update_size(adapter, weight.text);
                fits = size.rank > 0;
                adds |= !is_covered[i];
                *alpha = fits ? size.alpha : *alpha;
            }
        }
        if (!fits || !adds)
            continue;
        targets.items[targets.count++] = target;
        for (size_t i = 0; i < all.count; i++)
            is_covered[i] |=
                find_adapted_weight(all.items[i].name, &weight) && is_adapted_by(target, weight);
    }
    free(is_covered);
    free(all.items);
    return targets;
}

bool adapter_choose_lora(const PeftAdapter *adapter, Recipe *recipe) {
    Recipe trial = *recipe;
    double alpha = 0;
    IntegerList targets = choose_targets(adapter, recipe, &alpha);
    if (!recipe_set_explicitly(recipe, "lora.alpha"))
        trial.lora.alpha = alpha;
    if (!recipe_set_explicitly(recipe, "lora.targets"))
        trial.lora.targets = targets;
    const Inventory inventory = inventory_of(&trial, false);
    const bool continues =
        trial.lora.alpha > 0 && adapter_is_continued(adapter, &trial, &inventory);
    if (continues && trial.lora.targets.items == targets.items)
        targets = recipe->lora.targets;
    if (continues)
        recipe->lora = trial.lora;
    free(targets.items);
    free(inventory.items);
    return continues;
}
