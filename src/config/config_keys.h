#pragma once
#include "config/model_source.h"
