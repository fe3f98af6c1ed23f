#include "support/ranks.h"

#include <pthread.h>
#include <xxhash.h>

#include "support/check.h"

enum { MAX_RANKS = 16, MAX_TICKETS = 256, MAX_MESSAGES = 512, MAX_CONNECTED = 256 };

typedef struct {
    Message message;
    uint64_t checksum;
    bool done;
} SessionMessage;

typedef struct {
    bool in_use;
    int64_t turn; // among its rank's; 0 until it has started
    Channel channel;
    Group group;
    SessionMessage *letters;
    int count, left;
} Ticket;

typedef struct Network Network;

typedef struct {
    Transport transport;
    Network *network;
    pthread_t thread;
    pthread_cond_t woken;
    Ticket tickets[MAX_TICKETS];
    int ticket_count;
    int64_t turns;
    const Ticket *awaited, *starting;
    int64_t started[CHANNEL_BACKWARD + 1][MAX_RANKS][2]; // messages, by peer and direction
    Ticket connected[MAX_CONNECTED];                     // only channels and groups
    int connected_count;
    bool ended;
} Rank;

struct Network {
    pthread_mutex_t lock;

    Rank ranks[MAX_RANKS];
    int size;
    bool prompt;
    void (*body)(Job *, void *);
    void *context;
};

static bool same_line(const Ticket *a, const Ticket *b) {
    return a->channel == b->channel && a->group.first == b->group.first &&
           a->group.stride == b->group.stride && a->group.size == b->group.size;
}

static bool is_connected(const Rank *rank, Channel channel, Group group) {
    for (int i = 0; i < rank->connected_count; i++) {
        if (same_line(&rank->connected[i], &(Ticket){.channel = channel, .group = group}))
            return true;
    }
    return false;
}

// It is collective, so the ranks meet.
static void connect_group(Transport *transport, Channel channel, Group group) {
    Rank *rank = (Rank *)transport;
    if (is_connected(rank, channel, group))
        return;
    CHECK(rank->connected_count < MAX_CONNECTED, "too many groups");
    rank->connected[rank->connected_count++] = (Ticket){.channel = channel, .group = group};
    comm_all_reduce(&(Comm){transport, transport->rank, transport->size}, group, ALL_REDUCE_MAX,
                    &(double){0}, 1);
}

static int open_ticket(Transport *transport, Channel channel, Group group) {
    Rank *rank = (Rank *)transport;
    CHECK(group_rank(group, group.index) == transport->rank, "a rank is not in its own group");
    CHECK(channel == CHANNEL_HOST || is_connected(rank, channel, group),
          "a group on channel %d was never connected", channel);
    pthread_mutex_lock(&rank->network->lock);
    int number = 0;
    while (number < MAX_TICKETS && rank->tickets[number].in_use)
        number++;
    CHECK(number < MAX_TICKETS, "too many exchanges");
    SessionMessage *letters = number < rank->ticket_count
                                  ? rank->tickets[number].letters
                                  : allocate(MAX_MESSAGES, sizeof(SessionMessage));
    rank->ticket_count += number == rank->ticket_count;
    rank->tickets[number] = (Ticket){true, 0, channel, group, letters};
    pthread_mutex_unlock(&rank->network->lock);
    return number;
}

static void add_message(Transport *transport, int number, Message message) {
    Ticket *ticket = &((Rank *)transport)->tickets[number];
    CHECK(ticket->count < MAX_MESSAGES, "too many messages");
    ticket->letters[ticket->count++] = (SessionMessage){message};
}

static uint64_t checksum(const Message *message) {
    return XXH3_64bits(message->data, (size_t)message->bytes);
}

static bool is_first_in_line(const Rank *rank, const Ticket *ticket) {
    for (const Ticket *other = rank->tickets; other < rank->tickets + rank->ticket_count; other++) {
        if (other->left && other->turn < ticket->turn && same_line(other, ticket))
            return false;
    }
    return true;
}

// The rank's earliest message of that kind that has not ended.
static SessionMessage *oldest(Rank *rank, Channel channel, int peer, bool sends, Ticket **owner) {
    SessionMessage *best = NULL;
    for (Ticket *t = rank->tickets; t < rank->tickets + rank->ticket_count; t++) {
        for (int i = 0; t->left && t->channel == channel && (!best || t->turn < (*owner)->turn) &&
                        i < t->count;
             i++) {
            if (!t->letters[i].done && t->letters[i].message.rank == peer &&
                t->letters[i].message.sends == sends) {
                best = &t->letters[i];
                *owner = t;
            }
        }
    }
    return best;
}

static bool deliver(Rank *from, Rank *to, Channel channel) {
    Ticket *sender = NULL, *receiver = NULL;
    SessionMessage *out = oldest(from, channel, to->transport.rank, true, &sender),
                   *in = oldest(to, channel, from->transport.rank, false, &receiver);
    if (!out || !in || !is_first_in_line(from, sender) || !is_first_in_line(to, receiver))
        return false;
    CHECK(same_line(sender, receiver) && out->message.bytes == in->message.bytes,
          "rank %d sent %lld bytes on channel %d, and rank %d expected %lld, or another group",
          from->transport.rank, (long long)out->message.bytes, channel, to->transport.rank,
          (long long)in->message.bytes);
    memcpy(in->message.data, out->message.data, (size_t)out->message.bytes);
    in->checksum = checksum(&in->message);
    out->done = in->done = true;
    sender->left--;
    receiver->left--;
    return true;
}

static bool deliver_all(Network *network) {
    bool any = false;
    for (Rank *rank = network->ranks; rank < network->ranks + network->size; rank++) {
        for (const Ticket *t = rank->tickets; t < rank->tickets + rank->ticket_count; t++) {
            for (int i = 0; t->left && i < t->count; i++) {
                if (!t->letters[i].done && t->letters[i].message.sends)
                    any |= deliver(rank, &network->ranks[t->letters[i].message.rank], t->channel);
            }
        }
    }
    return any;
}

// Whether it is starting an exchange that another rank has yet to start.
static bool is_unmet(const Rank *rank) {
    const Ticket *t = rank->starting;
    for (int i = 0; t && i < t->count; i++) {
        const Message *m = &t->letters[i].message;
        if (rank->network->ranks[m->rank].started[t->channel][rank->transport.rank][!m->sends] <
            rank->started[t->channel][m->rank][m->sends])
            return true;
    }
    return false;
}

static bool is_stuck(const Network *network) {
    for (const Rank *rank = network->ranks; rank < network->ranks + network->size; rank++) {
        if (!rank->ended && !(rank->awaited && rank->awaited->left) && !is_unmet(rank))
            return false;
    }
    return true;
}

static void move_if_stuck(Network *network) {
    bool ended = true;
    for (int i = 0; i < network->size; i++)
        ended &= network->ranks[i].ended;
    while (network->prompt && deliver_all(network))
        ;
    while (!ended && is_stuck(network))
        CHECK(deliver_all(network), "deadlock");
    for (Rank *rank = network->ranks; rank < network->ranks + network->size; rank++) {
        if ((rank->awaited && !rank->awaited->left) || (rank->starting && !is_unmet(rank)))
            pthread_cond_signal(&rank->woken);
    }
}

static void start_ticket(Transport *transport, int number) {
    Rank *rank = (Rank *)transport;
    Ticket *ticket = &rank->tickets[number];
    for (SessionMessage *letter = ticket->letters; letter < ticket->letters + ticket->count;
         letter++) {
        if (letter->message.sends)
            letter->checksum = checksum(&letter->message);
        else
            memset(letter->message.data, 0xFF, (size_t)letter->message.bytes); // NaN
    }
    pthread_mutex_lock(&rank->network->lock);
    ticket->turn = ++rank->turns;
    ticket->left = ticket->count;
    for (const SessionMessage *letter = ticket->letters; letter < ticket->letters + ticket->count;
         letter++)
        rank->started[ticket->channel][letter->message.rank][letter->message.sends]++;
    rank->starting = ticket->channel == CHANNEL_HOST ? NULL : ticket; // those are awaited at once
    if (rank->starting)
        move_if_stuck(rank->network);
    while (is_unmet(rank))
        pthread_cond_wait(&rank->woken, &rank->network->lock);
    rank->starting = NULL;
    pthread_mutex_unlock(&rank->network->lock);
}

static void wait_for_ticket(Transport *transport, int number) {
    Rank *rank = (Rank *)transport;
    Network *network = rank->network;
    Ticket *ticket = &rank->tickets[number];
    CHECK(ticket->turn, "a wait for an exchange that has not started");
    pthread_mutex_lock(&network->lock);
    rank->awaited = ticket;
    move_if_stuck(network);
    while (ticket->left)
        pthread_cond_wait(&rank->woken, &network->lock);
    rank->awaited = NULL;
    ticket->in_use = false;
    pthread_mutex_unlock(&network->lock);
    for (const SessionMessage *letter = ticket->letters; letter < ticket->letters + ticket->count;
         letter++)
        CHECK(checksum(&letter->message) == letter->checksum,
              "a buffer changed in transit, on channel %d", ticket->channel);
}

static void *run_rank(void *context) {
    Rank *rank = context;
    Network *network = rank->network;
    Job job = job_open(&rank->transport);
    network->body(&job, network->context);
    job_close(&job);
    pthread_mutex_lock(&network->lock);
    rank->ended = true;
    move_if_stuck(network);
    pthread_mutex_unlock(&network->lock);
    return NULL;
}

static void run(int count, bool prompt, void (*body)(Job *job, void *context), void *context) {
    CHECK(count <= MAX_RANKS, "too many ranks");
    Network *network = allocate(1, sizeof *network);
    *network = (Network){PTHREAD_MUTEX_INITIALIZER, .size = count, .prompt = prompt, .body = body,
                         .context = context};
    for (int i = 0; i < count; i++) {
        network->ranks[i].transport = (Transport){i,           count,        open_ticket,
                                                  add_message, start_ticket, wait_for_ticket,
                                                  RANK_IDLE,   connect_group};
        network->ranks[i].network = network;
        pthread_cond_init(&network->ranks[i].woken, NULL);
    }
    for (int i = 0; i < count; i++)
        assert_int_equal(
            pthread_create(&network->ranks[i].thread, NULL, run_rank, &network->ranks[i]), 0);
    for (int i = 0; i < count; i++)
        pthread_join(network->ranks[i].thread, NULL);
    for (const Rank *rank = network->ranks; rank < network->ranks + count; rank++) {
        for (int i = 0; i < rank->ticket_count; i++) {
            CHECK(!rank->tickets[i].in_use, "an exchange was never waited for");
            free(rank->tickets[i].letters);
        }
    }
    free(network);
}

void run_ranks(int count, void (*body)(Job *job, void *context), void *context) {
    run(count, false, body, context);
}

void run_ranks_promptly(int count, void (*body)(Job *job, void *context), void *context) {
    run(count, true, body, context);
}
