#include "io/chat/shipped_templates.h"

#include <stdlib.h>
#include <strings.h>

#include "base/text.h"
#include "config/shipped.h"

#define FIRST_LINE "{#- Moxie's chat format: %s #}"

static const char *const GLM_MARKERS[] = {"<|system|>",      "<|user|>", "<|assistant|>",
                                          "<|observation|>", "[gMASK]",  "<sop>",
                                          "<|endoftext|>",   NULL};
static const char *const GLM_STOPS[] = {"<|user|>", "<|observation|>", "<|endoftext|>", NULL};
static const char *const DEEPSEEK_MARKERS[] = {
    "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>",    "<｜User｜>",
    "<｜Assistant｜>",         "<｜tool▁outputs▁begin｜>", "<｜tool▁outputs▁end｜>",
    "<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>",    NULL};
static const char *const DEEPSEEK_STOPS[] = {"<｜end▁of▁sentence｜>", NULL};
static const char *const CHATML_MARKERS[] = {"<|im_start|>", "<|im_end|>", "<|endoftext|>", NULL};
static const char *const CHATML_STOPS[] = {"<|im_end|>", NULL};

const ShippedTemplate SHIPPED_TEMPLATES[] = {
    {"glm-5", "glm", 0, CONTROLS_MODE, GLM_MARKERS, GLM_STOPS,
     "ce822e88950b6a46aef6517a3e2559701740d941af393fed86e8d9c8c71b198b"},
    {"glm-5.1", "glm", 1, CONTROLS_MODE, GLM_MARKERS, GLM_STOPS,
     "7170f07e9cdab0e4a2ce5e08f955beeb17f8a2aa96855cc75f3cea0324a1cf64"},
    {"glm-5.2", "glm", 2, CONTROLS_EFFORT, GLM_MARKERS, GLM_STOPS,
     "6de1e5ffe5aadc1b12496ad2687d07c9344edb5ecc1276f5cf01cd08578c4475"},
    {"deepseek-v3", "deepseek", 0, CONTROLS_NONE, DEEPSEEK_MARKERS, DEEPSEEK_STOPS,
     "d29efc787daab6d5578389b015f2121706e320bec796212f999a0f580b34d097"},
    {"deepseek-v3.1", "deepseek", 1, CONTROLS_MODE, DEEPSEEK_MARKERS, DEEPSEEK_STOPS,
     "0f8a9e6a9031343593cc6ad96d8a3a6d3bce31031fa9117118a21f3a789e8733"},
    {"deepseek-v3.2", "deepseek", 2, CONTROLS_MODE, DEEPSEEK_MARKERS, DEEPSEEK_STOPS,
     "a60856f5535a1b5a1b45d6ec955f5500a0923f71eab88eae386611ef8667317b"},
    {"chatml", "chatml", 0, CONTROLS_NONE, CHATML_MARKERS, CHATML_STOPS,
     "4a250b9eaebdcc41d03e79741f78f1d1c8332b493a33472173ed79965758d4a2"},
    {"none", "none", 0, CONTROLS_NONE, NULL, NULL, ""},
    {0},
};

const ShippedTemplate *shipped_template_named(const char *name) {
    for (const ShippedTemplate *shipped = SHIPPED_TEMPLATES; shipped->name; shipped++)
        if (strcasecmp(name, shipped->name) == 0)
            return shipped;
    return NULL;
}

static const char *text_of_file(const char *name) {
    return shipped_find(SHIPPED_CHAT_TEMPLATES, name)->text;
}

char *shipped_template_text(const ShippedTemplate *shipped) {
    const char *family = text_of_file(shipped->family);
    // The families that have versions are those that call the macros in thinking.jinja.
    const bool has_versions = strstr(family, "read_reply");
    char *version = string_format("{%%- set version = %d %%}\n", shipped->version),
         *text = string_format(FIRST_LINE "\n%s%s%s%s", shipped->name, has_versions ? version : "",
                               text_of_file("messages"),
                               has_versions ? text_of_file("thinking") : "", family);
    free(version);
    return text;
}

Digest template_digest(const char *text) {
    Sha hash = sha256_begin();
    for (; *text && strcmp(text, "\n") != 0 && strcmp(text, "\r\n") != 0; text++)
        if (text[0] != '\r' || text[1] != '\n')
            sha_add(&hash, text, 1);
    return sha_digest(hash);
}

static const ShippedTemplate *named_on_first_line(const char *text) {
    const ShippedTemplate *found = NULL;
    for (const ShippedTemplate *shipped = SHIPPED_TEMPLATES; shipped->name; shipped++) {
        char *line = string_format(FIRST_LINE, shipped->name);
        found = starts_with(text, line) ? shipped : found;
        free(line);
    }
    return found;
}

const ShippedTemplate *shipped_template_with_text(const char *text) {
    const ShippedTemplate *shipped = named_on_first_line(text);
    if (!shipped)
        return NULL;
    char *current = shipped_template_text(shipped);
    const Digest digest = template_digest(text);
    const bool is_same = strcmp(digest.text, template_digest(current).text) == 0 ||
                         strcmp(digest.text, shipped->released_digest) == 0;
    free(current);
    return is_same ? shipped : NULL;
}

static bool has_token(const Tokenizer *tokenizer, const char *text) {
    return tokenizer_added_token(tokenizer, text) != NO_TOKEN;
}

bool tokenizer_is_of_family(const Tokenizer *tokenizer, const char *family) {
    return strcasecmp(family, "glm") == 0
               ? has_token(tokenizer, "[gMASK]") || has_token(tokenizer, "<|observation|>")
               : has_token(tokenizer, "<｜Assistant｜>");
}

static const char *glm_version(const char *own) {
    if (strstr(own, "Reasoning Effort"))
        return "glm-5.2";
    return strstr(own, "<arg_key>") && !strstr(own, "defer_loading") ? "glm-5" : "glm-5.1";
}

// R1 has V3.1's thinking tokens, but uses V3's format, with tool arguments in a ```json block.
static const char *deepseek_version(const Tokenizer *tokenizer, const char *own) {
    if (has_token(tokenizer, "｜DSML｜"))
        return "deepseek-v3.2";
    return has_token(tokenizer, "</think>") && !strstr(own, "```json") ? "deepseek-v3.1"
                                                                       : "deepseek-v3";
}

const ShippedTemplate *shipped_template_guess(const char *name, const Tokenizer *tokenizer,
                                              const char *own) {
    const bool is_auto = strcasecmp(name, "auto") == 0;
    const ShippedTemplate *named = named_on_first_line(own);
    if (named && (is_auto || strcasecmp(name, named->family) == 0))
        return named;
    if (is_auto ? tokenizer_is_of_family(tokenizer, "glm") : strcasecmp(name, "glm") == 0)
        return shipped_template_named(glm_version(own));
    if (!is_auto || tokenizer_is_of_family(tokenizer, "deepseek"))
        return shipped_template_named(deepseek_version(tokenizer, own));
    return !*own || strstr(own, "<|im_start|>") ? shipped_template_named("chatml") : NULL;
}
