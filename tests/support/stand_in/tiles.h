// AMX's registers. Where the processor would fault, these abort.
#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier)
typedef struct {
    int rows, row_bytes; // 0 unless configured
    union {
        uint16_t halves[16][32];
        float floats[16][16];
    };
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

// Byte 0 is the palette; from 16 come each register's bytes in a row, and from 48 its rows.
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
    memset(tile_numbered(number)->floats, 0, sizeof all_tiles()->floats);
}

static inline void _tile_loadd(int number, const void *from, int64_t stride) {
    Tile *tile = tile_numbered(number);
    for (int i = 0; i < tile->rows; i++)
        memcpy(tile->floats[i], (const char *)from + i * stride, (size_t)tile->row_bytes);
}

#define _tile_stream_loadd _tile_loadd

static inline void _tile_stored(int number, void *to, int64_t stride) {
    const Tile *tile = tile_numbered(number);
    for (int i = 0; i < tile->rows; i++)
        memcpy((char *)to + i * stride, tile->floats[i], (size_t)tile->row_bytes);
}

// The even and the odd products are summed apart, then together, and then added to the sums.
static inline void _tile_dpbf16ps(int sums_number, int a_number, int b_number) {
    Tile *sums = tile_numbered(sums_number);
    const Tile *a = tile_numbered(a_number), *b = tile_numbered(b_number);
    REQUIRE(sums != a && sums != b && a != b && a->rows == sums->rows &&
            b->row_bytes == sums->row_bytes && a->row_bytes == 4 * b->rows);
    float right[16][32];
    for (int k = 0; k < b->rows; k++) {
        for (int n = 0; n < 32; n++)
            right[k][n] = flushed(bf16_to_f32(b->halves[k][n]));
    }
    for (int m = 0; m < sums->rows; m++) {
        float parts[32] = {0};
        for (int k = 0; k < b->rows; k++) {
            const float left[2] = {flushed(bf16_to_f32(a->halves[m][2 * k])),
                                   flushed(bf16_to_f32(a->halves[m][2 * k + 1]))};
            for (int n = 0; n < 32; n++)
                parts[n] += left[n % 2] * right[k][n]; // the product is exact
        }
        for (int n = 0; n < sums->row_bytes / 4; n++)
            sums->floats[m][n] = flushed(sums->floats[m][n] + (parts[2 * n] + parts[2 * n + 1]));
    }
}
// NOLINTEND(bugprone-reserved-identifier)
