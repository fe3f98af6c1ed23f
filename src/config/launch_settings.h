// The parts of a recipe that say where and how it is launched.
#pragma once

#include "base/util.h"

typedef enum { TARGET_LOCAL, TARGET_SLURM, TARGET_GKE } Target;

typedef struct {
    Target target;
    char *name, *image, *program;
    int64_t devices_per_node; // 0 if left open
    int64_t restarts, grace, port;
    double hours; // below 0 for no limit
    bool numa;
    StringList command_line;
} LaunchSettings;

typedef enum { CONTAINERS_PYXIS, CONTAINERS_APPTAINER } Containers;

typedef struct {
    char *partition, *account, *qos, *mpi;
    int64_t segment; // below 0 if left open
    Containers containers;
    StringList mounts, options;
} SlurmSettings;

typedef enum { TOPOLOGY_AUTO, TOPOLOGY_REQUIRED, TOPOLOGY_PREFERRED, TOPOLOGY_NONE } Topology;

typedef struct {
    char *machine, *name_space, *queue, *priority_class, *node_pool;
    StringList node_labels, tolerations, requests;
    Topology topology;
    int64_t slice_nodes; // 0 if left open
    char *service_account, *secret, *pull_secret;
    char *bucket, *mount;
    StringList mount_options, volumes;
    bool host_network, privileged;
    StringList networks;
    char *tcpxo_image;
    int64_t shm_gib;
    double keep_hours; // below 0 for no limit
} GkeSettings;
