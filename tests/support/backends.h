#pragma once

#include "backend/cpu/cpu.h"

// The kernel sets that this machine can run, natively or through a stand-in; NULL past the last.
const CpuKernels *testable_kernels(int index);
