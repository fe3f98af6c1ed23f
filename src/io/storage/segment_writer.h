#pragma once
#include "io/storage/segments.h"
