// DeepSeek's chat formats. System messages come first, without a role marker, and the reply after a
// tool's output has no role marker either.
#include "io/chat/format.h"

#define BOS "<｜begin▁of▁sentence｜>"
#define EOS "<｜end▁of▁sentence｜>"
#define USER "<｜User｜>"
#define ASSISTANT "<｜Assistant｜>"
#define CALLS_BEGIN "<｜tool▁calls▁begin｜>"
#define CALLS_END "<｜tool▁calls▁end｜>"
#define CALL_BEGIN "<｜tool▁call▁begin｜>"
#define CALL_END "<｜tool▁call▁end｜>"
#define SEPARATOR "<｜tool▁sep｜>"
#define OUTPUTS_BEGIN "<｜tool▁outputs▁begin｜>"
#define OUTPUTS_END "<｜tool▁outputs▁end｜>"
#define OUTPUT_BEGIN "<｜tool▁output▁begin｜>"
#define OUTPUT_END "<｜tool▁output▁end｜>"

enum { V3, V3_1, V3_2 }; // the Jinja template uses the same numbers

static const char *const MARKERS[] = {
    BOS, EOS, USER, ASSISTANT, OUTPUTS_BEGIN, OUTPUTS_END, OUTPUT_BEGIN, OUTPUT_END, NULL};
static const char *const STOPS[] = {EOS, NULL};

static bool check_message(const ChatMessage *message, ChatRole previous, int version,
                          Error *error) {
    if (version == V3_2 && (message->calls || message->role == ROLE_TOOL))
        return fail_input(error, "DeepSeek-V3.2's form of tool calls is not supported");
    if (message->reasoning.bytes && version == V3)
        return fail_input(error, "DeepSeek-V3's format does not support reasoning; write it in "
                                 "`content`, or set data.chat=deepseek-v3.1");
    if (message->reasoning.bytes && previous == ROLE_TOOL)
        return fail_input(error, "DeepSeek's formats have no reasoning after a tool's output");
    return true;
}

static void write_prompt(ChatRole previous, bool thinks, int version, Rendering *out) {
    if (version == V3)
        render_literal(out, previous == ROLE_TOOL ? OUTPUTS_END : ASSISTANT);
    else if (previous != ROLE_TOOL)
        render_literal(out, thinks ? ASSISTANT "<think>" : ASSISTANT "</think>");
}

static void write_calls(const json_t *calls, int version, Rendering *out) {
    const bool is_fenced = version == V3;
    render_literal(out, CALLS_BEGIN);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *function = function_of(json_array_get(calls, i));
        render_literal(out, i && is_fenced ? "\n" : "");
        render_literal(out, is_fenced ? CALL_BEGIN "function" SEPARATOR : CALL_BEGIN);
        render_value(out, json_object_get(function, "name"));
        render_literal(out, is_fenced ? "\n```json\n" : SEPARATOR);
        render_value(out, json_object_get(function, "arguments"));
        render_literal(out, is_fenced ? "\n```" CALL_END : CALL_END);
    }
    render_literal(out, CALLS_END);
}

static void write_reply(const ChatMessage *reply, ChatRole previous, bool thinks, int version,
                        Rendering *out) {
    write_prompt(previous, thinks, version, out);
    render_begin_reply(out, reply->has_loss);
    if (thinks && previous != ROLE_TOOL) {
        render_content(out, reply->reasoning);
        render_literal(out, "</think>");
    }
    render_content(out, reply->content);
    if (reply->calls)
        write_calls(reply->calls, version, out);
    render_literal(out, EOS);
    render_end_reply(out);
}

static bool write_deepseek(const Chat *chat, int version, Rendering *out, Error *error) {
    if (chat->tools)
        return fail_input(
            error, "DeepSeek's formats do not support `tools`; describe them in a system message");
    render_literal(out, BOS);
    size_t last_round = 0;
    for (size_t i = 0, systems = 0; i < chat->count; i++) {
        last_round = role_at(chat, i) == ROLE_USER ? i : last_round;
        if (role_at(chat, i) == ROLE_SYSTEM) {
            render_literal(out, systems++ ? "\n\n" : "");
            render_content(out, chat->messages[i].content);
        }
    }
    ChatRole previous = ROLE_NONE;
    for (size_t i = 0; i < chat->count; i++) {
        const ChatMessage *message = &chat->messages[i];
        if (!check_message(message, previous, version, error))
            return fail_within(error, "message %zu", i + 1);
        if (message->role == ROLE_USER) {
            render_literal(out, USER);
            render_content(out, message->content);
        } else if (message->role == ROLE_TOOL) {
            if (version == V3)
                render_literal(out, previous == ROLE_TOOL ? "\n" : OUTPUTS_BEGIN);
            render_literal(out, OUTPUT_BEGIN);
            render_content(out, message->content);
            render_literal(out, OUTPUT_END);
        } else if (message->role == ROLE_ASSISTANT) {
            const bool thinks = message->reasoning.bytes || (chat->thinks && i >= last_round);
            write_reply(message, previous, thinks, version, out);
        }
        previous = message->role == ROLE_SYSTEM ? previous : message->role;
    }
    if (chat->is_prompt || previous == ROLE_TOOL)
        write_prompt(previous, chat->thinks, version, out);
    return true;
}

#define TEMPLATE(name, version)                                                                   \
    JINJA_READ_CHAT(name, #version " > 0")                                                        \
    "{%- set version = " #version " %}\n"                                                         \
    "{%- macro prompt(previous, thinks) %}\n"                                                     \
    "  {%- if previous == 'tool' %}\n"                                                            \
    "    {{- '' if version else '" OUTPUTS_END "' }}\n"                                           \
    "  {%- else %}\n"                                                                             \
    "    {{- '" ASSISTANT "' ~ ('' if not version else '<think>' if thinks else '</think>') }}\n" \
    "  {%- endif %}\n"                                                                            \
    "{%- endmacro %}\n"                                                                           \
    "{%- if tools %}{{ raise_exception('describe the tools in a system message') }}{% endif %}\n" \
    "{{- '" BOS "' }}\n"                                                                          \
    "{%- for turn in chat.turns if turn.role == 'system' %}\n"                                    \
    "  {{- ('' if loop.first else '\\n\\n') ~ turn.content }}\n"                                  \
    "{%- endfor %}\n"                                                                             \
    "{%- set turns = chat.turns | rejectattr('role', 'equalto', 'system') | list %}\n"            \
    "{%- for turn in turns %}\n"                                                                  \
    "  {%- set previous = '' if loop.first else loop.previtem.role %}\n"                          \
    "  {%- if turn.role == 'user' %}\n"                                                           \
    "    {{- '" USER "' ~ turn.content }}\n"                                                      \
    "  {%- elif turn.role == 'tool' %}\n"                                                         \
    "    {{- '' if version else '\\n' if previous == 'tool' else '" OUTPUTS_BEGIN "' }}\n"        \
    "    {{- '" OUTPUT_BEGIN "' ~ turn.content ~ '" OUTPUT_END "' }}\n"                           \
    "  {%- else %}\n"                                                                             \
    "    {%- set is_late = 'user' not in turns[loop.index0:] | map(attribute='role') | list %}\n" \
    "    {%- set reasons = turn.reasoning is not none %}\n"                                       \
    "    {%- set thinks = version and (reasons or chat.thinks and is_late) %}\n"                  \
    "    {{- prompt(previous, thinks) }}\n"                                                       \
    "    {%- if thinks and previous != 'tool' %}{{ (turn.reasoning or '') ~ '</think>' }}"        \
    "{% endif %}\n"                                                                               \
    "    {{- turn.content }}\n"                                                                   \
    "    {%- for call in turn.calls %}\n"                                                         \
    "      {%- if version >= 2 %}{{ raise_exception('unsupported tool call') }}{% endif %}\n"     \
    "      {%- set function = call.function or call %}\n"                                         \
    "      {{- '" CALLS_BEGIN "' if loop.first else '' if version else '\\n' }}\n"                \
    "      {{- '" CALL_BEGIN "' ~ ('' if version else 'function" SEPARATOR "') }}\n"              \
    "      {{- function.name }}\n"                                                                \
    "      {{- '" SEPARATOR "' if version else '\\n```json\\n' }}\n"                              \
    "      {{- function.arguments if function.arguments is string "                               \
    "else function.arguments | tojson }}\n"                                                       \
    "      {{- ('' if version else '\\n```') ~ '" CALL_END "' }}\n"                               \
    "      {{- '" CALLS_END "' if loop.last else '' }}\n"                                         \
    "    {%- endfor %}\n"                                                                         \
    "    {{- '" EOS "' }}\n"                                                                      \
    "  {%- endif %}\n"                                                                            \
    "{%- endfor %}\n"                                                                             \
    "{%- set last = turns[-1].role if turns else '' %}\n"                                         \
    "{%- if add_generation_prompt or last == 'tool' %}{{ prompt(last, chat.thinks) }}{% endif %}"

#define FORMAT(name, version, controls) \
    { name, MARKERS, STOPS, TEMPLATE(name, version), controls, version, write_deepseek }

const ChatFormat DEEPSEEK_V3_CHAT = FORMAT("deepseek-v3", 0, CONTROLS_NONE);
const ChatFormat DEEPSEEK_V3_1_CHAT = FORMAT("deepseek-v3.1", 1, CONTROLS_MODE);
const ChatFormat DEEPSEEK_V3_2_CHAT = FORMAT("deepseek-v3.2", 2, CONTROLS_MODE);
