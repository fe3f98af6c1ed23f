// Validation: whether a card says just what its evidence does.
#pragma once

#include "tools/verify/card.h"

// Each way in which it does not. A valid card has none.
StringList card_problems(const Card *card);
