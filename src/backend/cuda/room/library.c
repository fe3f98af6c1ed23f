#include "backend/cuda/room/library.h"

// The most is what NVIDIA recommends for Hopper and Blackwell. Products of under a billion
// operations get less, since all they could do with it is split a short sum.
enum { MOST_ROOM = 32 << 20, LEAST_ROOM = 16 << 10, LEAST_PACKED_ROOM = 1 << 20 };

LibraryRoom take_library_room(Workspace *workspace, int64_t m, int64_t n, int64_t depth,
                              bool packed) {
    int64_t bytes = packed ? LEAST_PACKED_ROOM : LEAST_ROOM;
    while (bytes < MOST_ROOM && 16 * (double)bytes < (double)m * (double)n * (double)depth)
        bytes *= 2;
    return (LibraryRoom){workspace_take(workspace, bytes), bytes};
}

PackedMx take_packed(Workspace *workspace, int64_t lanes, int64_t depth) {
    PackedMx packed = {.lanes = round_up(lanes, PACKED_TILE),
                       .depth = round_up(depth, PACKED_TILE)};
    packed.codes = workspace_take(workspace, packed.lanes * packed.depth);
    packed.scales = workspace_take(workspace, packed.lanes * packed.depth / MX_BLOCK);
    return packed;
}
