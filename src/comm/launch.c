#include "comm/launch.h"

#include <stdlib.h>

#include "base/text.h"
#include "base/util.h"

int launched_ranks(void) {
    // SLURM_NTASKS would not do: a batch script has it, yet is one process.
    static const char *const NAMES[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"};
    for (size_t i = 0; i < COUNT_OF(NAMES); i++) {
        const char *text = getenv(NAMES[i]);
        int64_t ranks;
        if (text && text_to_integer(text, &ranks) && ranks >= 1 && ranks <= INT32_MAX)
            return (int)ranks;
    }
    return 1;
}
