// Selects the back end that a run's settings ask for.
#pragma once

#include "config/engine_settings.h"
#include "engine/backend/backend.h"

// By default, this process's cores are divided equally among `ranks_sharing_cores` ranks.
bool backend_choose(Backend *backend, const TrainSettings *settings, int ranks_sharing_cores,
                    Error *error);
