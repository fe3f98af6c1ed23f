// How Moxie's channels use NCCL's communicators. A plan needs this too, so it includes nothing of
// NCCL's.
#pragma once

#include "engine/comm/transport.h"

// The communicator's maxCTAs. Each block of an NCCL kernel holds a multiprocessor while it waits.
// One exchange of the model's, three among replicas, four on a pipeline and one of the host's may
// all run at once: 97 blocks, which any of the GPUs has room for.
static inline int nccl_max_blocks(Channel channel) {
    static const int BLOCKS[] = {
        [CHANNEL_HOST] = 1,       [CHANNEL_MODEL] = 32,  [CHANNEL_WEIGHTS] = 16,
        [CHANNEL_GRADIENTS] = 16, [CHANNEL_FORWARD] = 4, [CHANNEL_BACKWARD] = 4,
    };
    return BLOCKS[channel];
}

// Weights and gradients take the same links at the same times, and a communicator costs memory.
static inline Channel nccl_shared_channel(Channel channel) {
    return channel == CHANNEL_GRADIENTS ? CHANNEL_WEIGHTS : channel;
}

// The host's exchanges end before the next begins, so one communicator serves all their groups.
static inline bool nccl_share_communicator(Channel channel, Group a, Channel other, Group b) {
    return nccl_shared_channel(channel) == nccl_shared_channel(other) &&
           (channel == CHANNEL_HOST ||
            (a.first == b.first && a.stride == b.stride && a.size == b.size));
}
