#pragma once

#include "tools/verify/portable.h"
