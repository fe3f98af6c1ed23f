// A node's own log, for one attempt. A process of its own does the writing: a thread that waits for
// a hung mount could not be ended, and would keep the supervisor from exiting.
#pragma once

#include <sys/types.h>

#include "config/recipe.h"

typedef struct {
    const Recipe *recipe; // says whether the folder is a bucket's, where the log goes in segments
    const char *folder, *name;
    double upload_seconds; // the least time between writes to a bucket
    double patience;       // seconds for which a write may take before it counts as hung
    int64_t segment_bytes; // at which the next one begins
    int64_t kept_segments; // so many of the first stay, and so many of the latest
} LogSettings;

LogSettings log_settings(const Recipe *recipe, const char *folder, const char *name);

typedef struct {
    LogSettings settings;
    const Notes *notes;
    char *stem; // FOLDER/NAME.ATTEMPT
    pid_t writer;
    int socket; // lines go out, and the writer's news comes in; -1 once it has ended
    double heard;
    bool warned;
    char *backlog;
    size_t waiting;
    int64_t lost_lines;
} NodeLog;

// None of these waits for the file system or fails: trouble is one note. The caller must have no
// other thread.
void node_log_open(NodeLog *log, LogSettings settings, const Notes *notes);
void node_log_add(NodeLog *log, const char *line);
void node_log_tend(NodeLog *log); // call it several times a second

// Waits for the last write, but no longer than the settings' patience.
void node_log_close(NodeLog *log);

// The writer's whole life. About once a second it sends a line: empty, or why it cannot write.
void log_writer_run(const LogSettings *settings, const char *stem, int socket);
