#include "tools/verify/card.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/yaml_tree.h"
#include "io/storage/lock.h"
#include "tools/verify/portable.h"

static void card_init(Card *card, const char *path) {
    const bool is_file = strcmp(last_component(path), "card.yaml") == 0 && path_is_file(path);
    *card = (Card){.folder = is_file ? path_beside(path, ".") : string_copy(path),
                   .evidence = json_object(),
                   .version = CARD_VERSION,
                   .lock = -1};
    card->evidence_folder = string_format("%s/evidence", card->folder);
}

// Locks the card against other writers. The lock is taken on the folder itself, because a lock file
// could end up in version control with the card. On a file system without locks, the card is
// written unlocked.
static bool take_lock(Card *card, Error *error) {
    card->lock = open(card->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return card->lock < 0 || file_lock_try(card->lock, NULL) != LOCK_BUSY ||
           fail_input(error, "another process is writing the card in %s", card->folder);
}

static bool read_card_yaml(Card *card, Error *error) {
    card->is_unsupported = !folder_has(card->folder, "card.yaml");
    if (card->is_unsupported)
        return fail_input(error, "%s is not a card folder: it has no card.yaml", card->folder);
    char *text = card_file_read(card->folder, "card.yaml", error),
         *name = string_format("%s/card.yaml", card->folder);
    card->stated = text ? yaml_mapping_parse(text, name, error) : NULL;
    const bool is_ours = strcmp(text_in(card->stated, "format"), CARD_FORMAT) == 0;
    card->is_unsupported =
        card->stated && (!is_ours || number_in(card->stated, "version") > CARD_VERSION);
    if (card->is_unsupported && is_ours)
        error_set(error, ERROR_INPUT, "%s has version %g, which needs a newer Moxie", name,
                  number_in(card->stated, "version"));
    else if (card->is_unsupported)
        error_set(error, ERROR_INPUT, "%s does not have `format: " CARD_FORMAT "`", name);
    if (number_in(card->stated, "version") == 1)
        card->version = 1;
    free(name);
    free(text);
    return card->stated && !card->is_unsupported;
}

static bool is_within(const Card *card, const char *key, int64_t min, int64_t max) {
    return card_setup(card, key) >= min && card_setup(card, key) <= max;
}

static bool read_setup(Card *card, Error *error) {
    card->setup = card_json_read(card->evidence_folder, "setup.json", error);
    return card->setup &&
           ((json_unpack_ex(card->setup, NULL, JSON_VALIDATE_ONLY, "{s:i, s:i, s:i, s:{} !}",
                            "steps", "repeats", "long_context", "inputs") == 0 &&
             is_within(card, "steps", MIN_STEPS, MAX_STEPS) &&
             is_within(card, "repeats", MIN_REPEATS, MAX_REPEATS) &&
             is_within(card, "long_context", card->recipe.train.seq_len + 1, MAX_CONTEXT)) ||
            fail_input(error, "%s/setup.json is not a card setup file", card->evidence_folder));
}

static bool read_all_evidence(Card *card, Error *error) {
    StringList names;
    json_object_clear(card->evidence);
    bool ok = folder_list(card->evidence_folder, &names, error);
    for (size_t i = 0; ok && i < names.count; i++) {
        const char *name = names.items[i];
        if (strcmp(name, "setup.json") == 0)
            continue;
        ok = (item_for(name) || fail_input(error, "%s/%s is not the evidence of any item",
                                           card->evidence_folder, name)) &&
             json_object_set_new(card->evidence, name,
                                 evidence_read(card->evidence_folder, name, error)) == 0;
    }
    string_list_free(&names);
    return ok;
}

static bool read_card(Card *card, Error *error) {
    if (!read_card_yaml(card, error))
        return false;
    card->recipe_text = card_file_read(card->folder, "recipe.yaml", error);
    return card->recipe_text &&
           stored_recipe_parse(&card->recipe, card->recipe_text, card->folder, error) &&
           read_setup(card, error) && read_all_evidence(card, error);
}

bool card_open(Card *card, const char *path, Error *error) {
    card_init(card, path);
    return read_card(card, error);
}

bool card_refresh(Card *card, Error *error) {
    json_t *composed = card_compose(card, error);
    if (!composed)
        return false;
    json_decref(card->stated);
    card->stated = composed;
    return claims_check(composed, error);
}

bool card_open_to_change(Card *card, const char *path, Error *error) {
    card_init(card, path);
    if (!take_lock(card, error) || !read_card(card, error))
        return false;
    card->version = CARD_VERSION;
    return card_refresh(card, error);
}

bool card_create(Card *card, const char *folder, const Recipe *recipe, json_t *setup,
                 const char *title, Error *error) {
    card_init(card, folder);
    card->setup = setup;
    card->recipe_text = portable_card_recipe(recipe);
    card->stated = json_pack("{s:s, s:{s:b}}", "summary", "", "claims", "convergence", false);
    put_text(card->stated, "title", title);
    return stored_recipe_parse(&card->recipe, card->recipe_text, folder, error);
}

bool card_write_new(Card *card, Error *error) {
    StringList names = {0};
    const bool ok =
        folder_create(card->folder, error) && take_lock(card, error) &&
        folder_list(card->folder, &names, error) &&
        (!names.count ||
         fail_input(error, "%s is not empty (it holds %s) and has no card; choose another --out",
                    card->folder, names.items[0])) &&
        folder_create(card->evidence_folder, error) &&
        card_json_write(card->evidence_folder, "setup.json", card->setup, error) &&
        file_replace_in(card->folder, "recipe.yaml", card->recipe_text, error) &&
        card_save(card, error);
    string_list_free(&names);
    return ok;
}

void card_close(Card *card) {
    if (card->folder && card->lock >= 0)
        close(card->lock);
    json_decref(card->stated);
    json_decref(card->evidence);
    json_decref(card->setup);
    recipe_free(&card->recipe);
    free(card->recipe_text);
    free(card->evidence_folder);
    free(card->folder);
    *card = (Card){0};
}

bool card_save(Card *card, Error *error) {
    json_t *composed = card_compose(card, error);
    if (!composed)
        return false;
    char *yaml = json_to_yaml(composed), *view = card_to_markdown(composed);
    char *text = string_format(
        "# Only title, summary and claims.convergence may be edited. The rest is computed.\n%s",
        yaml);
    const bool ok = file_replace_in(card->folder, "card.yaml", text, error) &&
                    file_replace_in(card->folder, "card.md", view, error);
    json_decref(card->stated);
    card->stated = composed;
    free(text);
    free(view);
    free(yaml);
    return ok;
}

bool card_put(Card *card, json_t *evidence, Error *error) {
    json_t *entry = item_compose(card, text_in(evidence, "item"), evidence, error);
    const bool ok = entry && evidence_write(card->evidence_folder, evidence, error);
    json_decref(entry);
    // The evidence is read back, so that the card depends only on what the files hold.
    return ok && read_all_evidence(card, error) && card_save(card, error);
}
