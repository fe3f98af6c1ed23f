#include "tools/launch/gke/submit.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/entropy.h"
#include "base/process.h"
#include "base/text.h"
#include "base/yaml_text.h"
#include "tools/launch/gke/objects.h"

enum { SPARE_SECONDS = GKE_CLOSING_SECONDS + 60 };

// It runs kubectl with those words, which have no spaces: every name has been checked. `output`,
// if wanted, is set even on failure, and the caller frees it.
PRINTF_LIKE(5)
static bool kubectl(const GkeJob *job, const char *input, char **output, Error *error,
                    const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *line = string_vformat(format, arguments);
    va_end(arguments);
    const char *name_space = job->settings->name_space;
    char *whole = string_format("kubectl %s%s%s", line, name_space ? " --namespace " : "",
                                name_space ? name_space : "");
    StringList words = {0};
    for (char *rest = whole; rest;)
        string_list_take(&words, string_copy(strsep(&rest, " ")));
    Finished done;
    bool ok = process_run(&(ProcessSpec){&words, .input = input ? input : ""}, &done, error) ||
              fail_within(error, "the job is not submitted (--out writes its manifest)");
    if (ok && done.status) {
        const size_t length = strlen(done.errors);
        ok = fail_run(error, "kubectl %s failed: %.*s", words.items[1],
                      (int)(length - (length && done.errors[length - 1] == '\n')), done.errors);
    }
    if (output)
        *output = string_copy(done.output);
    finished_free(&done);
    string_list_free(&words);
    free(whole);
    free(line);
    return ok;
}

// For a command that the user is to type. The caller frees it.
static char *namespace_flag(const GkeJob *job) {
    const char *name_space = job->settings->name_space;
    return name_space ? string_format(" -n %s", name_space) : string_copy("");
}

static bool check_name_is_free(const GkeJob *job, Error *error) {
    const char *name = job->launch->name;
    char *found, *flag = namespace_flag(job);
    const bool ok =
        kubectl(job, NULL, &found, error, "get jobset %s --ignore-not-found -o name", name) &&
        (!*found || fail_input(error,
                               "the cluster already has a job called %s; give another --name, or "
                               "first end and remove it with `kubectl delete jobset %s%s`, which "
                               "leaves the run's folder",
                               name, name, flag));
    free(flag);
    free(found);
    return ok;
}

// An earlier job's pods may still be saving, and need its ComputeDomain until they have gone.
static bool clear_remains(const GkeJob *job, Error *error) {
    char *ours = string_format(
        "-l " GKE_MANAGER_LABEL "=moxie," GKE_INSTANCE_LABEL "=%s --timeout=%llds",
        job->launch->name, (long long)job->launch->recipe->launch.grace + SPARE_SECONDS);
    const bool ok = kubectl(job, NULL, NULL, error, "delete pods %s", ours) &&
                    kubectl(job, NULL, NULL, error, "delete configmaps,secrets,services%s%s %s",
                            job->has_compute_domain ? ",computedomains" : "",
                            job->claims_rdma ? ",resourceclaimtemplates" : "", ours);
    free(ours);
    return ok;
}

// The Secret comes first, so that no pod starts without it. The caller frees it.
static char *with_new_key(const GkeJob *job, const char *manifest) {
    char *key = string_format("%s%016llx", entropy_secret().text, entropy_bits()); // 192 bits
    json_t *secret = gke_key_secret(job, key);
    free(key);
    char *yaml = json_to_yaml(secret), *all = string_format("%s---\n%s", yaml, manifest);
    free(yaml);
    json_decref(secret);
    return all;
}

// These are then deleted with it. A ComputeDomain is not: its daemons would go at once, and with
// them the NVLink that the pods need in order to finish their step and save.
static bool tie_to_job_set(const GkeJob *job, Error *error) {
    const char *name = job->launch->name;
    char *uid, *claim = job->claims_rdma
                            ? string_format(" resourceclaimtemplate/%s" GKE_RDMA_SUFFIX, name)
                            : string_copy("");
    const bool ok =
        kubectl(job, NULL, &uid, error, "get jobset %s -o jsonpath={.metadata.uid}", name) &&
        kubectl(job, NULL, NULL, error,
                "patch secret/%s" GKE_KEY_SUFFIX " configmap/%s service/%s%s --type merge -p "
                "{\"metadata\":{\"ownerReferences\":[{\"apiVersion\":\"" GKE_JOB_SET_VERSION "\","
                "\"kind\":\"JobSet\",\"name\":\"%s\",\"uid\":\"%s\"}]}}",
                name, name, name, claim, name, uid);
    free(claim);
    free(uid);
    return ok;
}

// Unlike `apply`, `create` replaces nobody's object, and does not copy the key into an annotation.
// It goes on after a refusal, so the server is asked first, and what was made in vain is removed.
static bool create(const GkeJob *job, const char *objects, const Notes *notes, Error *error) {
    if (!kubectl(job, objects, NULL, error, "create --validate=strict --dry-run=server -f -"))
        return false;
    char *made;
    const bool ok = kubectl(job, objects, &made, error, "create --validate=strict -o name -f -");
    for (char *end = strchr(made, '\n'); end; end = strchr(end, '\n'))
        *end = end[1] ? ' ' : '\0';
    Error other;
    if (ok && !tie_to_job_set(job, &other))
        note(notes, "the job's other objects will not be deleted with it: %s", other.message);
    if (!ok && *made && !kubectl(job, NULL, NULL, &other, "delete %s", made))
        note(notes, "%s are left on the cluster: %s", made, other.message);
    free(made);
    return ok;
}

char *gke_submit(const GkeJob *job, const char *manifest, const Notes *notes, Error *error) {
    const char *name = job->launch->name;
    char *objects = with_new_key(job, manifest), *flag = namespace_flag(job), *answer = NULL;
    if (check_name_is_free(job, error) && clear_remains(job, error) &&
        create(job, objects, notes, error))
        answer = string_format("submitted the JobSet %s, whose folder is %s\n"
                               "  follow it:  kubectl logs%s -f -l " GKE_INSTANCE_LABEL
                               "=%s,batch.kubernetes.io/job-completion-index=0\n"
                               "  no pods?    kubectl describe %s%s\n"
                               "  stop it:    kubectl delete jobset %s%s",
                               name, job->launch->recipe->out, flag, name,
                               job->settings->queue ? "workloads" : "jobsets", flag, name, flag);
    free(flag);
    free(objects);
    return answer;
}
