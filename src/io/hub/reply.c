#include "io/hub/reply.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

Reply reply_begin(void) {
    return (Reply){.linked_size = -1,
                   .last = {.length = -1, .first_byte = -1, .retry_seconds = -1}};
}

// The number that follows `before` in `text`, or -1.
static int64_t number_after(const char *text, const char *before) {
    const char *found = strstr(text, before), *digits = found ? found + strlen(before) : "";
    const size_t count = strspn(digits, "0123456789");
    return count && count <= 18 ? strtoll(digits, NULL, 10) : -1;
}

#define COPY(field, value) snprintf(field, sizeof(field), "%s", value)

static const char *without_quotes(char *etag) {
    etag += strncmp(etag, "W/", 2) == 0 ? 2 : 0;
    etag += *etag == '"';
    etag[strcspn(etag, "\"")] = '\0';
    return etag;
}

static void read_field(Reply *reply, const char *name, char *value) {
    if (strcasecmp(name, "X-Repo-Commit") == 0 && !*reply->commit)
        COPY(reply->commit, value);
    else if (strcasecmp(name, "X-Linked-Etag") == 0 && !*reply->linked_etag)
        COPY(reply->linked_etag, without_quotes(value));
    else if (strcasecmp(name, "X-Linked-Size") == 0 && reply->linked_size < 0)
        reply->linked_size = number_after(value, "");
    else if (strcasecmp(name, "ETag") == 0)
        COPY(reply->last.etag, without_quotes(value));
    else if (strcasecmp(name, "X-Error-Code") == 0)
        COPY(reply->last.error_code, value);
    else if (strcasecmp(name, "X-Error-Message") == 0 && // cut, it could end in part of a secret
             strlen(value) < sizeof reply->last.error_message)
        COPY(reply->last.error_message, value);
    else if (strcasecmp(name, "Content-Length") == 0)
        reply->last.length = number_after(value, "");
    else if (strcasecmp(name, "Content-Range") == 0)
        reply->last.first_byte = number_after(value, "bytes ");
    else if (strcasecmp(name, "Retry-After") == 0)
        reply->last.retry_seconds = number_after(value, "");
    else if (strcasecmp(name, "RateLimit") == 0 && reply->last.status == 429) // "NAME";r=0;t=55
        reply->last.retry_seconds = max_i64(reply->last.retry_seconds, number_after(value, "t="));
}

void reply_read_header(Reply *reply, const char *line, size_t size) {
    while (size && strchr(" \t\r\n", line[size - 1]))
        size--;
    char *name = string_format("%.*s", (int)size, line), *colon = strchr(name, ':');
    if (strncmp(name, "HTTP/", 5) == 0) {
        reply->last = reply_begin().last;
        reply->last.status = (int)min_i64(number_after(name, " "), 999);
    } else if (colon) {
        *colon = '\0';
        read_field(reply, name, colon + 1 + strspn(colon + 1, " \t"));
    }
    free(name);
}
