// The peak loop, for whichever multiply_add() the including file has defined.
#pragma once

static void peak_loop(int64_t rounds) {
    volatile Vec unknown = vec_splat(0x1p-20F);
    const Vec operand = unknown;
    Vec sums[2 * TILE_ROWS];
    UNROLL(24)
    for (int i = 0; i < 2 * TILE_ROWS; i++)
        sums[i] = unknown;
    for (int64_t round = 0; round < rounds; round++) {
        UNROLL(24)
        for (int i = 0; i < 2 * TILE_ROWS; i++)
            sums[i] = multiply_add(operand, operand, sums[i]);
    }
    UNROLL(24)
    for (int i = 0; i < 2 * TILE_ROWS; i++)
        unknown = sums[i];
}
