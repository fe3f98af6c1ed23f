// Joining the job that mpirun or srun started.
#pragma once

#include <signal.h>

#include "base/error.h"
#include "comm/transport.h"

// How many ranks the launcher says that it started; 1 if there is none.
int launched_ranks(void);

// These are called from any thread.
typedef struct {
    void (*warn)(int rank, const char *message);
    void (*give_up)(void);                    // must not return
    const volatile sig_atomic_t *stop_signal; // launchers send one when they see a rank die
} Alarm;

// NULL on failure, as in a build without MPI.
Transport *mpi_join(const Alarm *alarm, Error *error);

// Collective.
void mpi_leave(Transport *transport);
