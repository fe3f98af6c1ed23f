// Which nodes the pods may have.
#include "tools/launch/gke/objects.h"

#define BLOCK_LABEL "cloud.google.com/gce-topology-block"
#define RACK_LABEL "cloud.google.com/gce-topology-subblock"

// Kueue fills the slices in the order of the pods' indices.
void gke_ask_for_placement(const GkeJob *job, json_t *annotations) {
    const Topology topology = job->settings->topology;
    if (topology == TOPOLOGY_NONE || job->launch->nodes == 1)
        return;
    const bool is_required =
        topology == TOPOLOGY_AUTO ? job->has_compute_domain : topology == TOPOLOGY_REQUIRED;
    GKE_PUT(annotations,
            is_required ? "kueue.x-k8s.io/podset-required-topology"
                        : "kueue.x-k8s.io/podset-preferred-topology",
            "s", BLOCK_LABEL);
    if (!job->has_compute_domain)
        return;
    GKE_PUT(annotations, "kueue.x-k8s.io/podset-slice-required-topology", "s", RACK_LABEL);
    GKE_PUT(annotations, "kueue.x-k8s.io/podset-slice-size", "o",
            json_sprintf("%d", job->slice_nodes));
}

static void require_label(json_t *terms, const char *key, const char *value) {
    GKE_APPEND(terms, "{ss ss s[s]}", "key", key, "operator", "In", "values", value);
}

json_t *gke_affinity(const GkeJob *job) {
    static const char REQUIRED[] = "requiredDuringSchedulingIgnoredDuringExecution";
    const GkeSettings *s = job->settings;
    json_t *terms = json_array();
    require_label(terms, "kubernetes.io/arch", job->machine->is_arm ? "arm64" : "amd64");
    require_label(terms, "cloud.google.com/gke-accelerator", job->machine->accelerator);
    if (s->node_pool)
        require_label(terms, "cloud.google.com/gke-nodepool", s->node_pool);
    json_t *all = gke_pack("{s{s{s[{so}]}}}", "nodeAffinity", REQUIRED, "nodeSelectorTerms",
                           "matchExpressions", terms);
    // Without Kueue, the scheduler itself can keep a job of one slice in a rack.
    if (job->has_compute_domain && !s->queue && s->topology != TOPOLOGY_NONE &&
        job->slice_nodes == job->launch->nodes)
        GKE_PUT(all, "podAffinity", "{s[{ss s{so}}]}", REQUIRED, "topologyKey", RACK_LABEL,
                "labelSelector", "matchLabels", gke_labels(job));
    return all;
}

static void tolerate(json_t *list, const char *taint) {
    GKE_APPEND(list, "{ss ss}", "key", taint, "operator", "Exists");
}

json_t *gke_tolerations(const GkeJob *job) {
    json_t *list = json_array();
    tolerate(list, "nvidia.com/gpu");
    tolerate(list, "cloud.google.com/impending-node-termination");
    if (job->machine->is_arm)
        GKE_APPEND(list, "{ss ss ss ss}", "key", "kubernetes.io/arch", "operator", "Equal", "value",
                   "arm64", "effect", "NoSchedule");
    for (size_t i = 0; i < job->settings->tolerations.count; i++)
        tolerate(list, job->settings->tolerations.items[i]);
    return list;
}
