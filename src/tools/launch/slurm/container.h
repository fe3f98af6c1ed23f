// Builds the srun arguments that run a task in launch.image, with Pyxis or Apptainer.
#pragma once

#include "config/recipe.h"

// A zeroed Container means that the job runs without a container.
typedef struct {
    StringList words;   // the arguments between srun's other options and the command
    StringList folders; // the folders that the job must create before it can mount them
    char *variable;     // the NAME=VALUE that locates the Hugging Face cache, or NULL
    bool uses_pyxis;
} Container;

// Finds the folders to mount and builds the arguments. If data.cache is not set, this also sets it
// to this machine's default. That default is under the home folder, which may be a different path
// inside the container. Call container_free() whether or not this succeeds.
bool container_open(Container *container, Recipe *recipe, Error *error);
void container_free(Container *container);

// Returns whether the ranks download weights or a tokenizer from the Hugging Face Hub.
bool job_uses_hub(const Recipe *recipe);
