// Commands that are given a model's name on the hub: what they download, and which commit they use.
#include "io/hub/hub_fixture.h"
#include "io/storage/safetensors.h"
#include "support/tokenizers.h"

static void a_plan_fetches_at_most_the_config(void **state) {
    HubServer *hub = start_hub();
    run_moxie(0, "plan model.config=glm-5.2-tiny model.weights=org/model data.tokenizer=org/model");
    run_moxie(0, "plan glm-5.1-lora");
    assert_string_equal(hub_server_log(hub), "");
    assert_contains(run_moxie(0, "plan org/model --json"), "\"parameters\"");
    assert_string_equal(hub_server_log(hub),
                        "HEAD config.json\nHEAD config.json\nGET config.json\n");
}

// The last layer is in `last_file`.
static void serve_shards(const char *commit, const char *last_file) {
    serve_model(commit, FIXTURES "/glm");
    const char *whole = text_of("served/%s/" WEIGHTS, commit);
    SafetensorsReader reader;
    assert_ok(safetensors_open(&reader, whole, &error));
    json_t *files = json_object(), *index = json_pack("{s:o}", "weight_map", files), *entry;
    const char *name;
    json_object_foreach (reader.tensors, name, entry)
        json_object_set_new(files, name,
                            json_string(strstr(name, "layers.3.") ? last_file : "1.safetensors"));
    write_json_file(text_of("%s.index.json", whole), index);
    json_decref(index);
    safetensors_close(&reader);
    assert_int_equal(
        finish(start_command(text_of("cp %s served/%s/1.safetensors", whole, commit))).status, 0);
    assert_int_equal(rename(whole, text_of("served/%s/2.safetensors", commit)), 0);
    flip_byte(text_of("served/%s/2.safetensors", commit), -2); // or the commits would share a blob
}

static void only_the_shards_in_use_are_fetched(void **state) {
    HubServer *hub = start_hub();
    serve_shards(SECOND_COMMIT, "2.safetensors");
    run_moxie(0,
              TRAIN "model.weights=org/model@" SECOND_COMMIT " model.num_hidden_layers=2 out=cut");
    const char *log = hub_server_log(hub);
    assert_contains(log, "GET 1.safetensors");
    assert_null(strstr(log, "2.safetensors"));
    setenv("HF_HUB_OFFLINE", "1", 1);
    assert_contains(run_moxie(2, TRAIN "model.weights=org/model@" SECOND_COMMIT " out=whole"),
                    "cannot get 2.safetensors of org/model@" SECOND_COMMIT
                    ": it is not in the cache");
    unsetenv("HF_HUB_OFFLINE");
    serve_shards(FIRST_COMMIT, "../../../../" SERVED "2.safetensors");
    assert_contains(run_moxie(2, TRAIN "model.weights=org/model out=whole"),
                    "is not a file in org/model");
}

static void a_tokenizer_is_pinned_and_brings_no_weights(void **state) {
    HubServer *hub = start_hub();
    write_tokenizer(SERVED, GLM_SPECIALS);
    write_corpus("text.txt");
    const char *train =
        "train " SMALL_MODEL "model.vocab_size=300 data.path=text.txt data.tokenizer=org/model "
        "train.steps=2 train.threads=1 out=run";
    run_moxie(0, "%s train.stop_after=1", train);
    assert_contains(read_file("run/recipe.yaml", NULL),
                    "tokenizer: \"org/model@" FIRST_COMMIT "\"");
    const char *log = hub_server_log(hub);
    assert_contains(log, "GET tokenizer.json");
    assert_null(strstr(log, "safetensors"));
    hub_server_move_main(hub, SECOND_COMMIT);
    assert_contains(run_moxie(0, "%s", train), "data.tokenizer stays at");
    assert_string_equal(hub_server_log(hub), "");
}

static void a_run_stays_at_the_commit_that_it_began_with(void **state) {
    static const char *const FORMS[] = {"model.weights=org/model",
                                        "model.weights=org/model model.config=" SERVED};
    HubServer *hub = start_hub();
    serve_file(SECOND_COMMIT, "config.json", "{}", 2);
    run_moxie(0, TRAIN "model.weights=" FIXTURES "/glm out=local");
    for (size_t i = 0; i < COUNT_OF(FORMS); i++) {
        hub_server_move_main(hub, FIRST_COMMIT);
        run_moxie(0, TRAIN "%s out=run-%zu train.stop_after=1", FORMS[i], i);
        assert_contains(read_file(text_of("run-%zu/recipe.yaml", i), NULL),
                        "weights: \"org/model@" FIRST_COMMIT "\"");
        hub_server_move_main(hub, SECOND_COMMIT);
        hub_server_log(hub);
        assert_contains(run_moxie(0, TRAIN "%s out=run-%zu train.stop_after=2", FORMS[i], i),
                        "model.weights stays at org/model@" FIRST_COMMIT);
        empty_cache();
        run_moxie(0, "train run-%zu/recipe.yaml train.stop_after=3", i);
        assert_string_equal(hub_server_log(hub), "");
        assert_same_metric(text_of("run-%zu", i), "local", "loss");
    }
    assert_contains(run_moxie(2, TRAIN "model.config=" SERVED
                                       " out=run-0 model.weights=org/model@" SECOND_COMMIT),
                    "model.weights was org/model@" FIRST_COMMIT);
}

static void a_model_that_is_only_read_follows_its_branch(void **state) {
    HubServer *hub = start_hub();
    serve_model(SECOND_COMMIT, FIXTURES "/glm");
    run_moxie(0, TRAIN "model.weights=org/model data.tokenizer=bytes"); // in the default `out`
    hub_server_move_main(hub, SECOND_COMMIT);
    write_text("text", "!#$%&!#$%&");
    const char *eval = "eval org/model data.path=text train.seq_len=8 train.threads=1";
    assert_contains(run_moxie(0, "%s", eval), "org/model@" SECOND_COMMIT);
    assert_null(strstr(run_moxie(0, "export org/model copy"), "stays at"));

    // The tokenizer also comes from the branch's current commit, and not from the run above.
    write_text("served/" FIRST_COMMIT "/tokenizer.json", "{}");
    empty_cache();
    hub_server_move_main(hub, FIRST_COMMIT);
    assert_contains(run_moxie(2, "%s", eval), "it has no `model`");
    run_moxie(0, "export org/model other");
    assert_string_equal(read_file("other/tokenizer.json", NULL), "{}");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        HUB_TEST(a_plan_fetches_at_most_the_config),
        HUB_TEST(only_the_shards_in_use_are_fetched),
        HUB_TEST(a_tokenizer_is_pinned_and_brings_no_weights),
        HUB_TEST(a_run_stays_at_the_commit_that_it_began_with),
        HUB_TEST(a_model_that_is_only_read_follows_its_branch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
