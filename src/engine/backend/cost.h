#pragma once

#include "engine/backend/op_list.h"
