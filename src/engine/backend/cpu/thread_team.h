#pragma once

#include "engine/backend/cpu/parallel.h"
