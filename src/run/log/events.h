// TensorBoard's event files: protocol buffers of the type Event, in TFRecord's frames.
#pragma once

#include "io/storage/records.h"

extern const LogFormat EVENT_FORMAT;

// One record with some of a step's values. Nothing else may be added to the buffer until it ends.
typedef struct {
    Bytes *buffer;
    size_t record_start, summary_start;
} Summary;

Summary event_begin(Bytes *buffer, int64_t step);
void event_add_scalar(Summary *event, const char *group, const char *name, double value);
void event_add_text(Summary *event, const char *tag, const char *markdown);
void event_end(Summary *event);
