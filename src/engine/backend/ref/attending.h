#pragma once

#include "engine/backend/ref/internal.h"
