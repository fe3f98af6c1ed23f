#include "run/infer/prompts.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "io/chat/keys.h"
#include "io/data/json_lines.h"
#include "io/data/rows.h"

// Takes ownership of the tokens.
static bool add(Prompts *prompts, Tokens tokens, bool is_chat, Error *error) {
    prompts->items = grow(prompts->items, prompts->count, sizeof *prompts->items);
    prompts->items[prompts->count++] = (Prompt){tokens, is_chat};
    prompts->longest = tokens.count > prompts->longest ? tokens.count : prompts->longest;
    for (size_t i = 0; i < tokens.count; i++) {
        if (tokens.ids[i] >= prompts->vocab_size)
            return fail_input(error,
                              "the prompt has the token %d, but model.vocab_size is %lld; check "
                              "that data.tokenizer is the model's tokenizer",
                              tokens.ids[i], (long long)prompts->vocab_size);
    }
    return true;
}

// Returns the token for an empty prompt: BOS, or else the EOS that training puts between documents.
static int32_t start_token(const Prompts *prompts) {
    const Tokenizer *tokenizer = encoder_tokenizer(prompts->encoder);
    return tokenizer_is_bytes(tokenizer)          ? NO_TOKEN
           : tokenizer_bos(tokenizer) != NO_TOKEN ? tokenizer_bos(tokenizer)
                                                  : tokenizer_eos(tokenizer);
}

bool prompts_add_text(Prompts *prompts, const char *text, Error *error) {
    Tokens tokens = {0};
    const Tokens *prefix = tokenizer_prefix(encoder_tokenizer(prompts->encoder));
    for (size_t i = 0; i < prefix->count; i++)
        tokens_append(&tokens, prefix->ids[i]);
    const bool is_empty = !*text && !prefix->count;
    if (is_empty && start_token(prompts) != NO_TOKEN)
        tokens_append(&tokens, start_token(prompts));
    else if (is_empty)
        text = "\n";
    if (encoder_encode(prompts->encoder, text, strlen(text), &tokens, error))
        return add(prompts, tokens, false, error);
    tokens_free(&tokens);
    return fail_with_context(error, "the prompt");
}

static bool add_conversation(Prompts *prompts, const json_t *example, Error *error) {
    if (!prompts->chat)
        prompts->chat =
            chat_format_open(prompts->chat_name, encoder_tokenizer(prompts->encoder), error);
    Conversation conversation = {0};
    bool ok = prompts->chat &&
              chat_encode(prompts->chat, prompts->encoder, example, true, &conversation, error);
    if (ok) {
        ok = add(prompts, conversation.tokens, true, error);
        conversation.tokens = (Tokens){0};
    }
    conversation_free(&conversation);
    return ok;
}

static bool add_message(json_t *messages, const char *role, const char *content, Error *error) {
    return json_array_append_new(messages,
                                 json_pack("{s:s, s:s}", "role", role, "content", content)) == 0 ||
           fail_input(error, "the %s message is not UTF-8", role);
}

bool prompts_add_user_message(Prompts *prompts, const char *system, const char *question,
                              bool thinks, Error *error) {
    json_t *messages = json_array();
    json_t *example = json_pack("{s:o, s:o*}", "messages", messages, "enable_thinking",
                                thinks ? json_true() : NULL);
    const bool ok = (!system || add_message(messages, "system", system, error)) &&
                    add_message(messages, "user", question, error) &&
                    add_conversation(prompts, example, error);
    json_decref(example);
    return ok;
}

static bool add_example(Prompts *prompts, json_t *example, Error *error) {
    bool is_text_named;
    if (prompts->data && !row_convert(prompts->data, example, ROW_PROMPT, &is_text_named, error))
        return false;
    if (json_object_get(example, "prompt") || json_object_get(example, "messages"))
        return (!prompts->data ||
                chat_normalize(example, &prompts->data->ignore_keys, true, error)) &&
               add_conversation(prompts, example, error);
    const char *text = json_get_string(example, "text");
    return text ? prompts_add_text(prompts, text, error)
                : fail_input(error, "it has no text, prompt or messages; data.columns=prompt:NAME "
                                    "names the column of the prompt");
}

static bool add_line(Prompts *prompts, StringView line, Error *error) {
    json_t *example = line_parse(line, error);
    const bool ok = example && add_example(prompts, example, error);
    json_decref(example);
    return ok;
}

bool prompts_add_file(Prompts *prompts, const char *path, Error *error) {
    RowFormat format;
    RowReader reader = {0};
    Bytes lines = {0};
    int64_t row;
    bool ok =
        row_format_find(path, DATA_AUTO, &format, error) && rows_open(&reader, path, format, error);
    while (ok && !reader.has_ended &&
           (ok = rows_read(&reader, STREAM_BLOCK, &lines, &row, error))) {
        for (StringView rest = {lines.data, lines.size}; ok && rest.size; row++) {
            const StringView line = line_next(&rest);
            ok = !line.size || add_line(prompts, line, error) ||
                 fail_at_row(path, format, row, error);
        }
    }
    rows_close(&reader);
    bytes_free(&lines);
    return ok && (prompts->count || fail_input(error, "%s has no prompts", path));
}

void prompts_free(Prompts *prompts) {
    for (size_t i = 0; i < prompts->count; i++)
        tokens_free(&prompts->items[i].tokens);
    free(prompts->items);
    chat_format_close(prompts->chat);
}
