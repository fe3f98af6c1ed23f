#include "launch/launch.h"

const Launcher SLURM_LAUNCHER = {0};
