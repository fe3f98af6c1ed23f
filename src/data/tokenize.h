// Runs the threads that turn input files into a dataset's tokens.
#pragma once

#include "data/inputs.h"
#include "data/token_writer.h"
#include "tokenizer/chat.h"

// `chat` is NULL unless the inputs are conversations. Counts the documents that have no text, and
// are left out.
bool tokenize_inputs(TokenWriter *writer, Intake *intake, Inputs inputs, const ChatFormat *chat,
                     int64_t *empty_documents, Error *error);
