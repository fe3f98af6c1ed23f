// The user's files that the checks read. A card stores their names and fingerprints but never their
// paths, so its commands reach them through symbolic links in the work folder.
#pragma once

#include "config/recipe.h"
#include "tools/verify/card_data.h"
#include "tools/verify/values.h"

typedef enum {
    IN_WEIGHTS,
    IN_TOKENIZER,
    IN_TEXT,
    IN_CHATS,
    IN_TEMPLATE,
    IN_REFERENCE,
    IN_ROLES
} InputRole;

typedef struct {
    json_t *given[IN_ROLES]; // objects with `names` and `fingerprint`; NULL if not given
    json_t *links;           // maps each link's name to its target
    json_t *names;           // maps each absolute path to its name in the work folder
} CardInputs;

// Takes the inputs from the recipe and from `chats` and `reference`, which may be NULL. Free the
// inputs whether or not this succeeds.
bool card_inputs_find(CardInputs *inputs, const Recipe *recipe, const char *chats,
                      const char *reference, Error *error);
void card_inputs_free(CardInputs *inputs);

const char *role_name(InputRole role);
const char *role_option(InputRole role); // the setting or option that gives the input

// Returns the inputs' names and fingerprints as a new object, for a card's setup.json. It omits the
// reference logits, so that a rerun may use other ones.
json_t *card_inputs_describe(const CardInputs *inputs);

// Compares two inputs by fingerprint, so renaming is harmless. Without fingerprints, it uses names.
bool card_inputs_are_same(const json_t *a, const json_t *b);

// Fails unless each given input is what the card was made with. An input that is not a file, such
// as a model on the hub, is taken from the card if it was not given.
bool card_inputs_match(CardInputs *inputs, const Card *card, Error *error);
