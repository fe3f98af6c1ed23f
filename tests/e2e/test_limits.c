// Files past the limits in docs/reference/limits.md are refused by name, and those well within them
// are read.
#include "base/bytes.h"
#include "base/json.h"
#include "run/checkpoint/archive.h"
#include "support/process.h"
#include "support/tokenizers.h"

// Each "%d" in `piece` is replaced by the number of that repetition.
static void write_repeated(const char *path, const char *start, const char *piece, int count,
                           const char *end) {
    Bytes text = {0};
    bytes_append(&text, start, strlen(start));
    for (int i = 0; i < count; i++) {
        const char *mark = strstr(piece, "%d");
        char number[16];
        bytes_append(&text, piece, mark ? (size_t)(mark - piece) : strlen(piece));
        if (mark) {
            bytes_append(&text, number, (size_t)snprintf(number, sizeof number, "%d", i));
            bytes_append(&text, mark + 2, strlen(mark + 2));
        }
    }
    bytes_append(&text, end, strlen(end));
    write_bytes(path, text.data, text.size);
    bytes_free(&text);
}

static void a_recipe_cannot_expand_without_end(void **state) {
    const char *anchor = text_of("out: &a %4000d\nproxy.differences: [", 1);
    const struct {
        const char *start, *piece;
        int count;
        const char *end, *refusal;
    } cases[] = {
        {text_of("out: &a \"%4000d\"\nproxy.differences: [", 1), "*a,", 300, "]",
         "expand to over 1 MiB"},
        {anchor, "&a%d x,", 300, "]", "too many anchors"},
        {anchor, "x,", 5000, "]", "the list is too long"},
        {"a: &a [x]\n", "b%d: [*a, *a]\n", 1, "", "must refer to a single value"},
        {"", "{a: ", 20, "", "nested too deeply"},
        {"env:\n", "  A%d: 1\n", 5000, "", "too many keys"},
        {"? ", "key", 100, "\n: 1", "the key is too long"},
        {"out: ", "a", 5000, "", "at most 4096 bytes"},
        {"", "# comment\n", 110000, "", "over 1 MiB"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        write_repeated("recipe.yaml", cases[i].start, cases[i].piece, cases[i].count, cases[i].end);
        assert_contains(run_moxie(2, "recipes recipe.yaml --resolved"), cases[i].refusal);
    }
}

static void a_config_has_few_keys_but_for_those_that_are_not_read(void **state) {
    const char *start = "{\"model_type\": \"deepseek_v3\", ", *load = "recipes ./c.json --resolved";
    write_repeated("c.json", text_of("%s\"quantization_config\": {", start), "\"%d\": 8, ", 20000,
                   "\"\": 0}}");
    run_moxie(0, "%s", load);
    write_repeated("c.json", start, "\"k%d\": 0, ", 5000, "\"\": 0}");
    run_moxie(0, "%s", load);
    write_repeated("c.json", text_of("%s\"eos_token_id\": [", start), "1,", 5000, "1]}");
    assert_contains(run_moxie(2, "%s", load), "over 4096 values");
    write_repeated("c.json", text_of("%s\"", start), "key", 100, "\": 0}");
    run_moxie(0, "%s", load);
    write_repeated("c.json", text_of("%s\"a\": [", start), "{},", 140000, "{}]}");
    assert_contains(run_moxie(2, "plan model.config=./c.json"), "over 262,144 values");
    write_repeated("c.json", text_of("%s\"a\": ", start), "[", 3000, "");
    assert_contains(run_moxie(2, "plan model.config=./c.json"), "depth");
}

static void only_values_count_towards_the_limit(void **state) {
    const char *text = "[\"a,[{\\\",\", 1, {}]";
    assert_ok(json_check_size(text, strlen(text), (int64_t)4 * 16, &error));
    assert_refused(json_check_size(text, strlen(text), (int64_t)3 * 16, &error), "over 3 values");
}

static void a_tokenizers_long_token_and_many_long_numbers_are_refused(void **state) {
    write_repeated("tiktoken.model", "", "AAAA", 1400, " 0\n");
    assert_contains(run_moxie(2, "tokenize --tokenizer tiktoken.model"), "over 4096 bytes");
    write_tokenizer("bpe", "");
    write_repeated("bpe/tokenizer_config.json", "{", "\"%d\": 1000000000000000000000000000000, ",
                   20, "\"\": 0}");
    assert_contains(run_moxie(2, "tokenize --tokenizer bpe"), "too big integer");
}

static void an_index_names_no_file_outside_its_folder(void **state) {
    assert_ok(folder_create("model/inner", &error));
    int64_t size;
    const char *weights = read_file(FIXTURES "/glm/model.safetensors", &size);
    write_bytes("outside.safetensors", weights, (size_t)size);
    const char *names[] = {"../outside.safetensors", "inner/../../outside.safetensors",
                           keep(path_absolute("outside.safetensors")), "..", ""};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        write_text("model/model.safetensors.index.json",
                   text_of("{\"weight_map\": {\"lm_head.weight\": \"%s\"}}", names[i]));
        Archive archive;
        assert_refused(archive_open_model(&archive, "model", NULL, &error) &&
                           archive_find(&archive, "lm_head.weight", &error),
                       "is not a file in");
        archive_close(&archive);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_recipe_cannot_expand_without_end),
        TEST(a_config_has_few_keys_but_for_those_that_are_not_read),
        TEST(only_values_count_towards_the_limit),
        TEST(a_tokenizers_long_token_and_many_long_numbers_are_refused),
        TEST(an_index_names_no_file_outside_its_folder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
