#include "cuda/support/gpus.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "engine/backend/cuda/cuda.h"
#include "support/check.h"

#pragma weak emulator_settings

EmulatorSettings *emulation(void) {
    return emulator_settings ? emulator_settings() : NULL;
}

Backend gpu_backend(void) {
    Backend backend;
    assert_ok(cuda_backend(&backend, &error));
    return backend;
}

Device gpu_open(int64_t bytes) {
    Device device;
    assert_ok(device_open(&device, gpu_backend(), bytes, &error));
    return device;
}

const char *fixture(const char *name) {
    const char *folder = getenv("MOXIE_FIXTURES");
    return text_of("%s/%s", folder ? folder : FIXTURES, name);
}

const char *failure_output(void (*run)(const void *), const void *context) {
    fflush(NULL);
    const pid_t child = fork();
    if (child == 0) {
        signal(SIGSEGV, SIG_DFL); // or cmocka would go on with the tests
        if (freopen("errors", "w", stderr) && setvbuf(stderr, NULL, _IONBF, 0) == 0)
            run(context);
        _Exit(0);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    return WIFSIGNALED(status) ? strsignal(WTERMSIG(status))
           : status            ? read_file("errors", NULL)
                               : "no error";
}
