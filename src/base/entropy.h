// Chance, for names and secrets. Training draws from random.h instead, so that it repeats.
#pragma once

#include <stddef.h>

void entropy_fill(void *bytes, size_t size); // at most 256
unsigned long long entropy_bits(void);

typedef struct {
    char text[33];
} Secret;

Secret entropy_secret(void); // 128 bits, in hexadecimal
