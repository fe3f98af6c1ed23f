#pragma once
#include "base/yaml_tree.h"
