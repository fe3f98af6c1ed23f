// Builds a job's Kubernetes objects as JSON. Each result is a new reference.
#pragma once

#include "tools/launch/gke/job.h"

#define GKE_JOB_SET_VERSION "jobset.x-k8s.io/v1alpha2"

// Returns an array of the manifest's objects, with the JobSet last.
json_t *gke_objects(const GkeJob *job, const char *recipe, const char *script);

// Returns the Secret that holds `key` for MOXIE_JOB_SECRET. The manifest only refers to it by name.
json_t *gke_key_secret(const GkeJob *job, const char *key);

json_t *gke_pod_template(const GkeJob *job);

// Returns the labels that mark an object as belonging to this job.
json_t *gke_labels(const GkeJob *job);

// Like Jansson's json_pack(), but aborts on failure, so the caller must have validated the strings.
// In a format, s is a string, i an integer, b a boolean, and o a JSON value whose reference is
// taken over. A + appends another string to the previous one, and a * omits the key if its value is
// NULL.
json_t *gke_pack(const char *format, ...);
#define GKE_APPEND(array, ...) json_array_append_new(array, gke_pack(__VA_ARGS__))
#define GKE_PUT(object, key, ...) json_object_set_new(object, key, gke_pack(__VA_ARGS__))
