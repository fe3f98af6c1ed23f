// Finds out a template's conventions by rendering small test conversations with it: the form in
// which it expects messages, the variable that turns thinking on, the stops that end its replies,
// and which tokens are its markers.
#include <stdlib.h>

#include "base/json.h"
#include "base/text.h"
#include "base/utf8.h"
#include "io/chat/renderer.h"
#include "io/tokenizer/internal.h"

// These conversations are JSON, with ' for ".
#define USER "{'role': 'user', 'content': 'Question'}"
#define REPLY "{'role': 'assistant', 'content': 'Answer'}"
#define EXCHANGES "{'messages': [" USER "," REPLY "," USER "]}"
#define WITH_SYSTEM "{'messages': [{'role': 'system', 'content': 'Rules'}," USER "," REPLY "]}"
#define CALL(id) "{'id': '" id "', 'name': 'find', 'arguments': '{\\'city\\':\\'Oslo\\'}'}"
#define CALLING(calls)                                                          \
    "{'messages': [" USER ", {'role': 'assistant', 'tool_calls': [" calls "]}," \
    "{'role': 'tool', 'tool_call_id': 'call00001', 'name': 'find', 'content': 'Result'}]}"

// Some templates write only one call correctly, and some only two.
static const char *const CALLS[] = {CALLING(CALL("call00001") "," CALL("call00002")),
                                    CALLING(CALL("call00001"))};

typedef struct {
    ChatFormat *format;
    const Tokenizer *tokenizer;
    Jinja *jinja;
    Error error;      // of the last rendering that failed
    char *call_reply; // what the template writes for a reply that calls tools, or NULL
} Prober;

// Renders the conversation `line`. The result is empty if the template fails, and is valid until
// the next call.
static Rendered probe(Prober *p, const ChatTemplate *template, const char *line,
                      RenderRequest request) {
    char *quoted = string_copy(line);
    for (char *at = quoted; (at = strchr(at, '\''));)
        *at = '"';
    json_t *example = json_loads(quoted, 0, NULL);
    Chat chat;
    Renderer renderer;
    JinjaOutput output;
    const bool ok = chat_read(example, CONTROLS_NONE, true, &chat, &p->error) &&
                    renderer_open(&renderer, p->jinja, p->format, template, &chat, &p->error) &&
                    renderer_run(&renderer, request, &output, &p->error);
    chat_free(&chat);
    json_decref(example);
    free(quoted);
    return ok ? rendered_of(output) : rendered_buffer_text(&(RenderedBuffer){0});
}

static char *copy_of(Rendered text) {
    return string_format("%.*s", (int)text.size, text.bytes);
}

static char *prompt_of(Prober *p, const ChatTemplate *template, bool thinks) {
    return copy_of(probe(p, template, EXCHANGES, (RenderRequest){1, true, thinks}));
}

// Renders the first `count` messages, of which the second is the reply.
static Rendered with_reply(Prober *p, const ChatTemplate *template, const char *line,
                           size_t count) {
    return probe(p, template, line, (RenderRequest){count, .learned = 2});
}

static bool has_text(Rendered text, const char *wanted) {
    return memmem(text.bytes, text.size, wanted, strlen(wanted));
}

// `enable_thinking` is the switch if the template reads it. Many templates have an unrelated
// variable named `thinking`, so that name is the switch only if its value changes the prompt.
static void find_thinking_switch(Prober *p, ChatTemplate *template) {
    static const char *const NAMES[] = {"enable_thinking", "thinking"};
    for (size_t i = 0; i < COUNT_OF(NAMES) && !template->thinking_switch; i++) {
        template->thinking_switch = NAMES[i];
        char *on = prompt_of(p, template, true), *off = prompt_of(p, template, false);
        const bool has_effect =
            i ? strcmp(on, off) != 0 : jinja_reads(template->compiled, NAMES[i]);
        if (!*on || !*off || !has_effect)
            template->thinking_switch = NULL;
        free(on);
        free(off);
    }
}

// Returns the first conversation in CALLS whose tool calls the template renders correctly with the
// flags that `template` now has, or NULL. The arguments must not come out as Python's repr() of an
// object, or as a JSON string that was quoted a second time.
static const char *working_calls(Prober *p, const ChatTemplate *template) {
    for (size_t i = 0; i < COUNT_OF(CALLS); i++) {
        const Rendered text = with_reply(p, template, CALLS[i], 2);
        const bool has_arguments = template->takes_string_arguments
                                       ? has_text(text, "{\"city\":\"Oslo\"}")
                                       : has_text(text, "Oslo") && !has_text(text, "{'city'");
        if (has_arguments && rendered_has_origin(text, origin_of_call(i ? 0 : 1)))
            return CALLS[i];
    }
    return NULL;
}

// Tries `arguments` as an object and as a string, first with an empty `content` and then with a
// null one, and sets the template's flags to what works. Returns a conversation whose calls the
// template renders, or NULL if the template does not support tool calls.
static const char *find_shape_of_calls(Prober *p, ChatTemplate *t) {
    const char *as_object = NULL, *as_string = NULL;
    for (int is_null = 0; is_null < 2 && !as_object && !as_string; is_null++) {
        t->needs_null_content = is_null;
        t->takes_object_arguments = true;
        t->takes_string_arguments = false;
        as_object = working_calls(p, t);
        t->takes_string_arguments = true;
        as_string = working_calls(p, t);
    }
    t->needs_null_content &= as_object || as_string;
    t->takes_object_arguments = as_object || !as_string;
    t->takes_string_arguments = as_string || !as_object;
    return as_string ? as_string : as_object;
}

static bool writes_exchange(Prober *p, const ChatTemplate *template) {
    const Rendered text = with_reply(p, template, EXCHANGES, 2);
    return rendered_has_origin(text, FROM_ANSWER) &&
           rendered_has_origin(text, origin_of_message(0));
}

static bool find_shape_of_content(Prober *p, ChatTemplate *template, Error *error) {
    p->error = (Error){0};
    if (writes_exchange(p, template))
        return true;
    *error = p->error;
    template->needs_parts = true;
    return writes_exchange(p, template) ||
           (!error->kind && fail_input(error, "it does not write the content of a user's message "
                                              "and of the assistant's reply"));
}

// Returns the size of the special token that starts `text`, or 0. Text in brackets counts as one,
// since the tokenizer may lack the template's tokens.
static size_t token_size(const Prober *p, const char *text) {
    const size_t size = strnlen(text, MAX_TOKEN_BYTES);
    for (int set = 0; size && !strchr(" \t\r\n", *text) && set < 2; set++) {
        const AddedTokenMatch match =
            added_tokens_search(&p->tokenizer->added[set], text, text + size);
        if (match.start == text)
            return (size_t)(match.end - text);
    }
    if (*text != '<' && *text != '[')
        return 0;
    const size_t inside = strcspn(text + 1, "<>[] \n");
    return inside && text[inside + 1] == (*text == '<' ? '>' : ']') ? inside + 2 : 0;
}

// Finds the first or the last special token that lies within the first `size` bytes of `text`.
static Range find_token(const Prober *p, const char *text, size_t size, bool wants_last) {
    Range found = {0};
    for (size_t at = 0; at < size && (wants_last || !found.count);) {
        const size_t own = token_size(p, text + at);
        found = own && at + own <= size ? (Range){(int64_t)at, (int64_t)own} : found;
        at += own ? own : 1;
    }
    return found;
}

static void add_stop(ChatFormat *format, const char *text, Range range) {
    char *stop = string_format("%.*s", (int)range.count, text + range.first);
    if (!string_list_has(&format->stops, stop))
        string_list_add(&format->stops, stop);
    free(stop);
}

// Returns the template's own text between the reply and the next message or the end.
static char *text_after_reply(Prober *p, const ChatTemplate *template, const char *line,
                              size_t count) {
    enum { MAX_BYTES = 1024 };
    const Rendered all = with_reply(p, template, line, count),
                   rest = rendered_from(all, (size_t)range_end(rendered_reply_range(all)));
    size_t size = 0;
    while (size < rest.size && rest.origins[size] == FROM_TEMPLATE &&
           (size < MAX_BYTES || (rest.bytes[size] & 0xC0) == 0x80))
        size++;
    return copy_of(rendered_part(rest, 0, size));
}

static size_t shared_size(const char *a, const char *b) {
    size_t size = 0;
    while (a[size] && a[size] == b[size])
        size++;
    return size;
}

// Adds the marker of the next message as a stop. `last` and `middle` are as in find_stop(). Returns
// the text that must be appended to a last reply to end it with that marker, or NULL if there is no
// such marker.
static char *stop_at_next_message(Prober *p, const char *last, const char *middle) {
    const char *next = starts_with(middle, last) ? middle + strlen(last) : "";
    const Range token = find_token(p, next, strlen(next), false);
    if (!token.count)
        return NULL;
    add_stop(p->format, next, token);
    return string_format("%.*s", (int)range_end(token), next);
}

// Finds the stop that ends a reply. `last` is the template's text after the last reply of a
// conversation, and `middle` is its text after an earlier reply. The stop is the first of these
// that exists:
//   1. the end-of-turn token, which is in the common prefix of both texts;
//   2. a special token in `last`, which ends the conversation;
//   3. the marker of the next turn;
//   4. the tokenizer's EOS;
//   5. all of `last`.
static bool find_stop(Prober *p, const char *last, const char *middle, Error *error) {
    ChatFormat *format = p->format;
    const size_t shared = shared_size(last, middle);
    const char *eos = json_get_string(format->special_tokens, "eos_token"),
               *found = eos && *eos ? memmem(last, shared, eos, strlen(eos)) : NULL;
    Range stop =
        found ? (Range){found - last, (int64_t)strlen(eos)} : find_token(p, last, shared, true);
    stop = stop.count ? stop : find_token(p, last, strlen(last), false);
    if (!stop.count && (format->ending = stop_at_next_message(p, last, middle)))
        return true;
    if (!stop.count && eos && *eos) {
        add_stop(format, eos, (Range){0, (int64_t)strlen(eos)});
        format->ending = string_copy(eos);
        return true;
    }
    if (!*last)
        return fail_input(error, "nothing marks the end of a reply, and the tokenizer has no EOS");
    add_stop(format, last, stop.count ? stop : (Range){0, (int64_t)strlen(last)});
    return true;
}

static bool is_closing_tag(const char *token) {
    return token[1] == '/';
}

// A reply that calls tools may have a stop of its own.
static void find_stop_of_calls(Prober *p, const ChatTemplate *template, const char *line) {
    ChatFormat *format = p->format;
    char *last = text_after_reply(p, template, line, 2),
         *middle = text_after_reply(p, template, line, 3);
    bool has_stop = false;
    for (size_t i = 0; i < format->stops.count; i++)
        has_stop |= strstr(last, format->stops.items[i]) != NULL;
    const Range token = find_token(p, last, strlen(last), true);
    const bool is_own = !has_stop && token.count && !is_closing_tag(last + token.first);
    if (is_own)
        add_stop(format, last, token);
    if (format->ending && !format->ending_before_tool && !has_stop)
        format->ending_before_tool =
            is_own ? string_format("%.*s", (int)token.count, last + token.first)
                   : stop_at_next_message(p, last, middle);
    free(last);
    free(middle);
    if (!p->call_reply) {
        char *prompt = prompt_of(p, template, false),
             *whole = copy_of(with_reply(p, template, line, 2));
        size_t start = shared_size(prompt, whole);
        while (start && whole[start] != '<' && whole[start - 1] != '>' && whole[start - 1] != '\n')
            start--;
        p->call_reply = string_copy(whole + start);
        free(prompt);
        free(whole);
    }
}

static bool probe_template(Prober *p, ChatTemplate *template, Error *error) {
    if (!find_shape_of_content(p, template, error))
        return false;
    find_thinking_switch(p, template);
    const char *calls = find_shape_of_calls(p, template);
    const ShippedTemplate *shipped = p->format->shipped;
    if (shipped && shipped->stops)
        return true;
    char *last = text_after_reply(p, template, EXCHANGES, 2),
         *middle = text_after_reply(p, template, EXCHANGES, 3);
    const bool ok = p->format->ending || find_stop(p, last, middle, error);
    free(last);
    free(middle);
    if (ok && calls)
        find_stop_of_calls(p, template, calls);
    return ok;
}

// Whether the token opens or closes a pair, as <think> and </think> do.
static bool is_tag(const Prober *p, const char *token) {
    char *other = is_closing_tag(token) ? string_format("%c%s", *token, token + 2)
                                        : string_format("%c/%s", *token, token + 1);
    const bool is_paired = tokenizer_added_token(p->tokenizer, other) != NO_TOKEN;
    free(other);
    return is_paired || strcmp(token, THINK_OPEN) == 0 || strcmp(token, THINK_CLOSE) == 0;
}

static void add_marker(Prober *p, const char *text) {
    Markers *markers = &p->format->markers;
    const int32_t id = tokenizer_added_token(p->tokenizer, text);
    if (!*text || !text[utf8_size((uint8_t)*text)] || string_list_has(&markers->texts, text) ||
        (id == NO_TOKEN && !p->format->shipped))
        return;
    string_list_add(&markers->texts, text);
    markers->starts[(uint8_t)*text] = true;
    if (id != NO_TOKEN)
        tokens_append(&markers->ids, id);
}

// Makes markers of the added tokens in `text` that start with < or [. With `is_plain`, the text is
// a rendered conversation without tools, so every such token delimits a turn, except the think
// tags. Otherwise the text is the template's source, and paired tags and the tokens that a tool
// call uses do not become markers.
static void add_markers_in(Prober *p, const char *text, bool is_plain) {
    const char *end = text + strlen(text);
    for (const AddedTokens *set = p->tokenizer->added; set < p->tokenizer->added + 2; set++) {
        for (AddedTokenMatch match = added_tokens_search(set, text, end); match.id != NO_TOKEN;
             match = added_tokens_search(set, match.end, end)) {
            char *token = string_format("%.*s", (int)(match.end - match.start), match.start);
            const bool is_of_calls = p->call_reply && strstr(p->call_reply, token);
            if (strchr("<[", *token) &&
                (is_plain ? !strcasestr(token, "think") : !is_tag(p, token) && !is_of_calls))
                add_marker(p, token);
            free(token);
        }
    }
}

static void add_markers_of_template(Prober *p, const ChatTemplate *template) {
    char *texts[] = {copy_of(probe(p, template, EXCHANGES, (RenderRequest){3, true})),
                     copy_of(probe(p, template, WITH_SYSTEM, (RenderRequest){2, true}))};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        add_markers_in(p, texts[i], true);
        free(texts[i]);
    }
    add_markers_in(p, template->text, false);
}

static void find_markers(Prober *p) {
    ChatFormat *format = p->format;
    add_markers_of_template(p, &format->plain);
    if (format->for_tools.text)
        add_markers_of_template(p, &format->for_tools);
    for (size_t i = 0; i < format->stops.count; i++)
        add_marker(p, format->stops.items[i]);
    static const char *const NAMED[] = {"bos_token", "eos_token", "pad_token"};
    for (size_t i = 0; i < COUNT_OF(NAMED); i++)
        if (json_get_string(format->special_tokens, NAMED[i]))
            add_marker(p, json_get_string(format->special_tokens, NAMED[i]));
    // Published generation configs list these as stop tokens, even if the template never writes
    // them.
    add_markers_in(p, "<|endoftext|><|end_of_text|><|eom_id|>", true);
}

static void copy_lists(Prober *p, const ShippedTemplate *shipped) {
    for (const char *const *stop = shipped->stops; *stop; stop++)
        string_list_add(&p->format->stops, *stop);
    for (const char *const *marker = shipped->markers; *marker; marker++)
        add_marker(p, *marker);
    if (strcmp(shipped->family, "glm") == 0) {
        p->format->ending = string_copy(shipped->stops[0]);
        p->format->ending_before_tool = string_copy(shipped->stops[1]);
    }
}

bool format_probe(ChatFormat *format, const Tokenizer *tokenizer, Error *error) {
    Prober p = {format, tokenizer, jinja_create()};
    const bool ok = probe_template(&p, &format->plain, error) &&
                    (!format->for_tools.text || probe_template(&p, &format->for_tools, error) ||
                     fail_with_context(error, "tool_use"));
    if (ok && format->shipped && format->shipped->stops)
        copy_lists(&p, format->shipped);
    else if (ok)
        find_markers(&p);
    string_list_take(&format->stops, NULL); // ends the list with a NULL, which is not counted
    format->stops.count--;
    free(p.call_reply);
    jinja_free(p.jinja);
    return ok;
}
