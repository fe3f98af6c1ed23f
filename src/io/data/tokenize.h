// Runs the threads that turn input files into a dataset's tokens.
#pragma once

#include "io/chat/chat.h"
#include "io/data/indexed_builder.h"
#include "io/data/inputs.h"

// `chat` is NULL unless the inputs are conversations. It counts in the sidecar the documents of
// each input, and those that have no text and are left out.
bool tokenize_inputs(IndexedBuilder *builder, DataContext *context, Inputs inputs,
                     const ChatFormat *chat, Sidecar *sidecar, Error *error);
