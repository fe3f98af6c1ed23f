#include "config/differences.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/text.h"

static const char WAS[] = " was ";
static const double USUAL_MTP_WEIGHT = 0.1, USUAL_INDEXER_WEIGHT = 1e-3;

char *difference_text(const char *key, const char *original_value) {
    return string_format("%s%s%s", key, WAS, original_value);
}

// The setting that an item of proxy.differences is about, or NULL if the item is free text.
static const Setting *difference_setting(const char *item) {
    const char *was = strstr(item, WAS);
    char *key = string_format("%.*s", was ? (int)(was - item) : 0, item);
    const Setting *setting = setting_find(SETTINGS, key);
    free(key);
    const bool takes_words = setting && setting->kind != SETTING_INTEGER &&
                             setting->kind != SETTING_REAL && setting->kind != SETTING_FLAG &&
                             setting->kind != SETTING_CHOICE;
    // A number, flag or choice is a single word. If more words follow, the item is the user's own
    // sentence.
    return !was || (!takes_words && strchr(was + strlen(WAS), ' ')) ? NULL : setting;
}

static const char *original_value(const char *item) {
    return strstr(item, WAS) + strlen(WAS);
}

// Returns the setting's value as text, or NULL if it is input-only and so was not stored.
static char *present_value(const Recipe *recipe, const Setting *s) {
    const bool known =
        s && (!(s->flags & INPUT_ONLY) || recipe_source(recipe, s->key) >= SOURCE_MODEL_CONFIG);
    return known ? setting_describe(s, recipe) : NULL;
}

static bool is_undone(const Recipe *recipe, const char *item) {
    char *value = present_value(recipe, difference_setting(item));
    const bool same = value && strcasecmp(value, original_value(item)) == 0;
    free(value);
    return same;
}

bool differences_mention(const StringList *items, const Setting *setting) {
    for (size_t i = 0; i < items->count; i++) {
        if (difference_setting(items->items[i]) == setting)
            return true;
    }
    return false;
}

// If the recipe names no model, its sizes define a new one, and so do not count as differences.
static bool names_a_model(const Recipe *recipe) {
    return recipe->model_config ? strcasecmp(recipe->model_config, "none") != 0
                                : recipe->model_weights != NULL;
}

// Records the config's value of a model setting that the user has overridden. Raising a size does
// not count as a difference.
static void add_model_difference(Recipe *recipe, const Entries *entries, const Setting *s) {
    const Entry *entry = entries_find_up_to(entries, s->key, SOURCE_MODEL_CONFIG);
    const char *text = entry ? entry_scalar(entry) : s->default_text;
    int64_t original;
    if (s->kind != SETTING_INTEGER)
        text = "the config's";
    else if (!text || !text_to_integer(text, &original) ||
             (s->flags & MODEL_SIZE &&
              *(const int64_t *)((const char *)recipe + s->offset) > original))
        return;
    string_list_take(&recipe->proxy.differences, difference_text(s->key, text));
}

static bool has_item(const StringList *items, const char *item) {
    const Setting *setting = difference_setting(item);
    return setting ? differences_mention(items, setting) : string_list_has(items, item);
}

// Merges the proxy.differences of all sources. Base recipes come first, since they hold the
// original values. An empty list discards the items of earlier sources.
static StringList all_listed(const Entries *entries) {
    StringList items = {0};
    for (Source source = SOURCE_MODEL_CONFIG + 1; source <= SOURCE_COMMAND_LINE; source++) {
        const Entry *entry = entries_find_up_to(entries, "proxy.differences", source);
        if (entry && !entry->values.count)
            string_list_free(&items);
        for (size_t i = 0; entry && entry->source == source && i < entry->values.count; i++) {
            if (!has_item(&items, entry->values.items[i]))
                string_list_add(&items, entry->values.items[i]);
        }
    }
    return items;
}

void differences_update(Recipe *recipe, const Entries *entries) {
    StringList *items = &recipe->proxy.differences, kept = {0};
    string_list_free(items);
    *items = all_listed(entries);
    for (const Setting *s = SETTINGS; names_a_model(recipe) && s->key; s++) {
        if (s->flags & (MODEL_SIZE | MODEL_PATTERN) && recipe_set_explicitly(recipe, s->key) &&
            !recipe_why_ineffective(recipe, s) && !differences_mention(items, s))
            add_model_difference(recipe, entries, s);
    }
    for (size_t i = 0; i < items->count; i++) {
        if (!is_undone(recipe, items->items[i]))
            string_list_add(&kept, items->items[i]);
    }
    string_list_free(items);
    *items = kept;
}

// With LoRA these losses are off by default, and so is the balance loss in any fine-tuning. Turning
// them off in those cases does not count as a difference.
void differences_add_losses_off(StringList *items, const Recipe *r) {
    const struct {
        const char *key;
        double weight, usual;
    } losses[] = {
        {"loss.mtp", r->loss.mtp, r->model.num_nextn_predict_layers ? USUAL_MTP_WEIGHT : 0},
        {"loss.indexer", r->loss.indexer, model_has_indexer(&r->model) ? USUAL_INDEXER_WEIGHT : 0},
        {"loss.balance", r->loss.balance, r->model_weights ? 0 : r->model.aux_loss_alpha},
    };
    for (size_t i = 0; !r->lora.rank && i < COUNT_OF(losses); i++) {
        const char *key = losses[i].key;
        if (losses[i].weight == 0 && losses[i].usual > 0 && recipe_set_explicitly(r, key) &&
            !differences_mention(items, setting_find(SETTINGS, key)))
            string_list_take(items, difference_text(key, format_real(losses[i].usual).text));
    }
}

StringList recipe_caveats(const Recipe *recipe) {
    StringList caveats = {0};
    if (recipe->data.mock)
        string_list_add(&caveats, "mock data");
    if (recipe->train.force_balance)
        string_list_add(&caveats, "forced balance");
    for (size_t i = 0; i < recipe->proxy.differences.count; i++) {
        const char *item = recipe->proxy.differences.items[i];
        const Setting *s = difference_setting(item);
        if (s && (s->flags & MAY_CHANGE || s->offset == offsetof(Recipe, data.mock) ||
                  s->offset == offsetof(Recipe, train.force_balance)))
            continue;
        char *value = present_value(recipe, s);
        string_list_take(
            &caveats, value ? string_format("%s is %s, not %s", s->key, value, original_value(item))
                            : string_copy(item));
        free(value);
    }
    return caveats;
}
