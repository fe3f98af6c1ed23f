#include "train/roster.h"

#include <stdlib.h>

#include "base/file.h"

enum { ROSTER_VERSION = 1 };

static json_t *own_entry(const Job *job, const Saver *saver, Stage stage, int64_t bytes_sent) {
    const Engine *engine = saver->engine;
    const Layout *l = &engine->layout;
    return json_pack(
        "{s:i, s:s, s:i, s:i, s:i, s:i, s:i, s:i, s:I, s:I, s:I, s:I, s:I}", "rank", job->comm.rank,
        "host", job->placements[job->comm.rank].host.text, "threads",
        engine->device.backend.threads, "tensor", l->tensor.index, "context",
        l->sequence.index / l->tensor.size, "data", l->data.index, "stage", l->pipeline.index,
        "expert", l->experts.index, "planned_peak_bytes", (json_int_t)engine->plan.bytes,
        "peak_bytes", (json_int_t)engine->device.arena.peak.bytes, "staging_bytes",
        (json_int_t)tensor_bytes(saver->staging), "planned_bytes_sent",
        (json_int_t)engine->planned_bytes_sent[stage], "bytes_sent", (json_int_t)bytes_sent);
}

bool roster_write(Job *job, const Saver *saver, Stage stage, int64_t bytes_sent, Error *error) {
    json_t *ranks = json_pack("[o]", own_entry(job, saver, stage, bytes_sent)),
           *roster = json_pack("{s:i, s:o}", "version", ROSTER_VERSION, "ranks", ranks);
    comm_collect_json(&job->comm, ranks);
    char *text = json_dumps(roster, JSON_INDENT(1)),
         *path = string_format("%s/ranks.json", saver->engine->recipe->out);
    const bool ok = !job_leads(job) || file_replace(path, text, error);
    free(path);
    free(text);
    json_decref(roster);
    return comm_agree(&job->comm, ok, error);
}
