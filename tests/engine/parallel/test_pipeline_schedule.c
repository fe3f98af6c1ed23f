// Layouts, layout strings and pipeline schedules, none of which needs a rank to run.
#include "engine/backend/choose.h"
#include "engine/parallel/pipeline_schedule.h"
#include "support/layouts.h"
#include "support/rig.h"

// Returns all model chunks as a layout string, as rank 0 plans them, or NULL if the layout is
// refused.
static const char *chunks_of(const char *settings, int ranks, Error *error) {
    Recipe recipe;
    Layout layout;
    CHECK(load_settings(&recipe, NULL, settings, NULL, error), "%s", error->message);
    const char *text = NULL;
    if (layout_create(&layout, &recipe.engine, 0, ranks, 4, error)) {
        Engine *engine = allocate(1, sizeof *engine);
        Backend backend;
        assert_true(backend_choose(&backend, &recipe.train, 1, error));
        engine_plan(engine, &recipe.engine, &layout, backend, true);
        text = keep(chunks_describe(&engine->layout.chunks, &recipe.engine));
        engine_close(engine);
        free(engine);
    }
    recipe_free(&recipe);
    return text;
}

#define V3 "model.config=deepseek-v3 train.seq_len=4096 data.mock=true "

static void layout_strings_read_as_megatron_writes_them(void **state) {
    Error unused;
    const char *published = chunks_of(
        V3 "parallel.pp=2 parallel.ep=32 train.global_batch=512 parallel.layout=Et*4|(t*4|)*14tmL",
        256, &unused);
    assert_string_equal(published,
                        "Et*4|t*4|t*4|t*4|t*4|t*4|t*4|t*4|t*4|t*4|t*4|t*4|t*4|t*4|t*4|tmL");
    assert_string_equal(
        chunks_of(V3 "parallel.pp=16 parallel.layout=Et*3|(tt|)*29,m|L", 16, &unused) +
            strlen("Et*3|") + 3 * 28,
        "tt|m|L");
    assert_string_equal(chunks_of(SPLIT_MODEL
                                  "parallel.pp=3 parallel.layout=E\t|\t|(t*2,|)*2t*1\t|m,L",
                                  3, &unused),
                        "E||tt|tt|t|mL");
    assert_string_equal(
        chunks_of(SPLIT_MODEL "loss.mtp=0 parallel.pp=2 parallel.layout=Ettt|ttmL", 2, &unused),
        "Et*3|ttL");

    static const char *const BAD[][2] = {
        {"Et*4|mL", "4 layers (t), but the model has 5"},
        {"Et*5|L", "0 MTP layers"},
        {"t*5|EmL", "must begin with the embedding"},
        {"Et*4m|tL", "after the last t"},
        {"Et*5|mL|", "end with the loss"},
        {"Et|tt|ttmL", "3 chunks"},
        {"E(t*5|mL", "not closed"},
        {"Et*5)|mL", "syntax error at ')|mL'"},
        {"Et*|mL", "needs a number"},
        {"Ex|L", "syntax error at 'x|L'"},
        {"E(t*99999)*99999999999999999999|L", "more layers or chunks"},
        {",", "must begin"},
    };
    for (size_t i = 0; i < COUNT_OF(BAD); i++)
        assert_refused(chunks_of(text_of(SPLIT_MODEL "parallel.pp=2 parallel.layout=%s", BAD[i][0]),
                                 2, &error),
                       BAD[i][1]);
}

static void the_default_chunks_are_the_most_even(void **state) {
    // The head and the MTP layer together cost about as much as four layers.
    assert_string_equal(chunks_of(V3 "parallel.pp=4", 4, &(Error){0}), "Et*16|t*16|t*16|t*13mL");
    Recipe recipe;
    assert_ok(load_settings(&recipe, NULL, SPLIT_MODEL, NULL, &error));
    const Chunks chunks = chunks_balanced(&recipe.engine, 3, (double[]){0, 9, 1, 1, 4, 3, 2, 7});
    assert_string_equal(keep(chunks_describe(&chunks, &recipe.engine)), "Et|t*4|mL");
    recipe_free(&recipe);
}

static void a_layout_that_does_not_divide_is_refused_with_ones_that_do(void **state) {
    static const struct {
        Split split;
        const char *cause;
    } CASES[] = {
        {{6, "parallel.tp=4"}, "must divide the number of ranks (6)"},
        {{6, "parallel.tp=3"}, "model.num_attention_heads (8)"},
        {{4, "parallel.tp=4 model.intermediate_size=42"}, "model.intermediate_size"},
        {{5, "parallel.cp=5"}, "the sequence length (48)"},
        {{6, "parallel.cp=3 parallel.ep=3"}, "model.n_routed_experts (8)"},
        {{4, "parallel.pp=2 parallel.ep=4"}, "ranks in a pipeline stage (2)"},
        {{4, "parallel.pp=4 parallel.vp=3"}, "at most 8"},
        {{2, "parallel.vp=2"}, "needs parallel.pp"},
        {{3, ""}, "runs on 2 or 4 ranks\na global batch of 9"},
        {{4, "parallel.tp=3 train.micro_batch=8"}, "parallel.tp=2 train.micro_batch=4"},
        {{1, "parallel.tp=2 parallel.ep=4"}, "runs on 4 ranks"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const Split s = CASES[i].split;
        Error error;
        assert_null(chunks_of(text_of(SPLIT_MODEL "%s", s.settings), s.ranks, &error));
        assert_contains(error.message, CASES[i].cause);
        int suggestions = 0;
        for (const char *line = error.message; (line = strstr(line, "\n  ")); suggestions++) {
            line += 3;
            const char *settings =
                text_of(SPLIT_MODEL "%s %.*s", s.settings, (int)strcspn(line, "\n"), line);
            CHECK(chunks_of(settings, s.ranks, &(Error){0}), "%s does not divide either", settings);
        }
        assert_true(suggestions > 0);
    }
    assert_refused(chunks_of(SPLIT_MODEL "train.micro_batch=4", 4, &error),
                   "try train.micro_batch=2");
}

static void check_slots(const PipelineSchedule *schedule, const int64_t *bytes) {
    Range *live = keep(allocate((size_t)schedule->slots, sizeof *live));
    for (const Action *a = schedule->actions; a < schedule->actions + schedule->count; a++) {
        const Range micro_batch_arena = {a->slot_offset, bytes[a->chunk]};
        for (int i = 0; a->kind == ACTION_FORWARD && i < schedule->slots; i++)
            assert_int_equal(range_overlap(micro_batch_arena, live[i]).count, 0);
        assert_true(
            a->kind != ACTION_FORWARD ||
            (live[a->slot].count == 0 && range_end(micro_batch_arena) <= schedule->slots_bytes));
        assert_true(a->kind != ACTION_BACKWARD || (live[a->slot].first == micro_batch_arena.first &&
                                                   live[a->slot].count == micro_batch_arena.count));
        if (a->kind != ACTION_RECEIVE)
            live[a->slot] = a->kind == ACTION_FORWARD ? micro_batch_arena : (Range){0};
    }
}

// Creating a schedule simulates the whole pipeline, and aborts if it would deadlock.
static void schedules_do_all_the_work_in_bounded_memory(void **state) {
    uint64_t counter = 0;
    for (int trial = 0; trial < 300; trial++) {
        const int stages = (int)draw(&counter, 2, 7), each = (int)draw(&counter, 1, 4),
                  stage = (int)draw(&counter, 0, stages - 1);
        int64_t bytes[28], largest = 0, done[ACTION_RECEIVE + 1][28] = {0};
        for (int chunk = 0; chunk < stages * each; chunk++)
            largest = max_i64(largest, bytes[chunk] = draw(&counter, 90, 100));
        PipelineScheduleSpec spec = {stages, stage, stages * each, draw(&counter, 1, 60),
                                     true,   bytes};
        PipelineSchedule schedule = pipeline_schedule_create(&spec);
        for (const Action *a = schedule.actions; a < schedule.actions + schedule.count; a++)
            assert_true(a->kind == ACTION_RECEIVE || a->micro == done[a->kind][a->chunk]++);
        for (int chunk = stage; chunk < spec.chunks; chunk += stages)
            assert_true(done[ACTION_FORWARD][chunk] == spec.micro_batches &&
                        done[ACTION_BACKWARD][chunk] == spec.micro_batches);
        check_slots(&schedule, bytes);
        const int later = stages - 1 - stage;
        assert_true(schedule.slots <= 1 + (each == 1 ? later : 2 * later + (each - 1) * stages));
        pipeline_schedule_free(&schedule);

        // The dry run plans validation with 4 micro-batches per stage, so no number of
        // micro-batches may need more p2p buffers than that.
        spec = (PipelineScheduleSpec){stages, stage, stages * each, spec.micro_batches};
        schedule = pipeline_schedule_create(&spec);
        spec.micro_batches = 4 * stages;
        PipelineSchedule dry = pipeline_schedule_create(&spec);
        assert_true(schedule.p2p_buffers <= dry.p2p_buffers && schedule.slots == 1);
        pipeline_schedule_free(&schedule);
        pipeline_schedule_free(&dry);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(layout_strings_read_as_megatron_writes_them),
        TEST(the_default_chunks_are_the_most_even),
        TEST(a_layout_that_does_not_divide_is_refused_with_ones_that_do),
        TEST(schedules_do_all_the_work_in_bounded_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
