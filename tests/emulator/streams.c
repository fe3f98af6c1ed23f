// The runtime's streams and events.
#include <cuda_runtime_api.h>
#include <stdlib.h>

#include "emulator/emulator.h"

void emulator_begin_work(cudaStream_t stream) {
    RULE(stream == cudaStreamPerThread, "work is not on the compute stream");
    emulator_open_memory();
}

void emulator_end_work(cudaStream_t stream) {
    emulator_shut_memory();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = malloc(1);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return cudaSuccess;
}
