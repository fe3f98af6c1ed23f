#pragma once

#include "tools/verify/card.h"
