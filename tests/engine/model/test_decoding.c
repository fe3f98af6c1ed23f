// Decoding with the KV cache, compared with the training pass; and the sampling of tokens.
#include "base/random.h"
#include "run/infer/generator.h"
#include "support/choices.h"
#include "support/layouts.h"
#include "support/rig.h"

#define MODEL                                                                             \
    SMALL_MODEL "model.num_hidden_layers=4 model.initializer_range=0.15 train.threads=1 " \
                "train.global_batch=1 loss.indexer=0 "
#define ONE_SEQUENCE "train.global_batch=1 model.vocab_size=256 model.num_hidden_layers=2 "

typedef struct {
    Recipe recipe;
    Job job;
    Tokenizer *tokenizer;
    Generator generator;
} Generation;

// Its weights are those that a rig draws with the same settings.
static Generation *generation_open(const char *settings, int64_t capacity) {
    Generation *s = keep(allocate(1, sizeof *s));
    s->job = job_open(NULL);
    assert_ok(load_settings(&s->recipe, NULL, settings, NULL, &error));
    s->recipe.train.steps = 0;
    assert_ok(s->tokenizer = tokenizer_open("bytes", NULL, &error));
    assert_ok(
        generator_open(&s->generator, &s->recipe, s->tokenizer, capacity, &s->job, NULL, &error));
    s->generator.engine.device.poison = true;
    return s;
}

static void generation_close(Generation *s) {
    generator_close(&s->generator);
    tokenizer_close(s->tokenizer);
    job_close(&s->job);
    recipe_free(&s->recipe);
}

// Decodes the sequence in pieces of random lengths, replaying the training pass's choices.
static void compare_with_training(const char *settings, double drift, double tolerance) {
    const int64_t length = 300;
    Rig *rig = rig_open(text_of("%s train.seq_len=%lld", settings, (long long)length), NULL, NULL);
    record_choices(drift);
    const Array expected = array_named(rig_probe(rig), "logits");
    replay_choices();
    const int64_t vocab = rig->recipe.model.vocab_size;
    Generation *s = generation_open(settings, length);
    Generator *g = &s->generator;
    uint64_t counter = 0;
    for (int64_t first = 0, count; first < length; first += count) {
        count = min_i64(draw(&counter, 0, 3) ? 1 : draw(&counter, 2, 40), length - first);
        decoder_forward(&g->decoder, rig->batch.ids, (Range){first, count}, g->logits);
        const double error =
            relative_error((Array){"", g->logits, vocab},
                           (Array){"", expected.values + (first + count - 1) * vocab, vocab});
        CHECK(error <= tolerance, "the logits after %lld tokens are off by %g with %s",
              (long long)(first + count), error, settings);
    }
    assert_true(g->engine.device.arena.peak.bytes <= g->engine.plan.bytes);
    generation_close(s);
    rig_close(rig);
}

static void cached_logits_equal_those_of_training(void **state) {
    static const char *const CASES[] = {
        "", // sparse from the 11th token, with layers that share an indexer
        "model.index_topk=1000 train.attention=expanded",
        ("model.config=deepseek-v3.2 model.vocab_size=256 model.n_routed_experts=32 "
         "model.index_n_heads=4 loss.mtp=0"), // YaRN, groups of experts
        "model.model_type=deepseek_v3 model.q_lora_rank=null",
        "lora.rank=2",
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        compare_with_training(text_of(MODEL "precision=fp32 %s", CASES[i]), FP32_DRIFT, 1e-5);
}

static void grouped_query_attention_decodes_as_it_trains(void **state) {
    static const char *const CASES[] = {SPLIT_LLAMA, SPLIT_QWEN2 "lora.rank=2", SPLIT_QWEN3,
                                        SPLIT_QWEN3_MOE, SPLIT_GLM4_MOE};
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        compare_with_training(text_of("%s " ONE_SEQUENCE, CASES[i]), FP32_DRIFT, 1e-5);
    compare_with_training(SPLIT_QWEN3 ONE_SEQUENCE "precision=bf16", 0.02, 0.02);
}

static void cached_logits_are_within_rounding_in_low_precision(void **state) {
    compare_with_training(MODEL "precision=bf16 train.attention=absorbed", 0.02, 0.02);
    compare_with_training(MODEL "precision=mxfp8 train.attention=absorbed", 0.02, 0.02);
}

static void a_cache_can_be_written_over(void **state) {
    Generation *s = generation_open(MODEL, 40);
    Generator *g = &s->generator;
    int32_t ids[2][40];
    uint64_t counter = 0;
    for (int i = 0; i < 80; i++)
        ids[i / 40][i % 40] = (int32_t)draw(&counter, 0, 255);
    float first[256];
    decoder_forward(&g->decoder, ids[0], (Range){0, 20}, first);
    decoder_forward(&g->decoder, ids[1], (Range){0, 40}, g->logits);
    decoder_forward(&g->decoder, ids[0], (Range){0, 20}, g->logits);
    assert_memory_equal(first, g->logits, sizeof first);
    generation_close(s);
}

static void tokens_are_drawn_with_their_probabilities(void **state) {
    enum { DRAWS = 20000 };
    const float logits[] = {logf(0.1F), logf(0.4F), logf(0.2F), logf(0.3F)};
    static const struct {
        SamplingParams sampling;
        double shares[4];
    } CASES[] = {
        {{0, 0, 1}, {0, 1, 0, 0}},
        {{1, 0, 1}, {0.1, 0.4, 0.2, 0.3}},
        {{0.5, 0, 1}, {1 / 30., 16 / 30., 4 / 30., 9 / 30.}},
        {{1, 3, 1}, {0, 4 / 9., 2 / 9., 3 / 9.}},
        {{1, 0, 0.6}, {0, 4 / 7., 0, 3 / 7.}},
        {{1, 2, 0.5}, {0, 1, 0, 0}},
        {{1, 99, 0}, {0, 1, 0, 0}},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        double shares[4] = {0};
        for (uint64_t n = 0; n < DRAWS; n++)
            shares[sample_token(&CASES[i].sampling, logits, 4, random_bits(7, n))] += 1.0 / DRAWS;
        for (int id = 0; id < 4; id++)
            assert_near(shares[id], CASES[i].shares[id], CASES[i].shares[id] > 0 ? 0.012 : 0);
    }
    assert_int_equal(sample_token(&CASES[0].sampling, (float[]){1, 2, 2}, 3, 0), 1);
    assert_int_equal(sample_token(&CASES[0].sampling, (float[]){1, NAN}, 2, 0), -1);
}

static void collect(void *shown, const char *text, size_t size) {
    assert_int_equal(fwrite(text, 1, size, shown), size);
}

// Checks that the streamed text equals the final text, so no part of a stop string is streamed.
static Completion complete(Generation *s, uint64_t key, const char *stop, int32_t stop_id) {
    char *shown;
    size_t size;
    const StringList stops = stop ? split_words(stop) : (StringList){0};
    GenerationRequest request = {
        &(Tokens){(int32_t[]){'a'}, 1}, 60, {1, 0, 1}, key, &stops, collect,
        open_memstream(&shown, &size)};
    request.stop_ids = (Tokens){&stop_id, 1};
    Completion c;
    assert_ok(generator_complete(&s->generator, &request, &c, &error));
    fclose(request.context);
    assert_true(size == c.size && memcmp(keep(shown), c.text, size) == 0);
    keep(c.text);
    keep(c.tokens.ids);
    return c;
}

static void a_seed_fixes_the_text_and_a_stop_cuts_it(void **state) {
    Generation *s = generation_open(MODEL, 61);
    const Completion whole = complete(s, 1, NULL, NO_TOKEN);
    assert_true(whole.size == 60 && !whole.stopped);
    assert_memory_equal(complete(s, 1, NULL, NO_TOKEN).text, whole.text, 60);
    assert_memory_not_equal(complete(s, 2, NULL, NO_TOKEN).text, whole.text, 60);

    // The first stop string matches the text only in part.
    const char *text = whole.text;
    const Completion cut =
        complete(s, 1, text_of("%.2s%c %.3s", text + 5, text[7] ^ 1, text + 30), NO_TOKEN);
    assert_true(cut.stopped && cut.size == 30 && cut.tokens.count == 33);
    assert_memory_equal(cut.text, text, 30);
    assert_int_equal(complete(s, 1, text_of("%.2sx", text + 58), NO_TOKEN).size, 60);

    const Completion ended = complete(s, 1, NULL, whole.tokens.ids[2]);
    assert_true(ended.stopped && ended.size == 2 && ended.tokens.count == 3);
    generation_close(s);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(cached_logits_equal_those_of_training),
        TEST(grouped_query_attention_decodes_as_it_trains),
        TEST(cached_logits_are_within_rounding_in_low_precision),
        TEST(a_cache_can_be_written_over),
        TEST(tokens_are_drawn_with_their_probabilities),
        TEST(a_seed_fixes_the_text_and_a_stop_cuts_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
