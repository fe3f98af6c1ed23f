// Tokenizes input files in parallel. The results and errors do not depend on train.threads.
#pragma once

#include "io/chat/chat.h"
#include "io/data/indexed_builder.h"
#include "io/data/inputs.h"

// `chat` is NULL unless the inputs are conversations. The sidecar receives the number of documents
// in each input, and the number of empty documents that were dropped.
bool tokenize_inputs(IndexedBuilder *builder, DataContext *context, Inputs inputs,
                     const ChatFormat *chat, Sidecar *sidecar, Error *error);
