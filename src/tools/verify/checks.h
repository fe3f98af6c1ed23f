// The trials. Each names its files in the work folder by the item and a hyphen.
#pragma once

#include "tools/verify/work_folder.h"

bool try_round_trip(Workbench *bench, Error *error);
bool try_forward_match(Workbench *bench, Error *error);
bool try_inference(Workbench *bench, Error *error);

bool try_pretrain(Workbench *bench, Error *error);
bool try_resume(Workbench *bench, Error *error);
bool try_sft(Workbench *bench, Error *error);
bool try_long_context(Workbench *bench, Error *error);
bool try_lora(Workbench *bench, Error *error);

bool try_bf16(Workbench *bench, Error *error);
bool try_mxfp8(Workbench *bench, Error *error);
bool try_tuning(Workbench *bench, Error *error);

// Exports the run with `options`, and observes how that differs from the `model` it started from.
bool try_export(Workbench *bench, const char *model, const char *run, const char *options,
                Error *error);
