// Recognizes chat templates by their SHA-256, without running them, and saves them with tokenizers.
#include <string.h>

#include "base/file.h"
#include "base/sha.h"
#include "io/chat/chat.h"
#include "io/chat/format.h"
#include "io/tokenizer/internal.h"

typedef struct {
    const ChatFormat *format;
    const char *digest;
} KnownTemplate;

// Add a template only once tests/oracle/chat_parity.py shows that the format renders the same text.
static const KnownTemplate PUBLISHED[] = {
    // GLM-4.7
    {&GLM_5_CHAT, "d63ad536c3c81880043e22ec7fd08db42b4d8fb7c89c7138bc562bfa25281375"},
    // GLM-5
    {&GLM_5_CHAT, "45a1d5635afd3d8e08a28866e72fc8395d2a7ec30989fd0bdaec6dd45a99eff0"},
    // GLM-5.1
    {&GLM_5_1_CHAT, "03b1bbff20331e54647c68167e8ac7f0b5b7ceb40ead372f44826624a9ad79cd"},
    // GLM-5.2
    {&GLM_5_2_CHAT, "dedbb4dae748fa22459663ee32851fa5d4910124bbeb795085d47214d6c78529"},
    // DeepSeek-V3
    {&DEEPSEEK_V3_CHAT, "3b8267e54b67df6500f231ffa969955cc9d26b3444a291ced4eb96ca7d3ca1ea"},
    // DeepSeek-V3-0324
    {&DEEPSEEK_V3_CHAT, "22e97ba043dacf9df1f071a9de9d2bb6b0757491f16e96e810834b86e1641286"},
    // DeepSeek-R1-0528
    {&DEEPSEEK_V3_CHAT, "53671bac29bcb3e1f95f51b8c77d85a6011b66dc38bd23dce64eef04384a976b"},
    // DeepSeek-V3.1
    {&DEEPSEEK_V3_1_CHAT, "45690185067ea25c073bff2d3e425a45ee2564d2bbf6cdf7d885e139d460b8e0"},
    // DeepSeek-V3.2-Exp
    {&DEEPSEEK_V3_1_CHAT, "6e50812c1ed791d81930e675021f2524b075f5f23558305b7eef5c030b4c61f2"},
};

// Moxie's own templates, as its first release wrote them into runs and exports.
static const KnownTemplate RELEASED[] = {
    {&GLM_5_CHAT, "ce822e88950b6a46aef6517a3e2559701740d941af393fed86e8d9c8c71b198b"},
    {&GLM_5_1_CHAT, "7170f07e9cdab0e4a2ce5e08f955beeb17f8a2aa96855cc75f3cea0324a1cf64"},
    {&GLM_5_2_CHAT, "6de1e5ffe5aadc1b12496ad2687d07c9344edb5ecc1276f5cf01cd08578c4475"},
    {&DEEPSEEK_V3_CHAT, "d29efc787daab6d5578389b015f2121706e320bec796212f999a0f580b34d097"},
    {&DEEPSEEK_V3_1_CHAT, "0f8a9e6a9031343593cc6ad96d8a3a6d3bce31031fa9117118a21f3a789e8733"},
    {&DEEPSEEK_V3_2_CHAT, "a60856f5535a1b5a1b45d6ec955f5500a0923f71eab88eae386611ef8667317b"},
    {&CHATML_CHAT, "4a250b9eaebdcc41d03e79741f78f1d1c8332b493a33472173ed79965758d4a2"},
};

// Hashes the text as Jinja sees it: CR LF becomes LF, and one final newline is dropped.
static Digest digest_of(const char *text) {
    Sha hash = sha256_begin();
    for (; *text && strcmp(text, "\n") != 0; text++)
        if (text[0] != '\r' || text[1] != '\n')
            sha_add(&hash, text, 1);
    return sha_digest(hash);
}

static const ChatFormat *look_up(const KnownTemplate *known, size_t count, const char *text) {
    const Digest digest = digest_of(text);
    for (size_t i = 0; i < count; i++)
        if (strcmp(digest.text, known[i].digest) == 0)
            return known[i].format;
    return NULL;
}

static const ChatFormat *published_format(const json_t *text) {
    return text ? look_up(PUBLISHED, COUNT_OF(PUBLISHED), json_string_value(text)) : NULL;
}

static const ChatFormat *exported_format(const json_t *text) {
    if (!text)
        return NULL;
    const Digest digest = digest_of(json_string_value(text));
    for (const ChatFormat *const *format = CHAT_FORMATS; *format; format++)
        if (strcmp(digest.text, digest_of((*format)->template).text) == 0)
            return *format;
    return look_up(RELEASED, COUNT_OF(RELEASED), json_string_value(text));
}

// transformers uses the template named tool_use for conversations that have tools.
const ChatFormat *format_of_templates(const json_t *templates) {
    const json_t *text = json_object_get(templates, "default"),
                 *for_tools = json_object_get(templates, "tool_use");
    if (for_tools && !json_equal(for_tools, text))
        return NULL;
    const ChatFormat *published = published_format(text);
    return published ? published : exported_format(text);
}

// Returns a new reference to the templates to save. `chat` is the fine-tuning format, or NULL.
static json_t *templates_to_save(const ConfigFiles *files, const ChatFormat *chat) {
    const ChatFormat *own = format_of_templates(files->templates);
    const bool is_exported = own && exported_format(json_object_get(files->templates, "default"));
    chat = chat ? chat : own;
    if (chat == own && !is_exported)
        return json_incref(files->templates);
    if (is_exported && published_format(files->replaced_template) == chat)
        return json_pack("{s:O}", "default", files->replaced_template);
    return json_pack("{s:s}", "default", chat->template);
}

bool tokenizer_save(const Tokenizer *tokenizer, const ChatFormat *chat, const char *folder,
                    Error *error) {
    if (tokenizer->is_rank_file && folder_has(folder, JSON_FILE))
        return fail_input(error, "%s has a " JSON_FILE ", which would override this tokenizer",
                          folder);
    return config_files_save(&tokenizer->files, templates_to_save(&tokenizer->files, chat), folder,
                             error);
}

bool tokenizer_copy(ModelFolder *model, const char *folder, Error *error) {
    ConfigFiles files = {0};
    const bool ok = config_files_read_all(&files, model, error) &&
                    config_files_save(&files, templates_to_save(&files, NULL), folder, error);
    config_files_free(&files);
    return ok;
}
