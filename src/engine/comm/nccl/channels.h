// How channels map to NCCL communicators. The planner uses this too, so it includes no NCCL header.
#pragma once

#include "engine/comm/transport.h"

// The communicator's maxCTAs. Each block of an NCCL kernel occupies an SM while it waits. At most
// one model-parallel, three data-parallel, four pipeline and one host exchange run at once. That is
// 97 blocks, which fit on every supported GPU.
static inline int nccl_max_blocks(Channel channel) {
    static const int BLOCKS[] = {
        [CHANNEL_HOST] = 1,       [CHANNEL_MODEL] = 32,  [CHANNEL_WEIGHTS] = 16,
        [CHANNEL_GRADIENTS] = 16, [CHANNEL_FORWARD] = 4, [CHANNEL_BACKWARD] = 4,
    };
    return BLOCKS[channel];
}

// Weights and gradients share a communicator to save memory. They use the same links anyway.
static inline Channel nccl_shared_channel(Channel channel) {
    return channel == CHANNEL_GRADIENTS ? CHANNEL_WEIGHTS : channel;
}

// Host exchanges never overlap one another, so one communicator serves all their process groups.
static inline bool nccl_share_communicator(Channel channel, ProcessGroup a, Channel other,
                                           ProcessGroup b) {
    return nccl_shared_channel(channel) == nccl_shared_channel(other) &&
           (channel == CHANNEL_HOST ||
            (a.first == b.first && a.stride == b.stride && a.size == b.size));
}
