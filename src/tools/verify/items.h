// The items of a card. Each has a trial, which runs commands and leaves evidence, and a judge,
// which makes a verdict of that evidence alone.
#pragma once

#include "tools/verify/card.h"
#include "tools/verify/figures.h"

enum {
    MIN_STEPS = 4,
    MAX_STEPS = 1000000,
    MIN_REPEATS = 2,
    MAX_REPEATS = 20,
    MAX_CONTEXT = 1 << 24
};

typedef struct WorkFolder WorkFolder;

typedef struct {
    const Card *card;
    const json_t *evidence, *observed, *metrics;
    const Recipe *recipe; // the runs', or else the card's
    json_t *criteria;     // whether each holds, by its wording
    json_t *figures, *differences;
    const char *unverified_reason; // why it would be unverified although the criteria hold
} Evaluation;

typedef struct {
    const char *name, *title;
    bool (*check)(WorkFolder *work, Error *error);
    void (*evaluate)(Evaluation *evaluation);
    bool is_timed;
} Item;

enum { ITEM_COUNT = 10 };

extern const Item ITEMS[ITEM_COUNT], TUNING_ITEM;

// Of a name in the evidence, or NULL.
const Item *item_for(const char *name);

// One of ITEMS as a user typed it, or NULL.
const Item *item_find(const char *name, Error *error);

// TUNING and then the name, or NULL. The caller frees it.
char *tuning_name(const char *name, Error *error);

// The steps of each kind of run, from the setup's.
static inline int64_t steps_before_resume(const Card *card) {
    return card_setup(card, "steps") / 2;
}

static inline int64_t fine_tuning_steps(const Card *card) {
    return card_setup(card, "steps") / 2;
}

static inline int64_t long_context_steps(const Card *card) {
    return max_i64(2, card_setup(card, "steps") / 4);
}

void evaluate_round_trip(Evaluation *e);
void evaluate_forward_match(Evaluation *e);
void evaluate_inference(Evaluation *e);

void evaluate_pretrain(Evaluation *e);
void evaluate_resume(Evaluation *e);
void evaluate_sft(Evaluation *e);
void evaluate_long_context(Evaluation *e);
void evaluate_lora(Evaluation *e);

void evaluate_bf16(Evaluation *e);
void evaluate_mxfp8(Evaluation *e);
void evaluate_tuning(Evaluation *e);

// Whether a timed item's runs are too far apart for their mean to stand as its speed.
bool is_noisy(const json_t *figures);

// A new array of the settings that make a run a tuning run, rather than one of the card's recipe.
// `ignored` is as in a ChangeRule.
json_t *tuned_settings(const Card *card, const json_t *evidence, const char *ignored);

// The same for a performance item, which also has that precision, and the sparse stage throughout.
json_t *performance_changes(const Card *card, const json_t *evidence, Precision precision);

// These make a run more like real training, or say what kind of run it is.
#define FOR_LEARNING "data. train.force_balance lora."

// What they share.

void criterion(Evaluation *e, bool holds, const char *format, ...) PRINTF_LIKE(3);

// Whether the card was made with that input of the user's.
bool was_given(const Evaluation *e, const char *role);

// Whether its runs were made elsewhere, on data of their own.
bool was_recorded(const Evaluation *e);

// Among the differences: that there were no released weights, and how the run's recipe differs
// from the card's in other than `ignored`.
void note_substitute_weights(Evaluation *e);
void note_changes(Evaluation *e, const char *ignored);

// The losses, counts and memory of a run that should have had `steps`.
void evaluate_stability(Evaluation *e, const RunFigures *run, int64_t steps);

// That two runs' losses and norms are this far apart, which must be 0 where sums are repeatable.
void evaluate_agreement(Evaluation *e, double distance, const char *subject);

// That the model in `observed` has come out as it went in.
void evaluate_tensors(Evaluation *e, const char *subject);
