#include "launch/launch.h"

const Launcher LOCAL_LAUNCHER = {0};
