// The reference back end, which the others are tested against. It is plain scalar loops that sum in
// double precision, written to be easy to review.
#pragma once

#include "engine/backend/backend.h"

Backend ref_backend(void);
