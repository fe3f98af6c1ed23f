// Tests the guarantees in docs/reference/chat.md, on small templates that imitate published ones.
#include "support/conversations.h"

#define SPECIALS "<eos> <bos> <u> <a> <s> <t> <end> <call> <extra> <tag> </tag> <|eom_id|>" THINKING

#define EACH(body) "{% for m in messages %}" body "{% endfor %}"
#define PROMPT(text) "{% if add_generation_prompt %}" text "{% endif %}"
#define HEADER "{{ '<' ~ m.role[0] ~ '>' }}"
#define EACH_CALL(body) "{% for c in m.tool_calls or [] %}" body "{% endfor %}"
#define JSON_CALLS EACH_CALL("<call>{{ c.function.name }}{{ c.function.arguments | tojson }}")
#define PLAIN "{{ bos_token }}" EACH(HEADER "{{ m.content }}<end>\n") PROMPT("<a>")
#define TWO_TURNS LINE(EXCHANGE "," USER("V") "," REPLY("B"))
#define ONE_CALL USER("U") "," CALLS(CALL("{'x': 1}"))

static bool try_encode(const char *template, const char *line, bool is_prompt, Conversation *out,
                       const char **shown, Error *error) {
    if (template)
        write_text("chat_template.jinja", template);
    Tokenizer *tokenizer = tokenizer_open(".", NULL, error);
    assert_non_null(tokenizer);
    const bool ok = encode_line(tokenizer, "auto", line, is_prompt, out, error);
    *shown = conversation_shown(tokenizer, *out);
    tokenizer_close(tokenizer);
    return ok;
}

static int set_up(void **state) {
    const int status = enter_scratch_folder(state);
    json_t *json = tokenizer_json("a+b \n+\n", SPECIALS);
    write_json_file("tokenizer.json", json);
    json_decref(json);
    write_text("tokenizer_config.json",
               double_quoted("{'eos_token': '<eos>', 'bos_token': {'content': '<bos>'}}"));
    return status;
}

#define TEMPLATE_TEST(function) \
    cmocka_unit_test_setup_teardown(function, set_up, leave_scratch_folder)

static const char *shown_as(const char *template, const char *line, bool is_prompt) {
    const char *shown;
    assert_ok(try_encode(template, line, is_prompt, &(Conversation){0}, &shown, &error));
    return shown;
}

static void assert_trained(const char *template, const char *line, const char *expected) {
    assert_string_equal(shown_as(template, line, false), expected);
}

static void assert_line_refused(const char *template, const char *line, const char *problem) {
    assert_refused(
        try_encode(template, line, false, &(Conversation){0}, &(const char *){0}, &error), problem);
}

static void turns_that_only_append_share_a_sample(void **state) {
    assert_trained(PLAIN, TWO_TURNS, "<bos><u>U<end>\n<a>«A<end>»\n<u>V<end>\n<a>«B<end>»\n");
    assert_trained(PLAIN, "{'prompt': [" EXCHANGE "," USER("V") "], 'completion': 'B'}",
                   "<bos><u>U<end>\n<a>A<end>\n<u>V<end>\n<a>«B<end>»\n");
    assert_trained(PLAIN, LINE(EXCHANGE "," USER("V")), "<bos><u>U<end>\n<a>«A<end>»\n<u>V<end>\n");
    assert_string_equal(shown_as(PLAIN, LINE(EXCHANGE), true), "<bos><u>U<end>\n<a>");
    assert_trained("{% if messages[0].role != 'system' %}<s>Default<end>{% endif %}" PLAIN,
                   LINE(EXCHANGE), "<s>Default<end><bos><u>U<end>\n<a>«A<end>»\n");
}

// Like Qwen's and Llama's templates, this one fails if there are no messages.
static void a_reply_that_opens_the_conversation_is_context(void **state) {
    assert_trained("{% if messages[0].role != 'system' %}<s>Default<end>{% endif %}" PLAIN,
                   LINE(REPLY("Hi") "," EXCHANGE),
                   "<s>Default<end><bos><a>Hi<end>\n<u>U<end>\n<a>«A<end>»\n");
    assert_trained(PLAIN, LINE(REPLY("Hi")), "<bos><a>Hi<end>\n");
    assert_trained(PLAIN, LINE(SAY("system", "S") "," REPLY("Hi")),
                   "<bos><s>S<end>\n<a>«Hi<end>»\n");
}

static void turns_that_change_get_samples_of_their_own(void **state) {
    assert_trained(EACH(HEADER "{% if loop.last and m.reasoning_content %}<think>"
                               "{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<end>")
                       PROMPT("<a>"),
                   LINE(USER("U") "," REASONED("R", "A") "," USER("V") "," REPLY("B") "," USER(
                       "W") "," REASONED("Q", "C")),
                   "<u>U<end><a>«<think>R</think>A<end>» || "
                   "<u>U<end><a>A<end><u>V<end><a>«B<end>»<u>W<end><a>«<think>Q</think>C<end>»");

    // The system message goes into the last turn, but only if that is the user's.
    assert_trained("{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}<u>"
                   "{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
                   "{{ m.content }}<a>{% else %}{{ m.content }}<eos>{% endif %}{% endfor %}",
                   LINE(SAY("system", "S") "," EXCHANGE "," USER("V") "," REPLY("B")),
                   "<u>SU<a>«A<eos>» || <u>U<a>A<eos><u>SV<a>«B<eos>»");
    assert_trained(EACH(HEADER "{{ m.content }}{{ eos_token if loop.last and m.role == 'assistant' "
                               "else '<end>' }}") PROMPT("<a>"),
                   TWO_TURNS, "<u>U<end><a>«A<eos>» || <u>U<end><a>A<end><u>V<end><a>«B<eos>»");
}

// The first prompt ends with a newline, and its reply starts with one. In the second prompt, these
// two newlines merge into one token, so that prompt needs a sample of its own.
static void a_later_prompt_has_the_ids_that_serving_gives_it(void **state) {
    const char *template = EACH(HEADER "{{ '\\n' ~ m.content }}<end>") PROMPT("<a>{{ '\\n' }}");
    assert_trained(template, LINE(USER("U") "," REPLY("\\n") "," USER("V") "," REPLY("B")),
                   "<u>\nU<end><a>\n«\n<end>» || <u>\nU<end><a>\n\n<end><u>\nV<end><a>\n«B<end>»");
}

static void a_reply_without_an_end_of_turn_stops_at_the_next_marker(void **state) {
    const char *template =
        EACH(HEADER "{{ m.content }}" JSON_CALLS "{{ '</tag>' if m.tool_calls }}") PROMPT("<a>");
    assert_trained(template, TWO_TURNS, "<u>U<a>«A<u>»V<a>«B<u>»");
    assert_trained(template, LINE(ONE_CALL "," TOOL("1") "," REPLY("A")),
                   "<u>U<a>«<call>f{\"x\": 1}</tag><t>»1<a>«A<u>»");
    assert_trained(template, LINE(ONE_CALL), "<u>U<a>«<call>f{\"x\": 1}</tag><t>»");
    assert_trained(EACH("{{ m.role }}: {{ m.content }}\n\n") PROMPT("assistant:"), LINE(EXCHANGE),
                   "user: U\n\nassistant:« A\n\n<eos>»");
}

static void a_prompt_may_open_or_close_the_reasoning(void **state) {
    const char *reasoned = LINE(USER("U") "," REASONED("R", "A")),
               *typed = LINE(USER("U") "," REPLY("<think>R</think>A")),
               *drops = EACH(HEADER "{{ '</think>' if m.role == 'assistant' }}"
                                    "{{ m.content.split('</think>')[-1] }}<end>")
                   PROMPT("<a>{{ '<think>' if thinking else '</think>' }}"),
               *always = EACH(HEADER "{{ m.content }}<end>") PROMPT("<a><think>{{ '\\n' }}");
    assert_trained(drops, LINE(EXCHANGE), "<u>U<end><a></think>«A<end>»");
    assert_trained(drops, reasoned, "<u>U<end><a><think>«R</think>A<end>»");
    assert_trained(drops, typed, "<u>U<end><a><think>«R</think>A<end>»");
    assert_trained(drops, LINE_WITH("'enable_thinking': true", EXCHANGE),
                   "<u>U<end><a><think>«</think>A<end>»");
    assert_string_equal(shown_as(drops, reasoned, true), "<u>U<end><a><think>");
    assert_trained(always, reasoned, "<u>U<end><a><think>\n«R\n</think>\n\nA<end>»");
    assert_trained(always, typed, "<u>U<end><a><think>\n«R</think>A<end>»");
    assert_trained(always, LINE(EXCHANGE), "<u>U<end><a><think>\n«\n</think>\n\nA<end>»");
    assert_trained(EACH(HEADER "{{ m.content }}<end>") PROMPT("<a><tag></tag>"), LINE(EXCHANGE),
                   "<u>U<end><a><tag></tag>«A<end>»");
    assert_line_refused(EACH(HEADER "{{ m.content }}<end>") PROMPT("<a><tag>"), LINE(EXCHANGE),
                        "message 2: the chat template does not write this reply after");
}

static void nothing_is_left_out_in_silence(void **state) {
    const char *calls_only = EACH(HEADER "{{ m.content if not m.tool_calls }}" JSON_CALLS "<end>")
                   PROMPT("<a>"),
               *first_call = EACH(HEADER "{{ m.content }}{{ m.tool_calls[0].function | tojson "
                                         "if m.tool_calls }}<end>") PROMPT("<a>");
    assert_line_refused(PLAIN, LINE(USER("U") "," REASONED("R", "A")), "the reply's reasoning");
    assert_line_refused(PLAIN, LINE(ONE_CALL),
                        "message 2: the chat template leaves out tool call 1");
    assert_line_refused(PLAIN, LINE_WITH(TOOLS, EXCHANGE), "leaves out `tools`");
    assert_line_refused(PLAIN, LINE_WITH("'enable_thinking': true", EXCHANGE), "no thinking mode");
    assert_line_refused(first_call, LINE(USER("U") "," CALLS(CALL("{}") "," CALL("{}"))),
                        "leaves out tool call 2");
    assert_line_refused(
        calls_only,
        LINE(USER("U") ", {'role': 'assistant', 'content': 'A', 'tool_calls': [" CALL("{}") "]}"),
        "the reply's content");
    assert_line_refused(EACH(HEADER "{{ m.content[:9] }}<end>") PROMPT("<a>"),
                        LINE(USER("U") "," REPLY("A long answer")), "content, or part of it");
    assert_line_refused(EACH("{% if m.role != 'system' %}" HEADER "{{ m.content }}<end>{% endif %}")
                            PROMPT("<a>"),
                        LINE(SAY("system", "S") "," EXCHANGE), "leaves out this system message");
    assert_line_refused("{{ 'text' }}", LINE(EXCHANGE), "it does not write the content");
    assert_line_refused("\n{% include 'a' %}", LINE(EXCHANGE),
                        "the chat template: line 2: the tag 'include' is not supported");
}

static void messages_get_the_shape_that_the_template_takes(void **state) {
    const char
        *objects = EACH(HEADER "{{ m.content }}" JSON_CALLS "<end>") PROMPT("<a>"),
        *strings = EACH(HEADER "{% if m.content is none %}" EACH_CALL(
            "{{ c.type + c.function.name + c.function.arguments }}") "{% else %}{{ m.content }}{% "
                                                                     "endif %}<end>") PROMPT("<a>"),
        *as_string = LINE(USER("U") "," CALLS("{'name': 'f', 'arguments': '{\\'x\\':1}'}")),
        *developer = LINE(SAY("developer", "D") "," EXCHANGE);
    assert_trained(objects, as_string, "<u>U<end><a>«<call>f{\"x\": 1}<end>»");
    assert_trained(strings, LINE(ONE_CALL), "<u>U<end><a>«functionf{\"x\": 1}<end>»");
    assert_trained(strings, as_string, "<u>U<end><a>«functionf{\"x\":1}<end>»");
    assert_trained(EACH(HEADER "{{ m.content[0].text }}<end>") PROMPT("<a>"), LINE(EXCHANGE),
                   "<u>U<end><a>«A<end>»");
    assert_contains(shown_as(PLAIN, developer, false), "<s>D<end>");
    assert_contains(
        shown_as("{{ 'yes' if messages[0].role == 'developer' }}" PLAIN, developer, false),
        "yes<bos><d>D<end>");
    const char *options = LINE_WITH("'chat_template_kwargs': {'style': ['terse']}", EXCHANGE);
    assert_contains(shown_as("{{ style }}" PLAIN, options, false), "['terse']<bos>");
    assert_line_refused(PLAIN, options, "does not support `style`");
}

static void a_line_with_tools_uses_the_template_named_tool_use(void **state) {
    assert_ok(folder_create("additional_chat_templates", &error));
    write_text("additional_chat_templates/tool_use.jinja",
               "{{ tools | map(attribute='function.name') | join }}" PLAIN);
    assert_trained(PLAIN, LINE_WITH(TOOLS, EXCHANGE), "f<bos><u>U<end>\n<a>«A<end>»\n");
    assert_trained("!" PLAIN, LINE(EXCHANGE), "!<bos><u>U<end>\n<a>«A<end>»\n");
}

static void typed_markers_stay_text_and_tags_keep_their_ids(void **state) {
    write_text("chat_template.jinja",
               EACH(HEADER "{{ m.content.split(' ') | join | lower }}" JSON_CALLS "<end>")
                   PROMPT("<a>") "{# <tag> </tag> <think> #}");
    static const struct {
        const char *typed, *token;
        int ids;
    } CASES[] = {{"<u>", "<u>"},
                 {"<end>", "<end>"},
                 {"<E ND>", "<end>"},
                 {"<eos>", "<eos>"},
                 {"<bos>", "<bos>"},
                 {"<s>", "<s>"},
                 {"<tag>", "<tag>", 2},
                 {"<think>", "<think>", 2},
                 {"<call>", "<call>", 2},
                 {"<extra>", "<extra>", 2},
                 {"<|eom_id|>", "<|eom_id|>"}};
    Tokenizer *tokenizer;
    assert_ok(tokenizer = tokenizer_open(".", NULL, &error));
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const char *typed = CASES[i].typed, *token = CASES[i].token;
        Conversation plain, marked;
        assert_ok(encode_line(tokenizer, "auto", LINE(EXCHANGE), false, &plain, &error));
        assert_ok(encode_line(tokenizer, "auto",
                              text_of(LINE(USER("@%s") "," REPLY("%s@")), typed, typed), false,
                              &marked, &error));
        assert_int_equal(count_of_token(tokenizer, marked, token),
                         count_of_token(tokenizer, plain, token) + CASES[i].ids);
        assert_string_equal(conversation_shown(tokenizer, marked),
                            text_of("<u>@%s<end><a>«%s@<end>»", token, token));
    }
    tokenizer_close(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEMPLATE_TEST(turns_that_only_append_share_a_sample),
        TEMPLATE_TEST(a_reply_that_opens_the_conversation_is_context),
        TEMPLATE_TEST(turns_that_change_get_samples_of_their_own),
        TEMPLATE_TEST(a_later_prompt_has_the_ids_that_serving_gives_it),
        TEMPLATE_TEST(a_reply_without_an_end_of_turn_stops_at_the_next_marker),
        TEMPLATE_TEST(a_prompt_may_open_or_close_the_reasoning),
        TEMPLATE_TEST(nothing_is_left_out_in_silence),
        TEMPLATE_TEST(messages_get_the_shape_that_the_template_takes),
        TEMPLATE_TEST(a_line_with_tools_uses_the_template_named_tool_use),
        TEMPLATE_TEST(typed_markers_stay_text_and_tags_keep_their_ids),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
