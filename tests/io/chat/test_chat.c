// Tests the shipped chat templates, and the shapes that a line may have.
#include "io/chat/messages.h"
#include "support/conversations.h"

#define BOS "<｜begin▁of▁sentence｜>"
#define EOS "<｜end▁of▁sentence｜>"

#define TWO_TURNS LINE(SAY("system", "S") "," EXCHANGE "," USER("V") "," REPLY("B"))
#define TWO_CALLS CALLS(CALL("{'x': 'é', 'y': [1]}") "," CALL("{}"))
#define TOOL_ROUND USER("U") "," TWO_CALLS "," TOOL("1") "," TOOL("2") "," REPLY("A")

static const char *const FORMATS[] = {"glm-5",         "glm-5.1",       "glm-5.2", "deepseek-v3",
                                      "deepseek-v3.1", "deepseek-v3.2", "chatml"};

// One tokenizer has every format's markers.
static Tokenizer *tokenizer;

static int set_up(void **state) {
    const int status = enter_scratch_folder(state);
    const char *specials = GLM_SPECIALS " <|im_start|> <|im_end|> " DEEPSEEK_SPECIALS THINKING;
    json_t *json = tokenizer_json("a+b \n+\n", specials); // a reply could merge with its prompt
    write_json_file("tokenizer.json", json);
    json_decref(json);
    assert_ok(tokenizer = tokenizer_open("tokenizer.json", NULL, &error));
    return status;
}

static int tear_down(void **state) {
    tokenizer_close(tokenizer);
    return leave_scratch_folder(state);
}

#define CHAT_TEST(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

static Conversation encoded(const char *name, const char *line, bool is_prompt) {
    Conversation conversation;
    assert_ok(encode_line(tokenizer, name, line, is_prompt, &conversation, &error));
    return conversation;
}

static const char *shown(Conversation conversation) {
    return conversation_shown(tokenizer, conversation);
}

static const char *trained(const char *name, const char *line) {
    return shown(encoded(name, line, false));
}

static const char *prompted(const char *name, const char *line) {
    return shown(encoded(name, line, true));
}

static void only_replies_and_their_stops_are_learned(void **state) {
    assert_string_equal(trained("glm-5.1", TWO_TURNS),
                        "[gMASK]<sop><|system|>S<|user|>U<|assistant|></think>«A<|user|>»"
                        "V<|assistant|></think>«B<|user|>»");
    assert_string_equal(trained("glm-5", TWO_TURNS), trained("glm-5.1", TWO_TURNS));
    assert_string_equal(trained("glm-5.2", TWO_TURNS),
                        "[gMASK]<sop><|system|>S<|user|>U<|assistant|><think></think>«A<|user|>»"
                        "V<|assistant|><think></think>«B<|user|>»");
    assert_string_equal(trained("deepseek-v3", TWO_TURNS),
                        BOS "S<｜User｜>U<｜Assistant｜>«A" EOS "»"
                            "<｜User｜>V<｜Assistant｜>«B" EOS "»");
    assert_string_equal(trained("deepseek-v3.1", TWO_TURNS),
                        BOS "S<｜User｜>U<｜Assistant｜></think>«A" EOS "»"
                            "<｜User｜>V<｜Assistant｜></think>«B" EOS "»");
    assert_string_equal(trained("deepseek-v3.2", TWO_TURNS), trained("deepseek-v3.1", TWO_TURNS));
    assert_string_equal(trained("chatml", TWO_TURNS),
                        "<|im_start|>system\nS<|im_end|>\n"
                        "<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n«A<|im_end|>»\n"
                        "<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n«B<|im_end|>»\n");
}

static void a_reply_ends_with_one_of_its_formats_stops(void **state) {
    for (size_t f = 0; f < COUNT_OF(FORMATS); f++) {
        const Conversation c = encoded(FORMATS[f], LINE(USER("U") "," REPLY("")), false);
        ChatFormat *format = chat_format_open(FORMATS[f], tokenizer, &(Error){0});
        const char *stop = text_of("%s", *chat_stops(format));
        chat_format_close(format);
        int loss_mask = 0;
        for (size_t i = 0; i < c.tokens.count; i++) {
            loss_mask += c.loss_mask[i];
            if (c.loss_mask[i])
                assert_int_equal(c.tokens.ids[i], tokenizer_added_token(tokenizer, stop));
        }
        assert_int_equal(loss_mask, 1);
    }
    assert_contains(trained("glm", LINE(EXCHANGE "," SAY("system", "S"))), "«A<|user|>»");
}

static void none_writes_only_the_messages_and_eos(void **state) {
    assert_string_equal(trained("none", TWO_TURNS), "S\n\nU«A<|endoftext|>»V«B<|endoftext|>»");
    assert_string_equal(trained("none", "{'prompt': 'a', 'completion': 'b'}"), "a«b<|endoftext|>»");
    assert_string_equal(prompted("none", LINE(EXCHANGE)), "U");
}

static void a_late_system_message_is_not_in_an_earlier_prompt(void **state) {
    assert_string_equal(
        trained("deepseek-v3",
                LINE(EXCHANGE "," SAY("developer", "S") "," USER("V") "," REPLY("B"))),
        BOS "<｜User｜>U<｜Assistant｜>«A" EOS "» || " BOS "S<｜User｜>U<｜Assistant｜>A" EOS
            "<｜User｜>V<｜Assistant｜>«B" EOS "»");
}

static void glm_stops_a_call_at_the_observation(void **state) {
    assert_string_equal(
        trained("glm-5.1", LINE(TOOL_ROUND)),
        "[gMASK]<sop><|user|>U<|assistant|></think>«<tool_call>f<arg_key>x</arg_key><arg_value>é"
        "</arg_value><arg_key>y</arg_key><arg_value>[1]</arg_value></tool_call><tool_call>f"
        "</tool_call><|observation|>»<tool_response>1</tool_response><tool_response>2"
        "</tool_response><|assistant|></think>«A<|user|>»");
    assert_contains(trained("glm-5.1", LINE(USER("U") "," CALLS(CALL("{}")))),
                    "</tool_call><|observation|>»");
    assert_contains(trained("glm-5.1", LINE_WITH(TOOLS, EXCHANGE)),
                    "<tools>\n{\"name\": \"f\"}\n</tools>");
    assert_contains(trained("glm-5", LINE_WITH(TOOLS, EXCHANGE)),
                    "<tools>\n{\"type\": \"function\", \"function\": {\"name\": \"f\", "
                    "\"strict\": true}}\n</tools>");
}

static void deepseek_and_chatml_call_tools(void **state) {
    assert_string_equal(
        trained("deepseek-v3", LINE(TOOL_ROUND)),
        BOS "<｜User｜>U<｜Assistant｜>«<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function"
            "<｜tool▁sep｜>f\n```json\n{\"x\": \"é\", \"y\": [1]}\n```<｜tool▁call▁end｜>\n"
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{}\n```<｜tool▁call▁end｜>"
            "<｜tool▁calls▁end｜>" EOS "»<｜tool▁outputs▁begin｜><｜tool▁output▁begin｜>1"
            "<｜tool▁output▁end｜>\n<｜tool▁output▁begin｜>2<｜tool▁output▁end｜>"
            "<｜tool▁outputs▁end｜>«A" EOS "»");
    assert_string_equal(
        trained("deepseek-v3.1", LINE(TOOL_ROUND)),
        BOS "<｜User｜>U<｜Assistant｜></think>«<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f"
            "<｜tool▁sep｜>{\"x\": \"é\", \"y\": [1]}<｜tool▁call▁end｜><｜tool▁call▁begin｜>f"
            "<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>" EOS "»"
            "<｜tool▁output▁begin｜>1<｜tool▁output▁end｜><｜tool▁output▁begin｜>2"
            "<｜tool▁output▁end｜>«A" EOS "»");
    assert_string_equal(
        trained("chatml", LINE(TOOL_ROUND)),
        "<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n«<tool_call>\n{\"name\": \"f\", "
        "\"arguments\": {\"x\": \"é\", \"y\": [1]}}\n</tool_call>\n<tool_call>\n{\"name\": \"f\", "
        "\"arguments\": {}}\n</tool_call><|im_end|>»\n<|im_start|>user\n<tool_response>\n1\n"
        "</tool_response>\n<tool_response>\n2\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n«A<|im_end|>»\n");
    const char *listed = trained("chatml", LINE_WITH(TOOLS, SAY("system", "S") "," EXCHANGE));
    assert_contains(listed, "<|im_start|>system\nS\n\n# Tools");
    assert_contains(listed, "</tool_call><|im_end|>\n<|im_start|>user\nU");
}

// The expected text is Python's json.dumps() with ensure_ascii=False.
static void arguments_are_written_as_python_writes_them(void **state) {
    assert_contains(trained("chatml", LINE(USER("U") "," CALLS(CALL(
                                          "{'z': [0.1, 1e2, 1e15, 1e16, 1e-4, 1e-5, -0.0, 7, null, "
                                          "true], 'a': '\\u0000\\u001F\\n\\/\\\\\\u5929'}")))),
                    "{\"z\": [0.1, 100.0, 1000000000000000.0, 1e+16, 0.0001, 1e-05, -0.0, 7, null, "
                    "true], \"a\": \"\\u0000\\u001f\\n/\\\\天\"}");
}

static void reasoning_is_learned_in_every_turn(void **state) {
    const char *line = LINE(USER("U") "," REASONED("R", "A") "," USER("V") "," REASONED("Q", "B"));
    assert_string_equal(trained("glm-5.2", line),
                        "[gMASK]<sop><|system|>Reasoning Effort: Max<|user|>U<|assistant|><think>"
                        "«R</think>A<|user|>»V<|assistant|><think>«Q</think>B<|user|>»");
    assert_string_equal(trained("deepseek-v3.1", line),
                        BOS "<｜User｜>U<｜Assistant｜><think>«R</think>A" EOS "»"
                            "<｜User｜>V<｜Assistant｜><think>«Q</think>B" EOS "»");
    assert_contains(trained("chatml", line), "assistant\n«<think>\nR\n</think>\n\nA<|im_end|>»");
    assert_contains(trained("deepseek-v3", LINE(USER("U") "," REPLY("<think>R</think>A"))),
                    "<｜Assistant｜>«<think>R</think>A" EOS "»");
}

static void a_line_may_choose_its_mode(void **state) {
    assert_string_equal(prompted("glm-5.1", LINE(USER("U"))),
                        "[gMASK]<sop><|user|>U<|assistant|></think>");
    assert_string_equal(prompted("glm-5.1", LINE_WITH("'enable_thinking': true", USER("U"))),
                        "[gMASK]<sop><|user|>U<|assistant|><think>");
    assert_string_equal(
        prompted("deepseek-v3.1",
                 LINE_WITH("'chat_template_kwargs': {'thinking': true}", USER("U"))),
        BOS "<｜User｜>U<｜Assistant｜><think>");
    assert_contains(trained("glm-5.1", LINE_WITH("'enable_thinking': true", EXCHANGE)),
                    "<think>«</think>A<|user|>»");
    assert_contains(trained("glm-5.2", LINE_WITH("'reasoning_effort': 'high'",
                                                 USER("U") "," REASONED("R", "A"))),
                    "<|system|>Reasoning Effort: High<|user|>");
}

static void every_shape_of_a_line_reads_the_same(void **state) {
    static const char *const SAME[][2] = {
        {LINE(EXCHANGE), "{'prompt': 'U', 'completion': 'A', 'id': 7}"},
        {LINE(EXCHANGE), "{'prompt': [" USER("U") "], 'completion': [" REPLY("A") "]}"},
        {LINE(EXCHANGE), LINE(SAY("User", "U") "," SAY("ASSISTANT", "A"))},
        {LINE(EXCHANGE), LINE(USER("U") "," REPLY("\\u3000 A\\r\\n"))},
        {LINE(EXCHANGE),
         LINE_WITH("'tools': null, 'completion': null",
                   USER("U") ", {'role': 'assistant', 'content': 'A', 'tool_calls': [], "
                             "'reasoning_content': '', 'weight': 1}")},
        {LINE(USER("ab") "," REPLY("A")),
         LINE("{'role': 'user', 'content': [{'type': 'text', 'text': 'a'}, 'b']}," REPLY("A"))},
        {LINE(USER("U") "," REASONED("R", "A")), LINE(USER("U") "," REPLY("<think>R</think>A"))},
        {LINE(USER("U") "," REASONED("R", "A")), LINE(USER("U") "," REPLY("R</think>A"))},
        {LINE(USER("U") "," REASONED("R", "A")),
         LINE(USER("U") ", {'role': 'assistant', 'reasoning': 'R', 'content': 'A'}")},
        {LINE(USER("U") "," CALLS(CALL("{'x': 1}"))),
         LINE(USER("U") "," CALLS("{'name': 'f', 'arguments': '{\\'x\\':1}'}"))},
        {LINE_WITH(TOOLS, EXCHANGE), LINE_WITH("'tools': '[{\\'name\\': \\'f\\'}]'", EXCHANGE)},
    };
    for (size_t i = 0; i < COUNT_OF(SAME); i++) {
        assert_string_equal(trained("glm-5.1", SAME[i][1]), trained("glm-5.1", SAME[i][0]));
        json_t *line = parse_line(SAME[i][1]);
        assert_true(chat_is_example(line));
        json_decref(line);
    }
    json_t *document = parse_line("{'text': 'T', 'prompt': 'P', 'messages': null}");
    assert_false(chat_is_example(document));
    json_decref(document);
}

static void a_reply_may_be_left_unlearned(void **state) {
    const char *expected = "[gMASK]<sop><|user|>U<|assistant|></think>A<|user|>"
                           "V<|assistant|></think>«B<|user|>»";
    assert_string_equal(
        trained("glm", "{'prompt': [" EXCHANGE "," USER("V") "], 'completion': 'B'}"), expected);
    const char *weighted = LINE(
        USER("U") ", {'role': 'assistant', 'content': 'A', 'weight': 0}," USER("V") "," REPLY("B"));
    assert_string_equal(trained("glm", weighted), expected);
    const char *also_marked =
        LINE(USER("U") ", {'role': 'assistant', 'content': 'A', 'weight': 0, 'train': false},"
                       "{'role': 'user', 'content': 'V', 'train': false},"
                       "{'role': 'assistant', 'content': 'B', 'train': true}");
    assert_string_equal(trained("glm", also_marked), expected);
}

static const char *random_text(uint64_t *seed) {
    static const char *const WORDS[] = {"a", "b",        " ", "\\n",       "天",
                                        "<", "<|user|>", EOS, "<|im_end|>"};
    const char *text = "";
    for (int64_t n = draw(seed, 0, 4); n > 0; n--)
        text = text_of("%s%s", text, WORDS[draw(seed, 0, COUNT_OF(WORDS) - 1)]);
    return text;
}

// The prompt for each reply must equal the training ids up to that reply's first target.
static void check_prompts(const char *format, uint64_t *seed) {
    const bool is_v3 = strcmp(format, "deepseek-v3") == 0;
    const bool thinks = !is_v3 && draw(seed, 0, 1);
    const bool may_call = strcmp(format, "deepseek-v3.2") != 0 && !(thinks && format[0] == 'd');
    Conversation is_prompt[6];
    size_t count = 0;
    const char *messages = text_of(SAY("system", "%s"), random_text(seed));
    for (bool called = false; count < COUNT_OF(is_prompt); count++) {
        messages =
            text_of("%s," SAY("%s", "%s"), messages, called ? "tool" : "user", random_text(seed));
        called = may_call && draw(seed, 0, 1);
        messages =
            text_of("%s, {'role': 'assistant', 'content': '%s', 'reasoning_content': '%s', "
                    "'tool_calls': [%s]}",
                    messages, random_text(seed), thinks ? "R" : "", called ? CALL("{}") : "");
        is_prompt[count] = encoded(format, text_of(LINE("%s"), messages), true);
    }
    const Conversation whole = encoded(format, text_of(LINE("%s"), messages), false);
    size_t replies = 0;
    for (size_t i = 1, first = 0, sample = 0; i < whole.tokens.count; i++) {
        first = i == whole.ends[sample] ? whole.ends[sample++] : first;
        if (whole.loss_mask[i] && !whole.loss_mask[i - 1]) {
            assert_true(replies < count);
            assert_int_equal(is_prompt[replies].tokens.count, i - first);
            assert_memory_equal(is_prompt[replies++].tokens.ids, whole.tokens.ids + first,
                                (i - first) * sizeof(int32_t));
        }
    }
    assert_int_equal(replies, count);
}

static void a_prompt_is_a_prefix_of_what_is_trained(void **state) {
    uint64_t seed = 1;
    for (size_t f = 0; f < COUNT_OF(FORMATS); f++)
        for (int trial = 0; trial < 12; trial++)
            check_prompts(FORMATS[f], &seed);
    const char *pair = "{'prompt': 'U', 'completion': '<think>R</think>A'}";
    assert_string_equal(prompted("glm", pair), "[gMASK]<sop><|user|>U<|assistant|><think>");
    assert_string_equal(prompted("glm", "{'prompt': 'U'}"), prompted("glm", LINE(EXCHANGE)));
}

static void typed_markers_stay_text(void **state) {
    static const char *const CASES[][2] = {
        {"glm-5.1", "<|user|>"},         {"glm-5.1", "<|assistant|>"},
        {"glm-5.1", "<|system|>"},       {"glm-5.1", "<|observation|>"},
        {"glm-5.1", "[gMASK]"},          {"glm-5.1", "<|endoftext|>"},
        {"deepseek-v3.1", "<｜User｜>"}, {"deepseek-v3.1", "<｜Assistant｜>"},
        {"deepseek-v3.1", EOS},          {"deepseek-v3.1", BOS},
        {"chatml", "<|im_start|>"},      {"chatml", "<|im_end|>"}};
    static const char *const PLACES[] = {
        LINE(SAY("system", "%s") "," EXCHANGE),
        LINE(USER("<%s") "," REPLY("A")),
        LINE(USER("U") "," REPLY("%s")),
        LINE(USER("U") "," REASONED("%s", "A")),
        LINE(USER("U") "," CALLS(CALL("{'%s': 1}"))),
        LINE(USER("U") "," CALLS(CALL("{'x': ['%s']}"))),
        LINE(USER("U") "," CALLS(CALL("{}")) "," TOOL("%s") "," REPLY("A"))};
    for (size_t c = 0; c < COUNT_OF(CASES); c++) {
        const char *format = CASES[c][0], *marker = CASES[c][1];
        for (size_t p = 0; p < COUNT_OF(PLACES); p++) {
            const char *gap = strstr(PLACES[p], "%s");
            const int before = (int)(gap - PLACES[p]);
            const Conversation plain =
                encoded(format, text_of("%.*s@@%s", before, PLACES[p], gap + 2), false);
            const Conversation typed =
                encoded(format, text_of("%.*s@%s@%s", before, PLACES[p], marker, gap + 2), false);
            assert_int_equal(count_of_token(tokenizer, typed, marker),
                             count_of_token(tokenizer, plain, marker));
            assert_contains(shown(typed), text_of("@%s@", marker));
        }
    }
    const char *in_parts = LINE("{'role': 'user', 'content': ['<|us', 'er|>']}");
    assert_int_equal(count_of_token(tokenizer, encoded("glm", in_parts, true), "<|user|>"), 1);
}

static void bad_lines_are_refused(void **state) {
    static const char *const CASES[][3] = {
        {"glm", "{'prompt': 'U'}", "expected `messages`, or `prompt` and `completion`"},
        {"glm", "{'messages': []}", "at least one message"},
        {"glm", "{'messages': 'U'}", "`messages` must be a list"},
        {"glm", "{'prompt': 7, 'completion': 'A'}", "`prompt` must be a string or a list"},
        {"glm", LINE_WITH("'completion': 'A'", EXCHANGE), "both `messages` and `completion`"},
        {"glm", LINE_WITH("'system': 'S'", EXCHANGE), "no chat format supports `system`"},
        {"glm", LINE(USER("U")), "no assistant reply to train on"},
        {"glm", LINE("7"), "message 1: expected an object with `role`"},
        {"glm", LINE(USER("U") "," SAY("gpt", "A")), "message 2: the role is 'gpt'"},
        {"glm", LINE(USER("U") ", {'role': 'assistant', 'content': null}"), "no `content`"},
        {"glm", LINE("{'role': 'user', 'content': 7}"), "`content` must be a string"},
        {"glm", LINE("{'role': 'user', 'content': [{'type': 'image'}]}"), "part 1: its type is"},
        {"glm", LINE("{'role': 'user', 'content': 'U', 'weight': 1}"), "only replies"},
        {"glm", LINE("{'role': 'assistant', 'content': 'A', 'weight': 0.5}"), "must be 0 or 1"},
        {"glm", LINE("{'role': 'assistant', 'content': 'A', 'loss': false}"), "`loss` does not"},
        {"glm", LINE("{'role': 'assistant', 'content': 'A', 'masked': true}"), "\"weight\": 0"},
        {"glm", LINE("{'role': 'user', 'reasoning': 'R'}"), "only a reply can have `reasoning`"},
        {"glm", LINE("{'role': 'assistant', 'reasoning': 'R', 'thinking': 'Q'}"), "contradicts"},
        {"glm", LINE(USER("U") "," TOOL("1") "," REPLY("A")), "message 2: a tool's output must"},
        {"glm", LINE(USER("U") "," CALLS("{'name': 'f'}")), "tool call 1: `arguments` must be"},
        {"glm", LINE(USER("U") "," CALLS(CALL("'[1]'"))), "not a JSON object"},
        {"glm", LINE_WITH("'tools': [{}]", EXCHANGE), "tool 1: expected an object with a `name`"},
        {"glm", LINE_WITH("'tools': '[{'", EXCHANGE), "not JSON"},
        {"glm", LINE_WITH("'enable_thinking': 1", EXCHANGE), "true or false"},
        {"glm", LINE_WITH("'enable_thinking': false", USER("U") "," REASONED("R", "A")),
         "message 2: it has reasoning"},
        {"glm", LINE_WITH("'chat_template_kwargs': {'clear_thinking': true}", EXCHANGE),
         "does not support `clear_thinking`"},
        {"glm-5.1", LINE_WITH("'reasoning_effort': 'high'", EXCHANGE), "does not support"},
        {"glm-5.2", LINE_WITH("'reasoning_effort': 'low'", EXCHANGE), "high or max"},
        {"glm-5.2", LINE_WITH("'reasoning_effort': 'max'", EXCHANGE), "needs reasoning"},
        {"chatml", LINE_WITH("'enable_thinking': true", EXCHANGE), "has no thinking mode"},
        {"deepseek-v3", LINE_WITH(TOOLS, EXCHANGE), "do not support `tools`"},
        {"deepseek-v3", LINE(USER("U") "," REASONED("R", "A")), "does not support reasoning"},
        {"deepseek-v3.1",
         LINE(USER("U") "," CALLS(CALL("{}")) "," TOOL("1") "," REASONED("R", "A")),
         "message 4: DeepSeek's formats have no reasoning after"},
        {"deepseek-v3.2", LINE(TOOL_ROUND), "message 2: DeepSeek-V3.2's form of tool calls"},
        {"none", LINE(TOOL_ROUND), "neither tools nor reasoning"},
        {"llama", LINE(EXCHANGE), "data.chat: 'llama' is not one of auto, glm, deepseek, glm-5,"},
    };
    Conversation conversation;
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_refused(
            encode_line(tokenizer, CASES[i][0], CASES[i][1], false, &conversation, &error),
            CASES[i][2]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        CHAT_TEST(only_replies_and_their_stops_are_learned),
        CHAT_TEST(a_reply_ends_with_one_of_its_formats_stops),
        CHAT_TEST(none_writes_only_the_messages_and_eos),
        CHAT_TEST(a_late_system_message_is_not_in_an_earlier_prompt),
        CHAT_TEST(glm_stops_a_call_at_the_observation),
        CHAT_TEST(deepseek_and_chatml_call_tools),
        CHAT_TEST(arguments_are_written_as_python_writes_them),
        CHAT_TEST(reasoning_is_learned_in_every_turn),
        CHAT_TEST(a_line_may_choose_its_mode),
        CHAT_TEST(every_shape_of_a_line_reads_the_same),
        CHAT_TEST(a_reply_may_be_left_unlearned),
        CHAT_TEST(a_prompt_is_a_prefix_of_what_is_trained),
        CHAT_TEST(typed_markers_stay_text),
        CHAT_TEST(bad_lines_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
