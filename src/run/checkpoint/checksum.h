#pragma once
#include "run/checkpoint/checkpoint.h"
