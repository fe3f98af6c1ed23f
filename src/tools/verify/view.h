#pragma once

#include "tools/verify/compose.h"
