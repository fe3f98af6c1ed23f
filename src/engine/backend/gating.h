#pragma once

#include "engine/backend/backend.h"
