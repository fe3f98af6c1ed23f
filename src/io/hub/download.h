// Brings one file into the cache, once, however many processes want it.
#pragma once

#include "io/hub/cache.h"
#include "io/hub/client.h"

// Makes `path`, in the snapshot of `remote->commit`, the whole and checked file. What has arrived
// by a failure is kept for the next call.
bool download_file(HubClient *client, const ModelCache *cache, const char *file,
                   const RemoteFile *remote, const char *path, Error *error);
