// The subcommands of `moxie verify` that only read or rewrite a verification card.
#include "cli/verify.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tools/verify/card.h"
#include "tools/verify/compare.h"
#include "tools/verify/compose.h"
#include "tools/verify/items.h"
#include "tools/verify/record.h"

bool verify_print_item(Console *console, const Card *card, const char *name) {
    const json_t *entry =
        starts_with(name, TUNING)
            ? json_object_get(json_object_get(card->stated, "tuning"), name + strlen(TUNING))
            : json_object_get(json_object_get(card->stated, "items"), name);
    char *summary = item_summary(entry);
    console_line(console, "%-17s  %-10s  %s", name, text_in(entry, "status"), summary);
    free(summary);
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
    else if (card.is_unsupported)
        status = console_fail(console, &error);
    else
        string_list_add(&problems, error.message);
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

static bool run_check(Invocation *call, Error *error) {
    for (size_t i = 0; i < call->operands.count; i++)
        call->status =
            (int)max_i64(call->status, check_one(call->console, call->operands.items[i]));
    return true;
}

const Command VERIFY_CHECK_COMMAND = {
    .name = "verify check",
    .usage = "CARD ...",
    .summary = "Recompute each card from its evidence; exit with 1 if one is invalid",
    .operands = {1, SIZE_MAX},
    .run = run_check,
};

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
    for (size_t i = 0; i < c->lines.count; i++)
        result_line("%s", c->lines.items[i]);
    result_line("%d regression%s", c->regressions, c->regressions == 1 ? "" : "s");
    fflush(stdout);
    if (c->uncompared)
        console_line(console, "moxie: %d figures were not compared; --force compares them anyway",
                     c->uncompared);
    return c->regressions ? EXIT_FAILURE : c->uncompared ? EXIT_BAD_INPUT : EXIT_SUCCESS;
}

enum { TOLERANCE, FORCE };

static bool run_compare(Invocation *call, Error *error) {
    Tolerance tolerance;
    Card earlier = {0}, later = {0};
    const bool ok = tolerance_parse(&tolerance, call->options[TOLERANCE].value, error) &&
                    open_valid(&earlier, call->operands.items[0], error) &&
                    open_valid(&later, call->operands.items[1], error);
    if (ok) {
        tolerance.force = call->options[FORCE].value;
        Comparison comparison = cards_compare(&earlier, &later, &tolerance);
        call->status = print_comparison(call->console, &comparison);
        string_list_free(&comparison.lines);
    }
    card_close(&later);
    card_close(&earlier);
    return ok;
}

const Command VERIFY_COMPARE_COMMAND = {
    .name = "verify compare",
    .usage = "EARLIER CARD",
    .summary = "Compare a card with an earlier one; exit with 1 on a regression",
    .operands = {2, 2},
    .options =
        {[TOLERANCE] = {"--tolerance", "SHARE",
                        "the regression to allow, such as 10% or speed=5%,memory=1%,loss=1%"},
         [FORCE] = {"--force", NULL,
                    "also compare figures of another recipe or hardware, and noisy ones"}},
    .run = run_compare,
};

// Returns the name under which the card records the runs, or NULL on error. The caller frees it.
static char *recorded_name(const char *typed, bool is_tuning, Error *error) {
    if (is_tuning)
        return tuning_name(typed, error);
    const Item *item = item_find(typed, error);
    if (item && (item->is_timed || strcmp(item->name, "pretrain") == 0))
        return string_copy(item->name);
    error_set(error, ERROR_INPUT,
              "ITEM must be pretrain, performance_bf16 or performance_mxfp8, not '%s'; add "
              "--as-tuning to use a name of your own",
              typed);
    return NULL;
}

static bool run_record(Invocation *call, Error *error) {
    char **operands = call->operands.items;
    const bool as_tuning = call->options[0].value;
    Card card = {0};
    char *name = recorded_name(operands[1], as_tuning, error);
    const bool ok =
        name && card_open_to_change(&card, operands[0], error) &&
        verify_record(&card, name, &(StringList){operands + 2, call->operands.count - 2}, error);
    if (ok && verify_print_item(call->console, &card, name))
        call->status = EXIT_FAILURE;
    card_close(&card);
    free(name);
    return ok;
}

const Command VERIFY_RECORD_COMMAND = {
    .name = "verify record",
    .usage = "CARD ITEM RUN ...",
    .summary = "Record pretrain or a performance item from runs made elsewhere",
    .operands = {3, 2 + MAX_REPEATS},
    .options = {{"--as-tuning", NULL, "record the runs as a tuning run that is named ITEM"}},
    .run = run_record,
};

static bool run_refresh(Invocation *call, Error *error) {
    Card card = {0};
    const bool ok =
        card_open_to_change(&card, call->operands.items[0], error) && card_save(&card, error);
    card_close(&card);
    return ok;
}

const Command VERIFY_REFRESH_COMMAND = {
    .name = "verify refresh",
    .usage = "CARD",
    .summary = "Write a card again, after you have edited its summary",
    .operands = {1, 1},
    .run = run_refresh,
};
