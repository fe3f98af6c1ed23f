#include "tools/verify/items.h"

#include <string.h>
#include <strings.h>

#include "base/nearest.h"
#include "tools/verify/checks.h"
#include "tools/verify/results.h"

const Item ITEMS[ITEM_COUNT] = {
    {"round_trip", "Import and export", check_round_trip, evaluate_round_trip},
    {"forward_match", "Forward match", check_forward_match, evaluate_forward_match},
    {"inference", "Inference", check_inference, evaluate_inference},
    {"pretrain", "Pre-training", check_pretrain, evaluate_pretrain},
    {"resume", "Resume", check_resume, evaluate_resume},
    {"sft", "Full fine-tuning", check_sft, evaluate_sft},
    {"long_context", "Long-context fine-tuning", check_long_context, evaluate_long_context},
    {"lora", "LoRA fine-tuning", check_lora, evaluate_lora},
    {"performance_bf16", "Performance in BF16", check_bf16, evaluate_bf16, true},
    {"performance_mxfp8", "Performance in MXFP8", check_mxfp8, evaluate_mxfp8, true},
};

const Item TUNING_ITEM = {"tuning", "Tuning run", check_tuning, evaluate_tuning, true};

static bool is_tuning_name(const char *name) {
    const size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789-_.");
    return length && length <= 60 && !name[length];
}

const Item *item_for(const char *name) {
    for (const Item *item = ITEMS; item < ITEMS + ITEM_COUNT; item++) {
        if (strcmp(item->name, name) == 0)
            return item;
    }
    return starts_with(name, TUNING) && is_tuning_name(name + strlen(TUNING)) ? &TUNING_ITEM : NULL;
}

const Item *item_find(const char *name, Error *error) {
    Nearest nearest = {.typed = name};
    for (const Item *item = ITEMS; item < ITEMS + ITEM_COUNT; item++) {
        if (strcasecmp(item->name, name) == 0)
            return item;
        nearest_offer(&nearest, item->name);
    }
    if (nearest.best)
        error_set(error, ERROR_INPUT, "there is no item '%s'; did you mean %s?", name,
                  nearest.best);
    else
        error_set(error, ERROR_INPUT, "there is no item '%s'; `moxie help verify` lists them",
                  name);
    return NULL;
}

char *tuning_name(const char *name, Error *error) {
    if (is_tuning_name(name))
        return string_format(TUNING "%s", name);
    error_set(error, ERROR_INPUT,
              "a tuning run's name has up to 60 lower-case letters, digits and -_., unlike '%s'",
              name);
    return NULL;
}
