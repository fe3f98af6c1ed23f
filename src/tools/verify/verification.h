#pragma once

#include "tools/verify/checks.h"
