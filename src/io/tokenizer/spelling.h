// How a tokenizer.json spells a token: each byte as one printable character.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Writes the byte's character as UTF-8, and a NUL.
void spell_byte(uint8_t byte, char text[static 3]);

// Writes the bytes that `text` spells, which are at most `size`. False if it is no such spelling.
bool unspell(const char *text, size_t size, char *bytes, size_t *count);
