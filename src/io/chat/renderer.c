#include "io/chat/renderer.h"

#include "base/text.h"

// The first variables are the ones that change from one rendering to the next.
enum { MESSAGES, ADD_GENERATION_PROMPT, THINKING_SWITCH };

typedef struct {
    Jinja *jinja;
    JinjaValue *items;
    size_t count;
} Pairs;

static Pairs pairs_create(Jinja *jinja, size_t capacity) {
    return (Pairs){jinja, jinja_allocate(jinja, 2 * capacity * sizeof(JinjaValue))};
}

static JinjaValue literal(Jinja *jinja, const char *text) {
    return jinja_string(jinja, text, strlen(text), FROM_TEMPLATE);
}

static JinjaValue view_value(Jinja *jinja, StringView view, JinjaOrigin origin) {
    return jinja_string(jinja, view.bytes, view.size, origin);
}

static void put(Pairs *pairs, const char *key, JinjaValue value) {
    pairs->items[2 * pairs->count] = literal(pairs->jinja, key);
    pairs->items[2 * pairs->count++ + 1] = value;
}

static JinjaValue dict_of(Pairs pairs) {
    return jinja_dict(pairs.items, pairs.count);
}

// Copies the keys that are not null and not among `handled`, such as a tool call's `id`.
static void put_others(Pairs *pairs, const json_t *object, const char *const *handled,
                       JinjaOrigin origin) {
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)object, key, value) {
        if (json_is_null(value) || text_is_among(key, handled))
            continue;
        pairs->items[2 * pairs->count] = jinja_string(pairs->jinja, key, strlen(key), origin);
        pairs->items[2 * pairs->count++ + 1] = jinja_from_json(pairs->jinja, value, origin);
    }
}

// Data has arguments both as objects and as JSON in strings, but many templates take only one form.
static bool arguments_value(const Renderer *r, const json_t *given, JinjaOrigin origin,
                            JinjaValue *value, Error *error) {
    if (json_is_string(given) && !r->template->takes_string_arguments) {
        json_t *parsed = json_loadb(json_string_value(given), json_string_length(given),
                                    JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, NULL);
        json_array_append_new(r->chat->owned, parsed);
        if (!json_is_object(parsed))
            return fail_input(error, "`arguments` is a string, but not a JSON object");
        given = parsed;
    }
    *value = jinja_from_json(r->jinja, given, origin);
    return json_is_string(given) || r->template->takes_object_arguments ||
           jinja_to_json(r->jinja, *value, value, error);
}

// Converts each tool call to OpenAI's form. `origin` is FROM_REST_OF_REPLY for the reply that is
// being learned, whose names and arguments then get origins of their own. For any other message, it
// is the origin of the whole message.
static bool calls_value(const Renderer *r, const json_t *calls, JinjaOrigin origin,
                        JinjaValue *value, Error *error) {
    static const char *const HANDLED[] = {"type", "function", "name", "arguments", NULL};
    const bool is_learned = origin == FROM_REST_OF_REPLY;
    JinjaValue *items = jinja_allocate(r->jinja, json_array_size(calls) * sizeof *items), arguments;
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *call = json_array_get(calls, i), *given = function_of(call);
        if (!arguments_value(r, json_object_get(given, "arguments"),
                             is_learned ? FROM_ARGUMENTS : origin, &arguments, error))
            return fail_with_context(error, "tool call %zu", i + 1);
        Pairs function = pairs_create(r->jinja, 2),
              entry = pairs_create(r->jinja, 2 + json_object_size(call));
        put(&function, "name",
            jinja_from_json(r->jinja, json_object_get(given, "name"),
                            is_learned ? origin_of_call(i) : origin));
        put(&function, "arguments", arguments);
        put_others(&entry, call, HANDLED, origin);
        put(&entry, "type", literal(r->jinja, "function"));
        put(&entry, "function", dict_of(function));
        items[i] = dict_of(entry);
    }
    *value = jinja_list(items, json_array_size(calls));
    return true;
}

static StringView view_between(const char *first, const char *end) {
    return (StringView){first, (size_t)(end - first)};
}

// If the content has the form <think>REASONING</think>ANSWER, it is passed on whole, since
// templates split it themselves.
static JinjaValue content_value(const Renderer *r, const ChatMessage *m, JinjaOrigin origin) {
    Jinja *jinja = r->jinja;
    const bool is_learned = origin == FROM_REST_OF_REPLY;
    JinjaValue text = view_value(jinja, m->text, is_learned ? FROM_ANSWER : origin);
    if (is_learned && has_typed_reasoning(m)) {
        const char *end = m->reasoning.bytes + m->reasoning.size;
        const JinjaValue parts[] = {
            view_value(jinja, view_between(m->text.bytes, m->reasoning.bytes), origin),
            view_value(jinja, m->reasoning, FROM_REASONING),
            view_value(jinja, view_between(end, m->content.bytes), origin),
            view_value(jinja, m->content, FROM_ANSWER)};
        text = jinja_join(jinja, parts, COUNT_OF(parts));
    }
    if (m->calls && !m->text.size && r->template->needs_null_content)
        return jinja_from_json(jinja, NULL, origin);
    if (!r->template->needs_parts)
        return text;
    Pairs part = pairs_create(jinja, 2);
    put(&part, "type", literal(jinja, "text"));
    put(&part, "text", text);
    JinjaValue *only = jinja_allocate(jinja, sizeof *only);
    *only = dict_of(part);
    return jinja_list(only, 1);
}

// The role gets the origin FROM_TEMPLATE. Some templates build a marker from the role, as in '<|' +
// role + '|>', and that marker must not be taken for one that was typed in a message.
static bool message_value(const Renderer *r, size_t index, JinjaOrigin origin, JinjaValue *value,
                          Error *error) {
    static const char *const HANDLED[] = {
        "role",      "content",  "tool_calls", "reasoning_content",
        "reasoning", "thinking", "weight",     NULL};
    const ChatMessage *m = &r->chat->messages[index];
    Pairs message = pairs_create(r->jinja, 6 + json_object_size(m->object));
    const bool is_developer = m->is_developer && r->template->has_developer_role;
    put(&message, "role", literal(r->jinja, is_developer ? "developer" : ROLE_NAMES[m->role]));
    put(&message, "content", content_value(r, m, origin));
    if (m->reasoning.bytes && !has_typed_reasoning(m)) {
        const JinjaValue reasoning = view_value(
            r->jinja, m->reasoning, origin == FROM_REST_OF_REPLY ? FROM_REASONING : origin);
        put(&message, "reasoning_content", reasoning);
        put(&message, "thinking", reasoning);
        put(&message, "reasoning", reasoning);
    }
    if (m->calls) {
        JinjaValue calls;
        if (!calls_value(r, m->calls, origin, &calls, error))
            return fail_with_context(error, "message %zu", index + 1);
        put(&message, "tool_calls", calls);
    }
    if (json_object_size(m->object) > 2)
        put_others(&message, m->object, HANDLED, origin);
    *value = dict_of(message);
    return true;
}

static bool put_options(Pairs *variables, const ChatTemplate *template, const json_t *options,
                        Error *error) {
    static const char *const RESERVED[] = {"messages", "tools", "add_generation_prompt", NULL};
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)options, key, value) {
        if (text_is_among(key, RESERVED))
            return fail_input(error, "`chat_template_kwargs` cannot set `%s`", key);
        if (!jinja_reads(template->compiled, key))
            return fail_input(error, "the chat template does not support `%s`", key);
        put(variables, key, jinja_from_json(variables->jinja, value, FROM_OPTIONS));
    }
    return true;
}

bool renderer_open(Renderer *r, Jinja *jinja, const ChatFormat *format,
                   const ChatTemplate *template, const Chat *chat, Error *error) {
    static const char *const NOTHING[] = {NULL};
    jinja_release(jinja, (JinjaMark){0});
    *r = (Renderer){jinja, template, chat, jinja_allocate(jinja, chat->count * sizeof(JinjaValue))};
    for (size_t i = 0; i < chat->count; i++)
        if (!message_value(r, i, origin_of_message(i), &r->messages[i], error))
            return false;
    const JinjaValue none = jinja_from_json(jinja, NULL, FROM_TEMPLATE);
    Pairs variables = pairs_create(jinja, 5 + json_object_size(chat->options) +
                                              json_object_size(format->special_tokens));
    put(&variables, "messages", none);
    put(&variables, "add_generation_prompt", none);
    put(&variables, template->thinking_switch ? template->thinking_switch : "", none);
    put(&variables, "tools", jinja_from_json(jinja, chat->tools, FROM_TOOLS));
    if (!put_options(&variables, template, chat->options, error))
        return false;
    put(&variables, "documents", none);
    put_others(&variables, format->special_tokens, NOTHING, FROM_TEMPLATE);
    r->variables = variables.items;
    r->variable_count = variables.count;
    return true;
}

static void set_variable(Renderer *r, size_t index, JinjaValue value) {
    r->variables[2 * index + 1] = value;
}

bool renderer_run(Renderer *r, RenderRequest request, JinjaOutput *output, Error *error) {
    set_variable(r, MESSAGES, jinja_list(r->messages, request.count));
    set_variable(r, ADD_GENERATION_PROMPT,
                 jinja_from_json(r->jinja, json_boolean(request.adds_generation_prompt), 0));
    set_variable(r, THINKING_SWITCH, jinja_from_json(r->jinja, json_boolean(request.thinks), 0));
    JinjaValue unused = {0},
               *learned = request.learned ? &r->messages[request.learned - 1] : &unused;
    const JinjaValue as_context = *learned;
    const bool ok = (!request.learned ||
                     message_value(r, request.learned - 1, FROM_REST_OF_REPLY, learned, error)) &&
                    jinja_render(r->jinja, r->template->compiled,
                                 jinja_dict(r->variables, r->variable_count), output, error);
    *learned = as_context;
    return ok;
}
