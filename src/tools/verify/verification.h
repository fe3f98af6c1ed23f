// Runs an item's check on this machine, and stores the evidence in the card.
#pragma once

#include "tools/verify/work_folder.h"

typedef enum {
    TRIAL_RECORDED, // the check ran, and was verified or not
    TRIAL_NOT_RUN,  // it cannot run here; the card says so, unless it has earlier evidence
    TRIAL_REFUSED,  // as above, but because of bad input
    TRIAL_ABORTED,  // the card is unchanged, and no further check should run
} TrialResult;

// `name` is an item or a tuning run. Every result but the first sets `error`.
TrialResult verify_item(Card *card, WorkFolder *work, const char *name, Error *error);

// Fails unless a tuning run may use these settings.
bool tuning_check(const Card *card, const StringList *settings, const Notes *notes, Error *error);
