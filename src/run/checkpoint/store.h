// A run's checkpoints: one folder for each saved step, under a root.
#pragma once

#include "config/setting.h"
#include "io/storage/lease.h"

char *store_step_folder(const char *root, int64_t step);

// The steps that have a manifest, ascending. The caller frees `items`.
bool store_list(const char *root, IntegerList *steps, Error *error);

// Keeps a step from being pruned: with a lock, or on a bucket with a file that expires. All zeros
// holds nothing.
typedef struct {
    bool is_locked;
    int fd;
    char *marker;
} Hold;

// One of a job's ranks `leads`. Whoever may not write there gets no hold on a bucket.
Hold store_hold(const char *root, int64_t step, bool is_leader);
void store_release(Hold *hold);

// All zeros keeps every whole checkpoint.
typedef struct {
    int64_t newest;   // how many of those
    int64_t best;     // and this step
    int64_t unwanted; // but not this one, in any case
} Retention;

// Removes the others, and what interrupted saves left behind. It stops if the lease, which may be
// NULL, is lost.
bool store_prune(const char *root, Retention keep, Lease *lease, Error *error);

// For a disk that is full: removes the oldest checkpoint that is not the `best`, unless it is the
// only one. Returns whether it did.
bool store_remove_oldest(const char *root, int64_t best, Lease *lease);

// Sets aside the steps up to `saved` that are newer than every whole one. They were whole once, so
// they have lost their manifests, and are not what an interrupted save left behind.
bool store_set_aside_lost(const char *root, int64_t saved, bool on_bucket, Lease *lease,
                          Error *error);

// Renames a step's folder, so that it is neither used, pruned nor overwritten. On a bucket it
// moves the files one by one.
bool store_set_aside(const char *root, int64_t step, bool on_bucket, Lease *lease, Error *error);
