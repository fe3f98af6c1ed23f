#include "io/data/context.h"

#include <math.h>

#include "base/host.h"

Intake intake_for(const Recipe *recipe, const Tokenizer *tokenizer, const Notes *notes) {
    return (Intake){recipe, tokenizer, ANY_VOCAB_SIZE, notes, monotonic_seconds()};
}

void intake_report(Intake *intake, const char *doing, const char *path, int64_t done,
                   int64_t total) {
    static const double MOST_SECONDS = 10;
    const double now = monotonic_seconds();
    if (now - intake->last_report < fmin(intake->recipe->parallel.timeout / 4, MOST_SECONDS))
        return;
    intake->last_report = now;
    if (total)
        note(intake->notes, "%s %s: %.0f%%", doing, path, 100 * (double)done / (double)total);
    else
        note(intake->notes, "%s %s", doing, path);
}

bool intake_check_id(const Intake *intake, const char *path, int64_t largest_id, Error *error) {
    return largest_id < intake->vocab_size ||
           fail_input(error,
                      "%s has the token id %lld, but model.vocab_size is %lld; set "
                      "model.vocab_size=%lld or more, or use the model's own tokenizer",
                      path, (long long)largest_id, (long long)intake->vocab_size,
                      (long long)max_i64(largest_id + 1, tokenizer_size(intake->tokenizer)));
}

int32_t intake_document_end(const Intake *intake, bool of_json_lines) {
    if (tokenizer_is_bytes(intake->tokenizer))
        return of_json_lines ? '\n' : NO_TOKEN;
    return tokenizer_eos(intake->tokenizer);
}

const char *intake_tokenizer_name(const Intake *intake) {
    return intake->recipe->data.tokenizer ? intake->recipe->data.tokenizer : "bytes";
}

const char *intake_field(const Intake *intake) {
    return intake->recipe->data.field ? intake->recipe->data.field : "text";
}
