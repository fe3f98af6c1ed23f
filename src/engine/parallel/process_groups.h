#pragma once

#include "engine/parallel/layout.h"
