#include "tools/verify/compare.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "tools/verify/inputs.h"
#include "tools/verify/portable.h"

static const char *const TOLERANCE_NAMES[] = {"speed", "memory", "loss"};
static const Tolerance DEFAULT_TOLERANCE = {{0.05, 0.01, 0.01}};

static bool parse_fraction(Tolerance *tolerance, char *part) {
    char *equals = strchr(part, '='), *number = equals ? equals + 1 : part,
         *percent = strchr(number, '%');
    if (equals)
        *equals = '\0';
    if (percent && !percent[1])
        *percent = '\0';
    double value;
    if (!text_to_real(number, &value) || value < 0 || (!percent && value >= 1))
        return false;
    bool known = false;
    for (ToleranceKind kind = 0; kind < TOLERANCE_KINDS; kind++) {
        if (!equals || strcasecmp(part + strspn(part, " "), TOLERANCE_NAMES[kind]) == 0)
            tolerance->fractions[kind] = percent ? value / 100 : value, known = true;
    }
    return known;
}

bool tolerance_parse(Tolerance *tolerance, const char *text, Error *error) {
    *tolerance = DEFAULT_TOLERANCE;
    char *copy = text ? string_copy(text) : NULL, *rest = copy;
    bool ok = true;
    while (ok && rest)
        ok = parse_fraction(tolerance, strsep(&rest, ","));
    free(copy);
    return ok || fail_input(error,
                            "--tolerance is a percentage such as 10%%, or a list such as "
                            "speed=10%%,memory=0,loss=1%%; not '%s'",
                            text);
}

typedef struct {
    const Card *card;
    const json_t *entry;
    const char *recipe;
} ComparedItem;

static ComparedItem compared_item(const Card *card, const char *item) {
    const char *recipe = text_in(json_object_get(card->evidence, item), "recipe");
    return (ComparedItem){card, json_object_get(json_object_get(card->stated, "items"), item),
                          *recipe ? recipe : card->recipe_text};
}

static bool has_same_inputs(const Card *a, const Card *b) {
    const json_t *ours = json_object_get(a->setup, "inputs"),
                 *theirs = json_object_get(b->setup, "inputs");
    bool same = json_object_size(ours) == json_object_size(theirs);
    const char *role;
    json_t *input;
    json_object_foreach ((json_t *)ours, role, input)
        same &= card_inputs_are_same(input, json_object_get(theirs, role));
    return same;
}

// Returns why figures of this kind cannot be compared, or NULL. The caller frees the text.
static char *mismatch(const ComparedItem *was, const ComparedItem *is, ToleranceKind kind) {
    json_t *changes = recipe_changes(was->recipe, is->recipe, (ChangeRule){.counts_null = true});
    char *change = value_text(json_array_get(changes, 0)),
         *reason = json_array_size(changes) ? string_format("another recipe (%s)", change) : NULL;
    free(change);
    json_decref(changes);
    if (reason)
        return reason;
    if (!has_same_inputs(was->card, is->card))
        return string_copy("other weights or data");
    // A loss should be the same on any hardware. Speed depends on the hardware, and so does memory,
    // which includes the kernels' workspace.
    return kind != TOLERANCE_LOSS && !json_equal(json_object_get(was->entry, "hardware"),
                                                 json_object_get(is->entry, "hardware"))
               ? string_copy("other hardware")
               : NULL;
}

// Returns the larger `spread` of the two items, which is how much the step time varied between
// their runs. A spread of 5% or less counts as 0.
static double noise_of(const ComparedItem *was, const ComparedItem *is) {
    const json_t *a = json_object_get(was->entry, "figures"),
                 *b = json_object_get(is->entry, "figures");
    return fmax(is_noisy(a) ? number_in(a, "spread") : 0, is_noisy(b) ? number_in(b, "spread") : 0);
}

static void compare_figure(Comparison *c, const char *item, const ComparedItem *was,
                           const ComparedItem *is, const char *key, ToleranceKind kind,
                           const Tolerance *tolerance) {
    const double before = number_in(json_object_get(was->entry, "figures"), key),
                 after = number_in(json_object_get(is->entry, "figures"), key);
    if (!(before > 0 && after >= 0))
        return;
    const double change = after / before - 1;
    char *reason = mismatch(was, is, kind);
    const double noise = kind == TOLERANCE_SPEED ? noise_of(was, is) : 0;
    if (!reason && noise > tolerance->fractions[kind] && fabs(change) <= noise)
        reason = string_format("a spread of %.1f%%", 100 * noise);
    const bool compared = !reason || tolerance->force,
               regressed = compared && (kind == TOLERANCE_SPEED ? -change : change) >
                                           tolerance->fractions[kind];
    c->regressions += regressed;
    c->uncompared += !compared;
    string_list_take(&c->lines, string_format("%-12s %-17s %s from %.6g to %.6g (%+.1f%%)%s%s",
                                              regressed  ? "REGRESSION"
                                              : compared ? "ok"
                                                         : "not compared",
                                              item, key, before, after, 100 * change,
                                              reason ? ", with " : "", reason ? reason : ""));
    free(reason);
}

// An item that is unverified only because of timing noise still has usable figures, and is not a
// regression.
static bool is_comparable(const json_t *entry) {
    return has_status(entry, "verified") ||
           (has_status(entry, "unverified") && is_noisy(json_object_get(entry, "figures")));
}

static void compare_item(Comparison *c, const char *item, const ComparedItem *was,
                         const ComparedItem *is, const Tolerance *tolerance) {
    static const struct {
        const char *key;
        ToleranceKind kind;
    } FIGURES[] = {{"tokens_per_s_per_device", TOLERANCE_SPEED},
                   {"peak_bytes", TOLERANCE_MEMORY},
                   {"last_lm_loss", TOLERANCE_LOSS},
                   {"last_mtp_loss", TOLERANCE_LOSS},
                   {"held_out_loss", TOLERANCE_LOSS}};
    const bool was_good = is_comparable(was->entry), is_good = is_comparable(is->entry);
    if (!has_status(was->entry, text_in(is->entry, "status"))) {
        const bool regressed = (was_good && !is_good) || has_status(is->entry, "failed");
        c->regressions += regressed;
        string_list_take(&c->lines, string_format("%-12s %-17s was %s, and is now %s",
                                                  regressed ? "REGRESSION" : "ok", item,
                                                  text_in(was->entry, "status"),
                                                  text_in(is->entry, "status")));
    }
    for (size_t i = 0; was_good && is_good && i < COUNT_OF(FIGURES); i++)
        compare_figure(c, item, was, is, FIGURES[i].key, FIGURES[i].kind, tolerance);
}

Comparison cards_compare(const Card *earlier, const Card *later, const Tolerance *tolerance) {
    Comparison comparison = {0};
    for (const Item *item = ITEMS; item < ITEMS + ITEM_COUNT; item++) {
        const ComparedItem was = compared_item(earlier, item->name),
                           is = compared_item(later, item->name);
        compare_item(&comparison, item->name, &was, &is, tolerance);
    }
    return comparison;
}

// Only losses are compared. Speed varies from run to run, but a loss varies only by rounding.
char *entry_loss_mismatch(const json_t *earlier, const json_t *entry) {
    static const char *const LOSSES[] = {"held_out_loss_before", "held_out_loss", "first_lm_loss",
                                         "last_lm_loss"};
    for (size_t i = 0; i < COUNT_OF(LOSSES); i++) {
        const double was = number_in(json_object_get(earlier, "figures"), LOSSES[i]),
                     is = number_in(json_object_get(entry, "figures"), LOSSES[i]);
        if (fabs(is - was) > DEFAULT_TOLERANCE.fractions[TOLERANCE_LOSS] * fabs(was))
            return string_format("%s is %.6g, but the card had %.6g", LOSSES[i], is, was);
    }
    return NULL;
}
