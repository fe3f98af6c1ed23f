// Keeping a rank on the cores and memory beside its GPU.
#pragma once

#include <sched.h>

#include "base/error.h"

// `moxie node` sets it to 1 to have each rank bind itself, since only a rank knows its GPU.
#define BIND_VARIABLE "MOXIE_BIND_NUMA"

typedef struct {
    int node;
    cpu_set_t cores;
} NumaPlacement;

// The NUMA node of that PCI device, or the nearest that has cores, and those of its cores that are
// `allowed`. `sysfs` is /sys.
bool numa_find(NumaPlacement *place, const char *sysfs, const char *pci_address,
               const cpu_set_t *allowed, Error *error);

// Moves all of this process's threads there. The node's memory is preferred by this thread and by
// those that it starts. Whatever cannot be done is a note.
void numa_bind(const char *sysfs, const char *pci_address, const Notes *notes);
