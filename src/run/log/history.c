#include "run/log/history.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/text.h"
#include "run/log/metrics.h"

enum { FIRST_TAIL_BYTES = 1 << 16, ATTEMPTS = 5 };

// Reads a growing tail of the file, until the tail holds a complete line.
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

// Metrics are in metrics.jsonl or in segments. A job writes one form before it removes the other.
bool history_locate(History *history, const char *run_folder, Error *error) {
    *history = (History){.path = string_format("%s/metrics.jsonl", run_folder)};
    if (!segments_list(&history->segments, &METRICS_FORMAT, run_folder, error))
        return false;
    // Each job on a bucket removes and rewrites the file, so a cached lookup may wrongly report it
    // as present or as missing.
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
    int64_t reached;
    bool refused; // the visitor returned false
} HistoryReader;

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
    bool ok = true, whole = true;
    for (size_t number = 1; ok && whole && !reader->refused; number++) {
        whole = METRICS_FORMAT.read(stream, &reader->record);
        if (ferror(stream))
            ok = fail_input(error, "cannot read %s: %s", path, strerror(errno));
        else if (reader->record.bytes.size && !take_line(reader, error) && whole)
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

// A live run may merge or remove the segments that are being read, and a listing made meanwhile may
// have a gap. So this lists again and continues, until several attempts in a row make no progress.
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
