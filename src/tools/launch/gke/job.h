// A launch as GKE will run it: its settings checked, and what they left open decided.
#pragma once

#include <jansson.h>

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

// A JobSet's pods are called NAME-workload-0-INDEX, and some random letters.
#define GKE_JOB_ROLE "workload"
#define GKE_CONTAINER "moxie"
#define GKE_OWN_FOLDER "/moxie"
#define GKE_JOB_FOLDER GKE_OWN_FOLDER "/job" // the ConfigMap
#define GKE_LOCAL_FOLDER GKE_OWN_FOLDER "/local"

// Of the objects that are called NAME and this.
#define GKE_KEY_SUFFIX "-key"
#define GKE_CHANNEL_SUFFIX "-channel"
#define GKE_RDMA_SUFFIX "-rdma"

#define GKE_KEY_FIELD "key"
#define GKE_MANAGER_LABEL "app.kubernetes.io/managed-by"
#define GKE_INSTANCE_LABEL "app.kubernetes.io/instance"

// Beyond launch.grace, for the log's last lines and for the bucket's sidecar.
enum { GKE_SHUTDOWN_SECONDS = 30 };

// Storage that all pods see.
typedef struct {
    char *name, *path; // the first is a bucket's or a claim's
    bool is_bucket;
} GkeVolume;

typedef struct {
    const Launch *launch;
    const GkeSettings *settings;
    const GkeMachine *machine;
    Fabric fabric; // the machine's, if the job has several nodes
    int pod_gpus;
    int slice_nodes; // consecutive pods in one NVLink domain
    bool is_privileged, has_compute_domain, claims_rdma, names_networks;
    json_t *node_labels, *requests;
    GkeVolume *volumes; // any bucket is first
    size_t volume_count;
} GkeJob;

// The launch must outlast the job. Free the job whether or not this succeeds.
bool gke_job_open(GkeJob *job, const Launch *launch, const Notes *notes, Error *error);
void gke_job_free(GkeJob *job);

// Whether a restart goes on from a checkpoint.
static inline bool gke_job_resumes(const GkeJob *job) {
    return job->volume_count && job->launch->recipe->checkpoint.every;
}

// A part of gke_job_open().
bool gke_read_volumes(GkeJob *job, Error *error);

// Fits the recipe's paths and checkpoints to what the pods can see.
bool gke_place_files(const GkeJob *job, Recipe *recipe, const Notes *notes, Error *error);
