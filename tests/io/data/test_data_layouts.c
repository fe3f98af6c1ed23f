// Tests that rows in other layouts train as the same conversation in Moxie's own layout does.
#include "support/datasets.h"
#include "support/tokenizers.h"

#define SAYS(role, content) "{'role': '" role "', 'content': '" content "'}"
#define FROM(role, value) "{'from': '" role "', 'value': '" value "'}"
#define TURN SAYS("user", "Q") ", " SAYS("assistant", "A")
#define MESSAGES(list) "{'messages': [" list "]}"
// JSON within a string.
#define QUOTED_TURN                                                                     \
    "[{\\'role\\': \\'user\\', \\'content\\': \\'Q\\'}, {\\'role\\': \\'assistant\\', " \
    "\\'content\\': \\'A\\'}]"

static const char *open_with(const char *rows, const char *settings) {
    write_text("rows.jsonl", double_quoted(rows));
    return text_of("data.path=rows.jsonl data.chat=glm-5.1 %s", settings);
}

// Hashes the tokens and the targets.
static uint64_t trained(const char *rows, const char *settings) {
    return order_of(open_with(rows, text_of("data.validation=0 train.seq_len=1024 %s", settings)));
}

static void assert_alike(const char *expected, const char *const *rows, const char *settings) {
    const uint64_t hash = trained(expected, "");
    for (; *rows; rows++)
        CHECK(trained(*rows, settings) == hash, "%s differs from %s", *rows, expected);
}
#define ALIKE(settings, expected, ...) \
    assert_alike(expected, (const char *const[]){__VA_ARGS__, NULL}, settings)

static void one_turn_reads_alike_in_every_layout(void **state) {
    ALIKE("", MESSAGES(TURN), "{'conversations': [" FROM("human", "Q") ", " FROM("gpt", "A") "]}",
          "{'conversation': [" TURN "], 'instruction': 'Q', 'response': 'A', 'system': ''}",
          "{'messages': '" QUOTED_TURN "', 'tools': ''}",
          "{'instruction': 'Q', 'input': '', 'output': 'A', 'history': [], 'system': null}",
          "{'instruction': '', 'input': 'Q', 'output': 'A', 'history': ''}",
          "{'input': 'Q', 'output': 'A'}", "{'Question': 'Q', 'Answer': 'A', 'Unnamed: 0': '7'}",
          "{'problem': 'Q', 'solution': 'A'}",
          "{'messages': null, 'query': 'Q', 'response': 'A', 'answer': null}",
          "{'prompt': '[{\\'role\\': \\'user\\', \\'content\\': \\'Q\\'}]', 'completion': 'A'}",
          "{'instruction': 'Q', 'output': 'A', 'text': '### Instruction: Q ### Response: A'}",
          MESSAGES("{'role': 'user', 'content': [{'type': 'input_text', 'text': 'Q'}]}, " SAYS(
              "model", "A")));
    ALIKE("", "{'prompt': 'Q', 'completion': '42'}", "{'question': 'Q', 'answer': 42}");
    ALIKE("", MESSAGES(SAYS("user", "[1]") ", " SAYS("assistant", QUOTED_TURN)),
          "{'prompt': '[1]', 'completion': '" QUOTED_TURN "'}");
}

// Returns how many conversations are trained on, out of one ordinary row and then `row`.
static int64_t count_trained_with(const char *row) {
    const char *rows = text_of("{'prompt': 'Q', 'completion': 'A'}\n%s", row);
    Data data = data_open(dataset_open, open_with(rows, "data.validation=0 train.seq_len=1024"));
    const int64_t count = data.dataset.components->packing.training.conversations;
    data_close(&data);
    return count;
}

static void an_empty_completion_is_not_trained_on(void **state) {
    assert_int_equal(count_trained_with("{'prompt': 'P', 'completion': ''}"), 1);
    assert_int_equal(count_trained_with("{'instruction': 'P', 'output': '', 'system': 'S'}"), 1);
    assert_int_equal(count_trained_with(MESSAGES(SAYS("user", "P") ", " SAYS("assistant", ""))), 2);
}

static void system_input_and_history_are_part_of_the_conversation(void **state) {
    ALIKE("", MESSAGES(SAYS("system", "S") ", " TURN), "{'system': 'S', 'messages': [" TURN "]}",
          "{'system_prompt': 'S', 'question': 'Q', 'response': 'A'}",
          "{'system': 'S', 'messages': [" SAYS("system", "S") ", " TURN "]}",
          "{'conversations': [" FROM("system", "S") ", " FROM("human", "Q") ", " FROM("gpt",
                                                                                      "A") "]}");
    ALIKE(
        "",
        MESSAGES(SAYS("system", "S") ", " TURN
                                     ", " SAYS("user", "P\\nI") ", " SAYS("assistant", "C")),
        "{'system': 'S', 'history': [['Q', 'A']], 'instruction': 'P', 'input': 'I', 'output': 'C'}",
        "{'system': 'S', 'history': '" QUOTED_TURN
        "', 'prompt': 'P', 'context': 'I', 'completion': 'C'}");
    const char *masked = "{'prompt': [" TURN ", " SAYS("user", "P") "], 'completion': 'C'}";
    ALIKE("", masked,
          "{'history': [['Q', 'A']], 'prompt': [" SAYS("user", "P") "], 'completion': 'C'}",
          "{'conversations': [" FROM(
              "human",
              "Q") ", {'from': 'gpt', 'value': 'A', 'weight': 0}, " FROM("human",
                                                                         "P") ", " FROM("gpt",
                                                                                        "C") "]}");
    assert_true(trained(masked, "") !=
                trained("{'history': [['Q', 'A']], 'prompt': 'P', 'completion': 'C'}", ""));
    ALIKE("data.ignore_keys=system,input", MESSAGES(TURN),
          "{'system': 'S', 'instruction': 'Q', 'input': 'I', 'output': 'A'}");
}

#define FUNCTION "{'name': 'f', 'parameters': {'properties': {}}}"
#define CALL "{'name': 'f', 'arguments': {'x': 1}}"

static void older_forms_of_tool_calls_are_converted(void **state) {
    ALIKE("",
          "{'tools': [{'type': 'function', 'function': " FUNCTION "}], 'messages': [" SAYS(
              "user", "Q") ", {'role': 'assistant', 'tool_calls': [{'function': " CALL
                           "}]}, " SAYS("tool", "R") ", " SAYS("assistant", "A") "]}",
          "{'functions': [" FUNCTION "], 'messages': [" SAYS(
              "user", "Q") ", {'role': 'assistant', 'content': null, 'function_call': " CALL
                           "}, " SAYS("function", "R") ", " SAYS("assistant", "A") "]}",
          "{'tools': '[{\\'name\\': \\'f\\', \\'parameters\\': {\\'properties\\': {}}}]', "
          "'conversations': [" FROM("human", "Q") ", " FROM(
              "function_call", "{\\'name\\': \\'f\\', \\'arguments\\': {\\'x\\': "
                               "1}}") ", " FROM("observation", "R") ", " FROM("gpt", "A") "]}");
}

static void data_columns_says_what_the_columns_hold(void **state) {
    ALIKE("data.columns=prompt:ask,completion:reply", MESSAGES(TURN), "{'ask': 'Q', 'reply': 'A'}");
    ALIKE("data.columns=prompt:completion,completion:prompt", MESSAGES(TURN),
          "{'completion': 'Q', 'prompt': 'A'}");
    ALIKE("data.columns=prompt:text,completion:label", MESSAGES(TURN),
          "{'text': 'Q', 'label': 'A'}");
    ALIKE("data.columns=messages:chosen data.ignore_keys=rejected", MESSAGES(TURN),
          "{'chosen': [" TURN "], 'rejected': [" TURN "]}");
    ALIKE("data.columns=prompt:b,prompt:a,reasoning:why",
          MESSAGES(
              SAYS("user",
                   "B\\n\\nA") ", {'role': 'assistant', 'content': 'C', 'reasoning_content': 'R'}"),
          "{'a': 'A', 'b': 'B', 'why': 'R', 'answer': 'C'}");

    const char *row = "{'title': 'T', 'body': 'B', 'answer': 'A'}";
    assert_string_equal(documents_of(open_with(row, "data.columns=text:title,text:body")),
                        "T\n\nB\n|");
    assert_string_equal(documents_of(open_with(row, "data.columns=text:body")), "B\n|");
    assert_data_refused(open_with(row, "data.columns=title:prompt"),
                        "'title:prompt' is not PART:COLUMN");
    assert_data_refused(open_with(row, "data.columns=text:body data.field=title"), "set only one");
    assert_data_refused(
        open_with("{'prompt': 'P', 'ask': 'Q', 'answer': 'A'}", "data.columns=prompt:ask"),
        "`prompt` is replaced");
}

static void a_row_with_its_own_text_stays_a_document(void **state) {
    assert_string_equal(
        documents_of(open_with("{'text': 'It is A.', 'question': 'Q?', 'answer': 'A'}\n"
                               "{'text': 'Q? A', 'question': 'Q?', 'answer': 'A'}",
                               "")),
        "It is A.\n|Q? A\n|");
    assert_string_equal(documents_of(open_with("{'text': 'Q A', 'instruction': 'Q', 'output': 'A'}",
                                               "data.field=text")),
                        "Q A\n|");
}

static void nothing_is_guessed_or_dropped(void **state) {
    static const char *const CASES[][2] = {
        {"{'id': 'x', 'en': 'Q', 'de': 'A'}", "such as data.columns=prompt:en,completion:de."},
        {"{'My question': 'Q', 'answer': 'A'}",
         "'data.columns=prompt:My question,completion:answer'"},
        {"{'problem': 'Q', 'solution': 'S', 'answer': 'A'}",
         "data.columns=prompt:problem,completion:solution"},
        {"{'prompt': 'Q A', 'instruction': 'Q', 'output': 'A'}",
         "keys (prompt, instruction, output)"},
        {"{'id': 'x', 'dialog': [" TURN "]}", "such as data.columns=messages:dialog."},
        {"[" TURN "]", "this is one message"},
        {"{'url': 'x', 'content': 'T'}", "such as data.field=content."},
        {"{'question': 'Q', 'answer': 'A', 'choices': ['A']}", "`choices` is unknown"},
        {"{'instruction': 'Q', 'input': 'I', 'context': 'C', 'output': 'A'}", "`context` belongs"},
        {"{'system': 'T', 'messages': [" SAYS("system", "S") ", " TURN "]}", "`system` differs"},
        {"{'instruction': 'Q', 'output': 'A', 'history': ['Q']}", "`history` must be a list of"},
        {"{'conversations': [" FROM("human", "Q") ", " FROM("narrator", "A") "]}", "'narrator'"},
        {"{'conversations': [" FROM("human", "Q") ", " FROM("function_call", "f()") "]}",
         "message 2: `content` is a string, but not JSON"},
        {"{'question': 'Q', 'answer': 'A'}\n{'question': 'Q', 'answer': 'A', 'text': 'T'}",
         ":2: `text` is unknown"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_data_refused(open_with(CASES[i][0], ""), CASES[i][1]);
}

static void preference_data_is_refused_as_such(void **state) {
    static const char *const ROWS[] = {
        "{'prompt': 'Q', 'chosen': 'A', 'rejected': 'B'}",
        "{'Chosen': [" TURN "], 'Rejected': [" TURN "]}",
        "{'messages': [" TURN "], 'chosen': 'A', 'rejected': 'B'}",
        "{'conversations': [" FROM("human", "Q") "], 'chosen': " FROM(
            "gpt", "A") ", 'rejected': " FROM("gpt", "B") "}",
        "{'instruction': 'Q', 'chosen_response': 'A', 'rejected_response': 'B'}",
        "{'input': {'messages': []}, 'preferred_output': [" TURN "], 'non_preferred_output': [" TURN
        "]}",
        "{'prompt': 'Q', 'completion': 'A', 'label': true}",
        "{'prompt': 'Q', 'completion': 'A', 'label': 'False'}",
        "{'instruction': 'Q', 'output': 'A', 'kto_tag': false}"};
    for (size_t i = 0; i < COUNT_OF(ROWS); i++)
        assert_data_refused(open_with(ROWS[i], ""), "This is preference data");
    assert_data_refused(open_with(ROWS[0], ""), "data.columns=completion:chosen");
    assert_data_refused(open_with(ROWS[1], ""), "data.columns=messages:");
}

static void settings_choose_between_two_copies_of_an_example(void **state) {
    const char *both = "{'problem': 'Q', 'solution': 'A', 'messages': [" SAYS(
        "user", "P") ", " SAYS("assistant", "C") "]}";
    ALIKE("data.columns=prompt:problem,completion:solution", MESSAGES(TURN), both);
    ALIKE("data.ignore_keys=messages", MESSAGES(TURN), both, MESSAGES(TURN));
    ALIKE("data.ignore_keys=prompt,completion", MESSAGES(TURN),
          "{'instruction': 'Q', 'output': 'A', 'prompt': '### Q', 'completion': '### A'}",
          "{'messages': [" TURN "], 'completion': 'C'}", "{'prompt': 'Q', 'completion': 'A'}");
    ALIKE("data.ignore_keys=tools", MESSAGES(TURN),
          "{'tools': [" FUNCTION "], 'messages': [" TURN "]}");
}

static void nan_in_metadata_never_changes_the_numbers_of_a_tool(void **state) {
    const char *row = "{'score': NaN, 'query': 'Q', 'response': 'A', 'tools': [{'name': 'f', "
                      "'parameters': {'maximum': 1}}]}";
    assert_data_refused(open_with(row, ""), "invalid JSON");
}

static void a_message_of_a_tree_is_not_a_document(void **state) {
    const char *row = "{'message_id': '1', 'parent_id': null, 'text': 'Q', 'role': 'prompter'}";
    assert_data_refused(open_with(row, ""), "this row is one message");
    assert_string_equal(documents_of(open_with(row, "data.field=text")), "Q\n|");
}

static void an_instruction_in_task_is_not_dropped_as_metadata(void **state) {
    const char *row = "{'task': 'Say it again', 'input': 'Q', 'output': 'A'}";
    assert_data_refused(open_with(row, ""), "data.columns=prompt:task");
    ALIKE("data.columns=prompt:task", "{'prompt': 'Say it again\\nQ', 'completion': 'A'}", row);
    ALIKE("data.ignore_keys=task", MESSAGES(TURN), row);
    ALIKE("", MESSAGES(TURN), "{'task': 'open qa', 'input': 'Q', 'output': 'A'}",
          "{'task': 'open domain qa', 'instruction': 'Q', 'input': '', 'output': 'A'}");
}

static void a_column_that_matches_nothing_is_refused(void **state) {
    const char *row = "{'title': 'T', 'body': 'B', 'text': 'X'}";
    assert_data_refused(open_with(row, "data.columns=prompt:title,completion:bdy"),
                        "names `bdy`, but no file has that among its columns (title, body, text)");
    assert_data_refused(open_with(row, "data.columns=text:bdy"), "names `bdy`");
    assert_data_refused(open_with(row, "data.columns=text:body,text:titel"), "names `titel`");
    assert_data_refused(open_with(row, "data.columns=prompt:titel,completion:body"), "no prompt");
    // A column may be in a later row, or in another file.
    ALIKE("data.columns=prompt:ask,system:rules",
          MESSAGES(TURN) "\n" MESSAGES(SAYS("system", "S") ", " TURN),
          MESSAGES(TURN) "\n{'rules': 'S', 'ask': 'Q', 'answer': 'A'}");
    write_text("1.csv", "text\none\n");
    write_text("2.csv", "body\ntwo\n");
    assert_string_equal(documents_of("data.path=?.csv data.columns=text:body"), "one\n|two\n|");
}

static void a_preference_pair_beside_text_is_refused(void **state) {
    const char *row = "{'text': 'Q', 'chosen': 'A', 'rejected': 'B'}";
    assert_data_refused(open_with(row, ""), "This is preference data");
    assert_data_refused(
        open_with("{'text': 'T'}\n{'text': 'Q', 'Chosen': 'A', 'Rejected': 'B'}", ""),
        ":2: `Rejected` is half");
    assert_data_refused(open_with(row, "data.columns=completion:chosen data.ignore_keys=rejected"),
                        "no prompt");
    assert_string_equal(documents_of(open_with(row, "data.field=text")), "Q\n|");
    assert_string_equal(documents_of(open_with(row, "data.ignore_keys=rejected")), "Q\n|");
    assert_string_equal(documents_of(open_with("{'text': 'Q', 'rejected': false}", "")), "Q\n|");
    ALIKE("data.columns=prompt:text,completion:chosen data.ignore_keys=rejected", MESSAGES(TURN),
          row);
}

static void a_flag_means_the_same_in_csv_and_json(void **state) {
    static const struct {
        const char *key, *json, *cell;
        bool is_document, is_conversation; // whether it is accepted on each
    } CASES[] = {{"weight", "0", "0"},
                 {"weight", "0.0", "0.0"},
                 {"train", "false", "FALSE"},
                 {"masked", "true", "True"},
                 {"label", "false", "False"},
                 {"kto_tag", "false", "False"},
                 {"loss_mask", "[1, 0]", "[1, 0]"},
                 {"loss_mask", "[1, 1]", "[1, 1]", true},
                 {"label", "0", "0", true},
                 {"label", "1", "1", true},
                 {"weight", "0.5", "0.5", true},
                 {"weight", "1", "1", true, true},
                 {"train", "true", "True", true, true},
                 {"masked", "false", "False", true, true},
                 {"weight", "null", "", true, true},
                 {"images", "[]", "[]", true, true}};
    const uint64_t plain = trained(MESSAGES(TURN), "");
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const char *key = CASES[i].key, *json = CASES[i].json, *cell = CASES[i].cell;
        write_text("document.csv", text_of("text,%s\nT,\"%s\"\n", key, cell));
        write_text("chat.csv", text_of("prompt,completion,%s\nQ,A,\"%s\"\n", key, cell));
        write_text("document.jsonl", double_quoted(text_of("{'text': 'T', '%s': %s}", key, json)));
        write_text("chat.jsonl", double_quoted(text_of(
                                     "{'prompt': 'Q', 'completion': 'A', '%s': %s}", key, json)));
        for (int is_csv = 0; is_csv < 2; is_csv++) {
            const char
                *extension = is_csv ? "csv" : "jsonl",
                *document = text_of("data.path=document.%s", extension),
                *chat = text_of(
                    "data.path=chat.%s data.chat=glm-5.1 data.validation=0 train.seq_len=1024",
                    extension);
            if (CASES[i].is_document)
                assert_string_equal(documents_of(document), "T\n|");
            else
                assert_data_refused(document, text_of("`%s` masks text", key));
            if (CASES[i].is_conversation)
                CHECK(order_of(chat) == plain, "%s=%s changes the %s row", key, cell, extension);
            else
                assert_data_refused(chat, text_of("data.ignore_keys=%s", key));
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(one_turn_reads_alike_in_every_layout),
        TEST(an_empty_completion_is_not_trained_on),
        TEST(system_input_and_history_are_part_of_the_conversation),
        TEST(older_forms_of_tool_calls_are_converted),
        TEST(data_columns_says_what_the_columns_hold),
        TEST(a_row_with_its_own_text_stays_a_document),
        TEST(nothing_is_guessed_or_dropped),
        TEST(a_column_that_matches_nothing_is_refused),
        TEST(a_preference_pair_beside_text_is_refused),
        TEST(a_flag_means_the_same_in_csv_and_json),
        TEST(preference_data_is_refused_as_such),
        TEST(settings_choose_between_two_copies_of_an_example),
        TEST(nan_in_metadata_never_changes_the_numbers_of_a_tool),
        TEST(a_message_of_a_tree_is_not_a_document),
        TEST(an_instruction_in_task_is_not_dropped_as_metadata),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
