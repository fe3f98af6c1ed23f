// The matrix kernels' interface: operands where they lie, and packed into panels.
#pragma once

#include "engine/backend/tensor.h"

// Row i starts at data + (index ? index[i] : i) * stride, so a gather or scatter needs no copy.
typedef struct {
    char *data;
    Dtype dtype;
    int64_t stride; // bytes
    const int32_t *index;
} RowView;

static inline RowView rows_of(Tensor t) {
    return (RowView){t.data, t.dtype, t.stride * dtype_size(t.dtype), NULL};
}

static inline char *row_start(const RowView *rows, int64_t i) {
    return rows->data + (rows->index ? rows->index[i] : i) * rows->stride;
}

static inline RowView rows_from(RowView rows, int64_t row, int64_t col) {
    if (!rows.data)
        return rows;
    rows.data += col * dtype_size(rows.dtype);
    if (rows.index)
        rows.index += row;
    else
        rows.data += row * rows.stride;
    return rows;
}

// One factor of a product. A lane is a row of the left factor or a column of the right one.
typedef struct {
    RowView rows;
    bool k_major; // else the stored rows run along the summed axis
    bool mxfp8;   // it is BF16, and is quantised along that axis on its way into panels
} PackSource;

// Packed operands are 32-bit words: one float, or two BF16 values adjacent along the summed axis.
typedef uint32_t PanelWord;

enum {
    CACHE_LINE = 64,
    BLOCK_WORDS = 256,            // the most depth of a panel
    ROW_WORDS = BLOCK_WORDS + 16, // an odd number of cache lines, so that rows share no set
    PANEL_SLACK = 16,             // packing stores whole vectors, and the last may spill
    PREFETCH_WORDS = 64,          // a tile prefetches each time it has gone this deep
};

// Each panel holds `width` lanes as [words][width], or if `by_rows` as [width][ROW_WORDS], which
// for a left factor is a copy and not a transposition.
typedef struct {
    PanelWord *data;
    int64_t width, words;
    int64_t step; // words from one panel to the next
    bool by_rows;
} Panels;

static inline PanelWord *panel_at(const Panels *panels, int64_t index) {
    return panels->data + index * panels->step;
}

typedef struct {
    RowView out, addend; // addend.data may be NULL
    int64_t rows, cols;
} GemmTarget;

// The source of the next block to be packed, which is fetched from memory, `rows_each` at a time,
// while this one is multiplied. All zeros fetches nothing.
typedef struct {
    RowView rows;
    int64_t next, end, rows_each, row_bytes;
} Prefetch;

typedef void Pack(const Panels *to, const PackSource *from, int64_t lanes, int64_t depth);

typedef struct {
    int64_t tile_rows, tile_row_step, tile_cols; // a tile may be shorter, by multiples of the step
    int64_t word_elements, word_step; // panels are padded with zeros to a multiple of the step

    bool takes_rows; // whether the left factor's panels may be `by_rows`
    Pack *pack_a, *pack_b;
    // target = addend + a * b. `fetches` are for the two factors.
    void (*multiply)(const Panels *a, const Panels *b, const GemmTarget *target,
                     Prefetch *prefetches);
    // Optional: the same sums, reading B's columns from where they are. A is `by_rows`.
    void (*multiply_unpacked)(const Panels *a, const RowView *b, int64_t depth,
                              const GemmTarget *target);
    // Does `rounds` steps of one tile's product in registers alone, to find the peak.
    void (*peak_loop)(int64_t rounds);
    // Optional: what a thread must do before it uses the others, and after.
    void (*enter)(void), (*leave)(void);
} GemmKernels;
