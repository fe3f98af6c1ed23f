// Emulates AMX's tile registers. These functions abort where the processor would fault.
#pragma once

typedef struct {
    int rows, row_bytes; // 0 unless configured
    __m512 values[16];
} Tile;

static inline Tile *all_tiles(void) {
    static _Thread_local Tile tiles[8];
    return tiles;
}

static inline Tile *tile_numbered(int number) {
    REQUIRE(number >= 0 && number < 8 && all_tiles()[number].rows > 0);
    return &all_tiles()[number];
}

static inline void _tile_release(void) {
    memset(all_tiles(), 0, 8 * sizeof(Tile));
}

// Byte 0 is the palette. Each register's bytes per row start at byte 16, and its rows at byte 48.
static inline void _tile_loadconfig(const void *config) {
    const uint8_t *bytes = config;
    _tile_release();
    REQUIRE(bytes[0] == 1);
    for (int i = 1; i < 64; i++)
        REQUIRE(bytes[i] == 0 || (i >= 16 && i < 32) || (i >= 48 && i < 56));
    for (int i = 0; i < 8; i++) {
        Tile *tile = &all_tiles()[i];
        tile->rows = bytes[48 + i];
        tile->row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8;
        REQUIRE(tile->rows <= 16 && tile->row_bytes <= 64 && !tile->rows == !tile->row_bytes);
    }
}

static inline void _tile_zero(int number) {
    memset(tile_numbered(number)->values, 0, sizeof all_tiles()->values);
}

static inline void _tile_loadd(int number, const void *from, int64_t stride) {
    Tile *tile = tile_numbered(number);
    for (int i = 0; i < tile->rows; i++)
        memcpy(&tile->values[i], (const char *)from + i * stride, (size_t)tile->row_bytes);
}

#define _tile_stream_loadd _tile_loadd

static inline void _tile_stored(int number, void *to, int64_t stride) {
    const Tile *tile = tile_numbered(number);
    for (int i = 0; i < tile->rows; i++)
        memcpy((char *)to + i * stride, &tile->values[i], (size_t)tile->row_bytes);
}

// The even and the odd products are summed apart, then together, and then added to the sums.
ON_REGISTERS void _tile_dpbf16ps(int sums_number, int a_number, int b_number) {
    Tile *sums = tile_numbered(sums_number);
    const Tile *a = tile_numbered(a_number), *b = tile_numbered(b_number);
    REQUIRE(sums != a && sums != b && a != b && a->rows == sums->rows &&
            b->row_bytes == sums->row_bytes && a->row_bytes == 4 * b->rows);
    __m512 b_even[16], b_odd[16];
    for (int k = 0; k < b->rows; k++) {
        b_even[k] = EVEN(b->values[k]);
        b_odd[k] = ODD(b->values[k]);
    }
    for (int m = 0; m < sums->rows; m++) {
        const __m512 a_even = EVEN(a->values[m]), a_odd = ODD(a->values[m]);
        float even[16] = {0}, odd[16] = {0};
        for (int k = 0; k < b->rows; k++) {
            for (int n = 0; n < 16; n++) {
                even[n] += a_even[k] * b_even[k][n];
                odd[n] += a_odd[k] * b_odd[k][n];
            }
        }
        for (int n = 0; n < sums->row_bytes / 4; n++)
            sums->values[m][n] = flushed(sums->values[m][n] + (even[n] + odd[n]));
    }
}
