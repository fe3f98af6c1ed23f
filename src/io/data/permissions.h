// File modes that keep derived files as private as the data or weights that they came from.
#pragma once

#include <sys/types.h>

#include "base/util.h"

enum { PRIVATE_FILE = 0600, PRIVATE_FOLDER = 0700 };

// Returns a mode that limits a new file in `folder` to the users who can read all `inputs`.
mode_t mode_like_inputs(StringList inputs, const char *folder);

// Revokes access to `folder` from users who cannot read the model or run at `weights`.
void restrict_like_weights(const char *folder, const char *weights);

// Pre-creates the temporary file of the next AtomicFile at `path`, so that it starts with `mode`.
bool precreate_with_mode(const char *path, mode_t mode, Error *error);
