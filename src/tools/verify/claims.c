#include "tools/verify/claims.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "tools/verify/compose.h"
#include "tools/verify/portable.h"

// Why the card cannot bear a claim of convergence, or NULL. The caller frees it.
static char *convergence_obstacle(const json_t *card) {
    const json_t *pretrain = json_object_get(json_object_get(card, "items"), "pretrain");
    const char *of_model = json_string_value(
        json_array_get(json_object_get(json_object_get(card, "model"), "differences"), 0));
    const char *of_run =
        json_string_value(json_array_get(json_object_get(pretrain, "differences"), 0));
    if (of_model)
        return string_format("this is a proxy (%s)", of_model);
    if (!has_status(pretrain, "verified"))
        return string_copy("pretrain is not verified");
    return of_run ? string_format("pretrain is a proxy for the recipe's run (%s)", of_run) : NULL;
}

// A denial cannot be told from a claim for certain, so any mention counts. Only letters are read,
// so that neither hyphens nor line breaks hide one.
static bool mentions_convergence(const char *text) {
    static const char *const PHRASES[] = {"converg",        "trainequivalen", "trainingequivalen",
                                          "timetoaccuracy", "timetoquality",  "timetotrain"};
    char *letters = allocate(strlen(text) + 1, 1), *end = letters;
    for (; *text; text++) {
        if (isalpha((unsigned char)*text))
            *end++ = (char)tolower((unsigned char)*text);
    }
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(PHRASES); i++)
        found |= strstr(letters, PHRASES[i]) != NULL;
    free(letters);
    return found;
}

static bool check_author_text(const json_t *card, const char *key, const char *why_not,
                              Error *error) {
    const char *text = json_string_value(json_object_get(card, key));
    if (!text)
        return fail_input(error, "%s must be text, in quotes if need be", key);
    if (has_absolute_path(text))
        return fail_input(error, "the %s has an absolute path, which a card may not", key);
    return !why_not || !mentions_convergence(text) ||
           fail_input(error,
                      "the %s speaks of convergence, but %s; leave that to claims.convergence, "
                      "even to deny it",
                      key, why_not);
}

bool claims_check(const json_t *card, Error *error) {
    const json_t *convergence = json_object_get(json_object_get(card, "claims"), "convergence");
    char *why_not = convergence_obstacle(card);
    const bool ok = (json_is_boolean(convergence) ||
                     fail_input(error, "claims.convergence must be true or false")) &&
                    (!why_not || json_is_false(convergence) ||
                     fail_input(error, "it claims convergence, but %s", why_not)) &&
                    check_author_text(card, "title", why_not, error) &&
                    check_author_text(card, "summary", why_not, error);
    free(why_not);
    return ok;
}
