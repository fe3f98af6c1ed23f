// Binds a rank to the NUMA node (cores and memory) that is closest to its GPU.
#pragma once

#include <sched.h>

#include "base/error.h"

// `moxie node` sets this variable to 1 to tell each rank to call numa_bind(). `moxie node` cannot
// bind the ranks itself, because only a rank knows the PCI address of its GPU.
#define BIND_VARIABLE "MOXIE_BIND_NUMA"

typedef struct {
    int node;
    cpu_set_t cores;
} NumaPlacement;

// Finds a PCI device's NUMA node, and those of the node's cores that are in `allowed`. If the node
// has no cores, the nearest node with cores is used. `sysfs` is /sys, except in tests.
bool numa_find(NumaPlacement *place, const char *sysfs, const char *pci_address,
               const cpu_set_t *allowed, Error *error);

// Moves all threads of this process to the device's NUMA node. The calling thread, and the threads
// that it starts later, prefer that node's memory. On failure it only prints a note.
void numa_bind(const char *sysfs, const char *pci_address, const Notes *notes);
