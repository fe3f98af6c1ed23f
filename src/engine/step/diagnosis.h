#pragma once

#include "engine/step/numerics.h"
