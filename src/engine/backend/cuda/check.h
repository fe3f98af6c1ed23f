#pragma once

_Noreturn void gpu_failed(const char *message, const char *call);
