// The CPU kernel sets that tests can run on this machine.
#pragma once

#include "engine/backend/cpu/cpu.h"

// Returns the kernel sets, native or emulated, and NULL past the last. If MOXIE_TEST_KERNELS is
// set, only the set that it names is returned.
const CpuKernels *testable_kernels(int index);
