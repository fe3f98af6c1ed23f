// One try at a request to the hub. The token and the addresses that redirects give, which may be
// signed, stay inside: no reply has either.
#pragma once

#include "io/hub/environment.h"
#include "io/hub/reply.h"

typedef struct Http Http;

// The environment and the notes must outlast it. Returns NULL on failure.
Http *http_open(const HubEnvironment *environment, const Notes *notes, Error *error);
void http_close(Http *http);

const char *http_host(const Http *http); // the hub's, for messages
bool http_has_token(const Http *http);

typedef struct {
    int64_t first_byte; // that is wanted; the server may begin earlier
    // Is given the file's bytes from `at` on. Returns false to abandon the request.
    bool (*take)(void *context, int64_t at, const char *bytes, int64_t count);
    void *context;
} Sink;

// `path` follows the endpoint. Without a sink it asks only for the headers.
Reply http_request(Http *http, const char *path, const Sink *sink);
