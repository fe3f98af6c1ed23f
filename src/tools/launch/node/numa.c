#include "tools/launch/node/numa.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/file.h"

typedef struct {
    char text[8192];
} SysfsValue;

// Reads the first line of a sysfs file, and frees `path`. The value is empty on failure.
// file_read() cannot be used, because it relies on the file's size, which sysfs does not report
// correctly.
static SysfsValue read_attribute(char *path) {
    SysfsValue value = {0};
    FILE *file = fopen(path, "re");
    if (file && !fgets(value.text, sizeof value.text, file))
        value.text[0] = '\0';
    if (file)
        fclose(file);
    free(path);
    return value;
}

// Parses a list such as "0-35,72-107".
static cpu_set_t parse_list(SysfsValue list) {
    cpu_set_t set;
    CPU_ZERO(&set);
    for (char *at = list.text; isdigit((unsigned char)*at); at += *at == ',') {
        const size_t first = strtoul(at, &at, 10),
                     last = *at == '-' ? strtoul(at + 1, &at, 10) : first;
        for (size_t i = first; i <= last && i < CPU_SETSIZE; i++)
            CPU_SET(i, &set);
    }
    return set;
}

static SysfsValue node_attribute(const char *sysfs, int node, const char *name) {
    return read_attribute(string_format("%s/devices/system/node/node%d/%s", sysfs, node, name));
}

static bool has_cores(const char *sysfs, int node) {
    return isdigit((unsigned char)node_attribute(sysfs, node, "cpulist").text[0]);
}

// Returns `node` if it has cores, and otherwise the nearest NUMA node that does, or -1. A node may
// have no cores: on NVIDIA Grace systems, each GPU's memory is such a node. A node's `distance`
// file lists its distance to each online node, in order.
static int nearest_with_cores(const char *sysfs, int node) {
    if (has_cores(sysfs, node))
        return node;
    const cpu_set_t online =
        parse_list(read_attribute(string_format("%s/devices/system/node/online", sysfs)));
    SysfsValue distances = node_attribute(sysfs, node, "distance");
    char *at = distances.text;
    int nearest = -1;
    long min_distance = LONG_MAX;
    for (int other = 0; other < CPU_SETSIZE; other++) {
        const long distance = CPU_ISSET((size_t)other, &online) ? strtol(at, &at, 10) : 0;
        if (distance > 0 && distance < min_distance && has_cores(sysfs, other)) {
            nearest = other;
            min_distance = distance;
        }
    }
    return nearest;
}

bool numa_find(NumaPlacement *place, const char *sysfs, const char *pci_address,
               const cpu_set_t *allowed, Error *error) {
    char *path = string_format("%s/bus/pci/devices/%s/numa_node", sysfs, pci_address);
    const SysfsValue value = read_attribute(path);
    const long gpu_node = isdigit((unsigned char)value.text[0]) ? strtol(value.text, NULL, 10) : -1;
    place->node =
        gpu_node >= 0 && gpu_node < CPU_SETSIZE ? nearest_with_cores(sysfs, (int)gpu_node) : -1;
    if (place->node < 0)
        return fail_run(error, "the system does not say which NUMA node its GPU (%s) is on",
                        pci_address);
    const cpu_set_t cores = parse_list(node_attribute(sysfs, place->node, "cpulist"));
    CPU_AND(&place->cores, &cores, allowed);
    return CPU_COUNT(&place->cores) ||
           fail_run(error, "its CPU affinity excludes NUMA node %d, where its GPU (%s) is",
                    place->node, pci_address);
}

// The GPU driver has already started threads, so the CPU affinity is set on every thread.
static bool move_threads(const cpu_set_t *cores, Error *error) {
    if (sched_setaffinity(0, sizeof *cores, cores) != 0)
        return fail_run(error, "it cannot set its CPU affinity: %s", strerror(errno));
    StringList threads;
    folder_list("/proc/self/task", &threads, error);
    for (size_t i = 0; i < threads.count; i++)
        sched_setaffinity((pid_t)strtol(threads.items[i], NULL, 10), sizeof *cores, cores);
    string_list_free(&threads);
    return true;
}

// The policy is "preferred" rather than "bind", so that a rank that fills its NUMA node uses
// another node's memory instead of being killed.
static bool prefer_memory(int node) {
    cpu_set_t nodes; // a node mask has the same layout as a CPU mask
    CPU_ZERO(&nodes);
    CPU_SET((size_t)node, &nodes);
    return syscall(SYS_set_mempolicy, MPOL_PREFERRED, &nodes, CPU_SETSIZE) == 0;
}

void numa_bind(const char *sysfs, const char *pci_address, const Notes *notes) {
    cpu_set_t allowed;
    NumaPlacement place;
    Error error;
    const bool bound = (omp_get_proc_bind() == omp_proc_bind_false ||
                        fail_run(&error, "OMP_PROC_BIND or OMP_PLACES already pins its threads")) &&
                       (sched_getaffinity(0, sizeof allowed, &allowed) == 0 ||
                        fail_run(&error, "it cannot read its CPU affinity: %s", strerror(errno))) &&
                       numa_find(&place, sysfs, pci_address, &allowed, &error) &&
                       move_threads(&place.cores, &error);
    if (!bound)
        note(notes, "launch.numa: this rank is not bound, since %s", error.message);
    else if (!prefer_memory(place.node))
        note(notes,
             "launch.numa: this rank is on the cores of NUMA node %d, but cannot set its memory "
             "policy: %s",
             place.node, strerror(errno));
}
