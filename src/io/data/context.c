#include "io/data/context.h"

#include <math.h>

#include "base/host.h"

DataContext data_context_for(const Recipe *recipe, const Tokenizer *tokenizer, const Notes *notes) {
    return (DataContext){recipe, tokenizer, ANY_VOCAB_SIZE, notes, monotonic_seconds()};
}

void data_report_progress(DataContext *context, const char *doing, const char *path, int64_t done,
                          int64_t total) {
    static const double MAX_SECONDS = 10;
    const double now = monotonic_seconds();
    if (now - context->last_report < fmin(context->recipe->parallel.timeout / 4, MAX_SECONDS))
        return;
    context->last_report = now;
    if (total)
        note(context->notes, "%s %s: %.0f%%", doing, path, 100 * (double)done / (double)total);
    else
        note(context->notes, "%s %s", doing, path);
}

bool data_context_check_id(const DataContext *context, const char *path, int64_t largest_id,
                           Error *error) {
    return largest_id < context->vocab_size ||
           fail_input(error,
                      "%s has the token id %lld, but model.vocab_size is %lld; set "
                      "model.vocab_size=%lld or more, or use the model's own tokenizer",
                      path, (long long)largest_id, (long long)context->vocab_size,
                      (long long)max_i64(largest_id + 1, tokenizer_size(context->tokenizer)));
}

int32_t data_context_document_end(const DataContext *context, bool of_json_lines) {
    if (tokenizer_is_bytes(context->tokenizer))
        return of_json_lines ? '\n' : NO_TOKEN;
    return tokenizer_eos(context->tokenizer);
}

const char *data_tokenizer_name(const Recipe *recipe) {
    return recipe->data.tokenizer ? recipe->data.tokenizer : "bytes";
}

const char *data_context_field(const DataContext *context) {
    return context->recipe->data.field ? context->recipe->data.field : "text";
}
