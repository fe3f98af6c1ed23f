#include "comm/launched.h"

#include <stdlib.h>

#include "base/text.h"
#include "base/util.h"

static int first_number(const char *const *names, size_t count, int least, int otherwise) {
    for (size_t i = 0; i < count; i++) {
        const char *text = getenv(names[i]);
        int64_t number;
        if (text && text_to_integer(text, &number) && number >= least && number <= INT32_MAX)
            return (int)number;
    }
    return otherwise;
}

int launched_ranks(void) {
    // SLURM_NTASKS would not do: a batch script has it, yet is one process.
    static const char *const NAMES[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"};
    return first_number(NAMES, COUNT_OF(NAMES), 1, 1);
}

int launched_local_rank(int otherwise) {
    // Slurm's is last: under an mpirun within its job, that numbers mpirun's own daemons.
    static const char *const NAMES[] = {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
                                        "SLURM_LOCALID"};
    return first_number(NAMES, COUNT_OF(NAMES), 0, otherwise);
}

bool is_launchers_variable(const char *entry) {
    static const char *const STARTS[] = {
        "OMPI_COMM_WORLD_", "PMI_",          "PMIX_", "MPI_LOCALRANKID=", "SLURM_STEP_NUM_TASKS=",
        "SLURM_LOCALID=",   "TORCHELASTIC_", "RANK=", "LOCAL_RANK=",      "WORLD_SIZE="};
    for (size_t i = 0; i < COUNT_OF(STARTS); i++) {
        if (starts_with(entry, STARTS[i]))
            return !starts_with(entry, "PMIX_MCA_"); // a setting of the user's
    }
    return false;
}
