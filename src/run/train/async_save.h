// Writes checkpoints. Every rank writes the rows that it owns to a shard of its own, and once all
// have, rank 0 writes the manifest. In the background, a thread does that from a copy of the state.
// Only the main thread talks to other ranks, so it has to look in between steps.
//
// All of these but saver_close() are collective.
#pragma once

#include <pthread.h>

#include "engine/comm/job.h"
#include "run/checkpoint/store.h"
#include "run/train/train_state.h"

typedef enum { SAVER_IDLE, SAVER_WRITING, SAVER_COMMITTING } SaverPhase;

// It must not move once opened.
typedef struct {
    Engine *engine;
    Comm *comm;
    const RunFolder *folder;
    const Notes *notes;
    Tensor staging; // host memory for the copy; absent if training waits for each save
    int64_t saved_step;
    bool noted_full_disk;
    BestCheckpoint best; // of those that are whole

    // Of the save under way, or of the last one.
    SaverPhase phase;
    int64_t step;
    Retention keep;
    BestCheckpoint next_best; // once it is whole
    bool in_background, has_thread;
    pthread_t thread;
    atomic_bool done; // until it is, what follows is the thread's
    bool ok;
    Error error;
    SliceList slices;
    json_t *tensors, *state;
    json_t *listings; // on rank 0 those of all the others, and on them their own
} Saver;

// Decides from the plan whether to save in the background. The engine is still dry.
bool saver_open(Saver *saver, Engine *engine, Job *job, const RunFolder *folder, const Notes *notes,
                Error *error);
void saver_close(Saver *saver);

// No other save may be under way. It also prunes old checkpoints, unless the last step was skipped
// or its loss was high: they may be the only good ones. On a full disk it prunes first, and tries
// again.
void saver_begin(Saver *saver, const TrainProgress *progress, bool may_be_async);

// Takes the save as far as it can go now, or with `waits` to its end. False if it has just failed.
bool saver_advance(Saver *saver, bool waits, Error *error);
