#pragma once

#include "tools/plan/hardware.h"
