// Runs the threads that turn input files into a dataset's tokens.
#pragma once

#include "io/chat/chat.h"
#include "io/data/inputs.h"
#include "io/data/token_writer.h"

// `chat` is NULL unless the inputs are conversations. It counts in the sidecar the documents of
// each input, and those that have no text and are left out.
bool tokenize_inputs(TokenWriter *writer, DataContext *data_context, Inputs inputs,
                     const ChatFormat *chat, Sidecar *sidecar, Error *error);
