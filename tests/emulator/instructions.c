// This file is built without sanitizers, for speed. It checks its own addresses.
#include "emulator/instructions.h"

#include <math.h>
#include <string.h>

#include "base/dtype.h"

enum { WARP = 32 };

typedef struct {
    uint64_t given, taken;
    int choice; // the source lane of a shuffle, or the kind of a vote
} Operand;

static uint64_t collect(unsigned mask, WarpInstruction *instruction, uint64_t value, int choice) {
    RULE(mask == 0xFFFFFFFF, "only whole warps are emulated");
    Operand operand = {value, 0, choice};
    emulator_warp(instruction, &operand);
    return operand.taken;
}

static void shuffle(void *const lanes[WARP]) {
    for (int lane = 0; lane < WARP; lane++) {
        Operand *own = lanes[lane];
        own->taken = ((const Operand *)lanes[own->choice])->given;
    }
}

uint64_t emulator_shuffle(unsigned mask, uint64_t value, int source) {
    return collect(mask, shuffle, value, source);
}

static int64_t count_votes(Vote kind, const int64_t values[WARP], int64_t own) {
    int64_t total = kind == VOTE_MIN || kind == VOTE_MAX ? own : 0;
    for (int lane = 0; lane < WARP; lane++) {
        const int64_t value = values[lane];
        if (kind == VOTE_BALLOT || kind == VOTE_MATCH)
            total |= (int64_t)(kind == VOTE_BALLOT ? value != 0 : value == own) << lane;
        else if (kind == VOTE_SUM)
            total += value;
        else if ((value < total) == (kind == VOTE_MIN))
            total = value;
    }
    return total;
}

static void vote(void *const lanes[WARP]) {
    const Operand *first = lanes[0];
    int64_t values[WARP];
    for (int lane = 0; lane < WARP; lane++)
        values[lane] = (int64_t)((const Operand *)lanes[lane])->given;
    for (int lane = 0; lane < WARP; lane++) {
        Operand *own = lanes[lane];
        RULE(own->choice == first->choice, "a warp's lanes are at different votes");
        own->taken = lane && own->choice != VOTE_MATCH
                         ? first->taken
                         : (uint64_t)count_votes((Vote)own->choice, values, values[lane]);
    }
}

int64_t emulator_vote(unsigned mask, Vote kind, int64_t value) {
    return (int64_t)collect(mask, vote, (uint64_t)value, kind);
}

typedef struct {
    float *d;
    const uint32_t *a;
    uint32_t b[2];
} MmaOperands;

static float half_of(uint32_t pair, int half) {
    return bf16_to_f32((uint16_t)(pair >> 16 * half));
}

// This follows the PTX manual's "Matrix Fragments for mma.m16n8k16 with floating point type". The
// manual does not specify the order or the rounding of the sum.
static void mma(void *const lanes[WARP]) {
    float a[16][16], b[16][8], d[16][8] = {0};
    for (int lane = 0; lane < WARP; lane++) {
        const MmaOperands *own = lanes[lane];
        const int group = lane >> 2, place = lane % 4;
        for (int i = 0; i < 8; i++)
            a[group + (i & 2 ? 8 : 0)][place * 2 + (i & 1) + (i >= 4 ? 8 : 0)] =
                half_of(own->a[i / 2], i & 1);
        for (int i = 0; i < 4; i++)
            b[place * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = half_of(own->b[i / 2], i & 1);
    }
    for (int m = 0; m < 16; m++) {
        for (int k = 0; k < 16; k++) {
#pragma omp simd
            for (int n = 0; n < 8; n++)
                d[m][n] += a[m][k] * b[k][n];
        }
    }
    for (int lane = 0; lane < WARP; lane++) {
        for (int i = 0; i < 4; i++)
            ((MmaOperands *)lanes[lane])->d[i] +=
                d[(lane >> 2) + (i >= 2 ? 8 : 0)][lane % 4 * 2 + (i & 1)];
    }
}

void emulator_mma(float d[4], const uint32_t a[4], uint32_t b0, uint32_t b1) {
    emulator_warp(mma, &(MmaOperands){d, a, {b0, b1}});
}

typedef struct {
    uint32_t *r;
    uint16_t *row;
} MatrixOperands;

// Lanes 8 i to 8 i + 7 supply the row addresses of matrix i. Four adjacent lanes share a row.
static uint16_t *matrix_element(void *const lanes[WARP], int matrix, int row, int col) {
    return ((MatrixOperands *)lanes[8 * matrix + row])->row + col;
}

static void load(void *const lanes[WARP]) {
    for (int lane = 0; lane < WARP; lane++) {
        for (int i = 0; i < 4; i++)
            memcpy(&((MatrixOperands *)lanes[lane])->r[i],
                   matrix_element(lanes, i, lane / 4, lane % 4 * 2), 4);
    }
}

static void load_transposed(void *const lanes[WARP]) {
    for (int lane = 0; lane < WARP; lane++) {
        for (int i = 0; i < 4; i++)
            ((MatrixOperands *)lanes[lane])->r[i] =
                *matrix_element(lanes, i, lane % 4 * 2, lane / 4) |
                (uint32_t)*matrix_element(lanes, i, lane % 4 * 2 + 1, lane / 4) << 16;
    }
}

static void store(void *const lanes[WARP]) {
    for (int lane = 0; lane < WARP; lane++) {
        for (int i = 0; i < 4; i++)
            memcpy(matrix_element(lanes, i, lane / 4, lane % 4 * 2),
                   &((MatrixOperands *)lanes[lane])->r[i], 4);
    }
}

static void move_matrices(WarpInstruction *instruction, MatrixOperands operands) {
    RULE((uintptr_t)operands.row % 16 == 0 && emulator_in_shared(operands.row, 16),
         "a row of ldmatrix or stmatrix is misaligned, or outside shared memory");
    emulator_warp(instruction, &operands);
}

void emulator_ldmatrix(uint32_t r[4], const void *row, bool transposed) {
    move_matrices(transposed ? load_transposed : load, (MatrixOperands){r, (uint16_t *)row});
}

void emulator_stmatrix(void *row, const uint32_t r[4]) {
    move_matrices(store, (MatrixOperands){(uint32_t *)r, row});
}

uint8_t emulator_to_e4m3(float value) {
    if (isnan(value))
        return 0x7F;
    const float magnitude = fminf(fabsf(value), E4M3_MAX);
    const int exponent = magnitude < 0x1p-6F ? -6 : ilogbf(magnitude);
    // A binade has eight steps. Rounding up to 16 carries into the exponent.
    const int steps = (int)nearbyintf(ldexpf(magnitude, 3 - exponent));
    return (uint8_t)((signbit(value) ? 0x80 : 0) | ((exponent + 6) * 8 + steps));
}

float emulator_from_e4m3(uint8_t code) {
    const int exponent = code >> 3 & 15, steps = code & 7;
    const float magnitude = (code & 0x7F) == 0x7F ? NAN
                            : exponent            ? ldexpf((float)(8 + steps), exponent - 10)
                                                  : ldexpf((float)steps, -9);
    return code & 0x80 ? -magnitude : magnitude;
}
