// The log of one node, for one attempt of a job. A separate writer process does all file access,
// because a thread that is stuck on a hung mount cannot be killed, and would keep the supervisor
// from exiting.
#pragma once

#include <sys/types.h>

#include "base/bytes.h"
#include "config/recipe.h"

typedef struct {
    const Recipe *recipe; // tells if the folder is on a bucket, where a log is a series of files
    const char *folder, *name;
    double upload_seconds; // the minimum time between two writes to a bucket
    double hang_seconds;   // a write that takes longer than this counts as hung
    int64_t segment_bytes; // the size at which a segment (one file of that series) is full
    int64_t kept_segments; // the first N and the latest N full segments are kept
} LogSettings;

LogSettings log_settings(const Recipe *recipe, const char *folder, const char *name);

typedef struct {
    LogSettings settings;
    const Notes *notes;
    char *stem; // FOLDER/NAME.ATTEMPT, with which the path of each file begins
    pid_t writer;
    int socket; // carries lines to the writer and heartbeats back; -1 once the writer has ended
    double last_heartbeat;
    bool warned;
    Bytes backlog; // lines that have not yet been sent to the writer
    int64_t lost_lines;
} NodeLog;

// These never wait for the file system and never fail. The first problem is reported as a note.
// The calling process must have only one thread.
void node_log_open(NodeLog *log, LogSettings settings, const Notes *notes);
void node_log_add(NodeLog *log, const char *line);
void node_log_poll(NodeLog *log); // call this several times a second

// Waits for the last write, but no longer than `hang_seconds`.
void node_log_close(NodeLog *log);
