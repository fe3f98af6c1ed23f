// The judges of the items that use a model, rather than train one.
#include <math.h>
#include <string.h>

#include "tools/verify/results.h"

// Rounding in FP32 gives about 1e-6. This leaves room for a near tie among keys or experts that
// falls the other way.
static const double FP32_ERROR = 1e-3;
static const double MIN_COSINE = 0.99;

void evaluate_round_trip(Evaluation *e) {
    note_substitute_weights(e);
    evaluate_tensors(e, "the export has");
}

void evaluate_forward_match(Evaluation *e) {
    const json_t *o = e->observed;
    const double ours = number_in(o, "sum_of_squares"),
                 theirs = number_in(o, "reference_sum_of_squares"),
                 cosine = number_in(o, "sum_of_products") / sqrt(ours * theirs),
                 error = sqrt(number_in(o, "sum_of_squared_errors") / theirs),
                 sequences = number_in(o, "sequences");
    put_text(e->figures, "reference", text_in(o, "reference"));
    put_text(e->figures, "precision", text_in(o, "precision"));
    put_figure(e->figures, "sequences", sequences);
    put_figure(e->figures, "positions", number_in(o, "positions"));
    put_figure(e->figures, "same_top_token", number_in(o, "same_top_token"));
    put_figure(e->figures, "cosine", cosine);
    put_figure(e->figures, "relative_error", error);
    criterion(e, number_in(o, "same_next_token") == sequences,
              "each sequence has the reference's next token");
    criterion(e, cosine >= MIN_COSINE, "the logits' cosine is at least %g", MIN_COSINE);
    if (strcmp(text_in(o, "precision"), "bf16") != 0)
        criterion(e, error <= FP32_ERROR, "their relative error is at most %g", FP32_ERROR);

    const ModelConfig *model = &e->recipe->model;
    if (!was_given(e, "weights"))
        append_text(e->differences, "the weights are the initial ones, from train.seed");
    if (model_has_indexer(model) && number_in(o, "seq_len") <= (double)model->index_topk)
        append_text(e->differences, "no sequence is longer than top-k, so no key is left out");
}

void evaluate_inference(Evaluation *e) {
    const json_t *ids = json_object_get(e->observed, "ids");
    const double agreeing = number_in(e->observed, "agreeing_tokens");
    put_figure(e->figures, "prompt_tokens", number_in(e->observed, "prompt_tokens"));
    json_put_integer(e->figures, "new_tokens", (int64_t)json_array_size(ids));
    put_text(e->figures, "text", text_in(e->observed, "text"));
    put_figure(e->figures, "agreeing_tokens", agreeing);
    criterion(e, json_array_size(ids) && json_equal(ids, json_object_get(e->observed, "ids_again")),
              "two processes decode the same tokens");
    criterion(e, agreeing == (double)json_array_size(ids),
              "a whole forward pass, with the same random draws, chooses each of them");
    note_substitute_weights(e);
    append_text(e->differences, "it decodes in FP32");
}
