// Saves a tokenizer with the chat template that goes with it.
#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "io/chat/format.h"
#include "io/tokenizer/internal.h"

// Returns a new reference to the tokenizer's templates. If its only template is one that an earlier
// release of Moxie shipped, the result has the current text of that template.
static json_t *own_templates(const ConfigFiles *files) {
    const char *own = json_get_string(files->templates, "default");
    const ShippedTemplate *shipped =
        own && json_object_size(files->templates) == 1 ? shipped_template_with_text(own) : NULL;
    if (!shipped)
        return json_incref(files->templates);
    char *text = shipped_template_text(shipped);
    json_t *templates = json_pack("{s:s}", "default", text);
    free(text);
    return templates;
}

bool tokenizer_save(const Tokenizer *tokenizer, const ChatFormat *chat, const char *folder,
                    Error *error) {
    if (tokenizer->is_rank_file && folder_has(folder, JSON_FILE))
        return fail_input(error, "%s has a " JSON_FILE ", which would override this tokenizer",
                          folder);
    return config_files_save(&tokenizer->files,
                             chat ? json_incref(chat->texts) : own_templates(&tokenizer->files),
                             folder, error);
}

bool tokenizer_copy(ModelFolder *model, const char *folder, Error *error) {
    ConfigFiles files = {0};
    const bool ok = config_files_read_all(&files, model, error) &&
                    config_files_save(&files, own_templates(&files), folder, error);
    config_files_free(&files);
    return ok;
}
