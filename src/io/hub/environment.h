// Reads the environment variables that Hugging Face's own tools obey, such as HF_HOME and HF_TOKEN.
#pragma once

#include "base/util.h"

typedef struct {
    char *cache, *endpoint;
    const char *ca_file, *ca_folder;       // NULL for the system's CA certificates
    double etag_timeout, download_timeout; // seconds without data before a request fails
    double initial_backoff;                // seconds before the first retry
    double retry_seconds;                  // how long to retry an unreachable hub at start-up
    bool offline, shows_progress;
} HubEnvironment;

// Free the environment whether or not this succeeds.
bool hub_environment_read(HubEnvironment *environment, Error *error);
void hub_environment_free(HubEnvironment *environment);

// Sets `*token`, which the caller frees, to the user's access token, or to NULL if there is none.
bool hub_token_read(char **token, Error *error);
