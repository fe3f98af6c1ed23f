#include "run/log/history.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/text.h"
#include "run/log/metrics.h"

enum { FIRST_TAIL_BYTES = 1 << 16, ATTEMPTS = 5 };

// Finds the last step in a metrics file without reading all of it. This reads the end of the file,
// and then four times as much each time, until it finds a complete line.
static bool find_last_step(const char *path, int64_t *step, Error *error) {
    FILE *stream = fopen(path, "re");
    Record record = {0};
    bool ok = stream && fseeko(stream, 0, SEEK_END) == 0;
    const int64_t size = ok ? ftello(stream) : 0;
    *step = 0;
    for (int64_t tail = FIRST_TAIL_BYTES, start = size; ok && start && !*step; tail *= 4) {
        start = max_i64(0, size - tail);
        ok = fseeko(stream, start, SEEK_SET) == 0;
        while (ok && METRICS_FORMAT.read(stream, &record))
            *step = max_i64(*step, record.step);
        ok = ok && !ferror(stream);
    }
    if (!ok)
        error_set(error, ERROR_RUN, "cannot read %s: %s", path, strerror(errno));
    if (stream)
        fclose(stream);
    bytes_free(&record.bytes);
    return ok;
}

// When a job converts the metrics between metrics.jsonl and segments, it writes the new form before
// it removes the old one. Both may therefore exist, and this function chooses between them.
bool history_locate(History *history, const char *run_folder, Error *error) {
    *history = (History){.path = string_format("%s/metrics.jsonl", run_folder)};
    if (!segments_list(&history->segments, &METRICS_FORMAT, run_folder, error))
        return false;
    // On a bucket, each job removes metrics.jsonl when it starts and writes it again when it ends.
    // A cached lookup may therefore be wrong either way, so the folder's listing is checked too.
    if (!path_find(history->path, &history->has_file, error) ||
        (history->has_file && path_is_on_bucket(history->path) &&
         !path_find_listed(history->path, &history->has_file, error)))
        return false;
    history->in_segments = history->segments.count;
    if (!history->has_file || !history->in_segments)
        return true;
    int64_t in_file;
    if (!find_last_step(history->path, &in_file, error))
        return false;
    const int64_t lead = segments_last_step(&history->segments) - in_file;
    // If both forms end at the same step, the segments are used unless they have a gap.
    history->in_segments = lead > 0 || (!lead && segments_have_every_step(&history->segments));
    return true;
}

void history_close(History *history) {
    segments_free(&history->segments);
    free(history->path);
    *history = (History){0};
}

bool history_exists(const char *run_folder) {
    History history;
    const bool located = history_locate(&history, run_folder, &(Error){0}),
               exists = history.has_file || history.segments.count || !located;
    history_close(&history);
    return exists;
}

typedef struct {
    StepVisitor visit_step; // exactly one of the two visitors is set
    LineVisitor visit_line;
    void *context;
    Record record;
    int64_t reached; // the last step that was passed to the visitor
    bool refused;    // the visitor returned false
} HistoryReader;

// Passes the current line to the visitor, unless it is blank or its step has already been visited.
// Returns false if the line is malformed.
static bool take_line(HistoryReader *reader, Error *error) {
    const Record *record = &reader->record;
    const char *text = skip_byte_order_mark(record->bytes.data),
               *end = record->bytes.data + record->bytes.size;
    while (end > text && end[-1] && strchr(" \t\r\n", end[-1]))
        end--;
    if (end == text || (record->step && record->step <= reader->reached))
        return true;
    const size_t size = (size_t)(end - text);
    json_t *line = record->step ? json_loadb(text, size, 0, NULL) : NULL;
    const bool good = json_is_integer(json_object_get(line, "step"));
    if (good) {
        reader->reached = record->step;
        reader->refused = reader->visit_step
                              ? !reader->visit_step(reader->context, line, error)
                              : !reader->visit_line(reader->context, text, size, error);
    }
    json_decref(line);
    return good;
}

static bool read_file(HistoryReader *reader, const char *path, Error *error) {
    FILE *stream = fopen(path, "re");
    if (!stream)
        return fail_input(error, "cannot read %s: %s", path, strerror(errno));
    bool ok = true, is_complete = true;
    for (size_t number = 1; ok && is_complete && !reader->refused; number++) {
        is_complete = METRICS_FORMAT.read(stream, &reader->record);
        if (ferror(stream))
            ok = fail_input(error, "cannot read %s: %s", path, strerror(errno));
        else if (reader->record.bytes.size && !take_line(reader, error) && is_complete)
            ok = fail_input(error, "%s:%zu: this line is not a valid metrics record", path, number);
    }
    fclose(stream);
    return ok;
}

static bool read_segments(HistoryReader *reader, const Segments *segments, Error *error) {
    SegmentReader input = {segments, reader->reached + 1, OPEN_END};
    bool ok = true;
    while (ok && !reader->refused && segment_reader_next(&input, &reader->record, error)) {
        if (!take_line(reader, error))
            ok = fail_input(error, "%s: the line of step %lld is damaged", segments->folder,
                            (long long)reader->record.step);
    }
    segment_reader_close(&input);
    return ok && !input.failed;
}

// A run that is still training may merge or remove segments while they are being read, and a folder
// listing made at that moment may miss some steps. After such a failure, this lists the files again
// and continues from the last step that it read. It gives up after ATTEMPTS consecutive attempts
// that read no new step.
static bool read_history(HistoryReader reader, const char *run_folder, Error *error) {
    bool ok = false;
    for (int attempt = 1; !ok && !reader.refused && attempt <= ATTEMPTS; attempt++) {
        const int64_t before = reader.reached;
        History history;
        ok = history_locate(&history, run_folder, error);
        if (ok && history.in_segments)
            ok = (attempt == ATTEMPTS || segments_have_every_step(&history.segments)) &&
                 read_segments(&reader, &history.segments, error);
        else if (ok)
            ok = read_file(&reader, history.path, error);
        history_close(&history);
        if (reader.reached > before)
            attempt = 0;
    }
    bytes_free(&reader.record.bytes);
    return ok && !reader.refused;
}

bool history_read(const char *run_folder, StepVisitor visit, void *context, Error *error) {
    return read_history((HistoryReader){.visit_step = visit, .context = context}, run_folder,
                        error);
}

bool history_read_lines(const char *run_folder, LineVisitor visit, void *context, Error *error) {
    return read_history((HistoryReader){.visit_line = visit, .context = context}, run_folder,
                        error);
}
