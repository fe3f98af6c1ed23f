// One try at a request to the hub. The token and the addresses that redirects give, which may be
// signed, stay inside: no reply has either.
#pragma once

#include "io/hub/environment.h"

typedef enum {
    REPLY_COMPLETE,    // whatever its status
    REPLY_UNREACHABLE, // there was no connection
    REPLY_BROKEN,      // it was cut, or it stalled
    REPLY_ABANDONED,   // on this side, for a reason that another try would not mend
} ReplyEnd;

// Text that is absent is empty, and a number that is absent is -1. Nothing here has been checked.
typedef struct {
    ReplyEnd end;
    const char *problem; // unless it is whole
    bool from_hub;       // rather than from a server that the hub redirected to

    // From the first response that had them. The last two describe the file that a redirect is for.
    char commit[64], linked_etag[160];
    int64_t linked_size;

    // From the last response.
    struct {
        int status;
        char etag[160], error_code[64], error_message[400];
        int64_t length, first_byte, retry_seconds;
    } last;
} Reply;

static inline bool reply_is_good(const Reply *reply) {
    return reply->last.status >= 200 && reply->last.status < 300;
}

static inline bool reply_redirects(const Reply *reply) {
    return reply->last.status >= 300 && reply->last.status < 400;
}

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
} HttpSink;

// `path` follows the endpoint. Without a sink it asks only for the headers.
Reply http_request(Http *http, const char *path, const HttpSink *sink);
