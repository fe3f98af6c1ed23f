#include "train/metrics.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/text.h"

// The length of the file up to the end of the last line to keep.
static int64_t kept_size(const char *path, int64_t last_step) {
    FILE *stream = fopen(path, "re");
    char *line = NULL;
    size_t capacity = 0;
    int64_t read = 0, kept = 0, step = 0;
    for (ssize_t length;
         stream && step < last_step && (length = getline(&line, &capacity, stream)) > 0;) {
        read += length;
        json_t *record = json_loads(line, 0, NULL);
        step = json_integer_value(json_object_get(record, "step"));
        json_decref(record);
        if (step > 0 && step <= last_step && line[length - 1] == '\n')
            kept = read;
    }
    free(line);
    if (stream)
        fclose(stream);
    return kept;
}

bool metrics_open(MetricsFile *file, const char *folder, int64_t last_step, Error *error) {
    file->path = string_format("%s/metrics.jsonl", folder);
    file->size = kept_size(file->path, last_step);
    file->fd = open(file->path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (file->fd < 0 || ftruncate(file->fd, file->size) != 0)
        return fail_input(error, "cannot write %s: %s", file->path, strerror(errno));
    return true;
}

// JSON has no NaN or infinity.
static void print_real(FILE *line, const char *name, double value) {
    fprintf(line, ", \"%s\": %s", name, isfinite(value) ? format_real(value).text : "null");
}

static void print_integer(FILE *line, const char *name, int64_t value) {
    fprintf(line, ", \"%s\": %lld", name, (long long)value);
}

static void print_expert_load(FILE *line, const StepMetrics *m) {
    fputs(", \"expert_load\": [", line);
    for (int64_t layer = 0; layer < m->moe_layers; layer++) {
        fputs(layer ? ",[" : "[", line);
        for (int64_t e = 0; e < m->experts; e++)
            fprintf(line, "%s%lld", e ? "," : "",
                    (long long)m->expert_load[layer * m->experts + e]);
        fputc(']', line);
    }
    fputc(']', line);
}

// Every line says whether there are any, and the first lists them.
static void print_caveats(FILE *line, const StepMetrics *m) {
    fprintf(line, ", \"train_equivalent\": %s", m->caveats->count ? "false" : "true");
    if (m->step == 1 && m->caveats->count) {
        json_t *caveats = json_from_strings(m->caveats);
        fputs(", \"caveats\": ", line);
        json_dumpf(caveats, line, 0);
        json_decref(caveats);
    }
}

bool metrics_append(MetricsFile *file, const StepMetrics *m, Error *error) {
    char *text = NULL;
    size_t size = 0;
    FILE *line = open_memstream(&text, &size);
    REQUIRE(line);
    fprintf(line, "{\"step\": %lld", (long long)m->step);
    for (int i = 0; i < LOSS_COUNT; i++)
        print_real(line, named_loss(&m->losses, i).name, named_loss(&m->losses, i).value);
    if (m->validated)
        print_real(line, "val_loss", m->val_loss);
    print_real(line, "grad_norm", m->grad_norm);
    print_real(line, "lr", m->lr);
    print_real(line, "step_time_s", m->step_time_s);
    print_real(line, "tokens_per_s", m->tokens_per_s);
    print_real(line, "model_tflops_per_device", m->model_tflops_per_device);
    print_integer(line, "tokens", m->tokens);
    print_integer(line, "peak_bytes", m->peak_bytes);
    print_integer(line, "bytes_sent", m->bytes_sent);
    print_integer(line, "skipped_steps", m->skipped_steps);
    fprintf(line, ", \"skipped\": %s", m->skipped ? "true" : "false");
    print_caveats(line, m);
    if (m->moe_layers)
        print_expert_load(line, m);
    if (m->numerics)
        fprintf(line, ", \"mxfp8\": %s", m->numerics);
    fputs("}\n", line);
    fclose(line);

    const bool ok = file_write_at(file->fd, file->path, file->size, text, (int64_t)size, error);
    file->size += ok ? (int64_t)size : 0;
    free(text);
    return ok;
}

bool metrics_sync(MetricsFile *file, Error *error) {
    return fsync(file->fd) == 0 ||
           fail_run(error, "cannot write %s: %s", file->path, strerror(errno));
}

void metrics_close(MetricsFile *file) {
    if (file->path && file->fd >= 0)
        close(file->fd);
    free(file->path);
    *file = (MetricsFile){0};
}
