#include "config/defaults.h"

#include "base/text.h"
#include "config/recipe.h"

static bool is_above_zero(const Entry *entry) {
    double value;
    return entry_scalar(entry) && text_to_real(entry_scalar(entry), &value) && value > 0;
}

void defaults_add_fine_tuning(Entries *entries, bool resumes_lora) {
    if (!entry_scalar(entries_find(entries, "model.weights")))
        return;
    const Entry *rank = entries_find(entries, "lora.rank");
    const char *const defaults[][2] = {
        {"optimizer.lr", (rank ? is_above_zero(rank) : resumes_lora) ? "1e-4" : "1e-5"},
        {"optimizer.weight_decay", "0"},
        {"optimizer.router_bias_rate", "0"},
        {"train.epochs", "3"},
    };
    for (size_t i = 0; i < COUNT_OF(defaults); i++)
        entries_add_value(entries, defaults[i][0], defaults[i][1], SOURCE_MODEL_TYPE, "default");
}

void defaults_undo_benchmark(Entries *entries, const Notes *notes) {
    const Entry *path = entries_find(entries, "data.path");
    if (!path || !path->values.count || path->source <= SOURCE_MODEL_CONFIG)
        return;
    const Source source = path->source;
    Recipe before = {0}; // only flags and numbers are assigned, so there is nothing to free
    const struct {
        const char *key;
        const bool *flag; // NULL for checkpoint.every
    } settings[] = {{"data.mock", &before.data.mock},
                    {"train.force_balance", &before.train.force_balance},
                    {"checkpoint.every"}};
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        const Setting *setting = setting_find(SETTINGS, settings[i].key);
        const Entry *entry = entries_find_up_to(entries, setting->key, source - 1);
        if (!entry || !setting_assign(setting, &before, entry, &(Error){0}) ||
            !(settings[i].flag ? *settings[i].flag
                               : before.data.mock && !before.checkpoint.every) ||
            entry != entries_find(entries, setting->key))
            continue;
        note(notes, "%s is %s, since data.path is given", setting->key, setting->fallback);
        entries_add_value(entries, setting->key, setting->fallback, source, "default");
    }
}
