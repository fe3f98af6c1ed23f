// The trials. Each names its files in the work folder by the item and a hyphen.
#pragma once

#include "tools/verify/work_folder.h"

bool try_round_trip(WorkFolder *bench, Error *error);
bool try_forward_match(WorkFolder *bench, Error *error);
bool try_inference(WorkFolder *bench, Error *error);

bool try_pretrain(WorkFolder *bench, Error *error);
bool try_resume(WorkFolder *bench, Error *error);
bool try_sft(WorkFolder *bench, Error *error);
bool try_long_context(WorkFolder *bench, Error *error);
bool try_lora(WorkFolder *bench, Error *error);

bool try_bf16(WorkFolder *bench, Error *error);
bool try_mxfp8(WorkFolder *bench, Error *error);
bool try_tuning(WorkFolder *bench, Error *error);

// Exports the run with `options`, and observes how that differs from the `model` it started from.
bool try_export(WorkFolder *bench, const char *model, const char *run, const char *options,
                Error *error);
