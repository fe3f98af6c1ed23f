// Tests which format a chat template selects, and which template a run and its export keep.
#include <unistd.h>

#include "io/chat/chat.h"
#include "support/process.h"
#include "support/tokenizers.h"

#define UNKNOWN "{{ 'Reasoning Effort: Low' }}"
#define REFUSAL "set data.chat=NAME"
#define RELEASED FIXTURES "/tokenizers/released_glm-5.2.jinja"
#define TRAIN                                                                                   \
    "train " SMALL_MODEL "train.seq_len=64 model.vocab_size=300 train.steps=1 train.threads=1 " \
    "data.cache=cache data.validation=0 data.tokenizer=model "

static const char *const FORMATS[] = {"glm-5",         "glm-5.1",       "glm-5.2", "deepseek-v3",
                                      "deepseek-v3.1", "deepseek-v3.2", "chatml"};

static const char *template_of(const char *format) {
    return chat_template(chat_format_find(format, NULL, &(Error){0}));
}

// The name of the format, or else the error.
static const char *chosen_in(const char *folder, const char *name, int64_t data_version) {
    Tokenizer *tokenizer;
    assert_ok(tokenizer = tokenizer_open_for(folder, data_version, NULL, &error));
    Error error = {0};
    const ChatFormat *format = chat_format_find(name, tokenizer, &error);
    tokenizer_close(tokenizer);
    return text_of("%s", format ? chat_format_name(format) : error.message);
}

static const char *model_with(const char *specials, const char *template) {
    tree_remove(".", "model");
    write_tokenizer("model", specials);
    if (template)
        write_text("model/chat_template.jinja", template);
    return "model";
}

static const char *chosen(const char *name, const char *specials, const char *template) {
    return chosen_in(model_with(specials, template), name, 2);
}

// Takes ownership of `value`.
static void put_in_config(const char *folder, json_t *value) {
    const char *path = text_of("%s/tokenizer_config.json", folder);
    json_t *config = json_load_file(path, 0, NULL);
    json_object_set_new(config, "chat_template", value);
    write_json_file(path, config);
    json_decref(config);
}

static void assert_one_template(const char *folder, const char *template) {
    assert_string_equal(read_file(text_of("%s/chat_template.jinja", folder), NULL), template);
    assert_lacks(read_file(text_of("%s/tokenizer_config.json", folder), NULL), "chat_template");
    assert_false(folder_has(folder, "chat_template.original.jinja"));
}

static void write_chats(void) {
    write_text("chats.jsonl", double_quoted("{'prompt': 'U', 'completion': 'A'}\n"));
}

static void without_a_template_the_tokens_decide(void **state) {
    assert_string_equal(chosen_in("bytes", "auto", 2), "chatml");
    assert_string_equal(chosen_in("bytes", "GLM", 2), "glm-5.1");
    assert_string_equal(chosen_in("bytes", "deepseek", 2), "deepseek-v3");
    assert_string_equal(chosen("auto", GLM_SPECIALS, NULL), "glm-5.1");
    assert_string_equal(chosen("auto", DEEPSEEK_SPECIALS, NULL), "deepseek-v3");
    assert_string_equal(chosen("auto", DEEPSEEK_SPECIALS THINKING, NULL), "deepseek-v3.1");
    assert_string_equal(chosen("auto", DEEPSEEK_SPECIALS " ｜DSML｜", NULL), "deepseek-v3.2");
}

static void an_unknown_template_is_refused_unless_a_format_is_named(void **state) {
    assert_contains(chosen("auto", GLM_SPECIALS, UNKNOWN), REFUSAL);
    assert_contains(chosen("glm", GLM_SPECIALS, UNKNOWN), REFUSAL);
    assert_contains(chosen("deepseek", DEEPSEEK_SPECIALS, UNKNOWN), REFUSAL);
    assert_contains(chosen("auto", CHATML_SPECIALS, "'<|im_start|>' + role"), REFUSAL);
    assert_contains(chosen("auto", GLM_SPECIALS, text_of("%s!", template_of("glm-5"))), REFUSAL);
    assert_string_equal(chosen("GLM-5", GLM_SPECIALS, UNKNOWN), "glm-5");
    assert_string_equal(chosen("glm", "[EOS]", UNKNOWN), "glm-5.1");
}

static void moxies_own_templates_are_known(void **state) {
    for (size_t f = 0; f < COUNT_OF(FORMATS); f++) {
        const char *template = template_of(FORMATS[f]);
        assert_string_equal(chosen("auto", GLM_SPECIALS, template), FORMATS[f]);
        assert_string_equal(chosen("auto", GLM_SPECIALS, text_of("%s\r\n", template)), FORMATS[f]);
        assert_string_equal(chosen("glm", GLM_SPECIALS, template),
                            FORMATS[f][0] == 'g' ? FORMATS[f] : "glm-5.1");
    }
    assert_string_equal(chosen("auto", GLM_SPECIALS, read_file(RELEASED, NULL)), "glm-5.2");
    assert_contains(template_of("glm-5"), // the words by which SGLang knows the default mode
                    "{% if not enable_thinking is defined %}{% set enable_thinking = false %}");
}

static void template_files_override_the_config(void **state) {
    put_in_config(model_with(GLM_SPECIALS, NULL), json_string(template_of("glm-5")));
    assert_string_equal(chosen_in("model", "auto", 2), "glm-5");
    put_in_config("model",
                  json_pack("[{ss ss}]", "name", "default", "template", template_of("chatml")));
    assert_string_equal(chosen_in("model", "auto", 2), "chatml");
    assert_ok(folder_create("model/additional_chat_templates", &error));
    write_text("model/additional_chat_templates/rag.jinja", "R");
    assert_contains(chosen_in("model", "auto", 2), REFUSAL); // there is no default now
    write_text("model/chat_template.jinja", template_of("deepseek-v3"));
    assert_string_equal(chosen_in("model", "auto", 2), "deepseek-v3");
    write_text("model/additional_chat_templates/default.jinja", template_of("glm-5.2"));
    assert_string_equal(chosen_in("model", "auto", 2), "glm-5.2");
    write_text("model/additional_chat_templates/tool_use.jinja", "T");
    assert_contains(chosen_in("model", "auto", 2), REFUSAL);

    run_moxie(0, "export " FIXTURES "/glm out");
    assert_int_equal(rename("model/additional_chat_templates", "out/additional_chat_templates"), 0);
    assert_contains(run_moxie(2, "export " FIXTURES "/glm out --overwrite"), "would override");
}

static void version_1_goes_on_guessing(void **state) {
    static const char *const CASES[][3] = {
        {CHATML_SPECIALS, "'<|im_start|>' + role", "chatml"},
        {GLM_SPECIALS, "<arg_key>", "glm-5"},
        {GLM_SPECIALS, "defer_loading <arg_key>", "glm-5.1"},
        {GLM_SPECIALS, "{#- Moxie's chat format: chatml #}", "chatml"},
        {DEEPSEEK_SPECIALS THINKING, "```json", "deepseek-v3"},
        {"[EOS]", "<|im_user|>", REFUSAL},
        {GLM_SPECIALS, UNKNOWN, "glm-5.2"}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_contains(chosen_in(model_with(CASES[i][0], CASES[i][1]), "auto", 1), CASES[i][2]);
    write_chats();
    assert_contains(run_moxie(2, TRAIN "data.path=chats.jsonl out=run"), REFUSAL);
    assert_contains(run_moxie(0, TRAIN "data.path=chats.jsonl data.version=1 out=run"), "glm-5.2");
}

static void plain_text_and_export_need_no_known_template(void **state) {
    put_in_config(model_with(GLM_SPECIALS, UNKNOWN), json_string("stale"));
    write_corpus("book.txt");
    run_moxie(0, TRAIN "data.path=book.txt out=run");
    run_moxie(0, "generate run train.threads=1 --prompt the --max-tokens 1");
    assert_contains(run_moxie(2, "generate run --chat --prompt the"), REFUSAL);
    run_moxie(0, "export run out");
    assert_one_template("out", UNKNOWN);

    // Named templates all go into the config.
    assert_ok(folder_create("out/additional_chat_templates", &error));
    write_text("out/additional_chat_templates/rag.jinja", "R");
    run_moxie(0, "export out again");
    assert_false(folder_has("again", "chat_template.jinja"));
    assert_contains(read_file("again/tokenizer_config.json", NULL), "\"name\": \"rag\"");
    assert_contains(read_file("again/tokenizer_config.json", NULL), UNKNOWN);
}

// Gives the run's base the files that the first release left there.
static void make_base_old(const char *own, bool was_in_config) {
    write_text("run/base/chat_template.jinja", read_file(RELEASED, NULL));
    put_in_config("run/base", json_string(was_in_config ? own : "stale"));
    unlink("run/base/chat_template.original.jinja");
    if (!was_in_config)
        write_text("run/base/chat_template.original.jinja", own);
}

static void a_template_that_training_did_not_use_is_replaced(void **state) {
    put_in_config(model_with(GLM_SPECIALS, NULL), json_string(UNKNOWN));
    write_chats();
    run_moxie(0, TRAIN "data.path=chats.jsonl data.chat=glm-5.2 out=run");
    run_moxie(0, "export run out");
    assert_one_template("out", template_of("glm-5.2"));
    for (int was_in_config = 0; was_in_config < 2; was_in_config++) {
        make_base_old(UNKNOWN, was_in_config);
        run_moxie(0, "export run out --overwrite");
        assert_one_template("out", template_of("glm-5.2"));
    }
}

// The publishers' templates are not ours to include. MOXIE_CHAT_TEMPLATES names a folder that has
// them under trl's names.
static const char *published(const char *name) {
    const char *folder = getenv("MOXIE_CHAT_TEMPLATES");
    if (!folder)
        skip();
    return read_file(text_of("%s/%s.jinja", folder, name), NULL);
}

static void a_published_template_that_training_used_is_exported_unchanged(void **state) {
    const char *own = published("glm5_2");
    assert_contains(chosen("auto", GLM_SPECIALS, published("glm5_3")), REFUSAL);
    put_in_config(model_with(GLM_SPECIALS, own), json_string("stale"));
    write_chats();
    assert_contains(run_moxie(0, TRAIN "data.path=chats.jsonl out=run"), "glm-5.2");
    run_moxie(0, "export run out");
    assert_one_template("out", own);
    for (int was_in_config = 0; was_in_config < 2; was_in_config++) {
        make_base_old(own, was_in_config);
        run_moxie(0, "export run out --overwrite");
        assert_one_template("out", own);
    }
    run_moxie(0, "export out other data.chat=glm-5");
    assert_one_template("other", template_of("glm-5"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(without_a_template_the_tokens_decide),
        TEST(an_unknown_template_is_refused_unless_a_format_is_named),
        TEST(moxies_own_templates_are_known),
        TEST(template_files_override_the_config),
        TEST(version_1_goes_on_guessing),
        TEST(plain_text_and_export_need_no_known_template),
        TEST(a_template_that_training_did_not_use_is_replaced),
        TEST(a_published_template_that_training_used_is_exported_unchanged),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
