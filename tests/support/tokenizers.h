// Small byte-level BPE tokenizers.
#pragma once

#include <jansson.h>

#include "support/check.h"

// The first of each is the EOS.
#define GLM_SPECIALS "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>"
#define CHATML_SPECIALS "<|endoftext|> <|im_start|> <|im_end|>"
#define DEEPSEEK_SPECIALS "<｜end▁of▁sentence｜> <｜begin▁of▁sentence｜> <｜User｜> <｜Assistant｜>"
#define THINKING " <think> </think>"

// A new tokenizer.json with GPT-2's pattern. Ids up to 255 are the bytes, the next are `merges`,
// and the last are `specials`. Both are as for split_words(); a merge is "LEFT+RIGHT".
json_t *tokenizer_json(const char *merges, const char *specials);

enum { FIRST_SPECIAL = 280 };

// Writes a folder's tokenizer.json, which merges the words of write_corpus(), and its
// tokenizer_config.json. The first of `specials` is the EOS, and has the id FIRST_SPECIAL.
void write_tokenizer(const char *folder, const char *specials);

void write_json_file(const char *path, const json_t *json);

// For JSON that is written with ' for ".
const char *double_quoted(const char *text);
