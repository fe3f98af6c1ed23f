#pragma once

#include "engine/backend/cpu/cpu.h"

// The kernel sets that this machine can run, natively or through a stand-in; NULL past the last.
// With MOXIE_TEST_KERNELS there is only that one.
const CpuKernels *testable_kernels(int index);
