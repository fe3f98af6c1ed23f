// What a launcher writes for the recipe `tiny` with some settings.
#pragma once

#include "support/check.h"
#include "tools/launch/launch.h"

#define ON(hardware, devices) "cluster.hardware=" #hardware " cluster.devices=" #devices " "

typedef struct {
    const char *text, *notes; // the first is NULL if it was refused, and the second says why
    const char *view;
} Written;

// `view_of` is optional, and is shown the launch once it is written.
Written try_writing(const Launcher *launcher, const char *settings,
                    const char *(*view_of)(const Launch *));

// As much of one as a job's script looks at.
void pretend_checkpoint(const char *out, int64_t step);
