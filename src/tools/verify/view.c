// Renders a composed card as Markdown. validate.c relies on the layout, but not on the wording.
#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "tools/verify/compose.h"

static bool is_alnum(char c) {
    return isalnum((unsigned char)c);
}

// Whether this character could begin a Markdown list or horizontal rule at the start of a line.
static bool opens_block(const char *text, const char *c) {
    return c == text ? *c == '-' || *c == '+' || *c == '='
                     : (*c == '.' || *c == ')') && text + strspn(text, "0123456789") == c &&
                           !is_alnum(c[1]);
}

// Whether this character is part of a URL that GitHub's Markdown would turn into a link.
static bool opens_link(const char *text, const char *c) {
    return starts_with(c, "://") || (c - text >= 3 && strncasecmp(c - 3, "www.", 4) == 0);
}

// Prints the text on one line, with everything that Markdown or HTML would interpret escaped.
static void print_text(FILE *out, const char *text) {
    while (*text == ' ' || iscntrl((unsigned char)*text)) {
        if (!*text++)
            return;
    }
    for (const char *c = text; *c; c++) {
        const bool within_word = *c == '_' && c > text && is_alnum(c[-1]) && is_alnum(c[1]);
        if (*c == '<' || *c == '>' || *c == '&')
            fputs(*c == '<' ? "&lt;" : *c == '>' ? "&gt;" : "&amp;", out);
        else if ((strchr("\\`*_[]|#~$", *c) && !within_word) || opens_block(text, c) ||
                 opens_link(text, c))
            fprintf(out, "\\%c", *c);
        else
            fputc(iscntrl((unsigned char)*c) ? ' ' : *c, out);
    }
}

static void print_value(FILE *out, const json_t *value) {
    char *text = value_text(value);
    print_text(out, text);
    free(text);
}

static void print_row(FILE *out, const char *label, const json_t *value) {
    fputs("| ", out);
    print_text(out, label);
    fputs(" | ", out);
    print_value(out, value);
    fputs(" |\n", out);
}

// Prints a table row for each value of the mapping that is not itself a mapping.
static void print_rows(FILE *out, const json_t *mapping) {
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)mapping, key, value) {
        if (!json_is_object(value))
            print_row(out, key, value);
    }
}

char *item_summary(const json_t *entry) {
    const json_t *f = json_object_get(entry, "figures");
    if (!has_status(entry, "verified"))
        return string_copy(text_in(entry, "reason"));
    if (json_object_get(f, "step_time_s"))
        return string_format("%.6g tokens/s, %.4g model TFLOP/s per device",
                             number_in(f, "tokens_per_s"), number_in(f, "model_tflops_per_device"));
    if (json_object_get(f, "held_out_loss"))
        return string_format("held-out loss from %.4f to %.4f in %g steps",
                             number_in(f, "held_out_loss_before"), number_in(f, "held_out_loss"),
                             number_in(f, "steps"));
    if (json_object_get(f, "stopped_after"))
        return string_format(
            "resumed after step %g; the losses differ from an uninterrupted run's by %.2g",
            number_in(f, "stopped_after"), number_in(f, "largest_difference"));
    if (json_object_get(f, "cosine"))
        return string_format("cosine similarity %g, relative error %.2g, over %g positions",
                             number_in(f, "cosine"), number_in(f, "relative_error"),
                             number_in(f, "positions"));
    if (json_object_get(f, "new_tokens"))
        return string_format("%g decoded tokens match a full forward pass",
                             number_in(f, "new_tokens"));
    return string_format("%g tensors are bit-identical", number_in(f, "tensors_unchanged"));
}

static void print_claims(FILE *out, const json_t *card) {
    const json_t *claims = json_object_get(card, "claims");
    fputs("# ", out);
    print_text(out, text_in(card, "title"));
    fputs("\n\n", out);
    if (*text_in(card, "summary")) {
        print_text(out, text_in(card, "summary"));
        fputs("\n\n", out);
    }
    if (json_is_false(json_object_get(claims, "train_equivalent")))
        fputs("**This is a proxy**: it differs from real training of the model, as listed below. ",
              out);
    fputs(json_is_true(json_object_get(claims, "convergence"))
              ? "The author claims convergence, based on the recipe's full pre-training run.\n"
              : "The card makes no claim of convergence.\n",
          out);
    fputs("\n| Item | Status | Result |\n|---|---|---|\n", out);
    for (const Item *item = ITEMS; item < ITEMS + ITEM_COUNT; item++) {
        const json_t *entry = json_object_get(json_object_get(card, "items"), item->name);
        char *summary = item_summary(entry);
        fprintf(out, has_status(entry, "failed") ? "| %s | **%s** | " : "| %s | %s | ", item->title,
                text_in(entry, "status"));
        print_text(out, summary);
        fputs(" |\n", out);
        free(summary);
    }
}

static void print_speeds(FILE *out, const json_t *entries, const char *heading) {
    const char *name;
    json_t *entry;
    json_object_foreach ((json_t *)entries, name, entry) {
        const json_t *f = json_object_get(entry, "figures");
        if (!isfinite(number_in(f, "step_time_s")))
            continue;
        if (heading)
            fprintf(out,
                    "\n%s\n\n| Run | Status | Step time (s) | Tokens/s | Model TFLOP/s per device "
                    "| Runs | Spread | Peak memory (MiB) |\n|---|---|--:|--:|--:|--:|--:|--:|\n",
                    heading);
        heading = NULL;
        fputs("| ", out);
        print_text(out, name);
        fprintf(out, " | %s | %.4g | %.6g | %.4g | %zu | %.1f%% | %.1f |\n",
                text_in(entry, "status"), number_in(f, "step_time_s"), number_in(f, "tokens_per_s"),
                number_in(f, "model_tflops_per_device"),
                json_object_size(json_object_get(f, "runs")), 100 * number_in(f, "spread"),
                number_in(f, "peak_bytes") / 0x1p20);
    }
}

static void print_differences(FILE *out, const json_t *list, const json_t *known,
                              const char *heading) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        if (array_has(known, json_array_get(list, i)))
            continue;
        if (heading)
            fprintf(out, "\n%s\n\n", heading);
        heading = NULL;
        fputs("- ", out);
        print_value(out, json_array_get(list, i));
        fputc('\n', out);
    }
}

static void print_model(FILE *out, const json_t *card) {
    json_t *model = json_copy(json_object_get(card, "model")), *input;
    const char *role;
    json_object_del(model, "differences");
    fputs("\n## Model\n\n| | |\n|---|---|\n", out);
    print_rows(out, model);
    if (number_in(card, "version") > 1) {
        const json_t *claims = json_object_get(card, "claims");
        print_row(out, "train_equivalent", json_object_get(claims, "train_equivalent"));
        print_row(out, "convergence", json_object_get(claims, "convergence"));
    }
    json_object_foreach (json_object_get(json_object_get(card, "setup"), "inputs"), role, input)
        print_row(out, role, json_object_get(input, "names"));
    json_decref(model);
    print_differences(out, json_object_get(json_object_get(card, "model"), "differences"), NULL,
                      "How [the recipe](recipe.yaml) differs from real training:");
}

// The block is indented rather than fenced, since a command could contain a closing fence.
static void print_commands(FILE *out, const json_t *commands) {
    if (json_array_size(commands))
        fputs("\nCommands:\n\n", out);
    for (size_t i = 0; i < json_array_size(commands); i++) {
        char *command = value_text(json_array_get(commands, i));
        fputs("    ", out);
        for (const char *c = command; *c; c++)
            fputc(iscntrl((unsigned char)*c) ? '?' : *c, out);
        fputc('\n', out);
        free(command);
    }
}

static void print_item(FILE *out, const char *title, const json_t *entry, const json_t *card) {
    static const char *const PROVENANCE[] = {"date", "commit", "recipe_sha256", "evidence"};
    fputs("\n### ", out);
    print_text(out, title);
    fprintf(out, "\n\n**%s**%s", text_in(entry, "status"), *text_in(entry, "reason") ? ": " : "");
    print_text(out, text_in(entry, "reason"));
    fputc('\n', out);
    if (!json_object_get(entry, "evidence"))
        return;
    const char *criterion, *gap = "\n";
    json_t *is_met;
    json_object_foreach (json_object_get(entry, "criteria"), criterion, is_met) {
        fprintf(out, "%s- [%c] ", gap, json_is_true(is_met) ? 'x' : ' ');
        print_text(out, criterion);
        fputc('\n', out);
        gap = "";
    }
    fputs("\n| | |\n|---|---|\n", out);
    print_rows(out, json_object_get(entry, "figures"));
    print_rows(out, json_object_get(entry, "hardware"));
    for (size_t i = 0; i < COUNT_OF(PROVENANCE); i++)
        print_row(out, PROVENANCE[i], json_object_get(entry, PROVENANCE[i]));
    print_differences(out, json_object_get(entry, "differences"),
                      json_object_get(json_object_get(card, "model"), "differences"),
                      "This item also differs from real training in these ways:");
    print_commands(out, json_object_get(entry, "commands"));
}

char *card_to_markdown(const json_t *card) {
    const json_t *items = json_object_get(card, "items"), *tuning = json_object_get(card, "tuning");
    char *text = NULL;
    size_t size = 0;
    FILE *out = allocated(open_memstream(&text, &size));
    fputs("<!-- A view of card.yaml, written by moxie verify. -->\n", out);
    print_claims(out, card);
    print_speeds(out, items,
                 "## Performance\n\nEach figure is the mean of steps 11 to 20 over independent "
                 "runs. Each item below says how its FLOPs are counted.");
    print_speeds(out, tuning,
                 "Tuning runs use other settings, and do not count as the card's results:");
    print_model(out, card);
    fputs("\n## Items\n\n`moxie verify prepare CARD FOLDER` makes a folder in which the commands "
          "below can be run.\n",
          out);
    for (const Item *item = ITEMS; item < ITEMS + ITEM_COUNT; item++)
        print_item(out, item->title, json_object_get(items, item->name), card);
    if (json_object_size(tuning))
        fputs("\n## Tuning runs\n", out);
    const char *name;
    json_t *entry;
    json_object_foreach ((json_t *)tuning, name, entry)
        print_item(out, name, entry, card);
    fclose(out);
    return text;
}
