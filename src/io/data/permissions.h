// Who may read the files that are made from a user's data.
#pragma once

#include <sys/types.h>

#include "base/util.h"

enum { PRIVATE_FILE = 0600, PRIVATE_FOLDER = 0700 };

// The mode for a new file in `folder` that lets no one read it who cannot read every input.
mode_t mode_like_inputs(StringList inputs, const char *folder);

// Closes `folder` to those who cannot read the model or run at `weights`.
void restrict_like_weights(const char *folder, const char *weights);

// The AtomicFile that is next opened at `path` has this mode, less the umask, from its first byte.
bool prepare_mode(const char *path, mode_t mode, Error *error);
