// What came of a request, gathered from the headers of each server on its way.
#pragma once

#include "base/util.h"

typedef enum {
    REPLY_WHOLE,       // whatever its status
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

Reply reply_begin(void);

// `line` need not end with a NUL.
void reply_read_header(Reply *reply, const char *line, size_t size);

static inline bool reply_is_good(const Reply *reply) {
    return reply->last.status >= 200 && reply->last.status < 300;
}

static inline bool reply_redirects(const Reply *reply) {
    return reply->last.status >= 300 && reply->last.status < 400;
}
