// What to ask the hub about a model, when to ask again, and what its refusals mean.
#pragma once

#include "base/backoff.h"
#include "config/hub_name.h"
#include "io/hub/http.h"

typedef struct {
    HubEnvironment environment;
    HubName name;
    const Notes *notes;
    Http *http;    // opened by the first request
    bool reached;  // the hub has answered, so a failure to connect is likely to pass
    double opened; // when it was first asked
} HubClient;

typedef struct {
    bool exists;
    bool known_absent;              // the hub said so itself, which a mirror's bare 404 does not
    char commit[COMMIT_LENGTH + 1]; // may be empty if the file does not exist
    char etag[160];                 // the SHA-256 of a large file
    int64_t size;                   // -1 if unknown
} RemoteFile;

typedef enum {
    HUB_ANSWERED,
    HUB_REFUSED, // or it made no sense
    HUB_FAILING,
    HUB_UNREACHABLE,
} HubResult;

// Unless the hub answered, this sets the error. `has_cached_copy` makes it give up sooner.
HubResult client_head(HubClient *client, const char *revision, const char *file,
                      bool has_cached_copy, RemoteFile *remote, Error *error);

// One try, after client_head().
Reply client_get(HubClient *client, const char *commit, const char *file, const HttpSink *sink);

// After a failed reply, waits and returns true if a retry is worthwhile. `backoff` starts as
// client_backoff(), and counts the consecutive failures.
Backoff client_backoff(const HubClient *client);
bool client_retry(const HubClient *client, const char *file, const Reply *reply, Backoff *backoff);

// Sets the error for a reply that failed.
HubResult client_explain(const HubClient *client, const Reply *reply, Error *error);

void client_close(HubClient *client);
