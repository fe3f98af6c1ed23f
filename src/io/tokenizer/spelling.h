#pragma once

#include "io/tokenizer/vocabulary.h"
