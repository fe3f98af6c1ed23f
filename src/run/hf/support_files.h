// The files that go with a model's weights and config: its tokenizer, chat template, settings for
// generation, licence and code.
#pragma once

#include "io/chat/chat.h"
#include "run/checkpoint/staging.h"
#include "run/hf/source.h"

// Gives the draft the source's own, but with a `tokenizer` that one's files, and with a `chat` a
// template of that format. Their tokens that end a text or a reply join those that stop generation.
bool support_files_write(const Staging *staging, WeightSource *source, const ModelConfig *model,
                         const Tokenizer *tokenizer, const ChatFormat *chat, Error *error);

// Says how the draft's readers must be told to stop, if its chat format's stop is several tokens.
void support_files_note_stop_string(const Staging *staging, const Notes *notes);

// Whether the draft has all of the Python files that a config's auto_map names.
bool support_files_have_code(const Staging *staging, const json_t *config);

// Whether a file of that name is part of a tokenizer, or has settings for generation.
bool is_support_file(const char *file);
