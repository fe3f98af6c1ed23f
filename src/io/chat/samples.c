#include "io/chat/samples.h"

#include <stdlib.h>

#include "base/utf8.h"
#include "io/tokenizer/internal.h"

enum { MAX_CONVERSATION_TOKENS = 1 << 28 };

void samples_begin(SampleBuilder *b, const Markers *markers, Encoder *encoder, Conversation *out) {
    b->markers = markers;
    b->encoder = encoder;
    b->out = out;
    b->first = b->restarts.size = out->tokens.count = out->samples = 0;
    rendered_buffer_truncate(&b->text, 0);
}

void samples_end(SampleBuilder *b) {
    Conversation *out = b->out;
    out->ends = grow(out->ends, out->samples, sizeof *out->ends);
    out->ends[out->samples++] = b->first = out->tokens.count;
}

void samples_free(SampleBuilder *b) {
    rendered_buffer_free(&b->text);
    bytes_free(&b->restarts);
    tokens_free(&b->fresh);
}

static bool starts_with_typed_marker(const Markers *markers, Rendered text) {
    for (size_t i = 0; i < markers->texts.count; i++) {
        const char *marker = markers->texts.items[i];
        if (text.size > 1 && text.bytes[1] == marker[1] &&
            bytes_start_with(text.bytes, text.size, marker) &&
            !rendered_is_from_template(rendered_part(text, 0, strlen(marker))))
            return true;
    }
    return false;
}

// Encodes into `fresh`. The text is cut inside each marker that comes from the data, so that the
// marker is not encoded as a special token.
static bool encode(SampleBuilder *b, Rendered text, Error *error) {
    const bool *starts = b->markers->starts;
    size_t done = 0;
    b->fresh.count = 0;
    for (size_t at = 0; at < text.size; at++) {
        if (!starts[(uint8_t)text.bytes[at]] ||
            !starts_with_typed_marker(b->markers, rendered_from(text, at)))
            continue;
        const size_t cut = at + utf8_size((uint8_t)text.bytes[at]);
        if (!encoder_encode(b->encoder, text.bytes + done, cut - done, &b->fresh, error))
            return false;
        done = cut;
    }
    return encoder_encode(b->encoder, text.bytes + done, text.size - done, &b->fresh, error);
}

// Adds `count` tokens to the sample, sets their loss mask, and returns where to write their ids.
// The first token of a sample never has loss, since nothing predicts it.
static int32_t *extend(SampleBuilder *b, size_t count, bool has_loss) {
    Conversation *out = b->out;
    const size_t before = out->tokens.count;
    tokens_reserve(&out->tokens, count + 1);
    out->tokens.count += count;
    if (b->mask_capacity <= out->tokens.count) {
        b->mask_capacity = 2 * out->tokens.count + 1;
        out->loss_mask = reallocate(out->loss_mask, b->mask_capacity, sizeof(bool));
    }
    memset(out->loss_mask + before, has_loss, count);
    out->loss_mask[b->first] = false;
    return out->tokens.ids + before;
}

static void append_fresh(SampleBuilder *b, size_t skipped, bool has_loss) {
    const size_t count = b->fresh.count - skipped;
    if (count)
        memcpy(extend(b, count, has_loss), b->fresh.ids + skipped, count * sizeof(int32_t));
}

static Restart last_restart(const SampleBuilder *b) {
    return b->restarts.size ? ((const Restart *)(b->restarts.data + b->restarts.size))[-1]
                            : (Restart){0};
}

// `fresh` holds the tokens of a text that starts at `restart`. If they begin with the tokens that
// the sample already has from there on, this appends the remaining ones and returns true.
static bool continue_with_fresh(SampleBuilder *b, Restart restart, bool has_loss) {
    const Tokens *tokens = &b->out->tokens;
    const size_t known = tokens->count - b->first - restart.token;
    if (known > b->fresh.count || (known && memcmp(tokens->ids + tokens->count - known,
                                                   b->fresh.ids, known * sizeof(int32_t)) != 0))
        return false;
    append_fresh(b, known, has_loss);
    return true;
}

// Returns whether the token `id`, whose text starts at `at`, may be a Restart. A marker may,
// because the tokenizer splits its input at added tokens. So may any token of the `bytes`
// tokenizer. For tokenizers that lack the template's markers, a < at the start of a line also
// qualifies, because the pre-tokenizers' regexes all start a new word there.
static bool can_restart(const SampleBuilder *b, int32_t id, const char *at) {
    const Tokenizer *tokenizer = encoder_tokenizer(b->encoder);
    const Tokens *ids = &b->markers->ids;
    for (size_t i = 0; i < ids->count; i++)
        if (ids->ids[i] == id)
            return true;
    return tokenizer->is_bytes ||
           (tokenizer->pre.count && !tokenizer->pre.adds_space && at[-1] == '\n' && *at == '<');
}

// Records the last possible Restart in the sample, by walking back over its tokens and their text
// together. A normalizer may have changed the text, so the walk gives up at a token whose bytes
// differ from the text.
static void add_restart(SampleBuilder *b) {
    const Restart last = last_restart(b);
    const Rendered text = rendered_buffer_text(&b->text);
    size_t offset = text.size, size;
    for (size_t token = b->out->tokens.count - b->first; token-- > last.token + 1;) {
        const int32_t id = b->out->tokens.ids[b->first + token];
        const char *bytes = tokenizer_text(encoder_tokenizer(b->encoder), id, &size);
        if (size >= offset || memcmp(text.bytes + (offset -= size), bytes, size) != 0)
            return;
        if (can_restart(b, id, text.bytes + offset) && (*bytes & 0xC0) != 0x80) {
            bytes_append(&b->restarts, &(Restart){offset, offset + size, token}, sizeof(Restart));
            return;
        }
    }
}

bool samples_add_prompt(SampleBuilder *b, Rendered prompt, Error *error) {
    const Rendered before = rendered_buffer_text(&b->text);
    const size_t shared = rendered_common_prefix(before, prompt);
    while (last_restart(b).end > shared)
        b->restarts.size -= sizeof(Restart);
    const Restart restart = last_restart(b);
    if (!encode(b, rendered_from(prompt, restart.offset), error))
        return false;
    if (shared < before.size || !continue_with_fresh(b, restart, false)) {
        const size_t previous = b->first;
        if (b->out->tokens.count > MAX_CONVERSATION_TOKENS)
            return fail_input(error,
                              "the chat template gives each reply a sample of its own, and "
                              "together these have too many tokens; shorten the conversation");
        samples_end(b);
        int32_t *kept = extend(b, restart.token, false);
        memcpy(kept, b->out->tokens.ids + previous, restart.token * sizeof(int32_t));
        append_fresh(b, 0, false);
    }
    rendered_buffer_truncate(&b->text, restart.offset);
    rendered_buffer_append(&b->text, rendered_from(prompt, restart.offset));
    add_restart(b);
    return true;
}

// Encoding the joined text may give a token that spans the start of `text`. In that case, `text` is
// encoded alone, as a model would generate it, and no Restart is added. The next call of
// samples_add_prompt() then encodes across the join, sees that the tokens differ, and starts a new
// sample.
bool samples_append(SampleBuilder *b, Rendered text, bool has_loss, Error *error) {
    const Restart restart = last_restart(b);
    rendered_buffer_append(&b->text, text);
    if (!encode(b, rendered_from(rendered_buffer_text(&b->text), restart.offset), error))
        return false;
    if (!continue_with_fresh(b, restart, has_loss))
        return samples_append_alone(b, text, has_loss, error);
    add_restart(b);
    return true;
}

bool samples_append_alone(SampleBuilder *b, Rendered text, bool has_loss, Error *error) {
    if (!encode(b, text, error))
        return false;
    append_fresh(b, 0, has_loss);
    return true;
}
