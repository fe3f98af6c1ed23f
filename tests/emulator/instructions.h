// Emulates warp-wide instructions and FP8 conversions, following the PTX manual.
#pragma once

#include "emulator/block.h"

#ifdef __cplusplus
extern "C" {
#endif

// Each lane supplies a value, and receives the value of lane `source`.
uint64_t emulator_shuffle(unsigned mask, uint64_t value, int source);

typedef enum { VOTE_BALLOT, VOTE_MATCH, VOTE_SUM, VOTE_MIN, VOTE_MAX } Vote;
int64_t emulator_vote(unsigned mask, Vote kind, int64_t value);

void emulator_mma(float d[4], const uint32_t a[4], uint32_t b0, uint32_t b1);
void emulator_ldmatrix(uint32_t r[4], const void *row, bool transposed);
void emulator_stmatrix(void *row, const uint32_t r[4]);

uint8_t emulator_to_e4m3(float value);
float emulator_from_e4m3(uint8_t code);

#ifdef __cplusplus
}
#endif
