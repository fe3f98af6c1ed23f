#include "parallel/timetable.h"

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
} Parcel;

typedef struct {
    bool in_use;
    Work work;
    Stretch bytes;
} Flight;

typedef struct {
    const TimetableSpec *spec;
    int64_t micro_batches; // rounded up to whole groups; the table leaves out the extra ones
    int64_t *turns;        // [stages]: how many actions each has done
    int64_t *done;         // [2, chunks]: how many micro-batches each chunk has passed, each way
    Parcel *parcels;
    Flight *flights;
    Timetable table;
    int64_t tick;
} Play;

// Micro-batches go through a stage's chunks in groups of as many as there are stages.
static Work nth_work(const TimetableSpec *s, int stage, bool backward, int64_t n) {
    const int each = s->chunks / s->stages, visit = (int)(n / s->stages % each);
    return (Work){backward, (backward ? each - 1 - visit : visit) * s->stages + stage,
                  n / s->chunks * s->stages + n % s->stages};
}

// Some forward passes to fill the pipeline, then one of each in turn. False when all are done.
static bool next_work(const Play *play, int stage, Work *work) {
    const TimetableSpec *s = play->spec;
    const int64_t each = s->chunks / s->stages, total = each * play->micro_batches,
                  later = s->stages - 1 - stage;
    const int64_t filling =
        !s->backward ? total
                     : min_i64(total, each == 1 ? later : 2 * later + (each - 1) * s->stages);
    const int64_t turn = play->turns[stage], steady = turn - filling;
    if (turn < filling)
        *work = nth_work(s, stage, false, turn);
    else if (steady < 2 * (total - filling))
        *work = nth_work(s, stage, steady % 2, steady / 2 + (steady % 2 ? 0 : filling));
    else
        *work = nth_work(s, stage, true, turn - total);
    return turn < total * (1 + s->backward);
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

static int take_parcel(Play *play, Work work, int64_t free_from) {
    int number = 0;
    while (number < play->table.parcels && play->parcels[number].free_from > play->tick)
        number++;
    if (number == play->table.parcels)
        play->parcels = reallocate(play->parcels, (size_t)++play->table.parcels, sizeof(Parcel));
    play->parcels[number] = (Parcel){free_from, work};
    return number;
}

static int use_parcel(Play *play, Work work) {
    for (int number = 0; number < play->table.parcels; number++) {
        if (play->parcels[number].free_from == INT64_MAX &&
            same_work(play->parcels[number].work, work)) {
            play->parcels[number].free_from = play->tick + 1;
            return number;
        }
    }
    return NO_PARCEL;
}

// In the first gap that is large enough.
static int begin_flight(Play *play, Work work) {
    Stretch bytes = {0, play->spec->chunk_bytes ? play->spec->chunk_bytes[work.chunk] : 0};
    int number = play->table.flights;
    for (int i = 0; i < play->table.flights; i++) {
        const Flight *other = &play->flights[i];
        if (!other->in_use) {
            number = i;
        } else if (stretch_overlap(bytes, other->bytes).count) {
            bytes.first = stretch_end(other->bytes);
            i = -1;
        }
    }
    if (number == play->table.flights)
        play->flights = reallocate(play->flights, (size_t)++play->table.flights, sizeof(Flight));
    play->flights[number] = (Flight){play->spec->backward, work, bytes};
    play->table.berth_bytes = max_i64(play->table.berth_bytes, stretch_end(bytes));
    return number;
}

static int end_flight(Play *play, Work work) {
    work.backward = false;
    int number = 0;
    while (number < play->table.flights &&
           !(play->flights[number].in_use && same_work(play->flights[number].work, work)))
        number++;
    REQUIRE(number < play->table.flights);
    play->flights[number].in_use = false;
    return number;
}

static Action *add_action(Play *play, bool receives, Work work) {
    const ActionKind kind = work.backward ? ACTION_BACKWARD : ACTION_FORWARD;
    Action *action = &play->table.actions[play->table.count++];
    *action = (Action){
        receives ? ACTION_RECEIVE : kind, kind, work.chunk, work.micro, NO_PARCEL, NO_PARCEL};
    return action;
}

static void add_work(Play *play, Work work) {
    Action *action = add_action(play, false, work);
    action->in = use_parcel(play, work);
    if (along(play, work, 1, &(Work){0}))
        action->out = take_parcel(play, work, play->tick + TICKS_TO_SEND);
    action->flight = work.backward ? end_flight(play, work) : begin_flight(play, work);
    action->berth_offset = play->flights[action->flight].bytes.first;
}

// `works` has room for each stage's. Returns whether any had some.
static bool play_tick(Play *play, Work *works) {
    const TimetableSpec *s = play->spec;
    int count = 0;
    bool unfinished = false;
    for (int stage = 0; stage < s->stages; stage++) {
        const bool has_work = next_work(play, stage, &works[count]);
        unfinished |= has_work;
        count += has_work && is_ready(play, works[count]);
    }
    REQUIRE(count > 0 || !unfinished);
    Work next;
    for (int i = 0; i < count; i++) {
        if (works[i].micro < s->micro_batches && along(play, works[i], 1, &next) &&
            next.chunk % s->stages == s->stage)
            add_action(play, true, next)->in = take_parcel(play, next, INT64_MAX);
    }
    for (int i = 0; i < count; i++) {
        if (works[i].micro < s->micro_batches && works[i].chunk % s->stages == s->stage)
            add_work(play, works[i]);
        play->turns[works[i].chunk % s->stages]++;
        ++*done_count(play, works[i]);
    }
    return count > 0;
}

Timetable timetable_create(const TimetableSpec *spec) {
    const int64_t each = spec->chunks / spec->stages;
    const int64_t most_actions =
        spec->micro_batches * each * (1 + spec->backward) * (1 + (spec->stages > 1));
    Play play = {.spec = spec,
                 .micro_batches =
                     each > 1 ? round_up(spec->micro_batches, spec->stages) : spec->micro_batches,
                 .turns = allocate((size_t)spec->stages, sizeof(int64_t)),
                 .done = allocate(2 * (size_t)spec->chunks, sizeof(int64_t)),
                 .table = {.actions = allocate((size_t)most_actions, sizeof(Action)),
                           .micro_batches = spec->micro_batches,
                           .backward = spec->backward}};
    Work *works = allocate((size_t)spec->stages, sizeof *works);
    while (play_tick(&play, works))
        play.tick++;
    free(works);
    free(play.turns);
    free(play.done);
    free(play.parcels);
    free(play.flights);
    return play.table;
}

void timetable_free(Timetable *timetable) {
    free(timetable->actions);
    *timetable = (Timetable){0};
}
