#pragma once

#include "engine/backend/ops.h"
