#include "backend/cpu/gemm.h"

#include "backend/cpu/internal.h"

enum {
    BLOCK_WORDS = 384,          // depth of a panel
    BLOCK_PANELS = 8,           // panels of A packed at once
    PACKED_B_WORDS = 96 * 1024, // of B packed at once
    MOST_BLOCK_COLS = 1024,
};

const GemmKernels *gemm_kernels(const Backend *backend, Dtype a, Dtype b) {
    const CpuKernels *kernels = kernels_of(backend);
    return a == DTYPE_BF16 && b == DTYPE_BF16 ? kernels->gemm_bf16 : kernels->gemm_f32;
}

// Blocks of nearly equal depth, so that none is too short to pay for its pass over the output.
static int64_t block_words(const GemmKernels *kernels, int64_t depth) {
    const int64_t words = ceil_div(depth, kernels->word_elements);
    if (words <= BLOCK_WORDS)
        return max_i64(words, 1);
    return round_up(ceil_div(words, ceil_div(words, BLOCK_WORDS)), 32);
}

int64_t gemm_block_cols(const GemmKernels *kernels, int64_t depth) {
    const int64_t cols = min_i64(PACKED_B_WORDS / block_words(kernels, depth), MOST_BLOCK_COLS);
    return cols / kernels->tile_cols * kernels->tile_cols;
}

GemmSpace gemm_take_space(const GemmKernels *kernels, GemmBounds bounds, Workspace *workspace) {
    const int64_t all_words = ceil_div(bounds.depth, kernels->word_elements);
    const int64_t words = min_i64(all_words, BLOCK_WORDS);
    const int64_t a_panels = min_i64(ceil_div(bounds.rows, kernels->tile_rows), BLOCK_PANELS);
    const int64_t b_panels = ceil_div(min_i64(bounds.cols, MOST_BLOCK_COLS), kernels->tile_cols);
    const int64_t a_words = a_panels * (kernels->tile_rows * words + PANEL_SLACK);
    const int64_t b_words =
        min_i64(b_panels * kernels->tile_cols * words, PACKED_B_WORDS) + b_panels * PANEL_SLACK;

    GemmSpace space = {.kernels = kernels};
    space.a = workspace_take(workspace, a_words * (int64_t)sizeof(Word));
    space.b = workspace_take(workspace, b_words * (int64_t)sizeof(Word));
    if (bounds.out != DTYPE_F32 && all_words > BLOCK_WORDS)
        space.partial = workspace_take(workspace, bounds.rows * round_up(bounds.cols, 16) * 4);
    return space;
}

static Operand operand_from(Operand operand, int64_t lane, int64_t depth) {
    operand.rows = operand.lanes_are_rows ? rows_from(operand.rows, lane, depth)
                                          : rows_from(operand.rows, depth, lane);
    return operand;
}

static GemmTarget target_block(const GemmTarget *target, int64_t row, int64_t col, int64_t rows,
                               int64_t cols) {
    return (GemmTarget){
        .out = rows_from(target->out, row, col),
        .addend = rows_from(target->addend, row, col),
        .rows = min_i64(rows, target->rows - row),
        .cols = min_i64(cols, target->cols - col),
    };
}

Gemm gemm_block(const Gemm *gemm, int64_t row, int64_t col, int64_t rows, int64_t cols) {
    return (Gemm){target_block(&gemm->target, row, col, rows, cols), operand_from(gemm->a, row, 0),
                  operand_from(gemm->b, col, 0), gemm->depth};
}

static void pack(const GemmKernels *kernels, const Panels *to, Operand from, int64_t lanes,
                 int64_t depth) {
    (from.lanes_are_rows ? kernels->pack_rows : kernels->pack_cols)(to, &from.rows, lanes, depth);
}

// A product no deeper than one block.
static void run_shallow(const Gemm *gemm, const GemmSpace *space, int64_t block_cols) {
    const GemmKernels *kernels = space->kernels;
    const int64_t rows = gemm->target.rows, words = ceil_div(gemm->depth, kernels->word_elements);
    // Equal tiles: 16 rows run faster as 8 + 8 than as 12 + 4.
    const int64_t height =
        round_up(ceil_div(rows, ceil_div(rows, kernels->tile_rows)), kernels->tile_row_step);
    const int64_t block_rows = height * BLOCK_PANELS;
    const Panels a = {space->a, height, words}, b = {space->b, kernels->tile_cols, words};
    // A gathered B that meets a single panel of A would be packed only to be read once.
    if (rows <= height && gemm->b.rows.index && !gemm->b.lanes_are_rows) {
        pack(kernels, &a, gemm->a, rows, gemm->depth);
        kernels->multiply_unpacked(&a, &gemm->b.rows, gemm->depth, &gemm->target);
        return;
    }
    // With few rows, a panel of B is best used while it is still in the L1 cache.
    if (rows <= 2 * kernels->tile_rows && gemm->b.rows.index)
        block_cols = kernels->tile_cols;

    for (int64_t col = 0; col < gemm->target.cols; col += block_cols) {
        for (int64_t row = 0; row < rows; row += block_rows) {
            const GemmTarget block = target_block(&gemm->target, row, col, block_rows, block_cols);
            if (row == 0)
                pack(kernels, &b, operand_from(gemm->b, col, 0), block.cols, gemm->depth);
            if (col == 0 || rows > block_rows)
                pack(kernels, &a, operand_from(gemm->a, row, 0), block.rows, gemm->depth);
            kernels->multiply(&a, &b, &block);
        }
    }
}

void gemm_run(const Gemm *gemm, const GemmSpace *space) {
    const GemmKernels *kernels = space->kernels;
    const GemmTarget *target = &gemm->target;
    const int64_t step = block_words(kernels, gemm->depth) * kernels->word_elements;
    const int64_t block_cols = gemm_block_cols(kernels, gemm->depth);
    const Rows partial =
        target->out.dtype == DTYPE_F32
            ? target->out
            : (Rows){(char *)space->partial, DTYPE_F32, round_up(target->cols, 16) * 4, NULL};

    for (int64_t done = 0; done < gemm->depth; done += step) {
        const Gemm block = {
            .target = {.out = done + step < gemm->depth ? partial : target->out,
                       .addend = done ? partial : target->addend,
                       .rows = target->rows,
                       .cols = target->cols},
            .a = operand_from(gemm->a, 0, done),
            .b = operand_from(gemm->b, 0, done),
            .depth = min_i64(step, gemm->depth - done),
        };
        run_shallow(&block, space, block_cols);
    }
}
