// Reads a region of a stored weight as FP32. Only the codes and scales of that region are read.
#pragma once

#include "run/hf/encoded_tensor.h"

// Checks the checksums of whatever encoded_read() needs for the region.
bool encoded_verify(const EncodedTensor *encoded, Region region, Error *error);
bool encoded_read(const EncodedTensor *encoded, Region region, float *out, Error *error);

// Returns the ranges of block indices that overlap the region. `block` is a block's rows and
// columns.
Region blocks_touched(Region region, const int64_t block[2]);

// Returns a region of a tensor of scales or other numbers, or NULL. The caller frees it.
float *numbers_read(Archive *archive, ArchiveTensor *tensor, Region region, Error *error);
