// The training commands of the trials: the card's recipe, with as few settings after it as will do.
#pragma once

#include "tools/verify/work_folder.h"

// Adds those of the key=value words that the card's recipe does not have already.
void settings_override(Draft *settings, const WorkFolder *work, const char *words);

// What every command has: the given tokenizer, and the indexer's last stage from the first step.
// It starts from `weights`, or if that is NULL from the given ones, if any.
Draft settings_begin(const WorkFolder *work, const char *weights);

// The text or the chats, given or generated.
void settings_add_data(Draft *settings, const WorkFolder *work, InputRole role);

// For a run that is to learn from that data, and to end with its held-out loss.
Draft settings_for_learning(const WorkFolder *work, const char *weights, InputRole role,
                            int64_t steps);

// One step that changes no weight.
void settings_freeze(Draft *settings, const WorkFolder *work);

// Through `moxie launch` if it has several ranks, or variables. Unless `run` is NULL, its lines go
// into the evidence under that name, as far as it got.
bool work_train(WorkFolder *work, const Draft *settings, const char *out, const char *run,
                Error *error);

// The run `pretrain`, which other items begin from.
Draft settings_for_pretraining(const WorkFolder *work);

// Sets `*name` to the model that the items use: the given weights, or else pretrain's export.
bool work_model(WorkFolder *work, const char **name, Error *error);

// That of a name in a command, for this process to open. The caller frees it.
char *work_model_path(const WorkFolder *work, const char *name);
