// The user's files that the items read. A card has their names and fingerprints, never their paths:
// commands reach them through links in the work folder.
#pragma once

#include "config/recipe.h"
#include "tools/verify/values.h"

typedef enum { IN_WEIGHTS, IN_TOKENIZER, IN_TEXT, IN_CHATS, IN_REFERENCE, IN_ROLES } InputRole;

typedef struct {
    json_t *given[IN_ROLES]; // each with `names` and a `fingerprint`; or NULL
    json_t *links;           // their targets, by name
    json_t *names;           // by the path that a run's recipe will have
} CardInputs;

// From the recipe's paths, and two that may be NULL. Free them whether or not this succeeds.
bool card_inputs_find(CardInputs *inputs, const Recipe *recipe, const char *chats,
                      const char *reference, Error *error);
void card_inputs_free(CardInputs *inputs);

const char *role_name(InputRole role);
const char *role_option(InputRole role); // how the user gives it

// A new object, for a card's setup. The reference is left out, since it may come later or change.
json_t *card_inputs_describe(const CardInputs *inputs);

// Of two that are described. A file may have been renamed.
bool card_inputs_are_same(const json_t *a, const json_t *b);

// Fails unless each is the one that `described` has. Those that are no files are taken from there.
bool card_inputs_match(CardInputs *inputs, const json_t *described, Error *error);
