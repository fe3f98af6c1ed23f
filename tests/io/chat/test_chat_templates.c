// Tests which format a chat template selects, and which template a run and its export keep.
#include <unistd.h>

#include "base/json.h"
#include "io/chat/chat.h"
#include "io/chat/shipped_templates.h"
#include "support/process.h"
#include "support/tokenizers.h"

#define EACH_MESSAGE                                                     \
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}" \
    "{{ '<|assistant|>' if add_generation_prompt }}"
#define CUSTOM "Reasoning Effort: Low" EACH_MESSAGE
#define UNSUPPORTED "{% include 'other' %}"
#define OWN "the model's template"
#define RELEASED FIXTURES "/tokenizers/released_glm-5.2.jinja"
#define TRAIN                                                                                   \
    "train " SMALL_MODEL "train.seq_len=64 model.vocab_size=300 train.steps=1 train.threads=1 " \
    "data.cache=cache data.validation=0 data.tokenizer=model "

static const char *const FORMATS[] = {"glm-5",         "glm-5.1",       "glm-5.2", "deepseek-v3",
                                      "deepseek-v3.1", "deepseek-v3.2", "chatml"};

static const char *template_of(const char *format) {
    return keep(shipped_template_text(shipped_template_named(format)));
}

// The name of the format, or else the error.
static const char *chosen_in(const char *folder, const char *name, int64_t data_version) {
    Tokenizer *tokenizer;
    assert_ok(tokenizer = tokenizer_open_for(folder, data_version, NULL, &error));
    Error error = {0};
    ChatFormat *format = chat_format_open(name, tokenizer, &error);
    const char *chosen = text_of("%s", format ? chat_format_name(format) : error.message);
    chat_format_close(format);
    tokenizer_close(tokenizer);
    return chosen;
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

static void the_models_template_runs_unless_another_is_named(void **state) {
    assert_string_equal(chosen("auto", GLM_SPECIALS, CUSTOM), OWN);
    assert_string_equal(chosen("glm", GLM_SPECIALS, CUSTOM), OWN);
    assert_string_equal(
        chosen("auto", GLM_SPECIALS, text_of("%s{# edited #}", template_of("glm-5"))), OWN);
    assert_string_equal(chosen("GLM-5", GLM_SPECIALS, UNSUPPORTED), "glm-5");
    assert_string_equal(chosen("glm", "[EOS]", CUSTOM), "glm-5.1");
    write_text("mine.jinja", CUSTOM);
    assert_string_equal(chosen("./mine.jinja", GLM_SPECIALS, UNSUPPORTED), "mine.jinja");
    assert_contains(chosen("other.jinja", GLM_SPECIALS, NULL), "chatml, none, nor a file");
}

static void moxies_own_templates_are_known(void **state) {
    for (size_t f = 0; f < COUNT_OF(FORMATS); f++) {
        const char *template = template_of(FORMATS[f]);
        assert_string_equal(chosen("auto", GLM_SPECIALS, template), FORMATS[f]);
        assert_string_equal(
            chosen("auto", GLM_SPECIALS, text_of("%.*s\r\n", (int)strlen(template) - 1, template)),
            FORMATS[f]);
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
    write_text("model/additional_chat_templates/rag.jinja", CUSTOM);
    assert_contains(chosen_in("model", "auto", 2), "is named default");
    assert_string_equal(chosen_in("model", "rag", 2), "rag");
    write_text("model/chat_template.jinja", template_of("deepseek-v3"));
    assert_string_equal(chosen_in("model", "default", 2), "deepseek-v3");
    write_text("model/additional_chat_templates/default.jinja", template_of("glm-5.2"));
    assert_string_equal(chosen_in("model", "default", 2), "glm-5.2");
    write_text("model/additional_chat_templates/tool_use.jinja", UNSUPPORTED);
    assert_contains(chosen_in("model", "auto", 2), "tool_use: line 1: the tag 'include'");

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
        {"[EOS]", CUSTOM, OWN},
        {GLM_SPECIALS, CUSTOM, "glm-5.2"}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_contains(chosen_in(model_with(CASES[i][0], CASES[i][1]), "auto", 1), CASES[i][2]);
    write_chats();
    assert_contains(run_moxie(0, TRAIN "data.path=chats.jsonl data.version=1 out=run"), "glm-5.2");
}

static void a_dataset_belongs_to_its_template(void **state) {
    const char *data = "data data.tokenizer=model model.vocab_size=300 data.cache=cache";
    model_with(GLM_SPECIALS, CUSTOM);
    write_chats();
    assert_contains(run_moxie(0, "%s data.path=chats.jsonl", data), "Effort: Low");
    run_moxie(0, "%s data.path=chats.jsonl --out new", data);
    run_moxie(0, "%s data.path=new", data);

    // The first release guessed a format, and recorded only its name.
    run_moxie(0, "%s data.path=chats.jsonl data.version=1 --out old", data);
    json_t *sidecar = json_load_file("old.moxie.json", 0, NULL);
    assert_int_equal(json_object_del(sidecar, "chat_fingerprint"), 0);
    write_json_file("old.moxie.json", sidecar);
    json_decref(sidecar);
    run_moxie(0, TRAIN "data.path=old out=run");
    assert_one_template("run/base", template_of("glm-5.2"));
    assert_contains(run_moxie(2, "%s data.path=old,new data.weights=1,1", data), "the data before");

    write_text("model/chat_template.jinja", "Edited" EACH_MESSAGE);
    assert_contains(run_moxie(0, "%s data.path=chats.jsonl", data), "Edited");
    assert_contains(run_moxie(2, "%s data.path=new", data), "another chat template");
}

static void the_template_of_training_is_exported_and_prompts(void **state) {
    put_in_config(model_with(GLM_SPECIALS, CUSTOM), json_string("stale"));
    write_chats();
    run_moxie(0, TRAIN "data.path=chats.jsonl out=run");
    run_moxie(0, "export run out");
    assert_one_template("out", CUSTOM);
    json_t *config = json_load_file("out/generation_config.json", 0, NULL), *stop;
    size_t i, user_stops = 0;
    json_array_foreach (json_object_get(config, "eos_token_id"), i, stop)
        user_stops += json_integer_value(stop) == FIRST_SPECIAL + 4;
    assert_int_equal(user_stops, 1);
    json_decref(config);

    // The run keeps a template from a file, so it needs that file no longer.
    write_text("mine.jinja", EACH_MESSAGE);
    const char *train = TRAIN "data.path=chats.jsonl data.chat=mine.jinja out=mine train.steps=2";
    run_moxie(0, "%s train.stop_after=1", train);
    unlink("mine.jinja");
    assert_contains(run_moxie(0, "%s", train), "resuming");
    assert_contains(run_moxie(0, "generate mine --chat --prompt U --json --max-tokens 1"),
                    "\"prompt_tokens\": 3");
    run_moxie(0, "export mine out --overwrite");
    assert_one_template("out", EACH_MESSAGE);
}

static void plain_text_and_export_work_with_any_template(void **state) {
    put_in_config(model_with(GLM_SPECIALS, UNSUPPORTED), json_string("stale"));
    write_corpus("book.txt");
    run_moxie(0, TRAIN "data.path=book.txt out=run");
    run_moxie(0, "generate run train.threads=1 --prompt the --max-tokens 1");
    assert_contains(run_moxie(2, "generate run --chat --prompt the"), "line 1: the tag 'include'");
    run_moxie(0, "export run out");
    assert_one_template("out", UNSUPPORTED);

    // Named templates all go into the config.
    assert_ok(folder_create("out/additional_chat_templates", &error));
    write_text("out/additional_chat_templates/rag.jinja", "R");
    run_moxie(0, "export out again");
    assert_false(folder_has("again", "chat_template.jinja"));
    assert_contains(read_file("again/tokenizer_config.json", NULL), "\"name\": \"rag\"");
    assert_contains(read_file("again/tokenizer_config.json", NULL), UNSUPPORTED);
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
    put_in_config(model_with(GLM_SPECIALS, NULL), json_string(UNSUPPORTED));
    write_chats();
    run_moxie(0, TRAIN "data.path=chats.jsonl data.chat=glm-5.2 out=run");
    run_moxie(0, "export run out");
    assert_one_template("out", template_of("glm-5.2"));
    for (int was_in_config = 0; was_in_config < 2; was_in_config++) {
        make_base_old(UNSUPPORTED, was_in_config);
        run_moxie(0, "export run out --overwrite");
        assert_one_template("out", template_of("glm-5.2"));
    }
}

// The repository includes no published template. MOXIE_CHAT_TEMPLATES names a folder that has
// them under trl's names.
static const char *published(const char *name) {
    const char *folder = getenv("MOXIE_CHAT_TEMPLATES");
    if (!folder)
        skip();
    return read_file(text_of("%s/%s.jinja", folder, name), NULL);
}

static void a_published_template_that_training_used_is_exported_unchanged(void **state) {
    const char *own = published("glm5_3");
    put_in_config(model_with(GLM_SPECIALS, own), json_string("stale"));
    write_chats();
    assert_contains(run_moxie(0, TRAIN "data.path=chats.jsonl out=run"), OWN);
    run_moxie(0, "export run out");
    assert_one_template("out", own);
    run_moxie(0, "export out other data.chat=glm-5");
    assert_one_template("other", template_of("glm-5"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(without_a_template_the_tokens_decide),
        TEST(the_models_template_runs_unless_another_is_named),
        TEST(moxies_own_templates_are_known),
        TEST(template_files_override_the_config),
        TEST(version_1_goes_on_guessing),
        TEST(a_dataset_belongs_to_its_template),
        TEST(the_template_of_training_is_exported_and_prompts),
        TEST(plain_text_and_export_work_with_any_template),
        TEST(a_template_that_training_did_not_use_is_replaced),
        TEST(a_published_template_that_training_used_is_exported_unchanged),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
