// GLM's chat formats. There is no end-of-turn token, so a reply stops at the next role marker.
#include "io/chat/format.h"

#define CALLS_HEADING                                                                            \
    "</tools>\n\nFor each function call, output the function name and arguments within the "     \
    "following XML format:\n<tool_call>{function-name}<arg_key>{arg-key-1}</arg_key><arg_value>" \
    "{arg-value-1}</arg_value><arg_key>{arg-key-2}</arg_key><arg_value>{arg-value-2}"            \
    "</arg_value>...</tool_call>"

enum { GLM_5, GLM_5_1, GLM_5_2 }; // the Jinja template uses the same numbers

static const char *const MARKERS[] = {"<|system|>", "<|user|>", "<|assistant|>", "<|observation|>",
                                      "[gMASK]",    "<sop>",    "<|endoftext|>", NULL};
static const char *const STOPS[] = {"<|user|>", "<|observation|>", "<|endoftext|>", NULL};

// From GLM-5.1 on, only a tool's `function` is shown, without the keys meant for the server.
static void write_tool(const json_t *tool, int version, Rendering *out) {
    const bool function_only = version >= GLM_5_1;
    json_t *shown = json_copy((json_t *)(function_only ? function_of(tool) : tool));
    const bool hidden = function_only && json_is_true(json_object_get(shown, "defer_loading"));
    if (function_only) {
        json_object_del(shown, "defer_loading");
        json_object_del(shown, "strict");
    }
    if (!hidden) {
        render_json(out, shown);
        render_literal(out, "\n");
    }
    json_decref(shown);
}

static bool write_call(const json_t *function, Rendering *out, Error *error) {
    json_t *given = json_object_get(function, "arguments"), *value;
    json_t *arguments = json_is_object(given)
                            ? json_incref(given)
                            : json_loadb(json_string_value(given), json_string_length(given),
                                         JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, NULL);
    const bool ok = json_is_object(arguments);
    render_literal(out, "<tool_call>");
    render_value(out, json_object_get(function, "name"));
    const char *key;
    json_object_foreach (arguments, key, value) {
        render_literal(out, "<arg_key>");
        render_content(out, (StringView){key, strlen(key)});
        render_literal(out, "</arg_key><arg_value>");
        render_value(out, value);
        render_literal(out, "</arg_value>");
    }
    render_literal(out, "</tool_call>");
    json_decref(arguments);
    return ok || fail_input(error, "`arguments` is a string, but not a JSON object");
}

// Whether the replies from message `first` up to the next user message are in thinking mode.
static bool round_thinks(const Chat *chat, size_t first) {
    for (size_t i = first; i < chat->count; i++) {
        if (chat->messages[i].role == ROLE_USER)
            return false;
        if (chat->messages[i].reasoning.bytes)
            return true;
    }
    return chat->thinks;
}

static void write_prompt(bool thinks, int version, Rendering *out) {
    render_literal(out, "<|assistant|>");
    if (thinks || version >= GLM_5_2)
        render_literal(out, "<think>");
    if (!thinks)
        render_literal(out, "</think>");
}

static bool write_reply(const ChatMessage *reply, ChatRole next, bool thinks, int version,
                        Rendering *out, Error *error) {
    write_prompt(thinks, version, out);
    render_begin_reply(out, reply->has_loss);
    if (thinks) {
        render_content(out, version == GLM_5 ? view_trimmed(reply->reasoning) : reply->reasoning);
        render_literal(out, "</think>");
    }
    render_content(out, view_trimmed(reply->content));
    for (size_t i = 0; i < json_array_size(reply->calls); i++)
        if (!write_call(function_of(json_array_get(reply->calls, i)), out, error))
            return fail_within(error, "tool call %zu", i + 1);
    if (next == ROLE_NONE)
        next = reply->calls ? ROLE_TOOL : ROLE_USER;
    if (next == ROLE_USER || next == ROLE_TOOL) // only these two markers are stop tokens
        render_literal(out, next == ROLE_USER ? "<|user|>" : "<|observation|>");
    render_end_reply(out);
    return true;
}

static bool write_glm(const Chat *chat, int version, Rendering *out, Error *error) {
    render_literal(out, "[gMASK]<sop>");
    if (version >= GLM_5_2 && chat->thinks) {
        render_literal(out, "<|system|>Reasoning Effort: ");
        render_literal(out, chat->is_high_effort ? "High" : "Max");
    }
    if (chat->tools) {
        render_literal(out, "<|system|>\n" TOOLS_HEADING);
        for (size_t i = 0; i < json_array_size(chat->tools); i++)
            write_tool(json_array_get(chat->tools, i), version, out);
        render_literal(out, CALLS_HEADING);
    }
    bool thinks = round_thinks(chat, 0);
    for (size_t i = 0; i < chat->count; i++) {
        const ChatMessage *message = &chat->messages[i];
        if (message->role == ROLE_ASSISTANT) {
            const bool prompt_follows = chat->is_prompt && i + 1 == chat->count;
            const ChatRole next = prompt_follows ? ROLE_ASSISTANT : role_at(chat, i + 1);
            if (!write_reply(message, next, thinks, version, out, error))
                return fail_within(error, "message %zu", i + 1);
            continue;
        }
        if (message->role == ROLE_USER) { // a preceding reply already ended with <|user|>
            render_literal(out, role_at(chat, i - 1) == ROLE_ASSISTANT ? "" : "<|user|>");
            thinks = round_thinks(chat, i + 1);
        } else {
            render_literal(out, message->role == ROLE_TOOL ? "<tool_response>" : "<|system|>");
        }
        render_content(out, message->content);
        render_literal(out, message->role == ROLE_TOOL ? "</tool_response>" : "");
    }
    if (chat->is_prompt)
        write_prompt(chat->thinks, version, out);
    return true;
}

// This line renders nothing. If SGLang does not find it in the template, SGLang assumes thinking
// mode and parses a plain answer as reasoning.
#define THINKING_DEFAULT \
    "{% if not enable_thinking is defined %}{% set enable_thinking = false %}{% endif %}\n"

#define TEMPLATE(name, version)                                                                    \
    JINJA_READ_CHAT(name, "true")                                                                  \
    THINKING_DEFAULT                                                                               \
    "{%- set version = " #version " %}\n"                                                          \
    "{%- macro prompt(thinks) %}\n"                                                                \
    "  {{- '<|assistant|>' ~ ('<think>' if thinks or version >= 2 else '') "                       \
    "~ ('' if thinks else '</think>') }}\n"                                                        \
    "{%- endmacro %}\n"                                                                            \
    "{{- '[gMASK]<sop>' }}\n"                                                                      \
    "{%- if version >= 2 and chat.thinks %}\n"                                                     \
    "  {{- '<|system|>Reasoning Effort: ' }}\n"                                                    \
    "  {{- 'High' if reasoning_effort | lower == 'high' else 'Max' }}\n"                           \
    "{%- endif %}\n"                                                                               \
    "{%- if tools %}\n"                                                                            \
    "  {{- '<|system|>\n" TOOLS_HEADING "' }}\n"                                                   \
    "  {%- for tool in tools %}\n"                                                                 \
    "    {%- set function = tool.function or tool %}\n"                                            \
    "    {%- if version == 0 %}\n"                                                                 \
    "      {{- tool | tojson ~ '\\n' }}\n"                                                         \
    "    {%- elif function.defer_loading is not true %}\n"                                         \
    "      {%- for key, value in function.items() if key not in ['defer_loading', 'strict'] %}\n"  \
    "        {{- ('{' if loop.first else ', ') ~ key | tojson ~ ': ' ~ value | tojson }}\n"        \
    "      {%- endfor %}\n"                                                                        \
    "      {{- '}\\n' }}\n"                                                                        \
    "    {%- endif %}\n"                                                                           \
    "  {%- endfor %}\n"                                                                            \
    "  {{- '" CALLS_HEADING "' }}\n"                                                               \
    "{%- endif %}\n"                                                                               \
    "{%- set round = namespace(thinks=none) %}\n"                                                  \
    "{%- for turn in chat.turns %}\n"                                                              \
    "  {%- if turn.role == 'assistant' %}\n"                                                       \
    "    {%- for later in chat.turns[loop.index0:] if round.thinks is none %}\n"                   \
    "      {%- if later.role == 'user' or later.reasoning is not none %}\n"                        \
    "        {%- set round.thinks = later.role != 'user' %}\n"                                     \
    "      {%- endif %}\n"                                                                         \
    "    {%- endfor %}\n"                                                                          \
    "    {%- set thinks = chat.thinks if round.thinks is none else round.thinks %}\n"              \
    "    {%- set reasoning = turn.reasoning or '' %}\n"                                            \
    "    {{- prompt(thinks) }}\n"                                                                  \
    "    {%- if thinks %}{{ (reasoning if version else reasoning.strip()) ~ '</think>' }}"         \
    "{% endif %}\n"                                                                                \
    "    {{- turn.content.strip() }}\n"                                                            \
    "    {%- for call in turn.calls %}\n"                                                          \
    "      {%- set function = call.function or call %}\n"                                          \
    "      {%- if function.arguments is string %}\n"                                               \
    "        {{- raise_exception('arguments must be an object, not a string') }}\n"                \
    "      {%- endif %}\n"                                                                         \
    "      {{- '<tool_call>' ~ function.name }}\n"                                                 \
    "      {%- for key, value in function.arguments.items() %}\n"                                  \
    "        {{- '<arg_key>' ~ key ~ '</arg_key><arg_value>' }}\n"                                 \
    "        {{- (value if value is string else value | tojson) ~ '</arg_value>' }}\n"             \
    "      {%- endfor %}\n"                                                                        \
    "      {{- '</tool_call>' }}\n"                                                                \
    "    {%- endfor %}\n"                                                                          \
    "    {%- if loop.last and not add_generation_prompt %}\n"                                      \
    "      {{- '<|observation|>' if turn.calls else '<|user|>' }}\n"                               \
    "    {%- endif %}\n"                                                                           \
    "  {%- elif turn.role == 'tool' %}\n"                                                          \
    "    {%- if loop.first or loop.previtem.role != 'tool' %}{{ '<|observation|>' }}{% endif %}\n" \
    "    {{- '<tool_response>' ~ turn.content ~ '</tool_response>' }}\n"                           \
    "  {%- else %}\n"                                                                              \
    "    {%- if turn.role == 'user' %}{% set round.thinks = none %}{% endif %}\n"                  \
    "    {{- '<|' ~ turn.role ~ '|>' ~ turn.content }}\n"                                          \
    "  {%- endif %}\n"                                                                             \
    "{%- endfor %}\n"                                                                              \
    "{%- if add_generation_prompt %}{{ prompt(chat.thinks) }}{% endif %}"

#define FORMAT(name, version, controls) \
    { name, MARKERS, STOPS, TEMPLATE(name, version), controls, version, write_glm }

const ChatFormat GLM_5_CHAT = FORMAT("glm-5", 0, CONTROLS_MODE);
const ChatFormat GLM_5_1_CHAT = FORMAT("glm-5.1", 1, CONTROLS_MODE);
const ChatFormat GLM_5_2_CHAT = FORMAT("glm-5.2", 2, CONTROLS_EFFORT);
