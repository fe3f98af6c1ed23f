// A connection between rank 0 and another rank, each of which has shown that it knows a secret.
//
//   rank 0 -> caller   Challenge
//   caller -> rank 0   Claim, whose proof only the secret could have made
//   rank 0 -> caller   Letters, each enciphered and then signed. The first admits or refuses.
//
// All of it rests on a key, the HMAC of both random numbers and the claim under the secret. So the
// secret is never sent, and nothing that was overheard is of use again. Rank 0 shows nothing that
// depends on the secret to a caller who has not proved it.
#pragma once

#include "base/sha.h"
#include "engine/comm/bootstrap/sockets.h"

typedef struct {
    const char *secret;
    int rank, size;
} Credentials;

#define SESSION_PROTOCOL "moxie-1"

typedef struct {
    char protocol[sizeof SESSION_PROTOCOL];
    uint8_t nonce[32];
} Challenge;

typedef struct {
    uint8_t nonce[32];
    uint32_t rank, size; // in network order
    Mac proof;
} Claim;

typedef enum {
    MESSAGE_ADMITTED,
    MESSAGE_REFUSED,
    MESSAGE_NEWS,
    MESSAGE_ID,
    MESSAGE_FAILED
} SessionMessageKind;

typedef struct {
    uint8_t kind;
    char body[511]; // text, but for an id
} SessionMessage;

typedef struct {
    SessionMessage letter;
    Mac signature;
} EncryptedMessage;

typedef struct {
    int socket;
    Mac key;
    uint64_t letters; // so far
} Session;

Session session_begin(int socket, const char *secret, const Challenge *challenge,
                      const Claim *claim);
Mac session_proof(const Session *session);

bool session_send(Session *session, SessionMessage letter);

// As receive_by(), and errno is EBADMSG if the letter is not signed with this session's key.
bool session_receive(Session *session, SessionMessage *letter, double deadline);

typedef enum {
    CALL_UNANSWERED, // worth another try
    CALL_REFUSED,
    CALL_ADMITTED,
} CallResult;

// Calls rank 0's door at all these addresses at once. Unless admitted, `why` has the reason.
CallResult session_call(Session *session, const AddressList *addresses, const Credentials *own,
                        double deadline, SessionMessage *why);

// The same, again and again until it is answered. Returns whether it was admitted.
bool session_insist(Session *session, const AddressList *addresses, const Credentials *own,
                    double deadline);
