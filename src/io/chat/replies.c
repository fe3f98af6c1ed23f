#include "io/chat/replies.h"

#define ADVICE "; change the data, or set data.chat to another template"

static bool is_blank(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

static Rendered without_leading_blanks(Rendered text) {
    size_t first = 0;
    while (first < text.size && is_blank(text.bytes[first]))
        first++;
    return rendered_from(text, first);
}

// Removes from the end of `text` any white space that the template wrote, and then `tag` if the
// template wrote it there. Returns whether `tag` was removed.
static bool cut_tag(Rendered *text, const char *tag) {
    while (text->size && is_blank(text->bytes[text->size - 1]) &&
           text->origins[text->size - 1] == FROM_TEMPLATE)
        text->size--;
    const size_t size = strlen(tag);
    const bool is_there = text->size >= size && size &&
                          rendered_find(rendered_from(*text, text->size - size), tag) == 0;
    text->size -= is_there ? size : 0;
    return is_there;
}

// How a generation prompt ends. It may end with <think>, so that the model starts by reasoning
// (`is_open`), or with </think>, so that the model answers at once (`is_closed`).
typedef struct {
    Rendered head; // the prompt without those tags
    bool is_open, is_closed;
    bool ends_blank; // the prompt's last byte is white space
} PromptEnd;

static PromptEnd end_of(Rendered prompt) {
    PromptEnd end = {prompt, .ends_blank = prompt.size && is_blank(prompt.bytes[prompt.size - 1])};
    end.is_closed = cut_tag(&end.head, THINK_CLOSE);
    end.is_open = cut_tag(&end.head, THINK_OPEN) && !end.is_closed;
    cut_tag(&end.head, ""); // removes only white space
    return end;
}

// Returns the header of the assistant's turn, such as "<|im_start|>assistant". This is the end of
// `head` from its last < or [, but it never includes a byte that was copied from a message.
static Rendered last_header(Rendered head) {
    size_t first = head.size;
    while (first && head.origins[first - 1] == FROM_TEMPLATE)
        if (strchr("<[", head.bytes[--first]))
            break;
    return rendered_from(head, first);
}

// Returns whether a header is a closing tag, which has the form </a> or <a|>.
static bool is_closing_tag(Rendered tag) {
    return tag.size > 3 &&
           (tag.bytes[1] == '/'
                ? *tag.bytes == '<'
                : tag.bytes[1] != '|' && memcmp(tag.bytes + tag.size - 2, "|>", 2) == 0);
}

// Sets `turn` to the part of `whole` that follows the header of the assistant's turn. `head` is the
// prompt without its think tags. `whole` need not start with `head`: some templates move the system
// message into the last turn, for example. The header is then searched for, backward from the start
// of the reply.
static bool find_turn(Rendered head, Rendered whole, Rendered *turn) {
    size_t shared = rendered_common_prefix(head, whole);
    const Rendered header = last_header(head), extra = rendered_from(head, shared);
    // Either `whole` starts with `head`, or `head` ends with an empty block that `whole` lacks.
    if (!extra.size ||
        (is_closing_tag(header) && rendered_is_from_template(extra) && extra.size > header.size)) {
        // The two texts may first differ inside a tag. The turn then starts with that tag.
        const Rendered last = last_header(rendered_part(head, 0, shared));
        if (extra.size && last.size && *last.bytes == '<' && !memchr(last.bytes, '>', last.size))
            shared -= last.size;
        *turn = rendered_from(whole, shared);
        return true;
    }
    for (size_t end = (size_t)rendered_reply_range(whole).first; header.size && end >= header.size;
         end--) {
        if (whole.origins[end - 1] == FROM_TEMPLATE &&
            memcmp(whole.bytes + end - header.size, header.bytes, header.size) == 0) {
            *turn = rendered_from(whole, end);
            return true;
        }
    }
    return false;
}

// The parts of a turn of the form <think>REASONING</think>ANSWER. Either tag may be missing.
typedef struct {
    Rendered after_open; // the turn without its opening tag
    Rendered answer;
    bool is_closed;
} TurnParts;

static TurnParts parts_of(Rendered turn) {
    const Rendered bare = without_leading_blanks(turn);
    const bool is_opened =
        bytes_start_with(bare.bytes, bare.size, THINK_OPEN) && bare.origins[0] != FROM_ANSWER;
    TurnParts parts = {is_opened ? rendered_from(bare, strlen(THINK_OPEN)) : bare, turn};
    const Rendered rest = parts.after_open;
    size_t at = 0;
    while (at < rest.size && (rest.origins[at] == FROM_REASONING || is_blank(rest.bytes[at])))
        at++;
    parts.is_closed = bytes_start_with(rest.bytes + at, rest.size - at, THINK_CLOSE);
    if (parts.is_closed)
        parts.answer = rendered_from(rest, at + strlen(THINK_CLOSE));
    return parts;
}

// Writes REASONING</think>ANSWER. This is for templates that leave out the reasoning, although
// their models generate it in this form.
static void write_reasoning(RenderedBuffer *out, StringView reasoning, Rendered answer,
                            bool is_on_own_lines) {
    if (reasoning.size)
        rendered_buffer_append_view(out, is_on_own_lines ? view_trimmed(reasoning) : reasoning,
                                    FROM_REASONING);
    rendered_buffer_append_literal(out, is_on_own_lines ? "\n" THINK_CLOSE "\n\n" : THINK_CLOSE);
    rendered_buffer_append(out, is_on_own_lines ? without_leading_blanks(answer) : answer);
}

// Writes the text that follows the prompt, up to the end of `whole`. Returns false if the
// assistant's turn cannot be found in `whole`.
static bool write_rest(const ChatTemplate *template, const ChatMessage *reply, Rendered prompt,
                       Rendered whole, RenderedBuffer *out) {
    const bool continues = rendered_common_prefix(prompt, whole) == prompt.size;
    const bool lacks_reasoning =
        view_trimmed(reply->reasoning).size && !rendered_has_origin(whole, FROM_REASONING);
    if (continues && !lacks_reasoning) {
        rendered_buffer_append(out, rendered_from(whole, prompt.size));
        return true;
    }
    const PromptEnd end = end_of(prompt);
    Rendered turn;
    if (!find_turn(end.head, whole, &turn))
        return false;
    const TurnParts parts = parts_of(turn);
    if (end.is_open && (lacks_reasoning || !parts.is_closed)) {
        write_reasoning(out, lacks_reasoning ? reply->reasoning : (StringView){0}, parts.answer,
                        end.ends_blank);
    } else if (lacks_reasoning && !end.is_closed && template->has_think_tags &&
               !template->thinking_switch) {
        rendered_buffer_append_literal(out, THINK_OPEN "\n");
        write_reasoning(out, reply->reasoning, parts.answer, true);
    } else {
        const Rendered rest = end.is_open ? parts.after_open : end.is_closed ? parts.answer : turn;
        rendered_buffer_append(out, end.ends_blank ? without_leading_blanks(rest) : rest);
    }
    return true;
}

// Cuts the text in `out` after the reply's stop, or appends the stop if the template writes none. A
// model without an end-of-turn token stops at the marker of the next turn.
static bool end_at_stop(const ChatFormat *format, const Chat *chat, size_t index,
                        RenderedBuffer *out, Error *error) {
    const Rendered text = rendered_buffer_text(out);
    const Range data = rendered_reply_range(text);
    const size_t last = data.count ? (size_t)range_end(data) : 0;
    size_t first = text.size, end = text.size;
    for (size_t i = 0; i < format->stops.count; i++) {
        const char *stop = format->stops.items[i];
        // A stop that starts with white space counts only after the reply's own text.
        const size_t from = is_blank(*stop) ? last : 0,
                     at = from + rendered_find(rendered_from(text, from), stop);
        end = at < first ? at + strlen(stop) : end;
        first = at < first ? at : first;
    }
    if (first < last)
        return fail_input(error, "the chat template writes a stop token inside this reply" ADVICE);
    if (!format->ending) {
        rendered_buffer_truncate(out, end);
        return first < text.size ||
               fail_input(error, "the chat template does not end this reply with %s" ADVICE,
                          format->stops.items[0]);
    }
    const ChatRole next = role_at(chat, index + 1);
    const bool awaits_tool =
        next == ROLE_TOOL || (next != ROLE_USER && chat->messages[index].calls);
    rendered_buffer_truncate(out, first);
    rendered_buffer_append_literal(out, awaits_tool && format->ending_before_tool
                                            ? format->ending_before_tool
                                            : format->ending);
    return true;
}

// Counts the bytes that are not white space. White space is not counted, since templates may trim
// it.
static size_t visible_size(StringView text) {
    size_t size = 0;
    text = view_trimmed(text);
    for (size_t i = 0; i < text.size; i++)
        size += !is_blank(text.bytes[i]);
    return size;
}

// Returns whether a tool call has at least one argument.
static bool has_arguments(const json_t *call) {
    const json_t *arguments = json_object_get(function_of(call), "arguments");
    return json_object_size(arguments) ||
           (json_is_string(arguments) && strchr(json_string_value(arguments), ':'));
}

static bool check_complete(const ChatMessage *reply, Rendered text, Error *error) {
    size_t answer = 0, reasoning = 0;
    bool has_context = false;
    for (size_t i = 0; i < text.size; i++) {
        const bool is_visible = !is_blank(text.bytes[i]);
        answer += is_visible & (text.origins[i] == FROM_ANSWER);
        reasoning += is_visible & (text.origins[i] == FROM_REASONING);
        has_context |= text.origins[i] >= FROM_MESSAGE;
    }
    if (has_context)
        return fail_input(error, "the chat template writes another message into this reply" ADVICE);
    const char *lost = reasoning < visible_size(reply->reasoning) ? "reasoning"
                       : answer < visible_size(reply->content)    ? "content"
                                                                  : NULL;
    if (lost)
        return fail_input(
            error, "the chat template leaves out the reply's %s, or part of it" ADVICE, lost);
    for (size_t i = 0; i < json_array_size(reply->calls); i++)
        if (!rendered_has_origin(text, origin_of_call(i)) ||
            (has_arguments(json_array_get(reply->calls, i)) &&
             !rendered_has_origin(text, FROM_ARGUMENTS)))
            return fail_input(error, "the chat template leaves out tool call %zu" ADVICE, i + 1);
    return true;
}

bool reply_find(const ChatFormat *format, const Renderer *renderer, size_t index, Rendered prompt,
                Rendered whole, RenderedBuffer *out, Error *error) {
    const ChatMessage *reply = &renderer->chat->messages[index];
    rendered_buffer_truncate(out, 0);
    if (!write_rest(renderer->template, reply, prompt, whole, out))
        return fail_input(error, "the chat template does not write this reply after its "
                                 "generation prompt" ADVICE);
    return end_at_stop(format, renderer->chat, index, out, error) &&
           check_complete(reply, rendered_buffer_text(out), error);
}

// A template may leave out a message that is blank, or that is only a command which the template
// looks for and removes, such as /no_think.
static bool may_be_left_out(const ChatTemplate *template, StringView content) {
    content = view_trimmed(content);
    return !content.size || (*content.bytes == '/' && memmem(template->text, strlen(template->text),
                                                             content.bytes, content.size));
}

bool prompt_check(const Renderer *renderer, size_t index, Rendered prompt, Error *error) {
    const Chat *chat = renderer->chat;
    if (chat->tools && !memchr(prompt.origins, FROM_TOOLS, prompt.size))
        return fail_input(error, "the chat template leaves out `tools`; describe them in a system "
                                 "message, or set data.chat to another template");
    for (size_t i = index; i-- && !chat->messages[i].has_loss;) {
        const ChatMessage *message = &chat->messages[i];
        if (!rendered_has_origin(prompt, origin_of_message(i)) &&
            !may_be_left_out(renderer->template, message->content))
            return fail_input(error,
                              "message %zu: the chat template leaves out this %s message" ADVICE,
                              i + 1, ROLE_NAMES[message->role]);
    }
    return true;
}
