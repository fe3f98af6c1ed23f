// One attempt at an HTTP request to the hub, following redirects. A Reply never holds the token or
// a redirect's URL, which may be signed.
#pragma once

#include "io/hub/environment.h"

typedef enum {
    REPLY_COMPLETE,    // with any HTTP status
    REPLY_UNREACHABLE, // there was no connection
    REPLY_BROKEN,      // the connection was closed early, or stalled
    REPLY_ABANDONED,   // given up by the client, for a reason that a retry would not fix
} ReplyOutcome;

// The response headers of a request. An absent string is empty, and an absent number is -1. None of
// the values has been validated.
typedef struct {
    ReplyOutcome end;
    const char *problem; // set unless the reply is complete
    bool from_hub;       // false once the hub has redirected to another server

    // From the first response with each header. The X-Linked-* headers describe a redirect target.
    char commit[64], linked_etag[160];
    int64_t linked_size;

    // From the last response.
    struct {
        int status;
        char etag[160], error_code[64], error_message[400];
        int64_t length, first_byte, retry_seconds; // `first_byte` is from Content-Range
    } last;
} Reply;

static inline bool reply_is_success(const Reply *reply) {
    return reply->last.status >= 200 && reply->last.status < 300;
}

static inline bool reply_redirects(const Reply *reply) {
    return reply->last.status >= 300 && reply->last.status < 400;
}

typedef struct Http Http;

// The environment and the notes must outlive the result. Returns NULL on failure.
Http *http_open(const HubEnvironment *environment, const Notes *notes, Error *error);
void http_close(Http *http);

const char *http_host(const Http *http); // the hub's host, for messages
bool http_has_token(const Http *http);

typedef struct {
    int64_t first_byte; // the first byte wanted; the server may begin earlier
    // Receives the file's bytes from offset `at`. Returns false to abandon the request.
    bool (*on_data)(void *context, int64_t at, const char *bytes, int64_t count);
    void *context;
} HttpSink;

// Requests a file of a model. Without a sink, this is a HEAD request.
Reply http_request(Http *http, const char *repository, const char *revision, const char *file,
                   const HttpSink *sink);
