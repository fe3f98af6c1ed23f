// The files of a model folder other than its weights and config: the tokenizer, chat template,
// generation config, license and custom code.
#pragma once

#include "io/chat/chat.h"
#include "run/checkpoint/staging.h"
#include "run/hf/source.h"

// Copies the source's files to the staging folder. A non-NULL `tokenizer` or `chat` replaces the
// source's tokenizer or template, and adds its stop tokens to the generation config.
bool support_files_write(const Staging *staging, WeightSource *source, const ModelConfig *model,
                         const Tokenizer *tokenizer, const ChatFormat *chat, Error *error);

// If the chat format's stop string is several tokens, tells the user how to use it in transformers.
void support_files_note_stop_string(const Staging *staging, const Notes *notes);

// Whether the staging folder has all the Python files that the config's auto_map names.
bool support_files_have_code(const Staging *staging, const json_t *config);

// Whether the name is that of a tokenizer file or of the generation config.
bool is_support_file(const char *file);
