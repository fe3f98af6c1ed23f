#pragma once
#include "engine/backend/cuda/cuda.h"
