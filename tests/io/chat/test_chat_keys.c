// Tests, through `moxie data`, that a key that could affect the loss is either applied or refused.
#include "support/process.h"
#include "support/tokenizers.h"

#define ASK "{'role': 'user', 'content': 'U'}"
#define REPLY(more) "{'role': 'assistant', 'content': 'A'" more "}"
#define LAST ", " ASK ", {'role': 'assistant', 'content': 'B'}"
#define LINE(keys, messages) "{" keys "'messages': [" messages "]}"
#define PARTS(first, second)                                                     \
    "{'role': 'assistant', 'content': [{'type': 'text', 'text': 'A'" first "}, " \
    "{'type': 'text', 'text': ''" second "}]}"
#define CALLS(more, arguments)                                                            \
    "{'role': 'assistant', 'tool_calls': [{'id': '1', " more "'function': {'name': 'f', " \
    "'arguments': " arguments "}}]}"
#define TOOL(properties)                                                            \
    "[{'type': 'function', 'function': {'name': 'f', 'parameters': {'properties': " \
    "{" properties "}}}}]"

#define TURN "<|user|>U<|assistant|></think>"
#define BOTH_LEARNED "[gMASK]<sop>" TURN "«A<|user|>»U<|assistant|></think>«B<|user|>»"
#define LAST_LEARNED "[gMASK]<sop>" TURN "A" TURN "«B<|user|>»"

static const char *inspect(int status, const char *line, const char *settings) {
    write_text("line.jsonl", text_of("%s\n", double_quoted(line)));
    tree_remove(".", "cache");
    return run_moxie(
        status,
        "data data.path=line.jsonl data.cache=cache data.chat=glm-5.1 data.validation=0 "
        "train.seq_len=1024 train.threads=1 %s --json",
        settings);
}

// Returns the text, with the tokens that have loss between « and ».
static const char *trained(const char *line, const char *settings) {
    json_t *summary = json_loads(after_notes(inspect(0, line, settings)), 0, NULL), *span;
    const json_t *sample = json_array_get(json_object_get(summary, "samples"), 0);
    const char *text = "";
    size_t i;
    json_array_foreach (json_object_get(sample, "spans"), i, span)
        text = text_of(json_is_true(json_object_get(span, "learned")) ? "%s«%s»" : "%s%s", text,
                       json_string_value(json_object_get(span, "text")));
    json_decref(summary);
    return text;
}

static void a_loss_flag_on_a_whole_reply_is_applied(void **state) {
    static const char *const MASKED[] = {REPLY(", 'weight': 0"),
                                         REPLY(", 'loss_mask': 0"),
                                         REPLY(", 'trainable': false"),
                                         REPLY(", 'loss': 0.0"),
                                         REPLY(", 'masked': true"),
                                         REPLY(", 'train': false, 'training': false"),
                                         PARTS(", 'weight': 0", ", 'train': false")};
    for (size_t i = 0; i < COUNT_OF(MASKED); i++)
        assert_string_equal(trained(text_of(LINE("", ASK ", %s" LAST), MASKED[i]), ""),
                            LAST_LEARNED);
    assert_string_equal(trained(LINE("", "{'role': 'user', 'content': 'U', 'loss_mask': 0}, " REPLY(
                                             ", 'loss_mask': 1, 'masked': false") LAST),
                                ""),
                        BOTH_LEARNED);
    assert_contains(trained(LINE("", ASK ", " CALLS("'weight': 0, ", "{}") LAST), ""),
                    "</think><tool_call>f</tool_call><|user|>U");
}

static void other_keys_that_may_matter_are_refused(void **state) {
    static const char *const CASES[][2] = {
        {"{'prompt': 'U', 'completion': 'A', 'label': false}", "`label` may mark a bad example"},
        {"{'prompt': 'U', 'chosen': 'A', 'rejected': 'B'}", "preference pair"},
        {LINE("'chosen': 'A', 'rejected': 'B', ", ASK LAST), "preference pair"},
        {LINE("'prompt': 'other', ", ASK LAST), "`prompt` is not among"},
        {LINE("'loss_mask': [0, 0, 1], ", ASK LAST),
         "`loss_mask` would mask or weight a whole row"},
        {LINE("'weight': 0, ", ASK LAST), "`weight` would mask or weight a whole row"},
        {LINE("", ASK ", " REPLY(", 'loss_scale': 0.5")), "`loss_scale` in message 2"},
        {LINE("", ASK ", " REPLY(", 'weight': 1, 'train': false")), "contradicts"},
        {LINE("", ASK ", " REPLY(", 'train_detail': [{}]")), "`train_detail` in message 2"},
        {LINE("", ASK ", " REPLY(", 'function_calls': 'f()'")), "belongs in `tool_calls`"},
        {LINE("", "{'role': 'user', 'content': 'U', 'train': true}" LAST), "only replies"},
        {"{'prompt': [" ASK ", " REPLY(", 'loss': 1") "], 'completion': 'B'}", "only replies"},
        {LINE("", ASK ", " PARTS(", 'weight': 0", "")), "`weight` in a part of message 2 differs"},
        {LINE("", ASK ", " PARTS("", ", 'hidden': true")), "`hidden` in a part of message 2"},
        {LINE("", ASK ", " CALLS("'failed': true, ", "{}")),
         "`failed` in a tool call of message 2"},
        {LINE("", ASK ", " CALLS("", "{}, 'result': 1")), "`result` in a tool call"},
        {LINE("", ASK ", {'role': 'system', 'content': 'S', 'tools': " TOOL("") "}" LAST),
         "`tools` in message 2"},
        {"{'text': 'T', 'label': false}", "`label` masks text from the loss"},
        {"{'text': 'T', 'loss_mask': [1, 0]}", "`loss_mask` masks text"},
        {"{'text': 'T', 'weight': 0}", "`weight` masks text"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_contains(inspect(2, CASES[i][0], ""), CASES[i][1]);
}

static void one_message_names_every_key_and_the_setting_that_ignores_them(void **state) {
    const char *line =
        LINE("'input': 'I', 'history': [['a', 'b']], ", ASK ", " REPLY(", 'mood': 1") LAST);
    const char *output = inspect(2, line, "data.ignore_keys=input");
    assert_contains(output,
                    "line.jsonl:1: `history` belongs in `messages`; `mood` in message 2 is");
    assert_contains(output, "set data.ignore_keys=input,history,mood\n");
    assert_string_equal(trained(line, "data.ignore_keys=input,history,mood"), BOTH_LEARNED);

    line = LINE("'my key': 1, ", ASK ", " REPLY("") LAST);
    assert_contains(inspect(2, line, ""), "set 'data.ignore_keys=[\"my key\"]'");
    assert_string_equal(trained(line, "data.ignore_keys=[\"my\tkey\"]"), BOTH_LEARNED);

    // Listing a supported key in data.ignore_keys does not disable it.
    line = LINE("'weight': 0.3, 'system': 'S', ", ASK ", " REPLY(", 'weight': 0") LAST);
    assert_string_equal(trained(line, "data.ignore_keys=weight,system"), LAST_LEARNED);
    inspect(0, "{'text': 'Some text', 'label': false}", "data.ignore_keys=label train.seq_len=4");
}

static void metadata_is_ignored(void **state) {
    assert_string_equal(trained(LINE("'ID': 7, 'prompt_id': 'x', 'source': 's', 'prompt': 'U ', "
                                     "'input': '', 'label': null, ",
                                     ASK ", " REPLY(", 'name': 'n', 'annotations': []") LAST),
                                ""),
                        BOTH_LEARNED);
    inspect(
        0, "{'text': 'Some text', 'label': 0, 'loss': 2.5, 'loss_mask': [1], 'anything': {'a': 1}}",
        "train.seq_len=4");
}

static void tools_on_a_system_message_are_listed(void **state) {
    assert_string_equal(
        trained(LINE("", "{'role': 'system', 'content': 'S', 'tools': " TOOL("") "}" LAST), ""),
        trained(LINE("'tools': " TOOL("") ", ", "{'role': 'system', 'content': 'S'}" LAST), ""));
    assert_contains(trained(LINE("", "{'role': 'system', 'tools': " TOOL("") "}" LAST), ""),
                    "<tools>\n{\"name\": \"f\"");
}

#define CLEAN "'a': {'type': 'string', 'default': null}, 'b': {'type': ['string', 'null']}"
#define PADDED                                                                                    \
    "'a': {'type': 'string', 'enum': null, 'default': null}, 'b': {'type': ['string', 'null']}, " \
    "'default': null"

static void arrow_padding_is_dropped_and_intended_nulls_are_kept(void **state) {
    const char *text = trained(LINE("'tools': " TOOL(PADDED) ", ",
                                    ASK ", " CALLS("", "{'a': null, 'b': null, 'default': null}")),
                               "");
    assert_contains(text, double_quoted("{'properties': {" CLEAN "}}}\n</tools>"));
    assert_contains(text,
                    "«<tool_call>f<arg_key>b</arg_key><arg_value>null</arg_value></tool_call>");
    assert_contains(trained(LINE("", ASK ", " CALLS("", "{'a': null}")), ""), "<arg_value>null");
    assert_contains(trained(LINE("", ASK ", " CALLS("", "''")), ""), "«<tool_call>f</tool_call>");
}

// The expected texts are those of the first release.
static void version_1_reads_lines_as_it_always_did(void **state) {
    const char *old = "data.version=1";
    assert_string_equal(
        trained(LINE("'label': false, 'input': 'I', ", ASK ", " PARTS(", 'weight': 0", "") LAST),
                old),
        BOTH_LEARNED);
    assert_string_equal(trained(LINE("", ASK ", " REPLY(", 'loss_mask': 0") LAST), old),
                        BOTH_LEARNED);
    assert_string_equal(
        trained(LINE("", "{'role': 'system', 'content': 'S', 'tools': " TOOL("") "}" LAST), old),
        "[gMASK]<sop><|system|>S" TURN "«B<|user|>»");
    const char *text =
        trained(LINE("'tools': " TOOL("'a': null") ", ", ASK ", " CALLS("", "{'a': null}")), old);
    assert_contains(text, "{\"properties\": {\"a\": null}}");
    assert_contains(text, "«<tool_call>f<arg_key>a</arg_key><arg_value>null</arg_value>");
    inspect(0, "{'text': 'Some text', 'label': false}", "data.version=1 train.seq_len=4");
}

static void a_prompt_may_have_any_key_that_is_no_part_of_it(void **state) {
    write_corpus("book.txt");
    run_moxie(0, "train " SMALL_MODEL "data.path=book.txt train.steps=1 train.threads=1 out=run");
    const char *command = "generate run train.threads=1 --input in.jsonl --max-tokens 1";
    write_text("in.jsonl", double_quoted("{'prompt': 'U', 'expected': 'A', 'image': 'I'}"));
    assert_contains(run_moxie(2, "%s", command), "set data.ignore_keys=image\n");
    const char *output = run_moxie(0, "%s data.ignore_keys=image", command);
    assert_lacks(output, "no effect");

    write_text("in.csv", "ask,answer\nU,A\n");
    assert_string_equal(run_moxie(0, "generate run train.threads=1 --input in.csv --max-tokens 1 "
                                     "data.columns=prompt:ask"),
                        output);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_loss_flag_on_a_whole_reply_is_applied),
        TEST(other_keys_that_may_matter_are_refused),
        TEST(one_message_names_every_key_and_the_setting_that_ignores_them),
        TEST(metadata_is_ignored),
        TEST(tools_on_a_system_message_are_listed),
        TEST(arrow_padding_is_dropped_and_intended_nulls_are_kept),
        TEST(version_1_reads_lines_as_it_always_did),
        TEST(a_prompt_may_have_any_key_that_is_no_part_of_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
