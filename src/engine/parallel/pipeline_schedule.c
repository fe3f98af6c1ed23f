#include "engine/parallel/pipeline_schedule.h"

#include <stdlib.h>

// A sent parcel is left alone for this many ticks, so that its sender seldom has to wait for it.
enum { TICKS_TO_SEND = 3 };

typedef struct {
    bool backward;
    int chunk;
    int64_t micro;
} Work;

typedef struct {
    int64_t free_from; // a tick; INT64_MAX while it holds the input of `work`
    Work work;
} P2pBuffer;

typedef struct {
    bool in_use;
    Work work;
    Range bytes;
} InFlight;

// Where a stage is in its passes of one direction.
typedef struct {
    Work next;
    int64_t passed;
    int place; // in the group of micro-batches
} Cursor;

typedef struct {
    Cursor ways[2];
    int64_t filling;     // forward passes that it keeps ahead
    const Work *playing; // in this tick, or NULL
} Player;

typedef struct {
    const PipelineScheduleSpec *spec;
    int64_t passes;  // of a stage each way, in whole groups; the table leaves out the extra ones
    Player *players; // [stages]
    int64_t *done;   // [2, chunks]: how many micro-batches each chunk has passed, each way
    P2pBuffer *p2p_buffers;
    InFlight *slots;
    PipelineSchedule table;
    int64_t tick;
} Play;

static Player player_at_start(const PipelineScheduleSpec *s, int stage) {
    const int each = s->chunks / s->stages, later = s->stages - 1 - stage;
    return (Player){{{{false, stage}}, {{true, s->chunks - s->stages + stage}}},
                    !s->backward ? INT64_MAX
                    : each == 1  ? later
                                 : 2 * later + (each - 1) * s->stages};
}

// Micro-batches go through a stage's chunks in groups of as many as there are stages. A planner
// plays this for thousands of layouts, so nothing here divides.
static void move_on(const PipelineScheduleSpec *s, Cursor *c) {
    c->passed++;
    c->next.micro++;
    if (++c->place < s->stages)
        return;
    c->place = 0;
    c->next.chunk += c->next.backward ? -s->stages : s->stages;
    if (c->next.chunk >= 0 && c->next.chunk < s->chunks)
        c->next.micro -= s->stages;
    else
        c->next.chunk += c->next.backward ? s->chunks : -s->chunks;
}

// Some forward passes to fill the pipeline, then one of each in turn. NULL when all are done.
static const Work *next_work(const Play *play, const Player *player) {
    const Cursor *forward = &player->ways[false], *backward = &player->ways[true];
    if (forward->passed < play->passes && forward->passed - backward->passed <= player->filling)
        return &forward->next;
    return play->spec->backward && backward->passed < play->passes ? &backward->next : NULL;
}

// The chunk that is `steps` further on its way. There is none beyond the ends of the model.
static bool along(const Play *play, Work work, int steps, Work *other) {
    *other = (Work){work.backward, work.chunk + (work.backward ? -steps : steps), work.micro};
    return other->chunk >= 0 && other->chunk < play->spec->chunks;
}

static int64_t *done_count(const Play *play, Work work) {
    return &play->done[work.backward * play->spec->chunks + work.chunk];
}

static bool is_ready(const Play *play, Work work) {
    Work source;
    return !along(play, work, -1, &source) || *done_count(play, source) > work.micro;
}

static bool same_work(Work a, Work b) {
    return a.backward == b.backward && a.chunk == b.chunk && a.micro == b.micro;
}

static int take_p2p_buffer(Play *play, Work work, int64_t free_from) {
    int number = 0;
    while (number < play->table.p2p_buffers && play->p2p_buffers[number].free_from > play->tick)
        number++;
    if (number == play->table.p2p_buffers)
        play->p2p_buffers =
            reallocate(play->p2p_buffers, (size_t)++play->table.p2p_buffers, sizeof(P2pBuffer));
    play->p2p_buffers[number] = (P2pBuffer){free_from, work};
    return number;
}

static int use_p2p_buffer(Play *play, Work work) {
    for (int number = 0; number < play->table.p2p_buffers; number++) {
        if (play->p2p_buffers[number].free_from == INT64_MAX &&
            same_work(play->p2p_buffers[number].work, work)) {
            play->p2p_buffers[number].free_from = play->tick + 1;
            return number;
        }
    }
    return NO_P2P_BUFFER;
}

// In the first gap that is large enough.
static int begin_flight(Play *play, Work work) {
    Range bytes = {0, play->spec->chunk_bytes ? play->spec->chunk_bytes[work.chunk] : 0};
    int number = play->table.slots;
    for (int i = 0; i < play->table.slots; i++) {
        const InFlight *other = &play->slots[i];
        if (!other->in_use) {
            number = i;
        } else if (range_overlap(bytes, other->bytes).count) {
            bytes.first = range_end(other->bytes);
            i = -1;
        }
    }
    if (number == play->table.slots)
        play->slots = reallocate(play->slots, (size_t)++play->table.slots, sizeof(InFlight));
    play->slots[number] = (InFlight){play->spec->backward, work, bytes};
    play->table.slots_bytes = max_i64(play->table.slots_bytes, range_end(bytes));
    return number;
}

static int end_flight(Play *play, Work work) {
    work.backward = false;
    int number = 0;
    while (number < play->table.slots &&
           !(play->slots[number].in_use && same_work(play->slots[number].work, work)))
        number++;
    REQUIRE(number < play->table.slots);
    play->slots[number].in_use = false;
    return number;
}

static Action *add_action(Play *play, bool receives, Work work) {
    const ActionKind kind = work.backward ? ACTION_BACKWARD : ACTION_FORWARD;
    Action *action = &play->table.actions[play->table.count++];
    *action = (Action){receives ? ACTION_RECEIVE : kind,
                       kind,
                       work.chunk,
                       work.micro,
                       NO_P2P_BUFFER,
                       NO_P2P_BUFFER};
    return action;
}

static void add_work(Play *play, Work work) {
    Action *action = add_action(play, false, work);
    action->in = use_p2p_buffer(play, work);
    if (along(play, work, 1, &(Work){0}))
        action->out = take_p2p_buffer(play, work, play->tick + TICKS_TO_SEND);
    action->slot = work.backward ? end_flight(play, work) : begin_flight(play, work);
    action->slot_offset = play->slots[action->slot].bytes.first;
}

// The work of `from` in this tick, if it makes this stage's next input going that way.
static void post_receive(Play *play, int from, bool backward) {
    const Work *work = play->players[from].playing;
    Work next;
    if (work && work->backward == backward && work->micro < play->spec->micro_batches &&
        along(play, *work, 1, &next))
        add_action(play, true, next)->in = take_p2p_buffer(play, next, INT64_MAX);
}

// From the neighbours among stages `first` to `end`, in their order.
static void post_receives(Play *play, int first, int end) {
    const PipelineScheduleSpec *s = play->spec;
    const int senders[2] = {s->stage ? s->stage - 1 : s->stages - 1,
                            s->stage + 1 < s->stages ? s->stage + 1 : 0};
    for (int i = 0; i < 2; i++) {
        const bool backward = i != (senders[true] < senders[false]);
        if (senders[backward] >= first && senders[backward] < end)
            post_receive(play, senders[backward], backward);
    }
}

// Returns whether any stage had work.
static bool play_tick(Play *play) {
    const PipelineScheduleSpec *s = play->spec;
    Player *const end = play->players + s->stages;
    bool unfinished = false, moves = false;
    for (Player *player = play->players; player < end; player++) {
        const Work *work = next_work(play, player);
        player->playing = work && is_ready(play, *work) ? work : NULL;
        unfinished |= work != NULL;
        moves |= player->playing != NULL;
    }
    REQUIRE(moves || !unfinished);
    post_receives(play, 0, s->stage);
    const Work *own = play->players[s->stage].playing;
    if (own && own->micro < s->micro_batches)
        add_work(play, *own);
    post_receives(play, s->stage, s->stages);
    for (Player *player = play->players; player < end; player++) {
        if (player->playing) {
            ++*done_count(play, *player->playing);
            move_on(s, &player->ways[player->playing->backward]);
        }
    }
    return moves;
}

PipelineSchedule pipeline_schedule_create(const PipelineScheduleSpec *spec) {
    const int64_t each = spec->chunks / spec->stages;
    const int64_t most_actions =
        spec->micro_batches * each * (1 + spec->backward) * (1 + (spec->stages > 1));
    Play play = {.spec = spec,
                 .passes = each * (each > 1 ? round_up(spec->micro_batches, spec->stages)
                                            : spec->micro_batches),
                 .players = allocate((size_t)spec->stages, sizeof(Player)),
                 .done = allocate(2 * (size_t)spec->chunks, sizeof(int64_t)),
                 .table = {.actions = allocate((size_t)most_actions, sizeof(Action)),
                           .micro_batches = spec->micro_batches,
                           .backward = spec->backward}};
    for (int stage = 0; stage < spec->stages; stage++)
        play.players[stage] = player_at_start(spec, stage);
    while (play_tick(&play))
        play.tick++;
    free(play.players);
    free(play.done);
    free(play.p2p_buffers);
    free(play.slots);
    return play.table;
}

void pipeline_schedule_free(PipelineSchedule *schedule) {
    free(schedule->actions);
    *schedule = (PipelineSchedule){0};
}
