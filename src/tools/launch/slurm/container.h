// How srun starts a task in launch.image, with Pyxis or Apptainer.
#pragma once

#include "config/recipe.h"

// All zeros stands for no container.
typedef struct {
    StringList words;   // they follow srun's other options, and come before the command
    StringList folders; // which the job must make before they can be mounted
    char *variable;     // NAME=VALUE that leads to the hub's cache, or NULL
    bool uses_pyxis;
} Container;

// Settles data.cache, since the home folder inside may be another. Free the container whether or
// not this succeeds.
bool container_open(Container *container, Recipe *recipe, Error *error);
void container_free(Container *container);

// Whether the ranks fetch weights or a tokenizer by name.
bool job_uses_hub(const Recipe *recipe);
