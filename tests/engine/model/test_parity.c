// Compares the whole model with transformers and PyTorch, using fixtures from
// oracle/make_fixtures.py.
#include "engine/optim/lr_schedule.h"
#include "io/data/batch_file.h"
#include "support/backends.h"
#include "support/process.h"
#include "support/rig.h"

static const double TOLERANCE = 1e-4;

static void check_probe(const char *fixture, const char *expected_file, const char *settings) {
    const char *folder = text_of(FIXTURES "/%s", fixture);
    run_moxie(0,
              "probe model.weights=%s precision=fp32 %s --batch %s/batch.safetensors --out "
              "out.safetensors",
              folder, settings, folder);
    const Arrays expected = arrays_read(text_of("%s/%s.safetensors", folder, expected_file));
    Arrays ours = arrays_read("out.safetensors");
    if (strstr(settings, "loss.balance")) // those fixtures have padding, whose logits mean nothing
        ours = arrays_without(ours, "logits");
    assert_arrays_agree(ours, expected, TOLERANCE);
}

static void check_form(const char *fixture, const char *expected_file, const char *settings) {
    if (!test_kernels())
        check_probe(fixture, expected_file, text_of("%s train.backend=ref", settings));
    for (int i = 0; cpu_kernels_supported(i) && testable_kernels(i); i++)
        check_probe(
            fixture, expected_file,
            text_of("%s train.backend=%s", settings, cpu_kernels_name(testable_kernels(i))));
    check_probe(fixture, expected_file,
                text_of("%s train.micro_batch=2 train.recompute=selective", settings));
    check_probe(fixture, expected_file,
                text_of("%s train.micro_batch=4 train.recompute=full loss.chunk=32", settings));
}

static void check_case(const char *fixture, const char *expected_file, const char *settings) {
    check_form(fixture, expected_file, text_of("%s train.attention=absorbed", settings));
    check_form(fixture, expected_file, text_of("%s train.attention=expanded", settings));
}

static void check_fixture(const char *fixture) {
    check_case(fixture, "expected", "");
}

static void fp32_logits_loss_and_gradients_agree(void **state) {
    check_fixture("glm");
}

static void groups_packing_masks_and_sharded_weights_agree(void **state) {
    check_fixture("glm_grouped");
}

static void every_model_type_agrees(void **state) {
    static const char *const FAMILY[] = {"deepseek_v3",   "deepseek_v32", "kimi_k2",
                                         "glm4_moe_lite", "deepseek_v2",  "deepseek_v2_lite"};
    for (size_t i = 0; i < COUNT_OF(FAMILY); i++)
        check_fixture(FAMILY[i]);
}

static void every_model_type_with_grouped_query_attention_agrees(void **state) {
    static const char *const FAMILY[] = {"llama", "llama_mha", "qwen2",
                                         "qwen3", "qwen3_moe", "glm4_moe"};
    for (size_t i = 0; i < COUNT_OF(FAMILY); i++)
        check_form(FAMILY[i], "expected", "");
}

// The reference runs each document alone, so these also show that packing and padding leak nothing.
static void the_extra_losses_agree_with_autograd(void **state) {
    const char *weights = "loss.mtp=0.3 loss.indexer=0.7 loss.balance=0.2";
    check_case("mtp", "expected", weights);
    check_case("mtp_shared", "expected", text_of("%s mtp.depth=3", weights));
    check_case("mtp_shared", "warmup", text_of("%s indexer.warmup_steps=1", weights));
    check_case("softmax_balance", "expected", "loss.balance=0.2");
    check_form("glm4_moe_mtp", "expected", "loss.mtp=0.3 loss.balance=0.2 mtp.depth=2");
}

static void the_fixtures_would_fail_with_dense_attention(void **state) {
    const Arrays dense =
        probe_with("model.weights=" FIXTURES "/glm precision=fp32 model.index_topk=23",
                   FIXTURES "/glm/batch.safetensors");
    const Arrays expected = arrays_read(FIXTURES "/glm/expected.safetensors");
    assert_true(relative_error(array_named(dense, "logits"), array_named(expected, "logits")) >
                0.05);
}

static void bf16_is_as_close_to_fp32_as_in_transformers(void **state) {
    const char *settings = "model.weights=" FIXTURES "/glm loss.indexer=0",
               *batch = FIXTURES "/glm/bf16_batch.safetensors";
    const float *theirs =
        array_named(arrays_read(FIXTURES "/glm/bf16_errors.safetensors"), "errors").values;
    const Arrays exact = probe_with(text_of("%s precision=fp32", settings), batch);
    for (int i = 0; testable_kernels(i / 2); i++) {
        if (!cpu_kernels_supported(i / 2) && i % 2 == i / 2 % 2)
            continue; // emulated kernels are slow, so each set runs only one form of MLA
        const Backend backend = cpu_backend(testable_kernels(i / 2), 2);
        const char *form = i % 2 ? "expanded" : "absorbed";
        Rig *rig = rig_open(text_of("%s precision=bf16 train.attention=%s", settings, form), batch,
                            &backend);
        const Arrays low = rig_probe(rig);
        rig_close(rig);
        const double gradients = mean_gradient_error(low, exact);
        const double logits =
            relative_error(array_named(low, "logits"), array_named(exact, "logits"));
        printf("%s, %s: logits %.4f (transformers %.4f), gradients %.4f (%.4f)\n", backend.name,
               form, logits, theirs[0], gradients, theirs[1]);
        assert_true(logits > 1e-4 && logits <= theirs[0]);
        assert_true(gradients <= theirs[1]);
    }
}

static void check_twenty_steps(const char *settings, const char *expected_file) {
    enum { STEPS = 20, SEQUENCES = 4 };
    Rig *rig = rig_open(text_of("model.weights=" FIXTURES
                                "/glm precision=fp32 train.global_batch=4 train.micro_batch=2 "
                                "optimizer.lr=1e-2 optimizer.warmup=4 optimizer.weight_decay=0.1 "
                                "optimizer.router_bias_rate=1e-3 %s",
                                settings),
                        FIXTURES "/glm/steps_batch.safetensors", NULL);
    EngineSettings schedule = rig->recipe.engine;
    schedule.train.steps = STEPS;
    float losses[STEPS], norms[STEPS];
    for (int64_t i = 0; i < STEPS; i++) {
        const GlobalBatch batch = {.source = batch_source(&rig->batch),
                                   .first = i * SEQUENCES,
                                   .count = SEQUENCES,
                                   .step = i + 1,
                                   .computes_grads = true};
        const StepResult result = engine_step(
            &rig->engine, batch, learning_rate_at(&schedule, (ScheduleState){0}, i + 1));
        losses[i] = (float)result.losses.total;
        norms[i] = (float)result.grad_norm;
    }
    assert_true(norms[0] > 1); // shows that the gradients were clipped
    Arrays ours = rig_weights(rig);
    rig_close(rig);
    memcpy(arrays_add(&ours, "losses", STEPS)->values, losses, sizeof losses);
    memcpy(arrays_add(&ours, "grad_norms", STEPS)->values, norms, sizeof norms);
    assert_arrays_agree(ours, arrays_read(text_of(FIXTURES "/glm/%s.safetensors", expected_file)),
                        TOLERANCE);
}

static void twenty_steps_follow_pytorch(void **state) {
    for (int i = 0; i < 2; i++) {
        const char *form = i ? "train.attention=expanded" : "train.attention=absorbed";
        check_twenty_steps(form, "steps_adamw");
        check_twenty_steps(
            text_of("%s optimizer.name=muon optimizer.nesterov=true optimizer.qk_clip=2", form),
            "steps_muon");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(fp32_logits_loss_and_gradients_agree),
        TEST(groups_packing_masks_and_sharded_weights_agree),
        TEST(every_model_type_agrees),
        TEST(every_model_type_with_grouped_query_attention_agrees),
        TEST(the_extra_losses_agree_with_autograd),
        TEST(the_fixtures_would_fail_with_dense_attention),
        TEST(bf16_is_as_close_to_fp32_as_in_transformers),
        TEST(twenty_steps_follow_pytorch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
