// Gives a card evidence from runs that were made elsewhere, such as on a cluster.
#pragma once

#include "tools/verify/card.h"

// `name` is pretrain, a timed item's or a tuning run's. It takes as many steps as that has.
bool verify_record(Card *card, const char *name, const StringList *folders, Error *error);
