#pragma once

// Ends the process as CUDA_CHECK does, for a failure that a library has put into words.
_Noreturn void gpu_failed(const char *message, const char *call);
