// moxie-export.json lists the files that an export wrote. A later export overwrites only those.
#pragma once

#include "run/checkpoint/staging.h"

extern const char EXPORT_RECORD[];

// Writes the record into the staging folder, with a fingerprint of each file there.
bool export_record_write(const Staging *staging, Error *error);

// Refuses to replace a file, or to remove one that `is_stale` accepts, unless an export wrote it
// and it is unchanged. Sets `obsolete` to the earlier export's other unchanged files.
bool export_record_check(const Staging *staging, bool (*is_stale)(const char *file),
                         StringList *obsolete, Error *error);
