// Runs an item's check on this machine, and stores the evidence in the card. A check runs commands
// in the work folder, each with the card's recipe and as few overriding settings as possible.
#pragma once

#include "tools/verify/work_folder.h"

typedef enum {
    CHECK_RECORDED, // the check ran, and was verified or not
    CHECK_NOT_RUN,  // it cannot run here; the card says so, unless it has earlier evidence
    CHECK_REFUSED,  // as above, but because of bad input
    CHECK_ABORTED,  // the card is unchanged, and no further check should run
} CheckResult;

// `name` is an item or a tuning run. Every result but the first sets `error`.
CheckResult verify_item(Card *card, WorkFolder *work, const char *name, Error *error);

// Fails unless a tuning run may use these settings.
bool tuning_check(const Card *card, const StringList *settings, const Notes *notes, Error *error);

// The rest of this header is for the checks themselves. Each check starts the names of its files
// with its item's name and a hyphen.
bool check_round_trip(WorkFolder *work, Error *error);
bool check_forward_match(WorkFolder *work, Error *error);
bool check_inference(WorkFolder *work, Error *error);
bool check_pretrain(WorkFolder *work, Error *error);
bool check_resume(WorkFolder *work, Error *error);
bool check_sft(WorkFolder *work, Error *error);
bool check_long_context(WorkFolder *work, Error *error);
bool check_lora(WorkFolder *work, Error *error);
bool check_speed(WorkFolder *work, const char *precision, Error *error); // NULL for the recipe's

// Fails unless the file has input_ids and their logits. `*is_exact` is set if the logits have more
// precision than a 16-bit type holds, which shows that they were computed in FP32.
bool reference_check(const char *path, int64_t vocab_size, bool *is_exact, Error *error);

// Adds each of the key=value words whose value differs from the card's recipe.
void settings_override(Draft *settings, const WorkFolder *work, const char *words);

// Adds what every command needs: the given tokenizer, DSA's sparse phase from the first step, and
// `weights`. If `weights` is NULL, the given weights are used, if there are any.
void settings_add_model(Draft *settings, const WorkFolder *work, const char *weights);

// Adds the text or the chats, which are the user's or else generated.
void settings_add_data(Draft *settings, const WorkFolder *work, InputRole role);

// Returns the settings of a run that trains on that data and ends by measuring its held-out loss.
Draft settings_for_learning(const WorkFolder *work, const char *weights, InputRole role,
                            int64_t steps);

// Returns the settings of the run `pretrain`, whose weights other items start from.
Draft settings_for_pretraining(const WorkFolder *work);

// Trains into the folder `out`, through `moxie launch` if the recipe has several ranks or sets
// environment variables. Unless `run` is NULL, the metrics are added to the evidence under that
// name, even if training fails.
bool work_train(WorkFolder *work, const Draft *settings, const char *out, const char *run,
                Error *error);

// Sets `*name` to the model that the items use: the given weights, or else an export of `pretrain`.
bool work_model(WorkFolder *work, const char **name, Error *error);

// Returns the path of a model in the work folder, or `name` itself for a model on the hub.
const char *work_model_path(WorkFolder *work, const char *name);
