#include "cli/data_text.h"

#include <stdio.h>

#include "base/text.h"
#include "cli/console.h"

static int64_t integer(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

static double real(const json_t *object, const char *key) {
    return json_real_value(json_object_get(object, key));
}

static const char *string(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

static ShortText grouped(const json_t *object, const char *key) {
    return format_grouped(integer(object, key));
}

static double percent(int64_t part, int64_t whole) {
    return 100 * (double)part / (double)whole;
}

static void print_side(const char *label, const json_t *side, int64_t seq_len) {
    const int64_t sequences = integer(side, "sequences");
    if (!sequences)
        result_line("%-15snothing", label);
    else if (json_object_get(side, "conversations"))
        result_line("%-15s%s conversations in %s sequences of %lld, %.1f%% full", label,
                    grouped(side, "conversations").text, grouped(side, "sequences").text,
                    (long long)seq_len, percent(integer(side, "tokens"), sequences * seq_len));
    else
        result_line("%-15s%s tokens in %s sequences of %lld", label, grouped(side, "tokens").text,
                    grouped(side, "sequences").text, (long long)seq_len);
}

// A part of the blend, or files that are held out.
static void print_part(const char *label, const json_t *part, const json_t *summary) {
    enum { MAX_PATHS = 8 };
    const int64_t seq_len = integer(summary, "seq_len");
    const json_t *paths = json_object_get(part, "paths"),
                 *training = json_object_get(part, "training");
    const int64_t tokens = integer(part, "tokens"), learned = integer(part, "learned_tokens");
    putchar('\n');
    for (size_t i = 0; i < json_array_size(paths) && i < MAX_PATHS; i++)
        result_line("%-15s%s", i ? "" : label, json_string_value(json_array_get(paths, i)));
    if (json_array_size(paths) > MAX_PATHS)
        result_line("%-15sand %zu more", "", json_array_size(paths) - MAX_PATHS);
    if (json_object_get(part, "share") && real(part, "share") < 1)
        result_line("share          %.4g%% of the sequences", 100 * real(part, "share"));
    result_line("%-15s%s, of %s to %s tokens (mean %.1f)", string(part, "kind"),
                grouped(part, "documents").text, grouped(part, "shortest").text,
                grouped(part, "longest").text, (double)tokens / (double)integer(part, "documents"));
    if (learned < tokens)
        result_line("tokens         %s, of which %s (%.1f%%) are learned",
                    format_grouped(tokens).text, format_grouped(learned).text,
                    percent(learned, tokens));
    else
        result_line("tokens         %s", format_grouped(tokens).text);
    if (!training)
        return;
    if (integer(part, "too_long") || integer(part, "without_reply"))
        result_line("left out       %s too long, and %s without a reply",
                    grouped(part, "too_long").text, grouped(part, "without_reply").text);
    if (integer(part, "truncated"))
        result_line("truncated      %s", grouped(part, "truncated").text);
    print_side("training", training, seq_len);
    print_side("held out", json_object_get(part, "held_out"), seq_len);
    result_line("epochs         %.4g in %s steps", real(part, "epochs"),
                grouped(summary, "steps").text);
}

void print_data_summary(const json_t *summary) {
    const json_t *parts = json_object_get(summary, "parts"),
                 *held_out = json_object_get(summary, "validation");
    result_line("tokenizer      %s, with %s tokens", string(summary, "tokenizer"),
                grouped(summary, "tokenizer_size").text);
    if (string(summary, "chat"))
        result_line("chat format    %s", string(summary, "chat"));
    for (size_t i = 0; i < json_array_size(parts); i++)
        print_part("data", json_array_get(parts, i), summary);
    for (size_t i = 0; i < json_array_size(held_out); i++)
        print_part("validation", json_array_get(held_out, i), summary);
}

// Text is quoted as in JSON, which shows its spaces and keeps it from driving the terminal.
void print_data_sample(const json_t *sample) {
    const json_t *spans = json_object_get(sample, "spans");
    const int64_t tokens = integer(sample, "tokens"),
                  listed = (int64_t)json_array_size(json_object_get(sample, "ids"));
    printf("\n%s %s: %s tokens\n", string(sample, "kind"), grouped(sample, "number").text,
           format_grouped(tokens).text);
    for (size_t i = 0; i < json_array_size(spans); i++) {
        const json_t *span = json_array_get(spans, i);
        fputs(json_is_true(json_object_get(span, "learned")) ? "  learned  " : "  masked   ",
              stdout);
        json_dumpf(json_object_get(span, "text"), stdout, JSON_ENCODE_ANY);
        putchar('\n');
    }
    if (listed < tokens)
        printf("  and %s more tokens\n", format_grouped(tokens - listed).text);
    if (listed > tokens)
        printf("  padding  %s tokens\n", format_grouped(listed - tokens).text);
}
