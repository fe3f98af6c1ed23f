// ChatML, with tools and reasoning as Qwen writes them, and no system message of its own.
#include "io/chat/format.h"

#define CALLS_HEADING                                                                  \
    "</tools>\n\nFor each function call, return a json object with function name and " \
    "arguments within <tool_call></tool_call> XML tags:\n<tool_call>\n{\"name\": "     \
    "<function-name>, \"arguments\": <args-json-object>}\n</tool_call>"

static const char *const MARKERS[] = {"<|im_start|>", "<|im_end|>", "<|endoftext|>", NULL};
static const char *const STOPS[] = {"<|im_end|>", NULL};

// They join the first system message, if the conversation starts with one.
static void write_tools(const Chat *chat, Script *script) {
    script_write(script, "<|im_start|>system\n");
    if (role_at(chat, 0) == ROLE_SYSTEM) {
        script_quote(script, chat->messages[0].content);
        script_write(script, "\n\n");
    }
    script_write(script, TOOLS_HEADING);
    for (size_t i = 0; i < json_array_size(chat->tools); i++) {
        script_quote_json(script, json_array_get(chat->tools, i));
        script_write(script, "\n");
    }
    script_write(script, CALLS_HEADING "<|im_end|>\n");
}

static Phrase without_newlines(Phrase phrase, bool at_end_too) {
    for (; phrase.size && phrase.bytes[0] == '\n'; phrase.size--)
        phrase.bytes++;
    while (at_end_too && phrase.size && phrase.bytes[phrase.size - 1] == '\n')
        phrase.size--;
    return phrase;
}

static void write_reply(const Message *reply, Script *script) {
    script_write(script, "<|im_start|>assistant\n");
    script_begin_reply(script, reply->learned);
    if (reply->reasoning.bytes) {
        script_write(script, "<think>\n");
        script_quote(script, without_newlines(reply->reasoning, true));
        script_write(script, "\n</think>\n\n");
    }
    script_quote(script,
                 reply->reasoning.bytes ? without_newlines(reply->content, false) : reply->content);
    for (size_t i = 0; i < json_array_size(reply->calls); i++) {
        const json_t *function = function_of(json_array_get(reply->calls, i));
        script_write(script, i || reply->content.size ? "\n" : "");
        script_write(script, "<tool_call>\n{\"name\": ");
        script_quote_json(script, json_object_get(function, "name"));
        script_write(script, ", \"arguments\": ");
        script_quote_value(script, json_object_get(function, "arguments"));
        script_write(script, "}\n</tool_call>");
    }
    script_write(script, "<|im_end|>");
    script_end_reply(script);
    script_write(script, "\n");
}

static bool write_chatml(const Chat *chat, int version, Script *script, Error *error) {
    if (chat->tools)
        write_tools(chat, script);
    for (size_t i = 0; i < chat->count; i++) {
        const Message *message = &chat->messages[i];
        if (message->role == ROLE_ASSISTANT) {
            write_reply(message, script);
        } else if (message->role == ROLE_TOOL) { // outputs in a row make one turn of the user's
            script_write(script, role_at(chat, i - 1) == ROLE_TOOL ? "" : "<|im_start|>user");
            script_write(script, "\n<tool_response>\n");
            script_quote(script, message->content);
            script_write(script, "\n</tool_response>");
            script_write(script, role_at(chat, i + 1) == ROLE_TOOL ? "" : "<|im_end|>\n");
        } else if (message->role == ROLE_USER || i || !chat->tools) {
            script_write(script, "<|im_start|>");
            script_write(script, message->role == ROLE_USER ? "user\n" : "system\n");
            script_quote(script, message->content);
            script_write(script, "<|im_end|>\n");
        }
    }
    script_write(script, chat->prompts ? "<|im_start|>assistant\n" : "");
    return true;
}

// clang-format off
static const char TEMPLATE[] =
    JINJA_READ_CHAT("chatml", "false")
    "{%- if tools %}\n"
    "  {{- '<|im_start|>system\\n' }}\n"
    "  {%- if chat.turns[0].role == 'system' %}{{ chat.turns[0].content ~ '\\n\\n' }}{% endif %}\n"
    "  {{- '" TOOLS_HEADING "' }}\n"
    "  {%- for tool in tools %}{{ tool | tojson ~ '\\n' }}{% endfor %}\n"
    "  {{- '" CALLS_HEADING "<|im_end|>\\n' }}\n"
    "{%- endif %}\n"
    "{%- for turn in chat.turns %}\n"
    "  {%- if turn.role == 'tool' %}\n"
    "    {%- if loop.first or loop.previtem.role != 'tool' %}{{ '<|im_start|>user' }}{% endif %}\n"
    "    {{- '\\n<tool_response>\\n' ~ turn.content ~ '\\n</tool_response>' }}\n"
    "    {%- if loop.last or loop.nextitem.role != 'tool' %}{{ '<|im_end|>\\n' }}{% endif %}\n"
    "  {%- elif not (tools and loop.first and turn.role == 'system') %}\n"
    "    {{- '<|im_start|>' ~ turn.role ~ '\\n' }}\n"
    "    {%- if turn.reasoning %}\n"
    "      {{- '<think>\\n' ~ turn.reasoning.strip('\\n') ~ '\\n</think>\\n\\n' }}\n"
    "    {%- endif %}\n"
    "    {{- turn.content.lstrip('\\n') if turn.reasoning else turn.content }}\n"
    "    {%- for call in turn.calls %}\n"
    "      {%- set function = call.function or call %}\n"
    "      {{- '\\n' if turn.content or not loop.first else '' }}\n"
    "      {{- '<tool_call>\\n{\"name\": ' ~ function.name | tojson ~ ', \"arguments\": ' }}\n"
    "      {{- function.arguments if function.arguments is string "
    "else function.arguments | tojson }}\n"
    "      {{- '}\\n</tool_call>' }}\n"
    "    {%- endfor %}\n"
    "    {{- '<|im_end|>\\n' }}\n"
    "  {%- endif %}\n"
    "{%- endfor %}\n"
    "{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";
// clang-format on

const ChatFormat CHATML_CHAT = {"chatml", MARKERS, STOPS, TEMPLATE, CONTROLS_NONE, 0, write_chatml};
