#include <stdlib.h>
#include <string.h>

#include "tools/verify/card.h"
#include "tools/verify/compose.h"
#include "tools/verify/evidence.h"

static void compare(StringList *problems, const char *path, const json_t *stated,
                    const json_t *computed);

// An editor may have put a number in quotes.
static bool says_the_same(const json_t *stated, const json_t *computed) {
    double number = json_number_value(stated);
    if (json_is_number(computed) &&
        (json_is_number(stated) ||
         (json_is_string(stated) && text_to_real(json_string_value(stated), &number))))
        return number == json_number_value(computed);
    return json_equal(stated, computed);
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the computed card
static void compare_keys(StringList *problems, const char *path, const json_t *stated,
                         const json_t *computed) {
    const char *key, *dot = *path ? "." : "";
    json_t *value;
    json_object_foreach ((json_t *)computed, key, value) {
        char *inner = string_format("%s%s%s", path, dot, key);
        if (json_object_get(stated, key))
            compare(problems, inner, json_object_get(stated, key), value);
        else
            string_list_take(problems, string_format("%s is missing", inner));
        free(inner);
    }
    json_object_foreach ((json_t *)stated, key, value) {
        if (!json_object_get(computed, key))
            string_list_take(
                problems,
                string_format("%s%s%s is an unknown key, or one with no evidence", path, dot, key));
    }
}

// NOLINTNEXTLINE(misc-no-recursion)
static void compare(StringList *problems, const char *path, const json_t *stated,
                    const json_t *computed) {
    const bool lacks_evidence =
        has_status(computed, "unverified") && !json_object_get(computed, "evidence");
    if (lacks_evidence && has_status(stated, "verified")) {
        string_list_take(problems, string_format("%s is verified, but has no evidence", path));
    } else if (json_is_object(stated) && json_is_object(computed)) {
        compare_keys(problems, path, stated, computed);
    } else if (!says_the_same(stated, computed)) {
        char *says = value_text(stated), *is = value_text(computed);
        string_list_take(
            problems, string_format("%s is %.400s, but the evidence gives %.400s", path, says, is));
        free(is);
        free(says);
    }
}

static bool check_view(const Card *card, const json_t *composed, Error *error) {
    char *stored = card_file_read(card->folder, "card.md", error), *view = card_view(composed);
    const bool ok = stored && (strcmp(stored, view) == 0 ||
                               fail_input(error, "card.md is not the view of card.yaml; "
                                                 "`moxie verify refresh` writes it again"));
    free(view);
    free(stored);
    return ok;
}

StringList card_problems(const Card *card) {
    StringList problems = {0};
    Error error;
    json_t *composed = card_compose(card, &error);
    if (!composed || !claims_check(composed, &error))
        string_list_take(&problems, string_copy(error.message));
    if (composed)
        compare(&problems, "", card->stated, composed);
    if (!problems.count && !check_view(card, composed, &error))
        string_list_take(&problems, string_copy(error.message));
    json_decref(composed);
    return problems;
}
