#include "base/entropy.h"

#include <stdio.h>
#include <unistd.h>

#include "base/error.h"

void entropy_fill(void *bytes, size_t size) {
    REQUIRE(getentropy(bytes, size) == 0);
}

unsigned long long entropy_bits(void) {
    unsigned long long bits;
    entropy_fill(&bits, sizeof bits);
    return bits;
}

Secret entropy_secret(void) {
    Secret secret;
    snprintf(secret.text, sizeof secret.text, "%016llx%016llx", entropy_bits(), entropy_bits());
    return secret;
}
