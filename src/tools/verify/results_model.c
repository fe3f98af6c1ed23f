// The judges of the items that use a model, rather than train one.
#include <math.h>
#include <string.h>

#include "tools/verify/results.h"

// Rounding in FP32 gives about 1e-6. This leaves room for a near tie among keys or experts that
// falls the other way.
static const double FP32_ERROR = 1e-3;
static const double MIN_COSINE = 0.99;

void judge_round_trip(Judgement *v) {
    note_stand_in_weights(v);
    judge_tensors(v, "the export has");
}

void judge_forward_match(Judgement *v) {
    const json_t *o = v->observed;
    const double ours = number_in(o, "sum_of_squares"),
                 theirs = number_in(o, "reference_sum_of_squares"),
                 cosine = number_in(o, "sum_of_products") / sqrt(ours * theirs),
                 error = sqrt(number_in(o, "sum_of_squared_errors") / theirs),
                 sequences = number_in(o, "sequences");
    put_text(v->figures, "reference", text_in(o, "reference"));
    put_text(v->figures, "precision", text_in(o, "precision"));
    put_figure(v->figures, "sequences", sequences);
    put_figure(v->figures, "positions", number_in(o, "positions"));
    put_figure(v->figures, "same_top_token", number_in(o, "same_top_token"));
    put_figure(v->figures, "cosine", cosine);
    put_figure(v->figures, "relative_error", error);
    criterion(v, number_in(o, "same_next_token") == sequences,
              "each sequence has the reference's next token");
    criterion(v, cosine >= MIN_COSINE, "the logits' cosine is at least %g", MIN_COSINE);
    if (strcmp(text_in(o, "precision"), "bf16") != 0)
        criterion(v, error <= FP32_ERROR, "their relative error is at most %g", FP32_ERROR);

    const ModelConfig *model = &v->recipe->model;
    if (!was_given(v, "weights"))
        append_text(v->differences, "the weights are the initial ones, from train.seed");
    if (model_has_indexer(model) && number_in(o, "seq_len") <= (double)model->index_topk)
        append_text(v->differences, "no sequence is longer than top-k, so no key is left out");
}

void judge_inference(Judgement *v) {
    const json_t *ids = json_object_get(v->observed, "ids");
    const double agreeing = number_in(v->observed, "agreeing_tokens");
    put_figure(v->figures, "prompt_tokens", number_in(v->observed, "prompt_tokens"));
    json_put_integer(v->figures, "new_tokens", (int64_t)json_array_size(ids));
    put_text(v->figures, "text", text_in(v->observed, "text"));
    put_figure(v->figures, "agreeing_tokens", agreeing);
    criterion(v, json_array_size(ids) && json_equal(ids, json_object_get(v->observed, "ids_again")),
              "two processes decode the same tokens");
    criterion(v, agreeing == (double)json_array_size(ids),
              "a whole forward pass, with the same random draws, chooses each of them");
    note_stand_in_weights(v);
    append_text(v->differences, "it decodes in FP32");
}
