#pragma once

#include "tools/verify/evidence.h"
