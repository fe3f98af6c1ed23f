// The trials that run a model forward, on one rank.
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "config/stored_run.h"
#include "io/tokenizer/tokenizer.h"
#include "run/recipe/load.h"
#include "tools/verify/checks.h"
#include "tools/verify/files.h"
#include "tools/verify/logits.h"
#include "tools/verify/training.h"

enum { NEW_TOKENS = 32 };

// The words of `command`, up to its options.
static Draft on_one_rank(const WorkFolder *work, const char *command, const char *model,
                         const char *precision) {
    const Recipe *recipe = &work->card->recipe;
    Draft words = {0}, settings = settings_begin(work, model);
    draft_set(&words, "%s", command);
    draft_set(&words, "recipe.yaml");
    for (size_t i = 0; i < settings.overrides.count; i++)
        draft_set(&words, "%s", settings.overrides.items[i]);
    draft_set(&words, "precision=%s", precision);
    if (recipe->optimizer.state == STATE_LEAN)
        draft_set(&words, "optimizer.state=bf16");
    settings_override(
        &words, work,
        "parallel.tp=1 parallel.cp=1 parallel.pp=1 parallel.vp=null parallel.layout=null "
        "parallel.ep=1 cluster.devices=null train.micro_batch=null "
        "train.force_balance=false lora.rank=0 loss.mtp=0 mtp.depth=null");
    draft_free(&settings);
    return words;
}

static bool probe(WorkFolder *work, const char *model, const char *precision, const char *batch,
                  const char *out, Error *error) {
    Draft words = on_one_rank(work, "probe", model, precision);
    draft_set(&words, "--batch");
    draft_set(&words, "%s", batch);
    draft_set(&words, "--out");
    draft_set(&words, "%s", out);
    const bool ok = work_run(work, &words, NULL, error);
    draft_free(&words);
    return ok;
}

// Of the given weights, or else the initial ones: unlike trained ones, those are the same on any
// machine.
bool check_forward_match(WorkFolder *work, Error *error) {
    static const char OUT[] = "forward_match-logits.safetensors";
    if (!work_require_input(work, IN_REFERENCE, error))
        return false;
    const int64_t vocab_size = work->card->recipe.model.vocab_size;
    const char *name = work_input(work, IN_REFERENCE);
    char *reference = work_path(work, name), *out = work_path(work, OUT);
    json_t *observed = work_observed(work);
    bool is_exact, ok = reference_check(reference, vocab_size, &is_exact, error);
    put_text(observed, "reference", text_in(work->inputs->given[IN_REFERENCE], "fingerprint"));
    put_text(observed, "precision", is_exact ? "fp32" : "bf16");
    ok = ok && probe(work, NULL, text_in(observed, "precision"), name, OUT, error) &&
         logits_compare(observed, out, reference, vocab_size, error);
    free(out);
    free(reference);
    return ok;
}

// A new reference to what it printed, or NULL. It samples, since a model that is barely trained has
// one likeliest token whatever it attends to.
static json_t *decode(WorkFolder *work, const char *model, Error *error) {
    Draft words = on_one_rank(work, "generate", model, "fp32");
    draft_set_words(&words, "--input prompt.jsonl --no-model-defaults --temperature 1 --seed 0 "
                            "--max-tokens");
    draft_set(&words, "%d", NEW_TOKENS);
    char *output = NULL;
    json_t *answer = NULL;
    if (work_run(work, &words, &output, error)) {
        answer = json_loads(output, JSON_ALLOW_NUL, NULL);
        if (!answer)
            error_set(error, ERROR_RUN, "moxie generate printed no JSON");
    }
    free(output);
    draft_free(&words);
    return answer;
}

// The one that `moxie generate` chose.
static Tokenizer *open_tokenizer(const WorkFolder *work, const char *model, Error *error) {
    const char *given = work_input(work, IN_TOKENIZER);
    char *path = work_path(work, "recipe.yaml"), *weights = work_model_path(work, model),
         *name = given ? work_model_path(work, given) : NULL;
    Draft draft = {path};
    Recipe recipe;
    draft_set(&draft, "model.weights=%s", weights);
    draft_set(&draft, "data.tokenizer=%s", name ? name : "");
    draft_set(&draft, "out=" NO_RUN);
    Tokenizer *tokenizer =
        draft_load(&draft, &recipe, NULL, error) && recipe_locate(&recipe, NULL, error)
            ? tokenizer_open(recipe.data.tokenizer, NULL, error)
            : NULL;
    recipe_free(&recipe);
    draft_free(&draft);
    free(name);
    free(weights);
    free(path);
    return tokenizer;
}

static bool encode_prompt(Tokens *tokens, const WorkFolder *work, const char *model, Error *error) {
    json_t *prompt = card_json_read(work->folder, "prompt.jsonl", error);
    Tokenizer *tokenizer = prompt ? open_tokenizer(work, model, error) : NULL;
    bool ok = tokenizer;
    if (ok) {
        Encoder *encoder = encoder_create(tokenizer);
        const char *text = text_in(prompt, "text");
        ok = encoder_encode(encoder, text, strlen(text), tokens, error);
        encoder_free(encoder);
        tokenizer_close(tokenizer);
    }
    json_decref(prompt);
    return ok;
}

// Decoding has a cache, and takes a token at a time. Training's forward pass shares neither.
static bool compare_with_forward(WorkFolder *work, const char *model, const json_t *answer,
                                 Error *error) {
    static const char BATCH[] = "inference-batch.safetensors",
                      OUT[] = "inference-logits.safetensors";
    const json_t *ids = json_object_get(answer, "ids");
    char *batch = work_path(work, BATCH), *out = work_path(work, OUT);
    Tokens tokens = {0};
    int64_t agreeing = 0;
    bool ok = encode_prompt(&tokens, work, model, error) &&
              ((double)tokens.count == number_in(answer, "prompt_tokens") ||
               fail_run(error, "moxie generate read the prompt as other tokens"));
    const int64_t first = (int64_t)tokens.count, count = first + (int64_t)json_array_size(ids);
    for (size_t i = 0; i < json_array_size(ids); i++)
        tokens_append(&tokens, (int32_t)json_integer_value(json_array_get(ids, i)));
    ok = ok && batch_write_ids(batch, tokens.ids, count, error) &&
         probe(work, model, "fp32", BATCH, OUT, error) &&
         logits_replay(&agreeing, out, &tokens, first, work->card->recipe.model.vocab_size, error);
    json_put_integer(work_observed(work), "agreeing_tokens", agreeing);
    tokens_free(&tokens);
    free(out);
    free(batch);
    return ok;
}

// What a model writes may hold any character.
static void observe_text(json_t *observed, const json_t *text) {
    const size_t size = json_string_length(text);
    char *plain = allocate(size + 1, 1);
    for (size_t i = 0; i < size; i++) {
        const char c = json_string_value(text)[i];
        plain[i] = (char)(iscntrl((unsigned char)c) ? ' ' : c);
    }
    put_text(observed, "text", plain);
    free(plain);
}

bool check_inference(WorkFolder *work, Error *error) {
    const char *model;
    json_t *observed = work_observed(work),
           *answer = work_model(work, &model, error) ? decode(work, model, error) : NULL,
           *again = answer ? decode(work, model, error) : NULL;
    const bool ok = again && compare_with_forward(work, model, answer, error);
    if (ok) {
        json_object_set(observed, "prompt_tokens", json_object_get(answer, "prompt_tokens"));
        json_object_set(observed, "ids", json_object_get(answer, "ids"));
        json_object_set(observed, "ids_again", json_object_get(again, "ids"));
        observe_text(observed, json_object_get(answer, "text"));
    }
    json_decref(again);
    json_decref(answer);
    return ok;
}
