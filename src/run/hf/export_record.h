// The record of the files that an export wrote, which are the only ones that a later one replaces.
#pragma once

#include "run/checkpoint/staging.h"

extern const char EXPORT_RECORD[];

// Lists the draft's files, in the draft.
bool export_record_write(const Staging *staging, Error *error);

// Refuses a folder with a file that the draft would replace, or that `is_stale` accepts, unless an
// export wrote it and it is unchanged. Sets `left` to such an export's files that are neither.
bool export_record_check(const Staging *staging, bool (*is_stale)(const char *file),
                         StringList *obsolete, Error *error);
