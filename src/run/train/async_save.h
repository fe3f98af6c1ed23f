// Saves checkpoints, asynchronously if there is memory for a host copy of the weights and optimizer
// state. Each rank writes its shard, and then rank 0 writes the manifest. A background thread does
// the writing, but only the main thread may communicate with other ranks. The main thread must
// therefore call saver_advance() between steps, to move a save from one phase to the next.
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
    Tensor staging;     // host memory for the copy; absent if saves are synchronous
    int64_t saved_step; // the step of the last complete checkpoint, or 0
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

// Starts a save; no other may be in progress. When the save completes, old checkpoints are pruned.
// But if the last step was skipped or had a high loss, the new checkpoint may be bad, so the old
// ones are kept. If the disk is full, the oldest checkpoint is removed and the save is retried.
void saver_begin(Saver *saver, const TrainProgress *progress, bool may_be_async);

// Moves the save to its next phase if all ranks have finished the current one. If `waits` is true,
// it blocks until the whole save has ended. Returns false if the save failed.
bool saver_advance(Saver *saver, bool waits, Error *error);
