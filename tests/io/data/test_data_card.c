// Tests that the `configs` of a dataset card decide which of a folder's files are read.
#include "support/datasets.h"

#define SPLITS "data_files: [{split: train, path: a.txt}, {split: test, path: b.txt}]"

static const char *with_card(const char *card) {
    assert_ok(folder_create("all/set/x/y", &error));
    write_text("all/set/a.txt", "a");
    write_text("all/set/b.txt", "b");
    write_text("all/set/x/c.txt", "c");
    write_text("all/set/x/y/d.txt", "d");
    write_text("all/set/README.md", card);
    return "data.path=all/set";
}

static const char *with_configs(const char *configs) {
    return with_card(text_of("---\nconfigs: [%s]\n---\n", configs));
}

static void a_declared_test_split_is_not_trained_on(void **state) {
    const char *settings =
        with_card("\xEF\xBB\xBF---\r\ninfo: &list [1]\r\nconfigs:\r\n- config_name: default\r\n"
                  "  data_files:\r\n  - split: train\r\n    path: a.txt\r\n  - split: test\r\n"
                  "    path: b.txt\r\nmore: *list\r\n---\r\n# Title\r\n");
    assert_string_equal(documents_of(settings), "a|");
    assert_contains(notes_of(settings), "b.txt, as a test split");
    assert_contains(notes_of(settings), "c.txt and 1 more");
    assert_string_equal(documents_of("data.path=all"), "a|");
    assert_string_equal(documents_of("data.path=all/s*"), "a|");
    assert_string_equal(documents_of("data.path=all/set/b.txt"), "b|");
    assert_contains(documents_of("data.path=all/set data.version=1"), "a|b|c|d|");
    write_text("all/set/.huggingface.yaml", "configs: [{config_name: x, data_files: b.txt}]");
    assert_string_equal(documents_of(settings), "b|");
}

static void a_declared_validation_split_is_held_out(void **state) {
    const char *settings = with_configs(
        "{config_name: x, data_files: [{split: train, path: b.txt}, {split: dev, path: a.txt}]}");
    assert_contains(notes_of(settings), "held out 1 file");
    assert_string_equal(documents_of(settings), "b|");
}

static void patterns_match_as_in_datasets(void **state) {
    static const char *const CASES[][2] = {
        {"data_files: '*.txt'", "a|b|"},
        {"data_files: 'x/*'", "c|"},
        {"data_files: 'x/**'", "c|d|"},
        {"data_files: '**/[ad].txt'", "a|d|"},
        {"data_files: [./b.txt, '*/*/?.txt', 'none-*']", "b|d|"},
        {"data_dir: x", "c|d|"},
        {"data_dir: x/, data_files: '*'", "c|"},
        {"data_files: [{split: train_sft, path: '**'}, {split: test_sft, path: [b.txt, x/*]}]",
         "a|d|"},
        {"data_files: [{split: train, path: a.txt}, {split: extra, path: b.txt}]", "a|"},
        {"data_files: [{split: english, path: b.txt}]", "b|"}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_string_equal(
            documents_of(with_configs(text_of("{config_name: x, %s}", CASES[i][0]))), CASES[i][1]);
}

static void only_the_default_config_is_read(void **state) {
    assert_string_equal(documents_of(with_configs(
                            "{config_name: x, data_dir: x}, {config_name: default, " SPLITS "}")),
                        "a|");
    assert_string_equal(
        documents_of(with_configs(
            "{config_name: x, data_dir: x, default: true}, {config_name: y, " SPLITS "}")),
        "c|d|");
    assert_string_equal(documents_of(with_configs("x, y")), "a|b|c|d|");
    assert_string_equal(documents_of(with_card("---\nlicense: mit\n---\nconfigs: [")), "a|b|c|d|");
}

static void an_unclear_card_is_refused_with_a_remedy(void **state) {
    static const char *const CASES[][2] = {
        {"{config_name: x}, {config_name: y}", "(x, y), and none is the default"},
        {"{config_name: x, default: true}, {config_name: default}", "more than one is"},
        {"{config_name: x, data_files: [a.txt, gone.txt]}", "puts gone.txt in the split `train`"},
        {"{config_name: x, data_files: 'gone-*'}", "no data file matches"},
        {"{config_name: x, data_files: [{split: train}]}", "needs a `split` and a `path`"},
        {"{config_name: x, data_files: [{split: en, path: a.txt}, {split: de, path: b.txt}]}",
         "no train split"},
        {"{config_name: x", "README.md:2: invalid YAML"}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        assert_data_refused(with_configs(CASES[i][0]), CASES[i][1]);
        assert_data_refused(with_configs(CASES[i][0]), "name the files in data.path");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_declared_test_split_is_not_trained_on),
        TEST(a_declared_validation_split_is_held_out),
        TEST(patterns_match_as_in_datasets),
        TEST(only_the_default_config_is_read),
        TEST(an_unclear_card_is_refused_with_a_remedy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
