// Moves device tensors to safetensors files through a small host buffer.
#pragma once

#include "engine/model/slices.h"
#include "io/storage/safetensors.h"

// A vector has one size, and a matrix two.
Shape shape_of_rank(int rank, int64_t rows, int64_t cols);

// Writes a contiguous tensor as the file's tensor `number`, and gives the XXH3-64 of its bytes.
bool transfer_to_file(SafetensorsWriter *writer, size_t number, Device *device, Tensor tensor,
                      uint64_t *checksum, Error *error);
