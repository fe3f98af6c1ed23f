#pragma once
#include "run/train/probe.h"
