#include "io/hub/client.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/host.h"
#include "base/text.h"

enum { MAX_WAIT_SECONDS = 300 };

Reply client_request(HubClient *client, const char *revision, const char *file,
                     const HttpSink *sink) {
    const Reply reply = http_request(client->http, client->name.repository, revision, file, sink);
    client->reached |= reply.last.status > 0;
    return reply;
}

static bool is_transient_status(int status) {
    return status == 408 || status == 429 || status >= 500;
}

typedef struct {
    char text[512];
} FailureText;

static FailureText cause_of(const Reply *reply) {
    FailureText cause;
    const char *message = reply->last.error_message;
    if (reply->end != REPLY_COMPLETE)
        snprintf(cause.text, sizeof cause.text, "%s", reply->problem);
    else
        snprintf(cause.text, sizeof cause.text, "HTTP %d%s%s", reply->last.status,
                 *message ? ": " : "", message);
    return cause;
}

// backoff_next() shortens each pause by a random amount of up to a third. Starting from 1.5 times
// `initial_backoff` keeps the first pause at least that long.
Backoff client_backoff(const HubClient *client) {
    const double first = 1.5 * client->environment.initial_backoff;
    return (Backoff){first, ldexp(first, BACKOFF_RETRIES - 1)};
}

bool client_retry(const HubClient *client, const char *file, const Reply *reply, Backoff *backoff) {
    // If the hub has never answered, fail at once: an offline user may have mistyped a path.
    const bool is_transient =
        reply->end == REPLY_BROKEN || (reply->end == REPLY_UNREACHABLE && client->reached) ||
        (reply->end == REPLY_COMPLETE && is_transient_status(reply->last.status));
    // Under `moxie node`, even a hub that has never answered is retried for `retry_seconds`, since
    // a Kubernetes pod may start before its network is ready.
    const bool is_early = reply->end == REPLY_UNREACHABLE &&
                          monotonic_seconds() - client->opened < client->environment.retry_seconds;
    if (!is_early && (!is_transient || backoff->retries >= BACKOFF_RETRIES ||
                      reply->last.retry_seconds > MAX_WAIT_SECONDS))
        return false;
    const double pause = backoff_next(backoff),
                 seconds = fmax(pause, (double)reply->last.retry_seconds + pause / 3);
    note(client->notes, "%s of %s: %s; trying again in %.3g s", file, client->name.repository,
         cause_of(reply).text, seconds);
    sleep_with_keepalive(seconds, client->notes);
    return true;
}

static const char *meaning_of_refusal(const HubClient *client, const Reply *reply) {
    const char *code = reply->last.error_code;
    const int status = reply->last.status;
    const bool has_token = http_has_token(client->http);
    if (!reply->from_hub)
        return "redirected to a server that refused";
    if (strcmp(code, "GatedRepo") == 0)
        return "says that this is a gated model: accept its terms on the model's page, and set "
               "HF_TOKEN to a token from the same account with read access to gated models";
    if (strcmp(code, "RevisionNotFound") == 0)
        return "has no such revision of the model";
    if (status == 404)
        return "has no such model or file";
    if (status == 401 && !has_token) // missing and private models both give 401
        return "has no such model, or else it is private or gated and needs HF_TOKEN";
    if (status == 401 || status == 403)
        return has_token ? "does not accept the token for this model: check HF_TOKEN, and that its "
                           "account has access"
                         : "denies access; a private or gated model needs HF_TOKEN";
    return "refused";
}

HubResult client_set_error(const HubClient *client, const Reply *reply, Error *error) {
    const char *host = http_host(client->http);
    const FailureText cause = cause_of(reply);
    if (reply->end == REPLY_UNREACHABLE) {
        error_set(error, ERROR_RUN, "%sthe hub at %s%s cannot be reached (%s)",
                  reply->from_hub ? "" : "the server that ", host,
                  reply->from_hub ? "" : " redirects to", cause.text);
        return HUB_UNREACHABLE;
    }
    if (is_transient_status(reply->last.status) && reply->last.retry_seconds > MAX_WAIT_SECONDS) {
        error_set(error, ERROR_RUN, "the hub at %s asks for a wait of %s (%s)", host,
                  format_duration((double)reply->last.retry_seconds).text, cause.text);
        return HUB_FAILING;
    }
    if (reply->end != REPLY_COMPLETE || is_transient_status(reply->last.status)) {
        error_set(error, ERROR_RUN, "the hub at %s failed (%s)", host, cause.text);
        return HUB_FAILING;
    }
    error_set(error, ERROR_INPUT, "the hub at %s %s (%s)", host, meaning_of_refusal(client, reply),
              cause.text);
    return HUB_REFUSED;
}

static bool says_no_such_file(const Reply *reply) {
    const char *code = reply->last.error_code;
    return reply->last.status == 404 && reply->from_hub &&
           (!*code || strcmp(code, "EntryNotFound") == 0);
}

// Fills `remote` from the reply's headers. Returns a description of what is wrong with them, or
// NULL if they are valid.
static const char *read_metadata(const Reply *reply, const char *revision, RemoteFile *remote) {
    const char *etag = *reply->linked_etag ? reply->linked_etag : reply->last.etag;
    const int64_t length = reply_is_success(reply) ? reply->last.length : -1;
    *remote = (RemoteFile){.exists = !says_no_such_file(reply),
                           .known_absent = says_no_such_file(reply) && *reply->last.error_code,
                           .size = reply->linked_size >= 0 ? reply->linked_size : length};
    if (!remote->exists && !*reply->commit && is_commit(revision))
        return NULL;
    if (!is_commit(reply->commit))
        return "names no valid commit";
    if (is_commit(revision) && strcmp(revision, reply->commit) != 0)
        return "is for another commit";
    if (remote->exists && !is_etag(etag))
        return "has no valid ETag";
    memcpy(remote->commit, reply->commit, sizeof remote->commit);
    memcpy(remote->etag, etag, sizeof remote->etag);
    return NULL;
}

static bool has_metadata(const Reply *reply) {
    return reply->end == REPLY_COMPLETE && (reply_is_success(reply) || reply_redirects(reply));
}

HubResult client_head(HubClient *client, const char *revision, const char *file,
                      bool has_cached_copy, RemoteFile *remote, Error *error) {
    if (client->environment.offline) {
        error_set(error, ERROR_INPUT, "HF_HUB_OFFLINE forbids asking the hub");
        return HUB_UNREACHABLE;
    }
    client->opened = client->http ? client->opened : monotonic_seconds();
    if (!client->http && !(client->http = http_open(&client->environment, client->notes, error)))
        return HUB_UNREACHABLE;
    Reply reply;
    Backoff backoff = client_backoff(client);
    do
        reply = client_request(client, revision, file, NULL);
    while (!has_metadata(&reply) && !has_cached_copy &&
           client_retry(client, file, &reply, &backoff));
    const bool is_absent_at_commit =
        says_no_such_file(&reply) && (*reply.commit || is_commit(revision));
    if (!has_metadata(&reply) && !is_absent_at_commit)
        return client_set_error(client, &reply, error);
    const char *problem = read_metadata(&reply, revision, remote);
    if (!problem)
        return HUB_ANSWERED;
    error_set(error, ERROR_RUN, "the answer from %s %s; check HF_ENDPOINT and any proxy",
              http_host(client->http), problem);
    return HUB_FAILING;
}

void client_close(HubClient *client) {
    http_close(client->http);
    hub_environment_free(&client->environment);
    *client = (HubClient){0};
}
