// The training commands of the trials: the card's recipe, with as few settings after it as will do.
#pragma once

#include "tools/verify/work_folder.h"

// Adds those of the key=value words that the card's recipe does not have already.
void settings_want(Draft *settings, const WorkFolder *bench, const char *words);

// What every command has: the given tokenizer, and the indexer's last stage from the first step.
// It starts from `weights`, or if that is NULL from the given ones, if any.
Draft settings_begin(const WorkFolder *bench, const char *weights);

// The text or the chats, given or generated.
void settings_add_data(Draft *settings, const WorkFolder *bench, InputRole role);

// For a run that is to learn from that data, and to end with its held-out loss.
Draft settings_to_learn(const WorkFolder *bench, const char *weights, InputRole role,
                        int64_t steps);

// One step that changes no weight.
void settings_stand_still(Draft *settings, const WorkFolder *bench);

// Through `moxie launch` if it has several ranks, or variables. Unless `run` is NULL, its lines go
// into the evidence under that name, as far as it got.
bool bench_train(WorkFolder *bench, const Draft *settings, const char *out, const char *run,
                 Error *error);

// The run `pretrain`, which other items begin from.
Draft settings_to_pretrain(const WorkFolder *bench);

// Sets `*name` to the model that the items use: the given weights, or else pretrain's export.
bool bench_model(WorkFolder *bench, const char **name, Error *error);

// That of a name in a command, for this process to open. The caller frees it.
char *bench_model_path(const WorkFolder *bench, const char *name);
