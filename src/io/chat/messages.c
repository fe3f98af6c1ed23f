#include "io/chat/messages.h"

#include <stdlib.h>
#include <strings.h>

#include "base/bytes.h"
#include "base/json.h"
#include "base/utf8.h"
#include "io/jinja/jinja.h"

const char *const ROLE_NAMES[ROLE_NONE] = {"system", "user", "assistant", "tool"};

// No format renders these keys. From data.version 2 on, chat_normalize() handles them earlier.
static const char *const UNRENDERED_IN_MESSAGE[] = {"function_call", "refusal", "audio", "images",
                                                    NULL};
static const char *const UNRENDERED_IN_LINE[] = {"system", "functions", "image", "images",
                                                 "videos", "audios",    NULL};

// Returns the size in bytes of the first or last character of `view` if it is white space, or else
// 0.
static size_t size_of_space(StringView view, bool at_end) {
    size_t first = at_end && view.size ? view.size - 1 : 0;
    while (first && (view.bytes[first] & 0xC0) == 0x80)
        first--;
    uint32_t character;
    const size_t size =
        view.size ? utf8_read(view.bytes + first, view.size - first, &character) : 0;
    return size && is_python_space(character) ? size : 0;
}

static StringView view_from(StringView view, const char *start) {
    return (StringView){start, view.size - (size_t)(start - view.bytes)};
}

StringView view_trimmed(StringView view) {
    for (size_t size; (size = size_of_space(view, false));)
        view = view_from(view, view.bytes + size);
    for (size_t size; (size = size_of_space(view, true));)
        view.size -= size;
    return view;
}

// Tabular datasets give every row every column, so null counts as absent.
static const json_t *field(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

// Like field(), but "" and [] count as absent too.
static const json_t *filled_field(const json_t *object, const char *key) {
    const json_t *value = field(object, key);
    const bool empty = (json_is_string(value) && !json_string_length(value)) ||
                       (json_is_array(value) && !json_array_size(value));
    return empty ? NULL : value;
}

static bool has_none_of(const json_t *object, const char *const *keys, Error *error) {
    for (; *keys; keys++)
        if (filled_field(object, *keys))
            return fail_input(error, "no chat format supports `%s`", *keys);
    return true;
}

static bool type_is(const json_t *object, const char *wanted, Error *error) {
    const json_t *type = field(object, "type");
    if (type && !json_is_string(type))
        return fail_input(error, "`type` must be a string");
    return !type || strcmp(json_string_value(type), wanted) == 0 ||
           fail_input(error, "its type is '%s', and only '%s' is supported",
                      json_string_value(type), wanted);
}

bool chat_is_example(const json_t *line) {
    return field(line, "messages") || (field(line, "prompt") && field(line, "completion"));
}

bool chat_has_tools(const json_t *line) {
    return filled_field(line, "tools") && !json_string_is(line, "tools", "[]");
}

const json_t *function_of(const json_t *entry) {
    const json_t *function = field(entry, "function");
    return function ? function : entry;
}

static bool check_function(const json_t *entry, bool is_call, Error *error) {
    if (!type_is(entry, "function", error))
        return false;
    if (!json_is_string(filled_field(function_of(entry), "name")))
        return fail_input(error, "expected an object with a `name`");
    const json_t *arguments = field(function_of(entry), "arguments");
    return !is_call || json_is_object(arguments) || json_is_string(arguments) ||
           fail_input(error, "`arguments` must be an object, or a string that holds a JSON object");
}

static bool check_functions(const json_t *list, bool are_calls, Error *error) {
    if (list && !json_is_array(list))
        return fail_input(error, "`%s` must be a list", are_calls ? "tool_calls" : "tools");
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!check_function(json_array_get(list, i), are_calls, error))
            return fail_with_context(error, "%s %zu", are_calls ? "tool call" : "tool", i + 1);
    return true;
}

static bool read_content(const json_t *content, Chat *chat, StringView *view, Error *error) {
    if (!content || json_is_string(content)) {
        *view = content ? view_of(content) : (StringView){"", 0};
        return true;
    }
    if (!json_is_array(content))
        return fail_input(error, "`content` must be a string or a list of text parts");
    Bytes joined = {0};
    bytes_reserve(&joined, 0);
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(content); i++) {
        const json_t *part = json_array_get(content, i);
        const StringView text = view_of(json_is_string(part) ? part : field(part, "text"));
        ok = (type_is(part, "text", error) &&
              (text.bytes || fail_input(error, "`text` must be a string"))) ||
             fail_with_context(error, "part %zu", i + 1);
        bytes_append(&joined, text.bytes, text.size);
    }
    json_t *string = json_stringn_nocheck(joined.data, joined.size);
    bytes_free(&joined);
    json_array_append_new(chat->owned, string);
    *view = view_of(string);
    return ok;
}

static bool read_role(const json_t *object, ChatMessage *message, Error *error) {
    ChatRole *role = &message->role;
    const char *name = json_string_value(field(object, "role"));
    if (!name)
        return fail_input(error, "expected an object with `role` and `content`");
    message->is_developer = strcasecmp(name, "developer") == 0;
    name = message->is_developer ? "system" : name;
    for (*role = 0; *role < ROLE_NONE; ++*role)
        if (strcasecmp(name, ROLE_NAMES[*role]) == 0)
            return true;
    return fail_input(error, "the role is '%s', not system, developer, user, assistant or tool",
                      name);
}

static bool read_weight(const json_t *weight, ChatMessage *message, Error *error) {
    if (!weight)
        return true;
    const double value = json_number_value(weight);
    if (!json_is_number(weight) || (value != 0 && value != 1))
        return fail_input(error, "`weight` must be 0 or 1");
    if (value == 1 && !message->has_loss)
        return fail_input(error, "`weight` is 1, but only replies outside a `prompt` have loss");
    message->has_loss = value == 1;
    return true;
}

// Refuses other trainers' loss flags, which data.version 1 does not apply.
static bool check_not_masked(const json_t *object, Error *error) {
    static const struct {
        const char *key;
        bool masks;
    } KEYS[] = {{"loss", false}, {"train", false}, {"training", false}, {"masked", true}};
    for (size_t i = 0; i < COUNT_OF(KEYS); i++) {
        const json_t *value = field(object, KEYS[i].key);
        if (json_is_boolean(value) && json_is_true(value) == KEYS[i].masks)
            return fail_input(error, "`%s` does not mask a reply from the loss; use \"weight\": 0",
                              KEYS[i].key);
    }
    return true;
}

// Servers and datasets use different keys for the reasoning.
static bool read_reasoning(const json_t *object, ChatMessage *message, Error *error) {
    static const char *const KEYS[] = {"reasoning_content", "reasoning", "thinking"};
    const json_t *found = NULL;
    for (size_t i = 0; i < COUNT_OF(KEYS); i++) {
        const json_t *value = filled_field(object, KEYS[i]);
        if (!value)
            continue;
        if (message->role != ROLE_ASSISTANT)
            return fail_input(error, "only a reply can have `%s`", KEYS[i]);
        if (!json_is_string(value))
            return fail_input(error, "`%s` must be a string", KEYS[i]);
        if (found && !json_equal(found, value))
            return fail_input(error, "`%s` contradicts another reasoning field", KEYS[i]);
        found = value;
    }
    message->reasoning = view_of(found);
    return true;
}

static bool read_message(const json_t *object, bool may_have_loss, Chat *chat, Error *error) {
    ChatMessage *message = &chat->messages[chat->count];
    *message = (ChatMessage){.object = object};
    if (!read_role(object, message, error) || !has_none_of(object, UNRENDERED_IN_MESSAGE, error) ||
        !read_reasoning(object, message, error))
        return false;
    const bool is_reply = message->role == ROLE_ASSISTANT;
    const json_t *content = field(object, "content");
    message->calls = filled_field(object, "tool_calls");
    message->has_loss = is_reply && may_have_loss;
    if (!is_reply && message->calls)
        return fail_input(error, "only a reply can have `tool_calls`");
    if (!content && !message->reasoning.bytes && !message->calls)
        return fail_input(error, "it has no `content`");
    const ChatRole previous = role_at(chat, chat->count - 1);
    if (message->role == ROLE_TOOL && previous != ROLE_ASSISTANT && previous != ROLE_TOOL)
        return fail_input(error, "a tool's output must follow the reply that called it");
    return read_content(content, chat, &message->content, error) &&
           check_functions(message->calls, true, error) &&
           read_weight(field(object, "weight"), message, error) &&
           (!message->has_loss || check_not_masked(object, error));
}

// Reads the list under `key`. A plain string is one message from `speaker`, or an error if
// `speaker` is ROLE_NONE.
static bool read_messages(const json_t *example, const char *key, ChatRole speaker, Chat *chat,
                          Error *error) {
    const json_t *list = field(example, key);
    const bool is_text = json_is_string(list) && speaker != ROLE_NONE;
    if (!is_text && !json_array_size(list))
        return fail_input(error, "`%s` must be %sa list of at least one message", key,
                          speaker == ROLE_NONE ? "" : "a string or ");
    const size_t count = is_text ? 1 : json_array_size(list);
    chat->messages = reallocate(chat->messages, chat->count + count, sizeof *chat->messages);
    for (size_t i = 0; i < count; i++, chat->count++) {
        if (is_text)
            chat->messages[chat->count] = (ChatMessage){
                .role = speaker, .content = view_of(list), .has_loss = speaker == ROLE_ASSISTANT};
        else if (!read_message(json_array_get(list, i), speaker != ROLE_USER, chat, error))
            return fail_with_context(error, "message %zu", chat->count + 1);
    }
    return true;
}

static bool read_tools(const json_t *tools, Chat *chat, Error *error) {
    if (json_is_string(tools)) {
        json_error_t problem;
        json_t *list = json_loadb(json_string_value(tools), json_string_length(tools),
                                  JSON_ALLOW_NUL, &problem);
        if (!list)
            return fail_input(error, "`tools` is a string, but not JSON: %s", problem.text);
        json_array_append_new(chat->owned, list);
        tools = list;
    }
    chat->tools = json_array_size(tools) ? tools : NULL;
    return check_functions(tools, false, error);
}

// Reads "<think>R</think>A", or "R</think>A", as the reasoning R and the content A.
static void split_reasoning_from_content(ChatMessage *reply) {
    const size_t opening = strlen("<think>"), closing = strlen("</think>");
    const char *end = memmem(reply->content.bytes, reply->content.size, "</think>", closing);
    if (!end)
        return;
    reply->reasoning = (StringView){reply->content.bytes, (size_t)(end - reply->content.bytes)};
    reply->content = view_from(reply->content, end + closing);
    const StringView bare = view_trimmed(reply->reasoning);
    if (bytes_start_with(bare.bytes, bare.size, "<think>"))
        reply->reasoning = view_from(reply->reasoning, bare.bytes + opening);
}

static bool set_option(Chat *chat, const char *key, const json_t *value, Error *error) {
    if (!value || json_is_null(value))
        return true;
    const char *name = strcmp(key, "thinking") == 0 ? "enable_thinking" : key;
    const json_t *earlier = json_object_get(chat->options, name);
    chat->options = chat->options ? chat->options : json_object();
    return earlier ? json_equal(earlier, value) ||
                         fail_input(error, "`%s` is given twice, with two values", key)
                   : json_object_set(chat->options, name, (json_t *)value) == 0;
}

// Sets `*thinks` to the line's `enable_thinking`, or to NULL.
static bool read_options(const json_t *example, Chat *chat, const json_t **thinks, Error *error) {
    const json_t *options = field(example, "chat_template_kwargs"), *value;
    if (options && !json_is_object(options))
        return fail_input(error, "`chat_template_kwargs` must be an object");
    bool ok = set_option(chat, "enable_thinking", field(example, "enable_thinking"), error) &&
              set_option(chat, "reasoning_effort", field(example, "reasoning_effort"), error);
    const char *key;
    json_object_foreach ((json_t *)options, key, value)
        ok = ok && set_option(chat, key, value, error);
    *thinks = json_object_get(chat->options, "enable_thinking");
    json_object_del(chat->options, "enable_thinking"); // `example` still holds the value
    return ok && (!*thinks || json_is_boolean(*thinks) ||
                  fail_input(error, "`enable_thinking` must be true or false"));
}

static bool read_mode(const json_t *choice, ThinkingControls controls, Chat *chat, Error *error) {
    if (controls < CONTROLS_MODE && json_is_true(choice))
        return fail_input(error,
                          "`enable_thinking` is true, but this chat format has no thinking mode");
    bool reasons = false;
    size_t last_reasoning = 0; // 1-based index of this turn's last reply with reasoning, or 0
    for (size_t i = 0; i < chat->count; i++) {
        ChatMessage *message = &chat->messages[i];
        message->text = message->content;
        if (controls >= CONTROLS_MODE && controls != CONTROLS_OF_TEMPLATE_WITHOUT_TAGS &&
            message->role == ROLE_ASSISTANT && !message->reasoning.bytes)
            split_reasoning_from_content(message);
        if (message->role == ROLE_USER)
            last_reasoning = 0;
        if (message->reasoning.bytes) {
            reasons = true;
            last_reasoning = i + 1;
        }
    }
    if (last_reasoning && json_is_false(choice))
        return fail_input(error, "message %zu: it has reasoning, but `enable_thinking` is false",
                          last_reasoning);
    chat->asks_to_think = json_is_true(choice);
    chat->thinks = controls >= CONTROLS_MODE && (choice ? json_is_true(choice) : reasons);
    return true;
}

static bool check_effort(ThinkingControls controls, const Chat *chat, Error *error) {
    const json_t *effort = json_object_get(chat->options, "reasoning_effort");
    if (!effort || controls >= CONTROLS_OF_TEMPLATE)
        return true;
    if (controls < CONTROLS_EFFORT)
        return fail_input(error, "this chat format does not support `reasoning_effort`");
    const char *level = json_is_string(effort) ? json_string_value(effort) : "";
    if (strcasecmp(level, "high") != 0 && strcasecmp(level, "max") != 0)
        return fail_input(error, "`reasoning_effort` must be high or max");
    return chat->thinks ||
           fail_input(error, "`reasoning_effort` needs reasoning, or `enable_thinking`");
}

static bool has_reply_from(const Chat *chat, size_t first) {
    for (size_t i = first; i < chat->count; i++)
        if (chat->messages[i].role == ROLE_ASSISTANT)
            return true;
    return false;
}

bool chat_read(const json_t *example, ThinkingControls controls, bool is_prompt, Chat *chat,
               Error *error) {
    *chat = (Chat){.is_prompt = is_prompt, .owned = json_array()};
    const bool is_pair = !field(example, "messages"), completes = field(example, "completion");
    if (is_pair && !(field(example, "prompt") && (completes || is_prompt)))
        return fail_input(error, "expected `messages`, or `prompt` and `completion`");
    if (!is_pair && completes)
        return fail_input(error, "it has both `messages` and `completion`");
    if (!has_none_of(example, UNRENDERED_IN_LINE, error) ||
        !read_tools(filled_field(example, "tools"), chat, error))
        return false;

    if (is_pair && !read_messages(example, "prompt", ROLE_USER, chat, error))
        return false;
    const size_t given = chat->count;
    if (!is_pair && !read_messages(example, "messages", ROLE_NONE, chat, error))
        return false;
    if (completes && !read_messages(example, "completion", ROLE_ASSISTANT, chat, error))
        return false;
    if (!is_prompt && !has_reply_from(chat, given))
        return fail_input(error, "`%s` has no assistant reply to train on",
                          is_pair ? "completion" : "messages");
    const json_t *thinks;
    if (!read_options(example, chat, &thinks, error) || !read_mode(thinks, controls, chat, error) ||
        !check_effort(controls, chat, error))
        return false;
    chat->read_count = chat->count;

    // A prompt excludes the final reply, which was read only to determine the thinking mode.
    if (is_prompt && completes)
        chat->count = given;
    else if (is_prompt && role_at(chat, chat->count - 1) == ROLE_ASSISTANT)
        chat->count--;
    return true;
}

void chat_free(Chat *chat) {
    free(chat->messages);
    json_decref(chat->owned);
    json_decref(chat->options);
    *chat = (Chat){0};
}
