// The trials. Each names its files in the work folder by the item and a hyphen.
#pragma once

#include "tools/verify/work_folder.h"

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
