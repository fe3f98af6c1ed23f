// Gives a card its evidence from a trial here.
#pragma once

#include "tools/verify/work_folder.h"

typedef enum {
    TRIAL_RECORDED, // whatever its status
    TRIAL_NOT_RUN,  // it could not run here, and the card says so unless it had better evidence
    TRIAL_REFUSED,  // the same, for bad input
    TRIAL_ABORTED,  // the card is as it was, and nothing more should be tried
} TrialResult;

// `name` is an item's or a tuning run's. All but the first result set `error`.
TrialResult verify_item(Card *card, WorkFolder *work, const char *name, Error *error);

// Whether the settings can be a tuning run's.
bool tuning_check(const Card *card, const StringList *settings, const Notes *notes, Error *error);
