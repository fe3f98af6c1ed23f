// Downloads one file into the cache, only once even if several processes want it.
#pragma once

#include "io/hub/cache.h"
#include "io/hub/client.h"

// Downloads and verifies the file, and links `path` in the snapshot of `remote->commit` to it.
// After a failure, the next call resumes from the bytes that have arrived.
bool download_file(HubClient *client, const ModelCache *cache, const char *file,
                   const RemoteFile *remote, const char *path, Error *error);
