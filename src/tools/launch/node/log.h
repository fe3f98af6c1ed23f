// The log of one node, for one attempt of a job (its first start, or a restart). The node's
// supervisor (supervisor.h) sends the lines to a separate writer process, which does all file
// access. The writer is not a thread, because a thread that is stuck on a hung mount cannot be
// killed, and would keep the supervisor from exiting.
//
// On a disk the log is one file. A file on a bucket cannot be appended to, so there the log is a
// series of files, called segments.
#pragma once

#include <sys/types.h>

#include "base/bytes.h"
#include "config/recipe.h"

typedef struct {
    const Recipe *recipe; // used to find out whether the folder is on a bucket
    const char *folder, *name;
    double upload_seconds; // the minimum time between two writes to a bucket
    double hang_seconds;   // a write that takes longer than this counts as hung
    int64_t segment_bytes; // the size at which a segment is full
    int64_t kept_segments; // this many of the first, and of the latest, full segments are kept
} LogSettings;

LogSettings log_settings(const Recipe *recipe, const char *folder, const char *name);

typedef struct {
    LogSettings settings;
    const Notes *notes;
    char *stem; // FOLDER/NAME.TIME-ID, the prefix of the path of each of the log's files
    pid_t writer;
    int socket; // carries lines to the writer and heartbeats back; -1 once the writer has ended
    double last_heartbeat;
    bool warned;
    Bytes backlog;      // lines that have not yet been sent to the writer
    int64_t lost_lines; // lines dropped because the backlog was full, and not yet reported
} NodeLog;

// These three functions never wait for the file system and never fail. The first problem with the
// log is reported as a note. The calling process must have only one thread, because node_log_open()
// forks.
void node_log_open(NodeLog *log, LogSettings settings, const Notes *notes);
void node_log_add(NodeLog *log, const char *line);
void node_log_poll(NodeLog *log); // call this several times a second

// Closes the log. It waits for the last write, but no longer than `hang_seconds`.
void node_log_close(NodeLog *log);
