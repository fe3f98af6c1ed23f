// Has a launcher write its manifest or script for the recipe `tiny` with some settings.
#pragma once

#include "support/check.h"
#include "tools/launch/launch.h"

#define ON(hardware, devices) "cluster.hardware=" #hardware " cluster.devices=" #devices " "

typedef struct {
    const char *text, *notes; // if the job is refused, `text` is NULL and `notes` says why
    const char *view;
} Written;

// If `view_of` is given, it is called with the launch, and its result is stored in `view`.
Written try_writing(const Launcher *launcher, const char *settings,
                    const char *(*view_of)(const Launch *));

// Creates just enough of a checkpoint for a job's script to find it.
void pretend_checkpoint(const char *out, int64_t step);
