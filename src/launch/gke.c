#include "launch/launch.h"

const Launcher GKE_LAUNCHER = {0};
