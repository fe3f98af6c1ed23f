// A product is cut into blocks along its depth and then its columns. Each block of B is packed to
// stay in the L2 cache, and met by one strip of A after another, packed into L1.
#include "engine/backend/cpu/gemm.h"

#include "engine/backend/cpu/internal.h"

enum {
    BLOCK_LANES = 96, // of an A that is packed from columns: whole tiles and whole cache lines
    A_WORDS = BLOCK_LANES * ROW_WORDS,
    MAX_BLOCK_COLS = 1024,
    FEW_ROWS = 32,         // with no more, B is read so seldom that it had best stay in L1
    L1_BLOCK_WORDS = 5120, // and this much of it does
    ROUNDED_COLS = 2 * BLOCK_WORDS + MX_BLOCK,
};

const GemmKernels *gemm_kernels(const Backend *backend, Dtype a, Dtype b) {
    const CpuKernels *kernels = kernels_of(backend);
    return a == DTYPE_BF16 && b == DTYPE_BF16 ? kernels->gemm_bf16 : kernels->gemm_f32;
}

static int64_t words_for(const GemmKernels *kernels, int64_t depth) {
    const int64_t words = kernels->word_elements == 1 ? depth : (depth + 1) / 2;
    return (words + kernels->word_step - 1) & -kernels->word_step;
}

// Blocks of nearly equal depth, so that none is too short to pay for its pass over the output.
static int64_t block_depth(const GemmKernels *kernels, int64_t depth) {
    const int64_t most = BLOCK_WORDS * kernels->word_elements;
    return depth <= most ? depth
                         : round_up(ceil_div(depth, ceil_div(depth, most)),
                                    MX_BLOCK * kernels->word_elements);
}

static int64_t panel_words(int64_t width, int64_t words) {
    return width * words + PANEL_SLACK;
}

// The rest of the cache is for A, the output and the next block's source.
static int64_t packed_b_words(const Backend *backend) {
    return backend->cache_bytes / 2 / (int64_t)sizeof(Word);
}

int64_t gemm_block_cols(const Backend *backend, const GemmKernels *kernels, int64_t depth) {
    const int64_t words = words_for(kernels, block_depth(kernels, depth));
    const int64_t cols = min_i64(packed_b_words(backend) / words, MAX_BLOCK_COLS);
    return cols / kernels->tile_cols * kernels->tile_cols;
}

GemmSpace gemm_take_space(const Backend *backend, const GemmKernels *kernels, GemmBounds bounds,
                          Workspace *workspace) {
    const int64_t words = min_i64(words_for(kernels, bounds.depth), BLOCK_WORDS);
    const int64_t b_panels = ceil_div(min_i64(bounds.cols, MAX_BLOCK_COLS), kernels->tile_cols);
    GemmSpace space = {kernels, kernels_of(backend)->mx_factors};

    space.b_words = min_i64(b_panels * kernels->tile_cols * words, packed_b_words(backend));
    space.a = workspace_take(workspace, A_WORDS * (int64_t)sizeof(Word));
    space.b =
        workspace_take(workspace, (space.b_words + b_panels * PANEL_SLACK) * (int64_t)sizeof(Word));
    if (bounds.out != DTYPE_F32 && words < words_for(kernels, bounds.depth))
        space.partial = workspace_take(workspace, bounds.rows * round_up(bounds.cols, 16) * 4);
    if (bounds.mxfp8)
        space.rounded = workspace_take(workspace, MX_BLOCK * ROUNDED_COLS * 2);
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

// An MXFP8 operand passes through the L1 cache, a panel or a band of blocks at a time.
static void pack(const GemmSpace *space, Pack *kernel, const Panels *to, Operand from,
                 int64_t lanes, int64_t depth) {
    if (!from.mxfp8) {
        kernel(to, &from, lanes, depth);
        return;
    }
    const Operand rounded = {{(char *)space->rounded, DTYPE_BF16, ROUNDED_COLS * 2, NULL},
                             from.lanes_are_rows};
    const int64_t group = from.lanes_are_rows ? 1 : ROUNDED_COLS / 2 / to->width;
    const int64_t band = from.lanes_are_rows ? depth : MX_BLOCK;
    for (int64_t panel = 0; panel * to->width < lanes; panel += group) {
        const int64_t count = min_i64(group * to->width, lanes - panel * to->width);
        for (int64_t done = 0; done < depth; done += band) {
            const Rows source = operand_from(from, panel * to->width, done).rows;
            const int64_t deep = min_i64(band, depth - done);
            if (from.lanes_are_rows)
                space->mx->across(&rounded.rows, &source, count, deep);
            else
                space->mx->down(&rounded.rows, &source, deep, count);
            Panels part = *to;
            part.data = panel_at(to, panel) + words_for(space->kernels, done) * to->width;
            part.words = words_for(space->kernels, deep);
            kernel(&part, &rounded, count, deep);
        }
    }
}

// How one depth block of a product is packed.
typedef struct {
    Panels a, b;
    int64_t depth, block_rows, block_cols;
} Layout;

static Layout lay_out(const Gemm *gemm, const GemmSpace *space) {
    const GemmKernels *k = space->kernels;
    const int64_t rows = gemm->target.rows, depth = block_depth(k, gemm->depth);
    const int64_t words = words_for(k, depth);
    const bool few = rows <= FEW_ROWS, by_rows = k->takes_rows && gemm->a.lanes_are_rows;
    // Equal tiles: 16 rows run faster as 8 + 8 than as 12 + 4.
    const int64_t height =
        few ? round_up(ceil_div(rows, ceil_div(rows, k->tile_rows)), k->tile_row_step)
            : k->tile_rows;
    Layout layout = {
        .a = {space->a, height, words, by_rows ? height * ROW_WORDS : panel_words(height, words),
              by_rows},
        .b = {space->b, k->tile_cols, words, panel_words(k->tile_cols, words)},
        .depth = depth,
    };
    // A shallow A comes in taller blocks, so that each strip can prefetch the next one's target.
    if (by_rows && !few && words >= 128)
        layout.block_rows = height;
    else if (by_rows || words > 32)
        layout.block_rows = BLOCK_LANES;
    else
        layout.block_rows = A_WORDS / layout.a.step * height / BLOCK_LANES * BLOCK_LANES;
    const int64_t b_words = few ? min_i64(L1_BLOCK_WORDS, space->b_words) : space->b_words;
    layout.block_cols =
        min_i64(max_i64(b_words / (k->tile_cols * words), 1) * k->tile_cols, MAX_BLOCK_COLS);
    return layout;
}

// Spreads the fetching of an operand's first lanes and depth over `chances`.
static Fetch fetch_of(Operand from, int64_t lanes, int64_t depth, int64_t chances) {
    const int64_t rows = from.lanes_are_rows ? lanes : depth;
    const int64_t bytes = (from.lanes_are_rows ? depth : lanes) * dtype_size(from.rows.dtype);
    return (Fetch){from.rows, 0, rows, ceil_div(rows, chances), bytes};
}

static Fetch fetch_a(const Gemm *gemm, const Layout *layout, int64_t row, int64_t chances) {
    return fetch_of(operand_from(gemm->a, row, 0),
                    min_i64(layout->block_rows, gemm->target.rows - row),
                    min_i64(layout->depth, gemm->depth), chances);
}

static Fetch fetch_b(const Gemm *gemm, const Layout *layout, int64_t col, int64_t chances) {
    return fetch_of(operand_from(gemm->b, col, 0),
                    min_i64(layout->block_cols, gemm->target.cols - col),
                    min_i64(layout->depth, gemm->depth), chances);
}

// A product no deeper than one block. What comes `after` it is taken to be cut up alike.
static void run_shallow(const Gemm *gemm, const Gemm *after, Layout layout,
                        const GemmSpace *space) {
    const GemmKernels *k = space->kernels;
    const int64_t rows = gemm->target.rows, cols = gemm->target.cols, depth = gemm->depth;
    const int64_t block_rows = layout.block_rows, block_cols = layout.block_cols;
    const Panels *a = &layout.a, *b = &layout.b;
    layout.a.words = layout.b.words = words_for(k, depth);
    // A gathered B that meets so few rows would be packed only to be read once or twice.
    if (k->multiply_unpacked && rows <= 2 * a->width && a->by_rows && gemm->b.rows.index &&
        !gemm->b.lanes_are_rows && !gemm->b.mxfp8) {
        pack(space, k->pack_a, a, gemm->a, rows, depth);
        k->multiply_unpacked(a, &gemm->b.rows, depth, &gemm->target);
        return;
    }
    const int64_t strips = ceil_div(rows, a->width),
                  block_strips = min_i64(strips, block_rows / a->width);
    const bool repacks = rows > block_rows;
    for (int64_t col = 0; col < cols; col += block_cols) {
        const bool last = col + block_cols >= cols;
        const int64_t width = min_i64(block_cols, cols - col);
        const int64_t chances = ceil_div(width, b->width) * ceil_div(b->words, FETCH_WORDS);
        pack(space, k->pack_b, b, operand_from(gemm->b, col, 0), width, depth);
        Fetch fetches[2] = {0};
        if (!last || after)
            fetches[1] = fetch_b(last ? after : gemm, &layout, last ? 0 : col + block_cols,
                                 strips * chances);
        for (int64_t row = 0; row < rows; row += block_rows) {
            const GemmTarget block = target_block(&gemm->target, row, col, block_rows, width);
            if (col == 0 || repacks)
                pack(space, k->pack_a, a, operand_from(gemm->a, row, 0), block.rows, depth);
            if (row + block_rows < rows)
                fetches[0] = fetch_a(gemm, &layout, row + block_rows, block_strips * chances);
            else if (last ? after != NULL : repacks)
                fetches[0] = fetch_a(last ? after : gemm, &layout, 0, block_strips * chances);
            k->multiply(a, b, &block, fetches);
        }
    }
}

void gemm_run(const Gemm *gemm, const Gemm *next, const GemmSpace *space) {
    const GemmTarget *target = &gemm->target;
    const Layout layout = lay_out(gemm, space);
    const Rows partial =
        target->out.dtype == DTYPE_F32
            ? target->out
            : (Rows){(char *)space->partial, DTYPE_F32, round_up(target->cols, 16) * 4, NULL};
    Gemm rest = *gemm;
    while (rest.depth > layout.depth) {
        Gemm block = rest;
        block.depth = layout.depth;
        block.target.out = rest.target.addend = partial;
        rest.a = operand_from(rest.a, 0, layout.depth);
        rest.b = operand_from(rest.b, 0, layout.depth);
        rest.depth -= layout.depth;
        run_shallow(&block, &rest, layout, space);
    }
    run_shallow(&rest, next, layout, space);
}
