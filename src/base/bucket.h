#pragma once
#include "base/file.h"
