// Conversations in JSON that is written with ' for ", and their tokens.
#pragma once

#include "io/chat/chat.h"
#include "support/tokenizers.h"

#define SAY(role, content) "{'role': '" role "', 'content': '" content "'}"
#define USER(content) SAY("user", content)
#define REPLY(content) SAY("assistant", content)
#define REASONED(why, content) \
    "{'role': 'assistant', 'reasoning_content': '" why "', 'content': '" content "'}"
#define CALL(arguments) \
    "{'type': 'function', 'function': {'name': 'f', 'arguments': " arguments "}}"
#define CALLS(calls) "{'role': 'assistant', 'content': null, 'tool_calls': [" calls "]}"
#define TOOL(content) SAY("tool", content)
#define TOOLS "'tools': [{'type': 'function', 'function': {'name': 'f', 'strict': true}}]"
#define LINE(messages) "{'messages': [" messages "]}"
#define LINE_WITH(keys, messages) "{" keys ", 'messages': [" messages "]}"
#define EXCHANGE USER("U") "," REPLY("A")

json_t *parse_line(const char *line);

// Encodes a line with the chat template that `name` names. `out` is freed at the end of the test.
bool encode_line(const Tokenizer *tokenizer, const char *name, const char *line, bool is_prompt,
                 Conversation *out, Error *error);

// Returns the text, with the tokens that have loss between « and », and " || " between samples.
const char *conversation_shown(const Tokenizer *tokenizer, Conversation conversation);

int count_of_token(const Tokenizer *tokenizer, Conversation conversation, const char *text);
