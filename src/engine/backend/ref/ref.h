// The oracle: plain scalar loops that sum in double precision, written to be checked by eye.
#pragma once

#include "engine/backend/backend.h"

Backend ref_backend(void);
