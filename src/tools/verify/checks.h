// The trials. Each names its files in the work folder by the item and a hyphen.
#pragma once

#include "io/tokenizer/tokenizer.h"
#include "tools/verify/values.h"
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

bool check_round_trip(WorkFolder *work, Error *error);
bool check_forward_match(WorkFolder *work, Error *error);
bool check_inference(WorkFolder *work, Error *error);

bool check_pretrain(WorkFolder *work, Error *error);
bool check_resume(WorkFolder *work, Error *error);
bool check_sft(WorkFolder *work, Error *error);
bool check_long_context(WorkFolder *work, Error *error);
bool check_lora(WorkFolder *work, Error *error);

bool check_bf16(WorkFolder *work, Error *error);
bool check_mxfp8(WorkFolder *work, Error *error);
bool check_tuning(WorkFolder *work, Error *error);

// Exports the run with `options`, and observes how that differs from the `model` it started from.
bool export_and_compare(WorkFolder *work, const char *model, const char *run, const char *options,
                        Error *error);

// That it has input_ids, and logits for them. `*is_exact` tells whether those have more bits than a
// 16-bit type, and so were computed in FP32.
bool reference_check(const char *path, int64_t vocab_size, bool *is_exact, Error *error);

// Adds the sums and counts that evaluate_forward_match() reads. Padding is left out.
bool logits_compare(json_t *observed, const char *path, const char *reference, int64_t vocab_size,
                    Error *error);

// Writes one sequence as a batch.
bool batch_write_ids(const char *path, const int32_t *ids, int64_t count, Error *error);

// How many of that sequence's tokens, from `first` on, `moxie generate` would draw from these
// logits, at temperature 1 and with seed 0.
bool logits_replay(int64_t *agreeing, const char *path, const Tokens *tokens, int64_t first,
                   int64_t vocab_size, Error *error);
