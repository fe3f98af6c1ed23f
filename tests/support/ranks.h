// A job whose ranks are threads of the test, over a transport that is as strict as its contract
// allows.
//
// A start blocks until the other ranks have started too. Nothing moves until every rank waits, and
// then only between exchanges that are first in their lines. It aborts on groups that were not
// connected, on sizes that differ, on a buffer that changes while it is being sent, and on
// deadlock.
#pragma once

#include "engine/comm/job.h"

// Within `body`, use CHECK() rather than cmocka's assertions.
void run_ranks(int count, void (*body)(Job *job, void *context), void *context);

// Messages move whenever any rank waits, for ranks that also wait for each other by other means.
void run_ranks_promptly(int count, void (*body)(Job *job, void *context), void *context);
