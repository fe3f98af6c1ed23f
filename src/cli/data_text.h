// A dataset's summary and samples, for people.
#pragma once

#include <jansson.h>

// To standard output. See io/data/summary.h.
void print_data_summary(const json_t *summary);
void print_data_sample(const json_t *sample);
