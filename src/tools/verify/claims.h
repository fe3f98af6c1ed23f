// What an author may say on a card.
#pragma once

#include "tools/verify/values.h"

// Of a composed card: its title, its summary and claims.convergence.
bool claims_check(const json_t *card, Error *error);
