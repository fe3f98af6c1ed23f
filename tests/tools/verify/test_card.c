// `moxie verify check` and `compare`, on edited copies of a card of version 1.
#include "support/process.h"
#include "tools/verify/evidence.h"

#define ORIGINAL FIXTURES "/card_v1"

static void shell(const char *command) {
    const Outcome outcome = finish(start_command(command));
    CHECK(outcome.status == 0, "%s", outcome.output);
}

static void copy_card(void) {
    shell("rm -rf card");
    shell("cp -r " ORIGINAL " card");
}

// Replaces the first `old` that follows `place`.
static void edit(const char *path, const char *place, const char *old, const char *new) {
    const char *text = read_file(path, NULL);
    assert_contains(text, place);
    const char *at = strstr(strstr(text, place), old);
    CHECK(at, "%s has no '%s'", path, old);
    write_text(path, text_of("%.*s%s%s", (int)(at - text), text, new, at + strlen(old)));
}

static void assert_invalid(const char *problem) {
    const char *output = run_moxie(1, "verify check card");
    assert_contains(output, problem);
    assert_contains(output, "card: invalid");
}

// Rewrites an item's evidence with the right digests, as if its runs had had other metrics.
static void scale_metrics(const char *item, const char *keys, double multiplier) {
    json_t *evidence, *lines;
    const char *run;
    const StringList names = split_words(keys);
    assert_ok((evidence = evidence_read("card/evidence", item, &error)));
    json_object_foreach (json_object_get(evidence, "metrics"), run, lines) {
        for (size_t i = 0; i < json_array_size(lines) * names.count; i++) {
            json_t *line = json_array_get(lines, i / names.count);
            const char *key = names.items[i % names.count];
            const double value = multiplier * number_in(line, key);
            json_object_set_new(line, key,
                                json_is_integer(json_object_get(line, key))
                                    ? json_integer((json_int_t)value)
                                    : json_real(value));
        }
    }
    assert_ok(evidence_write("card/evidence", evidence, &error));
    json_decref(evidence);
}

static void slow_down(const char *item, double multiplier) {
    scale_metrics(item, "step_time_s", multiplier);
    scale_metrics(item, "tokens_per_s model_tflops_per_device", 1 / multiplier);
}

static const char *compare(int status, const char *options) {
    run_moxie(0, "verify refresh card");
    return run_moxie(status, "verify compare " ORIGINAL " card %s", options);
}

static void stored_cards_are_valid(void **state) {
    static const char *const SHIPPED[] = {"glm-5.2-laptop", "glm-5.2-laptop/card.yaml",
                                          "glm-5.2-laptop/"};
    assert_contains(run_moxie(0, "verify check " ORIGINAL), "valid; 10 verified");
    for (size_t i = 0; i < COUNT_OF(SHIPPED); i++)
        assert_contains(run_moxie(0, "verify check " ROOT "/cards/%s", SHIPPED[i]), " 0 failed");
}

// The stored card's runs in MXFP8 are 37% apart, which the rules of version 1 allow.
static void a_noisy_figure_is_unverified_once_the_card_is_written_again(void **state) {
    copy_card();
    run_moxie(0, "verify refresh card");
    assert_contains(run_moxie(0, "verify check card"), "9 verified, 0 failed, 1 unverified");
    assert_contains(
        read_file("card/card.md", NULL),
        "| Performance in MXFP8 | unverified | the runs' step times differ by more than 5%");
    assert_contains(read_file("card/card.yaml", NULL), "\nversion: 2\n");

    // A change within the noise is neither a gain nor a regression.
    slow_down("performance_mxfp8", 1.1);
    const char *output = compare(2, "");
    assert_contains(output, "not compared performance_mxfp8 tokens_per_s_per_device");
    assert_contains(output, "with a spread of 37.5%");
    slow_down("performance_mxfp8", 2);
    assert_contains(compare(1, ""), "REGRESSION   performance_mxfp8 tokens_per_s_per_device");

    shell("rm -r card/evidence/tuning-recompute");
    shell("mv card/evidence/performance_mxfp8 card/evidence/tuning-noisy");
    edit("card/evidence/tuning-noisy/record.json", "\"item\"", "performance_mxfp8", "tuning-noisy");
    run_moxie(0, "verify refresh card");
    assert_contains(read_file("card/card.md", NULL), "| noisy | unverified |");
}

static void a_stored_card_runs_again(void **state) {
    copy_card();
    run_moxie(0, "verify rerun card pretrain");
    assert_string_not_equal(read_file("card/evidence/pretrain/record.json", NULL),
                            read_file(ORIGINAL "/evidence/pretrain/record.json", NULL));
    assert_contains(run_moxie(0, "verify check card"), "valid; 9 verified, 0 failed");
}

static void a_rerun_shows_forged_evidence(void **state) {
    copy_card();
    edit("card/evidence/pretrain/record.json", "observed", "loss_before\": ", "loss_before\": 1");
    run_moxie(0, "verify refresh card");
    assert_contains(run_moxie(1, "verify rerun card pretrain"), "but the card had 15.5");
}

static void an_edited_figure_is_invalid(void **state) {
    static const char *const FIGURES[][2] = {
        {"performance_bf16", "step_time_s"},    {"performance_bf16", "tokens_per_s"},
        {"performance_mxfp8", "peak_bytes"},    {"performance_mxfp8", "model_tflops_per_device"},
        {"performance_mxfp8", "last_mtp_loss"}, {"performance_bf16", "nan_steps"},
        {"pretrain", "held_out_loss"},          {"forward_match", "relative_error"},
        {"round_trip", "tensors_unchanged"},
    };
    for (size_t i = 0; i < COUNT_OF(FIGURES); i++) {
        const char *item = FIGURES[i][0], *key = FIGURES[i][1];
        copy_card();
        edit("card/card.yaml", text_of("\n  %s:", item), text_of(" %s: ", key),
             text_of(" %s: 1", key));
        assert_invalid(text_of("items.%s.figures.%s is ", item, key));
    }
    copy_card();
    edit("card/card.md", "## Performance", "| 2 |", "| 9 |");
    assert_invalid("card.md has '| performance");
    copy_card();
    edit("card/card.yaml", "\n  performance_bf16:", "    - mock data\n", "");
    assert_invalid("items.performance_bf16.differences");
}

typedef struct {
    const char *file, *place, *old, *new;
} CardEdit;

static void apply(CardEdit e) {
    edit(text_of("card/card.%s", e.file), e.place, e.old, e.new);
}

static void reworded_prose_is_valid(void **state) {
    static const CardEdit EDITS[] = {
        {"yaml", "\n  pretrain:", "no step was skipped", "the optimizer ran at every step"},
        {"yaml", "\n  pretrain:", "fell by at least 0.1%", "went down by 0.1% or more"},
        {"yaml", "\n  pretrain:", "generated text", "synthetic sentences"},
        {"yaml", "flops_convention", "Megatron-Bridge", "NVIDIA"},
        {"md", "", "| Item | Status | Result |", "| Check | Outcome | Details |"},
        {"md", "", "| Pre-training | verified | held-out",
         "| From scratch | verified | validation"},
        {"md", "", "## Items\n", "## The checks\n\nEach has its own section.\n"},
        {"md", "### Pre-training", "no step was skipped", "the optimizer always ran"},
        {"md", "flops_convention", "Megatron-Bridge", "NVIDIA"},
    };
    for (int version = 1; version <= 2; version++) {
        copy_card();
        if (version == 2) {
            run_moxie(0, "verify refresh card");
            apply((CardEdit){"yaml", "reason:", "step times differ", "timings are apart"});
        }
        for (size_t i = 0; i < COUNT_OF(EDITS); i++)
            apply(EDITS[i]);
        assert_contains(run_moxie(0, "verify check card"), "card: valid");
    }
}

static void a_changed_claim_is_invalid_even_within_prose(void **state) {
    static const CardEdit EDITS[] = {
        {"yaml", "\n  performance_mxfp8:", "status: unverified", "status: verified"},
        {"yaml", "\n  pretrain:", "at least 0.1%", "at least 10%"},
        {"yaml", "\n  pretrain:", "skipped: true", "skipped: false"},
        {"yaml", "\n  pretrain:", "      no step was skipped: true\n", ""},
        {"yaml", "reason:", "5%", "1%"},
        {"yaml", "\nmodel:", "mock data", "real data"},
        {"yaml", "\ntuning:", "- train.recompute is full", "- train.recompute is none"},
        {"yaml", "\n  pretrain:", "moxie train", "moxie plan"},
        {"md", "", "MXFP8 | unverified", "MXFP8 | verified"},
        {"md", "", "| Inference | verified", "| Inference | not verified"},
        {"md", "", "**unverified**", "**verified**"},
        {"md", "", "held-out loss from ", "held-out loss from 1"},
        {"md", "", "**This is a proxy**", "**This is the real model**"},
        {"md", "", "| convergence | false", "| convergence | true"},
        {"md", "", "A small model.", "A large model."},
        {"md", "", "# small", "# large"},
        {"md", "", "## Items\n", "## Items\n\nIt reaches 900 tokens/s.\n"},
        {"md", "", "## Items\n", "## Items\n\nIt converges.\n"},
        {"md", "", "## Items\n", "## Items\n<!--\n"},
        {"md", "### Pre-training", "[x]", "[ ]"},
        {"md", "### Pre-training", "at least 0.1%", "at least 10%"},
        {"md", "### Pre-training", "| processor | ", "| processor | fast "},
        {"md", "### Pre-training", "- the training data is generated text\n", ""},
        {"md", "### Pre-training", "moxie train", "moxie plan"},
        {"md", "## Tuning runs", "- train.recompute is full", "- train.recompute is none"},
    };
    for (size_t i = 0; i < COUNT_OF(EDITS); i++) {
        copy_card();
        run_moxie(0, "verify refresh card");
        apply(EDITS[i]);
        assert_invalid(strcmp(EDITS[i].file, "md") == 0 ? "card.md has" : "but the evidence gives");
    }
}

static void edited_evidence_is_invalid(void **state) {
    copy_card();
    edit("card/evidence/performance_bf16/run-2.jsonl", "\"step\": 20", "_s\": 0.", "_s\": 0.0");
    assert_invalid("run-2.jsonl has changed since it was recorded");
    copy_card();
    edit("card/recipe.yaml", "train:", "global_batch: 2", "global_batch: 4");
    assert_invalid("a recipe.yaml that differs");

    // Even with the right digests, a rate must follow from its step's time and the recipe.
    copy_card();
    scale_metrics("performance_bf16", "model_tflops_per_device", 2);
    assert_invalid("but its step time and the recipe give");
    copy_card();
    slow_down("performance_bf16", 2);
    assert_invalid("items.performance_bf16.figures.step_time_s is ");
}

static void a_proxy_cannot_claim_convergence(void **state) {
    static const char *const EDITS[][3] = {
        {"convergence: false", "convergence: true", "claims convergence, but this is a proxy"},
        {"A small model.", "It has Con-verged.", "the summary mentions convergence"},
        {"title: small", "title: time to train", "the title mentions convergence"},
    };
    for (size_t i = 0; i < COUNT_OF(EDITS); i++) {
        copy_card();
        edit("card/card.yaml", "\nformat:", EDITS[i][0], EDITS[i][1]);
        assert_invalid(EDITS[i][2]);
        assert_contains(run_moxie(2, "verify refresh card"), EDITS[i][2]);
    }
    copy_card();
    edit("card/card.yaml", "claims:", "train_equivalent: false", "train_equivalent: true");
    assert_invalid("claims.train_equivalent is true");
}

static void a_verified_item_needs_its_evidence(void **state) {
    copy_card();
    shell("rm -r card/evidence/lora");
    assert_invalid("items.lora is verified, but has no evidence");
    shell("cp -r card/evidence/sft card/evidence/lora");
    assert_invalid("it belongs to the item sft");
    shell("rm -r card/evidence/lora");
    run_moxie(0, "verify refresh card");
    assert_contains(run_moxie(0, "verify check card"), "8 verified, 0 failed, 2 unverified");
    assert_contains(run_moxie(1, "verify compare " ORIGINAL " card"),
                    "lora              was verified, and is now unverified");

    shell("rm card/evidence/resume/straight.jsonl");
    assert_invalid("straight.jsonl");
}

static void a_tuning_run_cannot_pass_for_the_cards_figure(void **state) {
    copy_card();
    shell("rm -r card/evidence/performance_bf16");
    shell("mv card/evidence/tuning-recompute card/evidence/performance_bf16");
    edit("card/evidence/performance_bf16/record.json", "\"item\"", "tuning-recompute",
         "performance_bf16");
    run_moxie(0, "verify refresh card");
    assert_contains(run_moxie(0, "verify check card"), "8 verified, 1 failed");
    assert_contains(read_file("card/card.md", NULL),
                    "- [ ] the runs use the card's recipe, untuned");
}

static void a_regression_fails_the_comparison(void **state) {
    copy_card();
    slow_down("performance_bf16", 1.04);
    assert_contains(compare(0, "--force"), "0 regressions");
    slow_down("performance_bf16", 1.04);
    assert_contains(compare(1, ""), "REGRESSION   performance_bf16  tokens_per_s_per_device");
    compare(0, "--force --tolerance speed=10%");
    compare(0, "--tolerance speed=40%"); // above the spread of the runs in MXFP8
    assert_contains(run_moxie(0, "verify compare --force card " ORIGINAL), "(+8.2%)");

    edit("card/evidence/performance_bf16/record.json", "hardware", "\"processor\": \"",
         "\"processor\": \"another ");
    assert_contains(compare(2, ""), "with other hardware");
    compare(1, "--force");

    copy_card();
    scale_metrics("performance_mxfp8", "peak_bytes", 1.02);
    scale_metrics("sft", "lm_loss", 1.02);
    const char *output = compare(1, "");
    assert_contains(output, "REGRESSION   performance_mxfp8 peak_bytes");
    assert_contains(output, "REGRESSION   sft               last_lm_loss");
    assert_contains(output, "2 regressions");
    assert_contains(compare(2, "--tolerance 10"), "a percentage such as 10%");
}

static void the_authors_words_stay_text(void **state) {
    copy_card();
    edit("card/card.yaml", "\nformat:", "A small model.",
         "\"<script>x()<\\x2fscript> [a](b) $(c) `d` |\\n# e\"");
    assert_invalid("`moxie verify refresh`");
    run_moxie(0, "verify refresh card");
    run_moxie(0, "verify check card");
    assert_contains(read_file("card/card.md", NULL),
                    "\n&lt;script&gt;x()&lt;/script&gt; \\[a\\](b) \\$(c) \\`d\\` \\| \\# e\n");
}

static void a_card_reads_the_same_after_a_checkout_on_windows(void **state) {
    copy_card();
    edit("card/card.yaml", "\nsetup:", "repeats: 2", "repeats: \"2\"");
    shell("find card -type f -exec sed -i s/$/\\r/;1s/^/\\xef\\xbb\\xbf/ {} +");
    assert_contains(read_file("card/evidence/sft/run.jsonl", NULL), "}\r\n");
    assert_contains(run_moxie(0, "verify check card"), "valid; 10 verified");
}

static void what_is_no_card_of_this_release_is_refused(void **state) {
    copy_card();
    edit("card/card.yaml", "\nformat:", "version: 1", "version: 3");
    assert_contains(run_moxie(2, "verify check card"), "needs a newer Moxie");
    assert_contains(run_moxie(2, "verify check ."), "no card.yaml");
    copy_card();
    edit("card/card.yaml", "\nformat:", "version: 1", "version: 1\naward: gold");
    assert_invalid("award is an unknown key");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(stored_cards_are_valid),
        TEST(a_noisy_figure_is_unverified_once_the_card_is_written_again),
        TEST(a_stored_card_runs_again),
        TEST(a_rerun_shows_forged_evidence),
        TEST(an_edited_figure_is_invalid),
        TEST(reworded_prose_is_valid),
        TEST(a_changed_claim_is_invalid_even_within_prose),
        TEST(edited_evidence_is_invalid),
        TEST(a_proxy_cannot_claim_convergence),
        TEST(a_verified_item_needs_its_evidence),
        TEST(a_tuning_run_cannot_pass_for_the_cards_figure),
        TEST(a_regression_fails_the_comparison),
        TEST(the_authors_words_stay_text),
        TEST(a_card_reads_the_same_after_a_checkout_on_windows),
        TEST(what_is_no_card_of_this_release_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
