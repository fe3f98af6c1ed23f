// Builds the srun arguments that run a task in launch.image, with Pyxis or Apptainer.
#pragma once

#include "config/recipe.h"

// All zeros means that there is no container.
typedef struct {
    StringList words;   // these go between srun's other options and the command
    StringList folders; // the folders that the job must create before it can mount them
    char *variable;     // the NAME=VALUE that locates the Hugging Face cache, or NULL
    bool uses_pyxis;
} Container;

// Finds the folders to mount and builds the arguments. It also sets data.cache, because the home
// folder may differ inside the container. Free the container whether or not this succeeds.
bool container_open(Container *container, Recipe *recipe, Error *error);
void container_free(Container *container);

// Returns whether the ranks download weights or a tokenizer from the Hugging Face Hub.
bool job_uses_hub(const Recipe *recipe);
