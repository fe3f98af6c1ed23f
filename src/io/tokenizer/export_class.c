// Chooses the class that transformers opens an exported tokenizer with.
//
// For the model type qwen2, AutoTokenizer in transformers 5 ignores `tokenizer_class` and uses
// Qwen2Tokenizer, which replaces the normalizer and the pre-tokenizer of tokenizer.json with
// Qwen's. It does honor the class if the config has an `auto_map`. That entry must name a real
// module, which is loaded only with trust_remote_code=True.
#include <string.h>

#include "base/file.h"
#include "io/tokenizer/internal.h"
#include "io/tokenizer/tokenizer.h"

static const char QWEN2_PATTERN[] =
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}|"
    " ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";

static const char MODULE[] = "from transformers import PreTrainedTokenizerFast\n\n\n"
                             "class GenericTokenizer(PreTrainedTokenizerFast):\n"
                             "    \"\"\"Tokenizes exactly as tokenizer.json specifies.\"\"\"\n";

// Qwen2Tokenizer also adds <|endoftext|> if it is missing, and takes add_prefix_space from the
// config.
static bool matches_qwen2_class(const Tokenizer *tokenizer) {
    const PreTokenizer *pre = &tokenizer->pre;
    return tokenizer->applies_nfc && !tokenizer->ignores_merges && !pre->adds_space &&
           pre->count == 1 && strcmp(pre->patterns[0].source, QWEN2_PATTERN) == 0 &&
           tokenizer_added_token(tokenizer, "<|endoftext|>") != NO_TOKEN &&
           !json_is_true(json_object_get(tokenizer->files.config, "add_prefix_space"));
}

// Opening a tokenizer gives its config the generic class; see tokenizer_configure().
bool tokenizer_export_class(const char *folder, bool is_for_qwen2, Error *error) {
    Tokenizer *tokenizer =
        folder_has(folder, JSON_FILE) ? tokenizer_open(folder, NULL, &(Error){0}) : NULL;
    if (!tokenizer)
        return true;
    const ConfigFiles *files = &tokenizer->files;
    const bool needs_module = is_for_qwen2 && !matches_qwen2_class(tokenizer);
    if (needs_module)
        json_object_set_new(
            files->config, "auto_map",
            json_pack("{s:[n, s]}", "AutoTokenizer", GENERIC_MODULE ".GenericTokenizer"));
    const bool ok = config_files_save(files, json_incref(files->templates), folder, error) &&
                    (!needs_module || file_replace_in(folder, GENERIC_FILE, MODULE, error));
    tokenizer_close(tokenizer);
    return ok;
}
