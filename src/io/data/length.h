// The default of train.seq_len, from the data and the model.
#pragma once

#include "io/data/part.h"

// For training on the parts, or evaluating them. It is at least 256, if the model's context is.
int64_t choose_seq_len(const Part *parts, size_t count, DataContext *data_context);

// The train.seq_len of the run that model.weights names, or 0 if it names none.
int64_t trained_seq_len(const char *weights);
