#include "engine/comm/bootstrap/session.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/backoff.h"
#include "base/entropy.h"
#include "base/host.h"

Session session_begin(int socket, const char *secret, const Challenge *challenge,
                      const Claim *claim) {
    uint8_t said[sizeof *challenge + offsetof(Claim, proof)];
    memcpy(said, challenge, sizeof *challenge);
    memcpy(said + sizeof *challenge, claim, offsetof(Claim, proof));
    return (Session){socket, hmac_sha256(secret, strlen(secret), said, sizeof said)};
}

// Unrelated bits for each purpose, letter and part.
static Mac derive(const Session *session, const char *purpose, size_t part) {
    char label[64];
    snprintf(label, sizeof label, "%s %llu %zu", purpose, (unsigned long long)session->letters,
             part);
    return hmac_sha256(&session->key, sizeof session->key, label, strlen(label));
}

Mac session_proof(const Session *session) {
    return derive(session, "proof", 0);
}

// It deciphers too.
static SessionMessage encipher(const Session *session, SessionMessage letter) {
    _Static_assert(sizeof letter % sizeof(Mac) == 0, "a letter is whole pads");
    uint8_t *bytes = (uint8_t *)&letter;
    for (size_t part = 0; part < sizeof letter / sizeof(Mac); part++) {
        const Mac pad = derive(session, "pad", part);
        for (size_t i = 0; i < sizeof pad; i++)
            *bytes++ ^= pad.bytes[i];
    }
    return letter;
}

static Mac signature_of(const Session *session, const SessionMessage *enciphered) {
    const Mac key = derive(session, "signature", 0);
    return hmac_sha256(&key, sizeof key, enciphered, sizeof *enciphered);
}

bool session_send(Session *session, SessionMessage letter) {
    EncryptedMessage sealed = {encipher(session, letter)};
    sealed.signature = signature_of(session, &sealed.letter);
    session->letters++;
    return send_at_once(session->socket, &sealed, sizeof sealed);
}

bool session_receive(Session *session, SessionMessage *letter, double deadline) {
    EncryptedMessage sealed;
    if (!receive_by(session->socket, &sealed, sizeof sealed, deadline))
        return false;
    if (!macs_equal(sealed.signature, signature_of(session, &sealed.letter))) {
        errno = EBADMSG;
        return false;
    }
    *letter = encipher(session, sealed.letter);
    letter->body[sizeof letter->body - 1] = '\0';
    session->letters++;
    return true;
}

static CallResult explain(CallResult result, SessionMessage *why, const char *reason) {
    snprintf(why->body, sizeof why->body, "%s", reason);
    return result;
}

static CallResult answer_challenge(Session *session, int socket, const Credentials *own,
                                   double deadline, SessionMessage *why) {
    Challenge challenge;
    Claim claim = {.rank = htonl((uint32_t)own->rank), .size = htonl((uint32_t)own->size)};
    if (!receive_by(socket, &challenge, sizeof challenge, deadline))
        return explain(CALL_UNANSWERED, why, strerror(errno));
    if (memcmp(challenge.protocol, SESSION_PROTOCOL, sizeof challenge.protocol) != 0)
        return explain(CALL_UNANSWERED, why, "another program is listening there");
    entropy_fill(claim.nonce, sizeof claim.nonce);
    *session = session_begin(socket, own->secret, &challenge, &claim);
    claim.proof = session_proof(session);
    if (send_at_once(socket, &claim, sizeof claim) && session_receive(session, why, deadline))
        return why->kind == MESSAGE_ADMITTED ? CALL_ADMITTED : CALL_REFUSED;
    return errno == EBADMSG ? explain(CALL_REFUSED, why, "the two have different secrets")
                            : explain(CALL_UNANSWERED, why, strerror(errno));
}

CallResult session_call(Session *session, const AddressList *addresses, const Credentials *own,
                        double deadline, SessionMessage *why) {
    struct pollfd calls[MAX_ADDRESSES];
    CallResult result = explain(CALL_UNANSWERED, why, "nothing answers there");
    int open = 0;
    for (int i = 0; i < addresses->count; i++) {
        calls[open] = (struct pollfd){start_connecting(&addresses->items[i]), POLLIN};
        if (calls[open].fd >= 0)
            open++;
        else
            explain(result, why, strerror(errno));
    }
    while (open && result != CALL_ADMITTED && poll_until(calls, open, deadline)) {
        int i = 0;
        while (!calls[i].revents)
            i++;
        SessionMessage reason;
        const CallResult next = answer_challenge(session, calls[i].fd, own, deadline, &reason);
        if (next >= result)
            result = explain(next, why, reason.body);
        if (next != CALL_ADMITTED)
            close(calls[i].fd);
        calls[i] = calls[--open];
    }
    while (open)
        close(calls[--open].fd);
    return result;
}

// A door that many call at once, on many addresses each, hangs up on some of them.
bool session_insist(Session *session, const AddressList *addresses, const Credentials *own,
                    double deadline) {
    Backoff backoff = {0.02, 1};
    CallResult result;
    while ((result = session_call(session, addresses, own, deadline, &(SessionMessage){0})) ==
               CALL_UNANSWERED &&
           addresses->count && monotonic_seconds() < deadline)
        backoff_wait(&backoff, deadline);
    return result == CALL_ADMITTED;
}
