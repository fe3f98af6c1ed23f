// The judges. What they write is part of a card's format: other words or limits need a new version.
#pragma once

#include "tools/verify/figures.h"
#include "tools/verify/items.h"

void judge_round_trip(Judgement *v);
void judge_forward_match(Judgement *v);
void judge_inference(Judgement *v);

void judge_pretrain(Judgement *v);
void judge_resume(Judgement *v);
void judge_sft(Judgement *v);
void judge_long_context(Judgement *v);
void judge_lora(Judgement *v);

void judge_bf16(Judgement *v);
void judge_mxfp8(Judgement *v);
void judge_tuning(Judgement *v);

// Whether a timed item's runs are too far apart for their mean to stand as its speed.
bool is_noisy(const json_t *figures);

// A new array of the settings that make a run a tuning run, rather than one of the card's recipe.
// `ignored` is as in a ChangeRule.
json_t *tuned_settings(const Card *card, const json_t *evidence, const char *ignored);

// The same for a performance item, which also has that precision, and the sparse stage throughout.
json_t *canonical_changes(const Card *card, const json_t *evidence, Precision precision);

// These make a run more like real training, or say what kind of run it is.
#define FOR_LEARNING "data. train.force_balance lora."

// What they share.

void criterion(Judgement *v, bool holds, const char *format, ...) PRINTF_LIKE(3);

// Whether the card was made with that input of the user's.
bool was_given(const Judgement *v, const char *role);

// Whether its runs were made elsewhere, on data of their own.
bool was_recorded(const Judgement *v);

// Among the differences: that there were no released weights, and how the run's recipe differs
// from the card's in other than `ignored`.
void note_stand_in_weights(Judgement *v);
void note_changes(Judgement *v, const char *ignored);

// The losses, counts and memory of a run that should have had `steps`.
void judge_health(Judgement *v, const RunFigures *run, int64_t steps);

// That two runs' losses and norms are this far apart, which must be 0 where sums are repeatable.
void judge_agreement(Judgement *v, double distance, const char *subject);

// That the model in `observed` has come out as it went in.
void judge_tensors(Judgement *v, const char *subject);
