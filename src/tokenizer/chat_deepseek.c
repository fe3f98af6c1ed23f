// DeepSeek's formats. The system messages come first, with no marker, and after tools' outputs the
// model goes on without one.
#include "tokenizer/chat_format.h"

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

static const char *const MARKERS[] = {
    BOS, EOS, USER, ASSISTANT, OUTPUTS_BEGIN, OUTPUTS_END, OUTPUT_BEGIN, OUTPUT_END, NULL};
static const char *const STOPS[] = {EOS, NULL};

static bool check_message(const Message *message, Role previous, int minor, Error *error) {
    if (minor >= 2 && (message->calls || message->role == ROLE_TOOL))
        return fail_input(error, "DeepSeek-V3.2's form of tool calls is not supported");
    if (message->reasoning.bytes && minor == 0)
        return fail_input(error, "DeepSeek-V3's format has no place for `reasoning_content`; "
                                 "write it in `content`, or set data.chat=deepseek-v3.1");
    if (message->reasoning.bytes && previous == ROLE_TOOL)
        return fail_input(error, "DeepSeek-V3.1's format has no reasoning after a tool's output");
    return true;
}

static void write_prompt(Role previous, bool thinks, int minor, Script *script) {
    if (previous == ROLE_TOOL)
        script_write(script, minor ? "" : OUTPUTS_END);
    else
        script_write(script, !minor   ? ASSISTANT
                             : thinks ? ASSISTANT "<think>"
                                      : ASSISTANT "</think>");
}

static void write_calls(const json_t *calls, int minor, Script *script) {
    script_write(script, CALLS_BEGIN);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *function = function_of(json_array_get(calls, i));
        script_write(script, i && !minor ? "\n" : "");
        script_write(script, minor ? CALL_BEGIN : CALL_BEGIN "function" SEPARATOR);
        script_quote_value(script, json_object_get(function, "name"));
        script_write(script, minor ? SEPARATOR : "\n```json\n");
        script_quote_value(script, json_object_get(function, "arguments"));
        script_write(script, minor ? CALL_END : "\n```" CALL_END);
    }
    script_write(script, CALLS_END);
}

static void write_reply(const Message *reply, Role previous, bool thinks, int minor,
                        Script *script) {
    write_prompt(previous, thinks, minor, script);
    script_begin_reply(script, reply->learned);
    if (thinks && previous != ROLE_TOOL) {
        script_quote(script, reply->reasoning);
        script_write(script, "</think>");
    }
    script_quote(script, reply->content);
    if (reply->calls)
        write_calls(reply->calls, minor, script);
    script_write(script, EOS);
    script_end_reply(script);
}

static bool write_deepseek(const Chat *chat, int minor, Script *script, Error *error) {
    if (chat->tools)
        return fail_input(error, "DeepSeek's formats have no place for `tools`; describe them in a "
                                 "system message");
    script_write(script, BOS);
    size_t last_round = 0;
    for (size_t i = 0, systems = 0; i < chat->count; i++) {
        last_round = role_at(chat, i) == ROLE_USER ? i : last_round;
        if (role_at(chat, i) == ROLE_SYSTEM) {
            script_write(script, systems++ ? "\n\n" : "");
            script_quote(script, chat->messages[i].content);
        }
    }
    Role previous = ROLE_NONE;
    for (size_t i = 0; i < chat->count; i++) {
        const Message *message = &chat->messages[i];
        if (!check_message(message, previous, minor, error))
            return fail_within(error, "message %zu", i + 1);
        if (message->role == ROLE_USER) {
            script_write(script, USER);
            script_quote(script, message->content);
        } else if (message->role == ROLE_TOOL) {
            script_write(script, minor ? "" : previous == ROLE_TOOL ? "\n" : OUTPUTS_BEGIN);
            script_write(script, OUTPUT_BEGIN);
            script_quote(script, message->content);
            script_write(script, OUTPUT_END);
        } else if (message->role == ROLE_ASSISTANT) {
            const bool thinks = message->reasoning.bytes || (chat->thinks && i >= last_round);
            write_reply(message, previous, thinks, minor, script);
        }
        previous = message->role == ROLE_SYSTEM ? previous : message->role;
    }
    if (chat->prompts || previous == ROLE_TOOL)
        write_prompt(previous, chat->thinks, minor, script);
    return true;
}

#define TEMPLATE(minor)                                                                            \
    "{%- set minor, has_modes = " #minor ", " #minor " > 0 %}\n" JINJA_READ_CHAT                   \
    "{%- macro prompt(previous, thinks) %}\n"                                                      \
    "  {%- if previous == 'tool' %}\n"                                                             \
    "    {{- '' if minor else '" OUTPUTS_END "' }}\n"                                              \
    "  {%- else %}\n"                                                                              \
    "    {{- '" ASSISTANT "' ~ ('' if not minor else '<think>' if thinks else '</think>') }}\n"    \
    "  {%- endif %}\n"                                                                             \
    "{%- endmacro %}\n"                                                                            \
    "{%- if tools %}{{ raise_exception('describe the tools in a system message') }}{% endif %}\n"  \
    "{{- '" BOS "' }}\n"                                                                           \
    "{%- for turn in chat.turns if turn.role == 'system' %}\n"                                     \
    "  {{- ('' if loop.first else '\\n\\n') ~ turn.content }}\n"                                   \
    "{%- endfor %}\n"                                                                              \
    "{%- set turns = chat.turns | rejectattr('role', 'equalto', 'system') | list %}\n"             \
    "{%- for turn in turns %}\n"                                                                   \
    "  {%- set previous = '' if loop.first else loop.previtem.role %}\n"                           \
    "  {%- if turn.role == 'user' %}\n"                                                            \
    "    {{- '" USER "' ~ turn.content }}\n"                                                       \
    "  {%- elif turn.role == 'tool' %}\n"                                                          \
    "    {{- '' if minor else '\\n' if previous == 'tool' else '" OUTPUTS_BEGIN "' }}\n"           \
    "    {{- '" OUTPUT_BEGIN "' ~ turn.content ~ '" OUTPUT_END "' }}\n"                            \
    "  {%- else %}\n"                                                                              \
    "    {%- set is_late = 'user' not in turns[loop.index0:] | map(attribute='role') | list %}\n"  \
    "    {%- set thinks = minor and (turn.reasoning is not none or chat.thinks and is_late) %}\n"  \
    "    {{- prompt(previous, thinks) }}\n"                                                        \
    "    {%- if thinks and previous != 'tool' %}{{ (turn.reasoning or '') ~ '</think>' }}"         \
    "{% endif %}\n"                                                                                \
    "    {{- turn.content }}\n"                                                                    \
    "    {%- for call in turn.calls %}\n"                                                          \
    "      {%- if minor >= 2 %}{{ raise_exception('tool calls are not supported') }}{% endif %}\n" \
    "      {%- set function = call.function or call %}\n"                                          \
    "      {{- '" CALLS_BEGIN "' if loop.first else '' if minor else '\\n' }}\n"                   \
    "      {{- '" CALL_BEGIN "' ~ ('' if minor else 'function" SEPARATOR "') ~ function.name }}\n" \
    "      {{- '" SEPARATOR "' if minor else '\\n```json\\n' }}\n"                                 \
    "      {{- function.arguments if function.arguments is string "                                \
    "else function.arguments | tojson }}\n"                                                        \
    "      {{- ('' if minor else '\\n```') ~ '" CALL_END "' }}\n"                                  \
    "      {{- '" CALLS_END "' if loop.last else '' }}\n"                                          \
    "    {%- endfor %}\n"                                                                          \
    "    {{- '" EOS "' }}\n"                                                                       \
    "  {%- endif %}\n"                                                                             \
    "{%- endfor %}\n"                                                                              \
    "{%- set last = turns[-1].role if turns else '' %}\n"                                          \
    "{%- if add_generation_prompt or last == 'tool' %}{{ prompt(last, chat.thinks) }}{% endif %}"

static bool write_v3(const Chat *chat, Script *script, Error *error) {
    return write_deepseek(chat, 0, script, error);
}

static bool write_v3_1(const Chat *chat, Script *script, Error *error) {
    return write_deepseek(chat, 1, script, error);
}

static bool write_v3_2(const Chat *chat, Script *script, Error *error) {
    return write_deepseek(chat, 2, script, error);
}

const ChatFormat DEEPSEEK_V3_CHAT = {"deepseek-v3", MARKERS, STOPS, TEMPLATE(0), false, write_v3};
const ChatFormat DEEPSEEK_V3_1_CHAT = {"deepseek-v3.1", MARKERS, STOPS,
                                       TEMPLATE(1),     true,    write_v3_1};
const ChatFormat DEEPSEEK_V3_2_CHAT = {"deepseek-v3.2", MARKERS, STOPS,
                                       TEMPLATE(2),     true,    write_v3_2};
