// Google Cloud's GPU machines.
#pragma once

#include "tools/launch/launch.h"

// How the GPUs of two nodes reach each other, NVLink aside.
typedef enum {
    FABRIC_SOCKETS,
    FABRIC_TCPXO,         // a plugin on the node, and a daemon in the pod
    FABRIC_RDMA,          // through gIB; a pod with its own network names the interfaces' Networks
    FABRIC_RDMA_BY_CLAIM, // the same, but it claims the interfaces as devices
} Fabric;

typedef struct {
    const char *name, *hardware;
    const char *accelerator; // its nodes' label
    bool is_arm;
    int gpus, interfaces;
    int rack_nodes; // that NVLink joins
    Fabric fabric;
} GkeMachine;

// gke.machine, or else the first that has the launch's hardware; or NULL.
const GkeMachine *gke_machine_for(const Launch *launch, Error *error);
