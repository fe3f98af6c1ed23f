#include "run/log/resume.h"

#include <stdlib.h>

#include "base/file.h"
#include "io/storage/segment_writer.h"
#include "run/log/events.h"
#include "run/log/history.h"
#include "run/log/metrics.h"

bool resume_metrics_on_disk(const char *out, int64_t step, Error *error) {
    History history;
    Segments *segments = &history.segments;
    const bool ok = history_locate(&history, out, error) &&
                    (!history.in_segments || segments_export(segments, history.path, error)) &&
                    (!segments->count || segments_remove_all(segments, error)) &&
                    log_truncate(&METRICS_FORMAT, history.path, step, error);
    history_close(&history);
    return ok;
}

// metrics.jsonl goes, since it would fall behind and pass for the whole run.
bool resume_metrics_on_bucket(Segments *segments, const char *out, int64_t step, Lease *lease,
                              Error *error) {
    History history;
    bool ok = history_locate(&history, out, error);
    *segments = history.segments;
    segments->lease = lease;
    history.segments = (Segments){0};
    ok = ok && segments_prepare(segments, error);
    if (ok && history.has_file)
        ok = (history.in_segments || segments_import(segments, history.path, step, error)) &&
             lease_check(lease, error) && file_remove(out, "metrics.jsonl", error);
    history_close(&history);
    if (ok && !segments->count) // so that readers find a run without steps, as on a disk
        return segments_add(segments, &(Bytes){0}, step + 1, step, error);
    return ok && segments_drop_after(segments, step, error);
}

// The next file would replace those steps only in the tags that it has too.
bool resume_events_on_disk(Segments *segments, const char *out, int64_t step, Error *error) {
    bool ok =
        segments_list(segments, &EVENT_FORMAT, out, error) && segments_prepare(segments, error);
    if (ok)
        segments_sweep(segments, EVENT_FORMAT.spared);
    for (size_t i = 0; ok && i < segments->count; i++) {
        const Segment *segment = &segments->items[i];
        char *path = segment_path(segments, segment);
        ok = segment->last <= step ||
             log_truncate(&EVENT_FORMAT, path, min_i64(step, segment_end(segment)), error);
        free(path);
    }
    return ok;
}

bool resume_events_on_bucket(Segments *segments, const char *out, int64_t step, Lease *lease,
                             Error *error) {
    const bool listed = segments_list(segments, &EVENT_FORMAT, out, error);
    segments->lease = lease;
    return listed && segments_prepare(segments, error) &&
           segments_drop_after(segments, step, error);
}
