// The GPU memory that NCCL takes for a rank's connections.
#pragma once

#include "engine/parallel/layout.h"

// An upper estimate, from NCCL 2.28's source and default settings. Blocks of `domain` consecutive
// ranks share NVLink.
int64_t nccl_buffer_bytes(const Layout *layout, int domain);
