// Turns a conversation into samples, in which each reply follows the prompt that serving gives it.
#include <stdlib.h>

#include "io/chat/replies.h"
#include "io/chat/samples.h"

typedef struct ChatWorkspace {
    Jinja *jinja;
    SampleBuilder samples;
    RenderedBuffer reply;
} ChatWorkspace;

typedef struct {
    const ChatFormat *format;
    const Chat *chat;
    Renderer renderer;
    ChatWorkspace *workspace;
    Error *error;
} Encoding;

void conversation_free(Conversation *conversation) {
    ChatWorkspace *workspace = conversation->workspace;
    if (workspace) {
        jinja_free(workspace->jinja);
        samples_free(&workspace->samples);
        rendered_buffer_free(&workspace->reply);
    }
    free(workspace);
    tokens_free(&conversation->tokens);
    free(conversation->loss_mask);
    free(conversation->ends);
    *conversation = (Conversation){0};
}

static bool render(Encoding *e, RenderRequest request, JinjaOutput *output) {
    return renderer_run(&e->renderer, request, output, e->error) ||
           fail_with_context(e->error, "the chat template");
}

// Returns whether thinking is on for the reply at `index`. It is on for all the replies between two
// user messages if any of them has reasoning. Otherwise the line's `enable_thinking` decides. With
// a shipped template, Chat.thinks decides instead, and only for the replies after the last user
// message; thinking is off for the earlier ones.
static bool thinks_at(const Encoding *e, size_t index) {
    const Chat *chat = e->chat;
    while (index && role_at(chat, index - 1) != ROLE_USER)
        index--;
    for (; index < chat->read_count && chat->messages[index].role != ROLE_USER; index++)
        if (chat->messages[index].reasoning.bytes)
            return true;
    return e->format->shipped ? index == chat->read_count && chat->thinks : chat->asks_to_think;
}

static bool encode_prompt(Encoding *e) {
    const size_t count = e->chat->count;
    JinjaOutput prompt;
    return render(e, (RenderRequest){count, true, thinks_at(e, count)}, &prompt) &&
           (e->format->shipped ||
            prompt_check(&e->renderer, count, rendered_of(prompt), e->error)) &&
           samples_add_prompt(&e->workspace->samples, rendered_of(prompt), e->error);
}

// Appends, without loss, what the template writes after the last reply's stop. This does nothing
// unless `whole` starts with the text of the current sample.
static bool add_remainder(Encoding *e, Rendered whole) {
    SampleBuilder *samples = &e->workspace->samples;
    const Rendered done = rendered_buffer_text(&samples->text);
    return whole.size <= done.size || rendered_common_prefix(done, whole) < done.size ||
           samples_append(samples, rendered_from(whole, done.size), false, e->error);
}

static bool add_reply(Encoding *e, size_t index) {
    ChatWorkspace *w = e->workspace;
    const bool thinks = thinks_at(e, index);
    JinjaOutput prompt, whole;
    return render(e, (RenderRequest){index, true, thinks}, &prompt) &&
           (e->format->shipped ||
            prompt_check(&e->renderer, index, rendered_of(prompt), e->error)) &&
           render(e, (RenderRequest){index + 1, false, thinks, index + 1}, &whole) &&
           (reply_find(e->format, &e->renderer, index, rendered_of(prompt), rendered_of(whole),
                       &w->reply, e->error) ||
            fail_with_context(e->error, "message %zu", index + 1)) &&
           samples_add_prompt(&w->samples, rendered_of(prompt), e->error) &&
           samples_append(&w->samples, rendered_buffer_text(&w->reply), true, e->error) &&
           (index + 1 < e->chat->count || add_remainder(e, rendered_of(whole)));
}

// Any template may render earlier turns differently once more follow, so it runs twice for each
// reply: without the reply, which gives the prompt, and with it.
static bool encode_by_reply(Encoding *e) {
    enum { MAX_MESSAGES = 8192 }; // the time grows with the square of this
    const size_t count = e->chat->count;
    if (count > MAX_MESSAGES)
        return fail_input(e->error, "it has more than %d messages; split it", MAX_MESSAGES);
    // No server asks for a reply to an empty conversation, and transformers refuses to render one.
    // A reply that opens the conversation, such as a greeting, is therefore only context.
    if (!e->format->shipped)
        e->chat->messages[0].has_loss = false;
    const JinjaMark mark = jinja_mark(e->workspace->jinja);
    for (size_t i = 0; i < count; i++) {
        if (e->chat->messages[i].has_loss && !add_reply(e, i))
            return false;
        jinja_release(e->workspace->jinja, mark);
    }
    JinjaOutput whole;
    return e->chat->messages[count - 1].has_loss ||
           (render(e, (RenderRequest){count, false, thinks_at(e, count - 1)}, &whole) &&
            add_remainder(e, rendered_of(whole)));
}

// Returns whether a shipped template's rendering of the whole conversation starts with the prompt
// for each reply, so that one rendering is enough. It does unless a system message follows another
// role's message, two replies are adjacent, or the thinking mode changes between replies.
static bool renders_in_order(const Chat *chat) {
    for (size_t i = 0; i < chat->count; i++) {
        const ChatMessage *m = &chat->messages[i];
        const ChatRole previous = role_at(chat, i - 1);
        if (m->role == ROLE_SYSTEM
                ? i && previous != ROLE_SYSTEM
                : m->role == ROLE_ASSISTANT &&
                      (previous == ROLE_ASSISTANT || (m->reasoning.bytes != NULL) != chat->thinks))
            return false;
    }
    return true;
}

// Renders once, and takes the replies from a shipped template's {% generation %} blocks.
static bool encode_by_generation(Encoding *e) {
    const Chat *chat = e->chat;
    SampleBuilder *samples = &e->workspace->samples;
    JinjaOutput output;
    if (!render(e, (RenderRequest){chat->count, chat->is_prompt, chat->thinks}, &output))
        return false;
    const Rendered whole = rendered_of(output);
    size_t done = 0;
    bool ok = true;
    for (size_t i = 0, replies = 0; ok && i < chat->count; i++) {
        if (chat->messages[i].role != ROLE_ASSISTANT)
            continue;
        const bool has_loss = chat->messages[i].has_loss;
        const Range range = output.generations[replies++];
        const size_t first = (size_t)range.first, end = (size_t)range_end(range);
        if (e->format->is_version_1)
            ok =
                samples_append_alone(samples, rendered_part(whole, done, first), false, e->error) &&
                samples_append_alone(samples, rendered_part(whole, first, end), has_loss, e->error);
        else if (has_loss)
            ok = samples_add_prompt(samples, rendered_part(whole, 0, first), e->error) &&
                 samples_append(samples, rendered_part(whole, first, end), true, e->error);
        done = end;
    }
    return ok && (e->format->is_version_1
                      ? samples_append_alone(samples, rendered_from(whole, done), false, e->error)
                      : add_remainder(e, whole));
}

static bool encode(Encoding *e, const ChatTemplate *template) {
    const ChatFormat *format = e->format;
    const Chat *chat = e->chat;
    if (chat->asks_to_think && !template->thinking_switch && !template->has_think_tags)
        return fail_input(e->error,
                          "`enable_thinking` is true, but this chat format has no thinking mode");
    if (!renderer_open(&e->renderer, e->workspace->jinja, format, template, chat, e->error))
        return false;
    if (format->is_version_1 || (format->shipped && !chat->is_prompt && renders_in_order(chat)))
        return encode_by_generation(e);
    return chat->is_prompt ? encode_prompt(e) : encode_by_reply(e);
}

bool chat_encode(const ChatFormat *format, Encoder *encoder, const json_t *example, bool is_prompt,
                 Conversation *out, Error *error) {
    if (!out->workspace) {
        out->workspace = allocate(1, sizeof *out->workspace);
        out->workspace->jinja = jinja_create();
    }
    samples_begin(&out->workspace->samples, &format->markers, encoder, out);
    const ChatTemplate *template =
        format->for_tools.text && chat_has_tools(example) ? &format->for_tools : &format->plain;
    const ThinkingControls controls = format->shipped ? format->shipped->controls
                                      : template->has_think_tags
                                          ? CONTROLS_OF_TEMPLATE
                                          : CONTROLS_OF_TEMPLATE_WITHOUT_TAGS;
    Chat chat;
    const bool ok =
        chat_read(example, controls, is_prompt, &chat, error) &&
        encode(&(Encoding){format, &chat, .workspace = out->workspace, error}, template);
    samples_end(&out->workspace->samples);
    chat_free(&chat);
    return ok;
}
