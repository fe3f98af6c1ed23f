// The back end that a recipe asks for.
#pragma once

#include "config/engine_settings.h"
#include "engine/backend/backend.h"

// `ranks_sharing_cores` ranks divide this process's cores.
bool backend_choose(Backend *backend, const TrainSettings *settings, int ranks_sharing_cores,
                    Error *error);
