// The trials. Each names its files in the work folder by the item and a hyphen.
#pragma once

#include "card/bench.h"

bool try_round_trip(Bench *bench, Error *error);
bool try_forward_match(Bench *bench, Error *error);
bool try_inference(Bench *bench, Error *error);

bool try_pretrain(Bench *bench, Error *error);
bool try_resume(Bench *bench, Error *error);
bool try_sft(Bench *bench, Error *error);
bool try_long_context(Bench *bench, Error *error);
bool try_lora(Bench *bench, Error *error);

bool try_bf16(Bench *bench, Error *error);
bool try_mxfp8(Bench *bench, Error *error);
bool try_tuning(Bench *bench, Error *error);

// Exports the run with `options`, and observes how that differs from the `model` it started from.
bool try_export(Bench *bench, const char *model, const char *run, const char *options,
                Error *error);
