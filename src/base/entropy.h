// Random bytes from the operating system, for unique names and secrets. Training uses random.h
// instead, so that it is reproducible.
#pragma once

#include <stddef.h>

void entropy_fill(void *bytes, size_t size); // `size` is at most 256
unsigned long long entropy_bits(void);

typedef struct {
    char text[33];
} Secret;

Secret entropy_secret(void); // 128 bits, in hexadecimal
