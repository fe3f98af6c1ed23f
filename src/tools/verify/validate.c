// Validates a card by computing it again and comparing the claims, but not the wording.
//
// Plain values must be equal. A sentence is first reduced to its facts (see add_facts), so a stored
// card stays valid when a later release rewords its sentences.
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "tools/verify/card.h"

// Appends the facts of a text in order, in lower case. A fact is a word in TERMS, or a word with a
// digit, a dot or an underscore in it, such as a number or a setting's name.
static void add_facts(StringList *facts, const char *text) {
    static const char *const TERMS[] = {"verified", "failed", "unverified", "proxy", "mock", NULL};
    for (const char *c = text; *c;) {
        char *word = string_format("%.*s", (int)strcspn(c, " \\|*`'\"()[]:;,/"), c);
        size_t length = strlen(word);
        c += length ? length : 1;
        while (length && strchr(".!?", word[length - 1]))
            word[--length] = '\0';
        for (size_t i = 0; i < length; i++)
            word[i] = (char)tolower((unsigned char)word[i]);
        if (strpbrk(word, "0123456789._") || text_is_among(word, TERMS))
            string_list_take(facts, word);
        else
            free(word);
    }
    if (mentions_convergence(text))
        string_list_add(facts, "convergence");
}

// Returns whether the sentence starts with a setting's name, as "KEY is VALUE, not VALUE" does.
// Such a sentence is compared verbatim, because its values may be ordinary words that add_facts()
// would drop.
static bool starts_with_setting(const char *text) {
    char *word = string_format("%.*s", (int)strcspn(text, " "), text);
    const bool is_setting = strchr(word, '.') || setting_find(SETTINGS, word);
    free(word);
    return is_setting;
}

// Returns `prefix` followed by the sentence's facts, as one string that the caller frees.
static char *sentence_facts(const char *prefix, const char *sentence) {
    StringList facts = {0};
    string_list_add(&facts, prefix);
    if (starts_with_setting(sentence))
        string_list_add(&facts, sentence);
    else
        add_facts(&facts, sentence);
    char *joined = string_list_join(&facts, " ");
    string_list_free(&facts);
    return joined;
}

static void count_facts(json_t *counts, const char *prefix, const char *sentence) {
    char *facts = sentence_facts(prefix, sentence ? sentence : "");
    json_put_integer(counts, facts, json_get_integer(counts, facts) + 1);
    free(facts);
}

// Reduces a sentence, a list of sentences or an item's criteria to a multiset of their facts.
static json_t *without_wording(const json_t *value) {
    json_t *counts = json_object(), *is_met;
    const char *criterion;
    if (json_is_string(value))
        count_facts(counts, "", json_string_value(value));
    for (size_t i = 0; i < json_array_size(value); i++)
        count_facts(counts, "-", json_string_value(json_array_get(value, i)));
    json_object_foreach ((json_t *)value, criterion, is_met)
        count_facts(counts, json_is_true(is_met) ? "met" : "not met", criterion);
    return counts;
}

// Returns whether parent[key] is prose. The value's type is checked too, since a key may be the
// name of a tuning run, which could be called `reason` or `criteria`.
static bool holds_prose(const json_t *parent, const char *key) {
    static const char *const KEYS[] = {"reason", "differences", "flops_convention", NULL};
    return json_is_object(json_object_get(parent, key))
               ? strcmp(key, "criteria") == 0 && *text_in(parent, "status")
               : text_is_among(key, KEYS);
}

static bool claims_the_same(const json_t *stated, const json_t *computed, bool is_prose) {
    double number = json_number_value(stated);
    // An editor may have put a number in quotes.
    if (json_is_number(computed) &&
        (json_is_number(stated) ||
         (json_is_string(stated) && text_to_real(json_string_value(stated), &number))))
        return number == json_number_value(computed);
    if (!is_prose || json_typeof(stated) != json_typeof(computed))
        return json_equal(stated, computed);
    json_t *claimed = without_wording(stated), *actual = without_wording(computed);
    const bool same = json_equal(claimed, actual);
    json_decref(actual);
    json_decref(claimed);
    return same;
}

// `prefix` is the path of the two mappings in card.yaml.
// NOLINTNEXTLINE(misc-no-recursion): as deep as the computed card
static void compare_mappings(StringList *problems, const char *prefix, const json_t *stated,
                             const json_t *computed) {
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)computed, key, value) {
        const json_t *own = json_object_get(stated, key);
        const bool is_prose = holds_prose(computed, key);
        if (!own) {
            string_list_take(problems, string_format("%s%s is missing", prefix, key));
        } else if (has_status(own, "verified") && has_status(value, "unverified") &&
                   !json_object_get(value, "evidence")) {
            string_list_take(problems,
                             string_format("%s%s is verified, but has no evidence", prefix, key));
        } else if (!is_prose && json_is_object(own) && json_is_object(value)) {
            char *inner = string_format("%s%s.", prefix, key);
            compare_mappings(problems, inner, own, value);
            free(inner);
        } else if (!claims_the_same(own, value, is_prose)) {
            char *claimed = value_text(own), *actual = value_text(value);
            string_list_take(problems,
                             string_format("%s%s is %.400s, but the evidence gives %.400s", prefix,
                                           key, claimed, actual));
            free(actual);
            free(claimed);
        }
    }
    json_object_foreach ((json_t *)stated, key, value) {
        if (!json_object_get(computed, key))
            string_list_take(
                problems,
                string_format("%s%s is an unknown key, or one with no evidence", prefix, key));
    }
}

// Appends what one line of card.md claims. The title, commands, HTML and most table rows are kept
// verbatim. Header rows, the FLOPs convention and the summary table are prose, and are reduced to
// their facts.
static void add_line_claims(StringList *claims, const char *line, bool is_header) {
    const char *second = starts_with(line, "| ") ? strstr(line, " | ") : NULL,
               *third = second ? strstr(second + 1, " | ") : NULL;
    const bool is_summary_row = third && !strstr(third + 1, " | "),
               is_data_row = second && !is_summary_row && !is_header &&
                             !starts_with(line, "| flops_convention |");
    if (is_summary_row && !is_header) // Its second cell is the status.
        string_list_take(claims, string_format("%.*s", (int)(third - second), second));
    if (is_data_row || starts_with(line, "# ") || starts_with(line, "    ") || strchr(line, '<'))
        string_list_add(claims, line);
    else if (starts_with(line, "- [x] ") || starts_with(line, "- [ ] "))
        string_list_take(claims, sentence_facts(line[3] == 'x' ? "[x]" : "[ ]", line + 6));
    else if (starts_with(line, "- "))
        string_list_take(claims, sentence_facts("-", line + 2));
    else
        add_facts(claims, line);
}

// Reduces card.md to its claims, and frees the text. The author's summary is kept verbatim.
static StringList view_claims(char *text, bool has_summary) {
    enum { SUMMARY_LINE = 4 };
    StringList claims = {0};
    char *rest = text;
    for (int number = 1; rest; number++) {
        const char *line = strsep(&rest, "\n");
        if (has_summary && number == SUMMARY_LINE)
            string_list_add(&claims, line);
        else
            add_line_claims(&claims, line, rest && starts_with(rest, "|-"));
    }
    string_list_add(&claims, "(end of file)");
    free(text);
    return claims;
}

static bool check_view(const Card *card, const json_t *composed, Error *error) {
    char *text = card_file_read(card->folder, "card.md", error);
    if (!text)
        return false;
    const bool has_summary = *text_in(composed, "summary");
    StringList claimed = view_claims(text, has_summary),
               actual = view_claims(card_to_markdown(composed), has_summary);
    bool ok = true;
    for (size_t i = 0; ok && i < claimed.count && i < actual.count; i++)
        ok = strcmp(claimed.items[i], actual.items[i]) == 0 ||
             fail_input(error,
                        "card.md has '%.400s' where card.yaml gives '%.400s'; `moxie verify "
                        "refresh` writes it again",
                        claimed.items[i], actual.items[i]);
    string_list_free(&actual);
    string_list_free(&claimed);
    return ok;
}

StringList card_problems(const Card *card) {
    StringList problems = {0};
    Error error;
    json_t *composed = card_compose(card, &error);
    if (!composed || !claims_check(composed, &error))
        string_list_add(&problems, error.message);
    if (composed)
        compare_mappings(&problems, "", card->stated, composed);
    if (!problems.count && !check_view(card, composed, &error))
        string_list_add(&problems, error.message);
    json_decref(composed);
    return problems;
}
