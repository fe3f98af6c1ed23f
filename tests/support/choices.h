// Lets two runs that round differently be compared as closely as their arithmetic allows.
//
// A model makes discrete choices: of keys, of experts, of the balance loss's top-k indices, and of
// the side of the indexer's ReLU that a gradient takes. At a near tie the last bit of a sum
// decides, and the runs then differ by far more than rounding. So one run's choices are recorded,
// and later runs replay them. The router's bias then also moves alike, since it depends only on
// counts of the choices.
//
// A choice is looked up by the values that it was made from, so the runs may have any layout, batch
// order or device. Every op still makes its own choice first, and the test fails if that differs
// from the recorded one other than at a near tie. A choice whose inputs match no record is left as
// it is. This works only for engines in the test's own process, which is linked with wrappers of
// the four ops.
#pragma once

#include <stdbool.h>

// How far, relative to their size, two FP32 runs' inputs to a choice may be apart.
#define FP32_DRIFT 1e-4

// Each mode lasts until another is set, or the test ends. No engine may be running during a call.
void record_choices(double drift); // discards any earlier record
void replay_choices(void);
void forget_choices(void);

// For a short FP32 run that is to be compared with one in another process. Calls `run` with
// "train.seed=N" for one seed after another, from the tests' own on, and returns the first such
// setting with which it met no near tie. Its experts must be in one group.
const char *seed_without_near_ties(void (*run)(const char *seed));
