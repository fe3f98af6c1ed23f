// The fuzzer's readers of conversations and of chat templates.
#include "fuzz/fuzz.h"
#include "io/chat/shipped_templates.h"
#include "io/data/json_lines.h"
#include "support/conversations.h"

// The encoder is cached, since creating it is the slowest part.
static Encoder *shared_encoder(void) {
    static Encoder *encoder;
    if (!encoder)
        encoder = encoder_create(tokenizer_open(FIXTURES "/data_v1", NULL, &(Error){0}));
    return encoder;
}

// Returns whether the example gives either a prompt or samples.
static bool encode(const ChatFormat *format, const json_t *example, Error *error) {
    Conversation c = {0};
    const bool prompts = chat_encode(format, shared_encoder(), example, true, &c, error);
    REQUIRE(!prompts || c.samples == 1);
    const bool trains = chat_encode(format, shared_encoder(), example, false, &c, error);
    REQUIRE(!trains || c.ends[c.samples - 1] == c.tokens.count);
    conversation_free(&c);
    return prompts || trains;
}

bool read_chat(Error *error) {
    static ChatFormat *formats[16];
    int64_t size;
    char *text = file_read("chat.jsonl", INT32_MAX, &size, error);
    json_t *example = text ? line_parse((StringView){text, (size_t)size}, error) : NULL;
    const bool is_example =
        example && (chat_is_example(example) || fail_input(error, "no conversation"));
    bool ok = false; // in any format
    for (size_t i = 0; is_example && SHIPPED_TEMPLATES[i].name; i++) {
        REQUIRE(i < COUNT_OF(formats));
        if (!formats[i])
            formats[i] = chat_format_open(SHIPPED_TEMPLATES[i].name,
                                          encoder_tokenizer(shared_encoder()), error);
        ok |= encode(formats[i], example, error);
    }
    json_decref(example);
    free(text);
    return ok;
}

bool read_template(Error *error) {
    static const char *const LINES[] = {
        LINE(SAY("system", "S") "," USER("<|im_end|> é") "," REPLY("\\nA") "," EXCHANGE),
        LINE(USER("U") "," REASONED("R", "A") "," USER("V") "," REPLY("<think>Q</think>")),
        LINE_WITH(TOOLS, USER("U") "," CALLS(CALL("{'x': [1.5]}")) "," TOOL("1") "," REPLY("A"))};
    ChatFormat *format = chat_format_open("chat.jinja", encoder_tokenizer(shared_encoder()), error);
    bool ok = false; // on any line
    for (size_t i = 0; format && i < COUNT_OF(LINES); i++) {
        char *line = string_copy(LINES[i]);
        for (char *at = line; (at = strchr(at, '\''));)
            *at = '"';
        json_t *example = json_loads(line, 0, NULL);
        ok |= encode(format, example, error);
        json_decref(example);
        free(line);
    }
    chat_format_close(format);
    return ok;
}
