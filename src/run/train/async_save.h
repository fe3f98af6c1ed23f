// Saves checkpoints, asynchronously if there is memory for a host copy of the state. Each rank
// writes its shard, and then rank 0 writes the manifest. A background thread does the writing, but
// only the main thread communicates, so it must call saver_advance() between steps.
//
// All these functions except saver_close() are collective.
#pragma once

#include <pthread.h>

#include "engine/comm/job.h"
#include "run/checkpoint/store.h"
#include "run/train/train_state.h"

typedef enum { SAVER_IDLE, SAVER_WRITING, SAVER_COMMITTING } SaverPhase;

// Do not move or copy this struct once it is open.
typedef struct {
    Engine *engine;
    Comm *comm;
    const RunFolder *folder;
    const Notes *notes;
    Tensor staging; // host memory for the copy; absent if saves are synchronous
    int64_t saved_step;
    bool noted_full_disk;
    BestCheckpoint best; // the complete checkpoint with the lowest validation loss

    // The remaining fields describe the save in progress, or the last one.
    SaverPhase phase;
    int64_t step;
    Retention keep;
    BestCheckpoint next_best; // becomes `best` when this save completes
    bool in_background, has_thread;
    pthread_t thread;
    atomic_bool done; // until this is set, only the thread may touch the fields below
    bool ok;
    Error error;
    SliceList slices;
    json_t *tensors, *state;
    json_t *listings; // this rank's entry for the manifest; rank 0 gathers every rank's entry
} Saver;

// Decides from the memory plan whether to save asynchronously. The engine is not yet allocated.
bool saver_open(Saver *saver, Engine *engine, Job *job, const RunFolder *folder, const Notes *notes,
                Error *error);
void saver_close(Saver *saver);

// Starts a save; no other may be in progress. Old checkpoints are then pruned, unless the last
// step was skipped or had a high loss, in which case the new checkpoint may be bad. If the disk is
// full, the oldest checkpoint is removed and the save is retried.
void saver_begin(Saver *saver, const TrainProgress *progress, bool may_be_async);

// Advances the save, blocking until it ends only if `waits` is true. Returns false if it failed.
bool saver_advance(Saver *saver, bool waits, Error *error);
