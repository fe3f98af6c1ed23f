// From a recipe to an engine with weights, as `train` and `probe` both begin.
#pragma once

#include "train/engine.h"

// Resolves the batch sizes, chooses the back end and makes the dry pass.
bool plan_engine(Engine *engine, Recipe *recipe, bool trains, const Notes *notes, Error *error);

// Allocates the planned engine, and gives it model.weights or random ones.
bool start_engine(Engine *engine, const Notes *notes, Error *error);
