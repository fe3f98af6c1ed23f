// `moxie verify`, and those of its parts that run nothing.
#include "cli/verify.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "cli/outputs.h"
#include "tools/verify/compare.h"
#include "tools/verify/compose.h"
#include "tools/verify/items.h"
#include "tools/verify/record.h"
#include "tools/verify/validate.h"
#include "tools/verify/view.h"

static bool takes_next(VerifySyntax syntax, const char *argument) {
    for (size_t i = 0; i < syntax.option_count; i++) {
        if (syntax.options[i].kind != OPTION_FLAG && strcmp(syntax.options[i].name, argument) == 0)
            return true;
    }
    return false;
}

bool verify_arguments_read(VerifyArguments *a, VerifySyntax syntax, int count, char **arguments,
                           Error *error) {
    *a = (VerifyArguments){0};
    char **rest = allocate((size_t)count + 1, sizeof *rest);
    int kept = 0;
    for (int i = 0; i < count; i++) {
        const char *word = arguments[i];
        const bool is_setting = syntax.takes_settings && a->words.count >= syntax.least &&
                                word[strcspn(word, "=/")] == '=';
        if (*word == '-' || is_setting || (i && takes_next(syntax, arguments[i - 1])))
            rest[kept++] = arguments[i];
        else
            string_list_take(&a->words, string_copy(word));
    }
    bool ok = arguments_parse(&a->settings, syntax.options, syntax.option_count, kept, rest, error);
    free(rest);
    bool is_whole = a->words.count >= syntax.least && a->words.count <= syntax.most;
    for (size_t i = 0; i < a->words.count; i++)
        is_whole &= *a->words.items[i] != '\0';
    return ok && ((is_whole && !a->settings.name) ||
                  fail_input(error, "usage: moxie verify %s", syntax.usage));
}

void verify_arguments_free(VerifyArguments *a) {
    string_list_free(&a->words);
    draft_free(&a->settings);
}

bool verify_print_item(Console *console, const Card *card, const char *name) {
    const json_t *entry =
        starts_with(name, TUNING)
            ? json_object_get(json_object_get(card->stated, "tuning"), name + strlen(TUNING))
            : json_object_get(json_object_get(card->stated, "items"), name);
    char *outline = item_outline(entry);
    console_line(console, "%-17s  %-10s  %s", name, text_in(entry, "status"), outline);
    free(outline);
    return has_status(entry, "failed");
}

static size_t count_of(const Card *card, const char *status) {
    return json_array_size(json_object_get(json_object_get(card->stated, "claims"), status));
}

static int check_one(Console *console, const char *path) {
    Card card;
    Error error;
    StringList problems = {0};
    int status = EXIT_SUCCESS;
    if (card_open(&card, path, &error))
        problems = card_problems(&card);
    else if (card.is_foreign)
        status = console_fail(console, &error);
    else
        string_list_take(&problems, string_copy(error.message));
    for (size_t i = 0; i < problems.count; i++)
        console_line(console, "%s: %s", path, problems.items[i]);
    if (problems.count)
        status = EXIT_FAILURE, result_line("%s: invalid", path);
    else if (!status)
        result_line("%s: valid; %zu verified, %zu failed, %zu unverified", path,
                    count_of(&card, "verified"), count_of(&card, "failed"),
                    count_of(&card, "unverified"));
    string_list_free(&problems);
    card_close(&card);
    return status;
}

static int check(Console *console, int count, char **arguments) {
    VerifyArguments a;
    Error error;
    const bool read = verify_arguments_read(&a, (VerifySyntax){"check CARD ...", 1, SIZE_MAX},
                                            count, arguments, &error);
    int status = read ? EXIT_SUCCESS : console_fail(console, &error);
    for (size_t i = 0; read && i < a.words.count; i++)
        status = (int)max_i64(status, check_one(console, a.words.items[i]));
    verify_arguments_free(&a);
    return output_flush(&error) ? status : console_fail(console, &error);
}

static bool open_valid(Card *card, const char *path, Error *error) {
    if (!card_open(card, path, error))
        return false;
    StringList problems = card_problems(card);
    const bool ok =
        !problems.count || fail_input(error, "%s is invalid: %s", path, problems.items[0]);
    string_list_free(&problems);
    return ok;
}

static int print_comparison(Console *console, const Comparison *c) {
    Error error;
    for (size_t i = 0; i < c->lines.count; i++)
        result_line("%s", c->lines.items[i]);
    result_line("%d regression%s", c->regressions, c->regressions == 1 ? "" : "s");
    if (!output_flush(&error))
        return console_fail(console, &error);
    if (c->uncompared)
        console_line(console, "moxie: %d figures were not compared; --force compares them anyway",
                     c->uncompared);
    return c->regressions ? EXIT_FAILURE : c->uncompared ? EXIT_BAD_INPUT : EXIT_SUCCESS;
}

static int compare(Console *console, int count, char **arguments) {
    Option options[] = {{"--tolerance", OPTION_VALUE}, {"--force", OPTION_FLAG}};
    const VerifySyntax syntax = {"compare EARLIER CARD [--tolerance SHARE] [--force]", 2, 2,
                                 .options = options, COUNT_OF(options)};
    VerifyArguments a;
    Tolerance tolerance;
    Card earlier = {0}, later = {0};
    Comparison comparison = {0};
    Error error;
    const bool ok = verify_arguments_read(&a, syntax, count, arguments, &error) &&
                    tolerance_parse(&tolerance, options[0].value, &error) &&
                    open_valid(&earlier, a.words.items[0], &error) &&
                    open_valid(&later, a.words.items[1], &error);
    tolerance.forces = options[1].value;
    if (ok)
        comparison = cards_compare(&earlier, &later, &tolerance);
    const int status = ok ? print_comparison(console, &comparison) : console_fail(console, &error);
    string_list_free(&comparison.lines);
    card_close(&later);
    card_close(&earlier);
    verify_arguments_free(&a);
    return status;
}

// The caller frees it.
static char *recorded_name(const char *typed, bool is_tuning, Error *error) {
    if (is_tuning)
        return tuning_name(typed, error);
    const Item *item = item_find(typed, error);
    if (item && (item->is_timed || strcmp(item->name, "pretrain") == 0))
        return string_copy(item->name);
    error_set(
        error, ERROR_INPUT,
        "runs are recorded as pretrain, performance_bf16 or performance_mxfp8, or with --as-tuning "
        "under a name of your own; not as '%s'",
        typed);
    return NULL;
}

static int record(Console *console, int count, char **arguments) {
    Option as_tuning = {"--as-tuning", OPTION_FLAG};
    const VerifySyntax syntax = {"record CARD ITEM RUN ... [--as-tuning]", 3, 2 + MAX_REPEATS,
                                 .options = &as_tuning, 1};
    VerifyArguments a;
    Card card = {0};
    Error error;
    char *name = verify_arguments_read(&a, syntax, count, arguments, &error)
                     ? recorded_name(a.words.items[1], as_tuning.value, &error)
                     : NULL;
    const bool ok =
        name && card_open_to_change(&card, a.words.items[0], &error) &&
        verify_record(&card, name, &(StringList){a.words.items + 2, a.words.count - 2}, &error);
    const int status = !ok                                       ? console_fail(console, &error)
                       : verify_print_item(console, &card, name) ? EXIT_FAILURE
                                                                 : EXIT_SUCCESS;
    card_close(&card);
    free(name);
    verify_arguments_free(&a);
    return status;
}

static int refresh(Console *console, int count, char **arguments) {
    VerifyArguments a;
    Card card = {0};
    Error error;
    const bool ok =
        verify_arguments_read(&a, (VerifySyntax){"refresh CARD", 1, 1}, count, arguments, &error) &&
        card_open_to_change(&card, a.words.items[0], &error) && card_save(&card, &error);
    card_close(&card);
    verify_arguments_free(&a);
    return ok ? EXIT_SUCCESS : console_fail(console, &error);
}

static int run_verify(Console *console, int count, char **arguments) {
    static const struct {
        const char *word;
        int (*run)(Console *, int, char **);
    } PARTS[] = {{"check", check},           {"compare", compare},    {"record", record},
                 {"refresh", refresh},       {"rerun", verify_rerun}, {"tune", verify_tune},
                 {"prepare", verify_prepare}};
    for (size_t i = 0; count && i < COUNT_OF(PARTS); i++) {
        if (strcmp(arguments[0], PARTS[i].word) == 0)
            return PARTS[i].run(console, count - 1, arguments + 1);
    }
    return verify_make(console, count, arguments);
}

const Command VERIFY_COMMAND = {
    .name = "verify",
    .run = run_verify,
    .usage = "[RECIPE] [key=value ...] --out CARD [OPTION ...]",
    .summary = "Run a model's checks and write its verification card, or check a card",
    .details =
        "\nCARD is a folder. The same command again runs the items that are not yet verified.\n\n"
        "  --only ITEM,...     round_trip, forward_match, inference, pretrain, resume, sft,\n"
        "                      long_context, lora, performance_bf16, performance_mxfp8; or none\n"
        "  --reference FILE    safetensors with input_ids and logits, for forward_match\n"
        "  --chats FILE        conversations to fine-tune on; data.path is the text\n"
        "                      (default: both are generated)\n"
        "  --steps N           of pre-training (20); fine-tuning has half\n"
        "  --long-context N    tokens in a long sequence (4 x train.seq_len)\n"
        "  --repeats N         independent runs of each performance item (2)\n"
        "  --title TEXT        (default: the recipe's name)\n"
        "  --summary TEXT      a paragraph of your own\n"
        "  --work FOLDER       work there, and keep it (default: a temporary one in TMPDIR)\n"
        "\nWith a card:\n\n"
        "  moxie verify check CARD ...              compute it again; status 1 if it is invalid\n"
        "  moxie verify rerun CARD [ITEM ...]       run those again, or all\n"
        "  moxie verify compare EARLIER CARD        status 1 on a regression; --tolerance 10% or\n"
        "                                           speed=5%,memory=1%,loss=1%; --force\n"
        "  moxie verify tune CARD NAME key=value .. time other settings, apart from its figures\n"
        "  moxie verify record CARD ITEM RUN ...    take pretrain or a performance item from runs\n"
        "                                           made elsewhere; with --as-tuning, ITEM is a "
        "NAME\n"
        "  moxie verify refresh CARD                write it again, after editing its summary\n"
        "  moxie verify prepare CARD FOLDER         make a folder to type its commands in\n",
};
