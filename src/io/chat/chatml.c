// The ChatML format, with Qwen's syntax for tools and reasoning, and no default system message.
#include "io/chat/format.h"

#define CALLS_HEADING                                                                  \
    "</tools>\n\nFor each function call, return a json object with function name and " \
    "arguments within <tool_call></tool_call> XML tags:\n<tool_call>\n{\"name\": "     \
    "<function-name>, \"arguments\": <args-json-object>}\n</tool_call>"

static const char *const MARKERS[] = {"<|im_start|>", "<|im_end|>", "<|endoftext|>", NULL};
static const char *const STOPS[] = {"<|im_end|>", NULL};

// The tools are appended to the conversation's leading system message, if it has one.
static void write_tools(const Chat *chat, Rendering *out) {
    render_literal(out, "<|im_start|>system\n");
    if (role_at(chat, 0) == ROLE_SYSTEM) {
        render_content(out, chat->messages[0].content);
        render_literal(out, "\n\n");
    }
    render_literal(out, TOOLS_HEADING);
    for (size_t i = 0; i < json_array_size(chat->tools); i++) {
        render_json(out, json_array_get(chat->tools, i));
        render_literal(out, "\n");
    }
    render_literal(out, CALLS_HEADING "<|im_end|>\n");
}

static StringView without_newlines(StringView view, bool at_end_too) {
    for (; view.size && view.bytes[0] == '\n'; view.size--)
        view.bytes++;
    while (at_end_too && view.size && view.bytes[view.size - 1] == '\n')
        view.size--;
    return view;
}

static void write_reply(const ChatMessage *reply, Rendering *out) {
    render_literal(out, "<|im_start|>assistant\n");
    render_begin_reply(out, reply->has_loss);
    if (reply->reasoning.bytes) {
        render_literal(out, "<think>\n");
        render_content(out, without_newlines(reply->reasoning, true));
        render_literal(out, "\n</think>\n\n");
    }
    render_content(out, reply->reasoning.bytes ? without_newlines(reply->content, false)
                                               : reply->content);
    for (size_t i = 0; i < json_array_size(reply->calls); i++) {
        const json_t *function = function_of(json_array_get(reply->calls, i));
        render_literal(out, i || reply->content.size ? "\n" : "");
        render_literal(out, "<tool_call>\n{\"name\": ");
        render_json(out, json_object_get(function, "name"));
        render_literal(out, ", \"arguments\": ");
        render_value(out, json_object_get(function, "arguments"));
        render_literal(out, "}\n</tool_call>");
    }
    render_literal(out, "<|im_end|>");
    render_end_reply(out);
    render_literal(out, "\n");
}

static bool write_chatml(const Chat *chat, int version, Rendering *out, Error *error) {
    if (chat->tools)
        write_tools(chat, out);
    for (size_t i = 0; i < chat->count; i++) {
        const ChatMessage *message = &chat->messages[i];
        if (message->role == ROLE_ASSISTANT) {
            write_reply(message, out);
        } else if (message->role == ROLE_TOOL) { // consecutive tool outputs share a user turn
            render_literal(out, role_at(chat, i - 1) == ROLE_TOOL ? "" : "<|im_start|>user");
            render_literal(out, "\n<tool_response>\n");
            render_content(out, message->content);
            render_literal(out, "\n</tool_response>");
            render_literal(out, role_at(chat, i + 1) == ROLE_TOOL ? "" : "<|im_end|>\n");
        } else if (message->role == ROLE_USER || i || !chat->tools) {
            render_literal(out, "<|im_start|>");
            render_literal(out, message->role == ROLE_USER ? "user\n" : "system\n");
            render_content(out, message->content);
            render_literal(out, "<|im_end|>\n");
        }
    }
    render_literal(out, chat->is_prompt ? "<|im_start|>assistant\n" : "");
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
