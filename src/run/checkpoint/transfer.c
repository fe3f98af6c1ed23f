#include "run/checkpoint/transfer.h"

#include <stdlib.h>
#include <xxhash.h>

Shape shape_of_rank(int rank, int64_t rows, int64_t cols) {
    return rank == 1 ? (Shape){1, {cols}} : (Shape){2, {rows, cols}};
}

bool transfer_to_file(SafetensorsWriter *writer, size_t number, Device *device, Tensor tensor,
                      uint64_t *checksum, Error *error) {
    REQUIRE(tensor.dtype == writer->tensors[number].dtype);
    const int64_t step = min_i64(transfer_rows(tensor.cols), tensor.rows);
    void *buffer = reallocate(NULL, (size_t)(step * tensor.cols), (size_t)dtype_size(tensor.dtype));
    XXH3_state_t *hash = XXH3_createState();
    REQUIRE(XXH3_64bits_reset(hash) == XXH_OK);
    bool ok = true;
    for (int64_t row = 0; ok && row < tensor.rows; row += step) {
        const Tensor part = tensor_rows(tensor, row, min_i64(step, tensor.rows - row));
        device_read(device, buffer, part);
        XXH3_64bits_update(hash, buffer, (size_t)tensor_bytes(part));
        ok = safetensors_write(writer, number, row * tensor.cols, tensor_elements(part), buffer,
                               error);
    }
    *checksum = XXH3_64bits_digest(hash);
    XXH3_freeState(hash);
    free(buffer);
    return ok;
}
