// Runs a job whose ranks are threads of the test, over a transport that is as strict as the
// contract in engine/comm/transport.h allows.
//
// Starting an exchange blocks until its peers have started theirs. No data moves until every rank
// is waiting, and then only for the oldest exchange of each channel and group. The test aborts on
// an unconnected group, mismatched sizes, a buffer that changes during a transfer, or a deadlock.
#pragma once

#include "engine/comm/job.h"

// Within `body`, use CHECK() rather than cmocka's assertions.
void run_ranks(int count, void (*body)(Job *job, void *context), void *context);

// Here messages move as soon as any rank waits. Use it if ranks also synchronize by other means.
void run_ranks_promptly(int count, void (*body)(Job *job, void *context), void *context);
