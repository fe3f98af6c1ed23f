#include "tools/launch/gke/machines.h"

#include <string.h>

static const GkeMachine MACHINES[] = {
    {"a4x-max", "GB300", "nvidia-gb300", true, 4, 8, 18, FABRIC_RDMA_BY_CLAIM},
    {"a4x", "GB200", "nvidia-gb200", true, 4, 4, 18, FABRIC_RDMA},
    {"a4", "B200", "nvidia-b200", false, 8, 8, 1, FABRIC_RDMA},
    {"a3-ultra", "H200", "nvidia-h200-141gb", false, 8, 8, 1, FABRIC_RDMA},
    {"a3-mega", "H100", "nvidia-h100-mega-80gb", false, 8, 8, 1, FABRIC_TCPXO},
    {"a3-high", "H100", "nvidia-h100-80gb", false, 8, 0, 1, FABRIC_SOCKETS},
};

static const char ALL[] =
    "a4x-max (GB300), a4x (GB200), a4 (B200), a3-ultra (H200), a3-mega and a3-high (H100)";

static const GkeMachine *find(const char *word, bool by_hardware) {
    for (const GkeMachine *m = MACHINES; m < MACHINES + COUNT_OF(MACHINES); m++) {
        if (strcasecmp(word, by_hardware ? m->hardware : m->name) == 0)
            return m;
    }
    return NULL;
}

const GkeMachine *gke_machine_for(const Launch *launch, Error *error) {
    const char *wanted = launch->recipe->gke.machine, *hardware = launch->hardware.name;
    const GkeMachine *usual = find(hardware, true), *m = wanted ? find(wanted, false) : usual;
    if (!m && wanted)
        error_set(error, ERROR_INPUT, "gke.machine is '%s', but the machines are %s", wanted, ALL);
    else if (!m)
        error_set(error, ERROR_INPUT,
                  "no machine on GKE is known to have %s; there are %s, and gke.machine names "
                  "the one that a profile of your own describes",
                  hardware, ALL);
    else if (!launch->node_gpus || (usual && strcmp(usual->hardware, m->hardware) != 0))
        error_set(error, ERROR_INPUT, "gke.machine=%s has %s, but the job is planned for %s",
                  m->name, m->hardware, hardware);
    else if (launch->node_ranks > m->gpus)
        error_set(error, ERROR_INPUT, "%s has %d GPUs, not %d; set launch.devices_per_node",
                  m->name, m->gpus, launch->node_ranks);
    else
        return m;
    return NULL;
}
