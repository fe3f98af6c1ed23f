// The interface of a chat format. Each family's file has a C renderer and a matching Jinja
// template.
#pragma once

#include "io/chat/rendering.h"

typedef struct ChatFormat {
    const char *name;
    const char *const *markers; // special tokens that delimit turns; each starts with < or [
    const char *const *stops;
    const char *template;
    ThinkingControls controls;
    int version; // the version within the family, passed to `write`
    bool (*write)(const Chat *chat, int version, Rendering *out, Error *error);
} ChatFormat;

extern const ChatFormat GLM_5_CHAT, GLM_5_1_CHAT, GLM_5_2_CHAT;
extern const ChatFormat DEEPSEEK_V3_CHAT, DEEPSEEK_V3_1_CHAT, DEEPSEEK_V3_2_CHAT;
extern const ChatFormat CHATML_CHAT;
extern const ChatFormat *const CHAT_FORMATS[]; // all formats, ending with NULL

// Returns the format that matches a tokenizer's chat templates (keyed by name), or NULL if unknown.
const ChatFormat *format_of_templates(const json_t *templates);

// The text that introduces the list of tools, in both GLM and Qwen.
#define TOOLS_HEADING                                                                \
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n" \
    "\nYou are provided with function signatures within <tools></tools> XML tags:\n<tools>\n"

// The start of every template. It does in Jinja what chat_read() does in C, and sets `chat.turns`
// and `chat.thinks`. Every tag trims the whitespace before it.
#define JINJA_READ_CHAT(name, has_modes)                                                     \
    "{#- Moxie's chat format: " name " #}\n"                                                 \
    "{%- set has_modes = " has_modes " %}\n"                                                 \
    "{%- set chat = namespace(turns=[], thinks=false) %}\n"                                  \
    "{%- for message in messages %}\n"                                                       \
    "  {%- set role = message.role | lower %}\n"                                             \
    "  {%- if role not in ['system', 'user', 'assistant', 'tool'] %}\n"                      \
    "    {{- raise_exception('unknown role: ' ~ message.role) }}\n"                          \
    "  {%- endif %}\n"                                                                       \
    "  {%- set turn = namespace(content='', reasoning=message.reasoning_content "            \
    "or message.reasoning or message.thinking or none) %}\n"                                 \
    "  {%- for part in ([message.content] if message.content is string "                     \
    "else message.content or []) %}\n"                                                       \
    "    {%- if part is not string and part.text is not string %}\n"                         \
    "      {{- raise_exception('only text parts are supported') }}\n"                        \
    "    {%- endif %}\n"                                                                     \
    "    {%- set turn.content = turn.content + (part if part is string else part.text) %}\n" \
    "  {%- endfor %}\n"                                                                      \
    "  {%- if has_modes and role == 'assistant' and turn.reasoning is none "                 \
    "and '</think>' in turn.content %}\n"                                                    \
    "    {%- set head, tail = turn.content.split('</think>', 1) %}\n"                        \
    "    {%- set turn.reasoning = head.split('<think>', 1)[1] "                              \
    "if head.strip().startswith('<think>') else head %}\n"                                   \
    "    {%- set turn.content = tail %}\n"                                                   \
    "  {%- endif %}\n"                                                                       \
    "  {%- set chat.thinks = chat.thinks or turn.reasoning is not none %}\n"                 \
    "  {%- set chat.turns = chat.turns + [{'role': role, 'content': turn.content, "          \
    "'reasoning': turn.reasoning, 'calls': message.tool_calls or []}] %}\n"                  \
    "{%- endfor %}\n"                                                                        \
    "{%- for choice in [enable_thinking, thinking] if choice is boolean %}\n"                \
    "  {%- set chat.thinks = choice %}\n"                                                    \
    "{%- endfor %}\n"
