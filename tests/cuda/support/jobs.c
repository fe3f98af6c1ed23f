#include "cuda/support/jobs.h"

#include <cuda_runtime_api.h>

int require_gpus(int count) {
    int found;
    if (cudaGetDeviceCount(&found) != cudaSuccess)
        found = 0;
    if (found < count) {
        print_message("this needs %d GPUs, and there are %d\n", count, found);
        skip();
    }
    return found;
}

LaunchedJob launch_ranks(int size, const char *command) {
    LaunchedJob job = {size};
    const int port = unused_port();
    for (int rank = 0; rank < size; rank++) {
        char *line = keep(string_format(
            "env RANK=# LOCAL_RANK=# WORLD_SIZE=%d MASTER_ADDR=127.0.0.1 MASTER_PORT=%d "
            "MOXIE_JOB_SECRET=the-secret-of-a-test MOXIE_JOIN_TIMEOUT=120 %s",
            size, port, command));
        for (char *mark; (mark = strchr(line, '#'));)
            *mark = (char)('0' + rank);
        job.ranks[rank] = start_command(line);
    }
    return job;
}

const char *finish_ranks(const LaunchedJob *job, int status) {
    const char *output = "";
    bool as_expected = true;
    for (int rank = 0; rank < job->size; rank++) {
        const Outcome outcome = finish(job->ranks[rank]);
        as_expected &= outcome.status == status;
        output =
            text_of("%s%s(rank %d exited with %d)\n", output, outcome.output, rank, outcome.status);
    }
    CHECK(as_expected, "not every rank exited with %d:\n%s", status, output);
    return output;
}
