// A client of the Hugging Face hub: its requests, their retries, and the messages for its errors.
#pragma once

#include "base/backoff.h"
#include "config/hub_name.h"
#include "io/hub/http.h"

typedef struct {
    HubEnvironment environment;
    HubName name;
    const Notes *notes;
    Http *http;    // opened by the first request
    bool reached;  // the hub has answered, so a later failure to connect is transient
    double opened; // the time of the first request
} HubClient;

typedef struct {
    bool exists;
    bool known_absent;              // the hub sent EntryNotFound, and not just a 404
    char commit[COMMIT_LENGTH + 1]; // may be empty if the file does not exist
    char etag[160];                 // the blob's name; for a Git LFS file, its SHA-256
    int64_t size;                   // -1 if unknown
} RemoteFile;

typedef enum {
    HUB_ANSWERED,
    HUB_REFUSED, // a permanent error, such as a missing model or a rejected token
    HUB_FAILING, // a server error, or an invalid answer
    HUB_UNREACHABLE,
} HubResult;

// Fetches a file's metadata. It sets the error unless it returns HUB_ANSWERED. With
// `has_cached_copy` it does not retry.
HubResult client_head(HubClient *client, const char *revision, const char *file,
                      bool has_cached_copy, RemoteFile *remote, Error *error);

// Makes one attempt at a request, which downloads the file if there is a sink. Call client_head()
// first.
Reply client_request(HubClient *client, const char *revision, const char *file,
                     const HttpSink *sink);

// After a failed reply, client_retry() waits and returns true if a retry is worthwhile. `backoff`
// starts as client_backoff(), and counts the consecutive failures.
Backoff client_backoff(const HubClient *client);
bool client_retry(const HubClient *client, const char *file, const Reply *reply, Backoff *backoff);

// Sets the error for a reply that failed.
HubResult client_set_error(const HubClient *client, const Reply *reply, Error *error);

void client_close(HubClient *client);
