// A lease's files. The name says all that safety rests on, and the content who the holder is.
#pragma once

#include "base/util.h"

typedef struct {
    unsigned long long id; // drawn for each attempt to take the lease
    long long beat;        // 0 for the claim, and higher for each renewal
    long long milliseconds;
} LeaseFile;

typedef struct {
    LeaseFile *items;
    size_t count;
} LeaseFiles;

// The caller frees `items`, whether or not this succeeds. A newer format is refused.
bool lease_files_list(const char *folder, LeaseFiles *files, Error *error);

bool lease_file_write(const char *folder, LeaseFile file, Error *error);
bool lease_file_remove(const char *folder, LeaseFile file, Error *error);

// Such as "process 7 on node-3". The caller frees it.
char *lease_file_holder(const char *folder, LeaseFile file);
