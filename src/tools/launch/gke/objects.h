// A job's Kubernetes objects. Each result is a new reference.
#pragma once

#include "tools/launch/gke/job.h"

#define GKE_JOB_SET_VERSION "jobset.x-k8s.io/v1alpha2"

// An array of those in the manifest, the JobSet last.
json_t *gke_objects(const GkeJob *job, const char *recipe, const char *script);

// What the manifest refers to but must not hold.
json_t *gke_key_secret(const GkeJob *job, const char *key);

json_t *gke_pod_template(const GkeJob *job);

json_t *gke_labels(const GkeJob *job);

// As json_pack(), for formats and strings that are known to be good.
json_t *gke_pack(const char *format, ...);
#define GKE_APPEND(array, ...) json_array_append_new(array, gke_pack(__VA_ARGS__))
#define GKE_PUT(object, key, ...) json_object_set_new(object, key, gke_pack(__VA_ARGS__))
