// Where a run's time goes: each op against its roofline, and a trace of the last step.
#pragma once

#include "engine/backend/device.h"

typedef struct {
    int64_t calls;
    double seconds, flops, bytes;
    double roofline_seconds; // that the roofline allows, call by call
} OpProfile;

typedef struct {
    Roofline roofline; // zeros if the back end has none
    Timeline timeline; // of the latest step
    OpProfile ops[OP_COUNT];
    int64_t steps, page_faults;
    bool warm; // the first step, which touches new memory, is left out once there is another
    double seconds;
    OpProfile waits; // for other ranks
} Profile;

// Measures the device, so it is best called before the model takes its memory.
Profile profile_open(const Backend *backend);
void profile_close(Profile *profile);

void profile_start_step(Profile *profile, Device *device);
void profile_end_step(Profile *profile, Device *device, double start, int64_t step);

// Lines of text, with no newline after the last. The caller frees them.
char *profile_table(const Profile *profile);

// In the JSON trace format that Perfetto and Chrome open.
bool profile_write_trace(const Profile *profile, const char *path, Error *error);
