#include "engine/parallel/pipeline_schedule.h"

#include <stdlib.h>

// The simulation advances in ticks, and each stage runs at most one pass in a tick. A send buffer
// is not reused for this many ticks, so that the sender seldom has to wait for the send to finish.
enum { TICKS_TO_SEND = 3 };

typedef struct {
    bool backward;
    int chunk;
    int64_t micro;
} ChunkPass;

typedef struct {
    int64_t free_from; // its first free tick; INT64_MAX while it holds the input of `work`
    ChunkPass work;
} P2pBuffer;

typedef struct {
    bool in_use;
    ChunkPass work;
    Range bytes;
} InFlight;

// A stage's progress through its forward passes, or through its backward passes.
typedef struct {
    ChunkPass next;
    int64_t passed; // the number of passes finished
    int place;      // next.micro's index in its group of micro-batches (see advance())
} PassCursor;

typedef struct {
    PassCursor cursors[2];
    int64_t warmup;           // the number of forward passes before the first 1F1B pair
    const ChunkPass *running; // the pass that runs in this tick, or NULL
} StageState;

typedef struct {
    const PipelineScheduleSpec *spec;
    int64_t passes;     // per stage and direction, including skipped passes that pad the last group
    StageState *states; // [stages]
    int64_t *done;      // [2, chunks]: the number of micro-batches finished, by direction and chunk
    P2pBuffer *p2p_buffers;
    InFlight *slots;
    PipelineSchedule schedule;
    int64_t tick;
} Simulation;

static StageState initial_state(const PipelineScheduleSpec *s, int stage) {
    const int vp = s->chunks / s->stages, later = s->stages - 1 - stage;
    return (StageState){{{{false, stage}}, {{true, s->chunks - s->stages + stage}}},
                        !s->backward ? INT64_MAX
                        : vp == 1    ? later
                                     : 2 * later + (vp - 1) * s->stages};
}

// Micro-batches go through a stage's chunks in groups of s->stages. This function avoids integer
// division, because the planner simulates thousands of layouts.
static void advance(const PipelineScheduleSpec *s, PassCursor *c) {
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

// 1F1B: the warm-up forward passes fill the pipeline, then one forward and one backward pass
// alternate, and the remaining backward passes drain it. Returns NULL when the stage is done.
static const ChunkPass *next_work(const Simulation *sim, const StageState *state) {
    const PassCursor *forward = &state->cursors[false], *backward = &state->cursors[true];
    if (forward->passed < sim->passes && forward->passed - backward->passed <= state->warmup)
        return &forward->next;
    return sim->spec->backward && backward->passed < sim->passes ? &backward->next : NULL;
}

// Sets *other to the same micro-batch's pass `steps` chunks later. Returns false if there is none.
static bool neighbor_pass(const Simulation *sim, ChunkPass work, int steps, ChunkPass *other) {
    *other = (ChunkPass){work.backward, work.chunk + (work.backward ? -steps : steps), work.micro};
    return other->chunk >= 0 && other->chunk < sim->spec->chunks;
}

static int64_t *done_count(const Simulation *sim, ChunkPass work) {
    return &sim->done[work.backward * sim->spec->chunks + work.chunk];
}

static bool is_ready(const Simulation *sim, ChunkPass work) {
    ChunkPass source;
    return !neighbor_pass(sim, work, -1, &source) || *done_count(sim, source) > work.micro;
}

static bool same_work(ChunkPass a, ChunkPass b) {
    return a.backward == b.backward && a.chunk == b.chunk && a.micro == b.micro;
}

static int take_p2p_buffer(Simulation *sim, ChunkPass work, int64_t free_from) {
    int number = 0;
    while (number < sim->schedule.p2p_buffers && sim->p2p_buffers[number].free_from > sim->tick)
        number++;
    if (number == sim->schedule.p2p_buffers)
        sim->p2p_buffers =
            reallocate(sim->p2p_buffers, (size_t)++sim->schedule.p2p_buffers, sizeof(P2pBuffer));
    sim->p2p_buffers[number] = (P2pBuffer){free_from, work};
    return number;
}

static int use_p2p_buffer(Simulation *sim, ChunkPass work) {
    for (int number = 0; number < sim->schedule.p2p_buffers; number++) {
        if (sim->p2p_buffers[number].free_from == INT64_MAX &&
            same_work(sim->p2p_buffers[number].work, work)) {
            sim->p2p_buffers[number].free_from = sim->tick + 1;
            return number;
        }
    }
    return NO_P2P_BUFFER;
}

// 1F1B frees activations out of stack order, so each micro-batch in flight has its own slot. A slot
// is a range of activation memory, placed in the first gap that is large enough.
static int take_slot(Simulation *sim, ChunkPass work) {
    Range bytes = {0, sim->spec->chunk_bytes ? sim->spec->chunk_bytes[work.chunk] : 0};
    int number = sim->schedule.slots;
    for (int i = 0; i < sim->schedule.slots; i++) {
        const InFlight *other = &sim->slots[i];
        if (!other->in_use) {
            number = i;
        } else if (range_overlap(bytes, other->bytes).count) {
            bytes.first = range_end(other->bytes);
            // The range has moved, so check it against all slots again.
            i = -1;
        }
    }
    if (number == sim->schedule.slots)
        sim->slots = reallocate(sim->slots, (size_t)++sim->schedule.slots, sizeof(InFlight));
    sim->slots[number] = (InFlight){sim->spec->backward, work, bytes};
    sim->schedule.slots_bytes = max_i64(sim->schedule.slots_bytes, range_end(bytes));
    return number;
}

static int release_slot(Simulation *sim, ChunkPass work) {
    work.backward = false;
    int number = 0;
    while (number < sim->schedule.slots &&
           !(sim->slots[number].in_use && same_work(sim->slots[number].work, work)))
        number++;
    REQUIRE(number < sim->schedule.slots);
    sim->slots[number].in_use = false;
    return number;
}

static Action *add_action(Simulation *sim, bool receives, ChunkPass work) {
    const ActionKind kind = work.backward ? ACTION_BACKWARD : ACTION_FORWARD;
    Action *action = &sim->schedule.actions[sim->schedule.count++];
    *action = (Action){receives ? ACTION_RECEIVE : kind,
                       kind,
                       work.chunk,
                       work.micro,
                       NO_P2P_BUFFER,
                       NO_P2P_BUFFER};
    return action;
}

static void add_work(Simulation *sim, ChunkPass work) {
    Action *action = add_action(sim, false, work);
    action->in = use_p2p_buffer(sim, work);
    if (neighbor_pass(sim, work, 1, &(ChunkPass){0}))
        action->out = take_p2p_buffer(sim, work, sim->tick + TICKS_TO_SEND);
    action->slot = work.backward ? release_slot(sim, work) : take_slot(sim, work);
    action->slot_offset = sim->slots[action->slot].bytes.first;
}

// Posts a receive for each neighboring stage in [first, end) whose pass in this tick produces an
// input for this stage. The receives are in the order of those stages.
static void post_receives(Simulation *sim, int first, int end) {
    const PipelineScheduleSpec *s = sim->spec;
    const int senders[2] = {s->stage ? s->stage - 1 : s->stages - 1,
                            s->stage + 1 < s->stages ? s->stage + 1 : 0};
    for (int i = 0; i < 2; i++) {
        // Visit the lower-numbered sender first. senders[0] sends activations, and senders[1] sends
        // gradients.
        const bool backward = i != (senders[true] < senders[false]);
        const int sender = senders[backward];
        const ChunkPass *work =
            sender >= first && sender < end ? sim->states[sender].running : NULL;
        ChunkPass next;
        if (work && work->backward == backward && work->micro < s->micro_batches &&
            neighbor_pass(sim, *work, 1, &next))
            add_action(sim, true, next)->in = take_p2p_buffer(sim, next, INT64_MAX);
    }
}

// Returns whether any stage had work.
static bool simulate_tick(Simulation *sim) {
    const PipelineScheduleSpec *s = sim->spec;
    StageState *const end = sim->states + s->stages;
    bool unfinished = false, moves = false;
    for (StageState *state = sim->states; state < end; state++) {
        const ChunkPass *work = next_work(sim, state);
        state->running = work && is_ready(sim, *work) ? work : NULL;
        unfinished |= work != NULL;
        moves |= state->running != NULL;
    }
    REQUIRE(moves || !unfinished);
    post_receives(sim, 0, s->stage);
    const ChunkPass *own = sim->states[s->stage].running;
    if (own && own->micro < s->micro_batches)
        add_work(sim, *own);
    post_receives(sim, s->stage, s->stages);
    for (StageState *state = sim->states; state < end; state++) {
        if (state->running) {
            ++*done_count(sim, *state->running);
            advance(s, &state->cursors[state->running->backward]);
        }
    }
    return moves;
}

PipelineSchedule pipeline_schedule_create(const PipelineScheduleSpec *spec) {
    const int64_t vp = spec->chunks / spec->stages;
    const int64_t max_actions =
        spec->micro_batches * vp * (1 + spec->backward) * (1 + (spec->stages > 1));
    Simulation sim = {
        .spec = spec,
        .passes = vp * (vp > 1 ? round_up(spec->micro_batches, spec->stages) : spec->micro_batches),
        .states = allocate((size_t)spec->stages, sizeof(StageState)),
        .done = allocate(2 * (size_t)spec->chunks, sizeof(int64_t)),
        .schedule = {.actions = allocate((size_t)max_actions, sizeof(Action)),
                     .micro_batches = spec->micro_batches,
                     .backward = spec->backward}};
    for (int stage = 0; stage < spec->stages; stage++)
        sim.states[stage] = initial_state(spec, stage);
    while (simulate_tick(&sim))
        sim.tick++;
    free(sim.states);
    free(sim.done);
    free(sim.p2p_buffers);
    free(sim.slots);
    return sim.schedule;
}

void pipeline_schedule_free(PipelineSchedule *schedule) {
    free(schedule->actions);
    *schedule = (PipelineSchedule){0};
}
