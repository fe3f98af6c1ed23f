// The target gke: a manifest whose pods each run `moxie node`.
#include <stdlib.h>
#include <string.h>

#include "base/process.h"
#include "base/text.h"
#include "base/yaml_text.h"
#include "tools/launch/command.h"
#include "tools/launch/gke/objects.h"
#include "tools/launch/gke/submit.h"

enum { MAX_CONFIG_MAP_BYTES = 1 << 20 };

static char *plugin_lines(Fabric fabric) {
    if (fabric == FABRIC_SOCKETS)
        return string_copy("");
    return string_format("plugin=%s\n"
                         "if [ -r \"$plugin\" ]; then\n"
                         "    . \"$plugin\"\n"
                         "else\n"
                         "    echo \"warning: $plugin is missing, so NCCL goes without Google's "
                         "network plugin\" >&2\n"
                         "fi\n",
                         fabric == FABRIC_TCPXO ? "/usr/local/nvidia/lib64/nccl-env-profile.sh"
                                                : "/usr/local/gib/scripts/set_nccl_env.sh");
}

// The pods of one JobSet find the first by its name in the headless Service.
static char *meeting_lines(const Launch *launch) {
    if (launch->nodes == 1)
        return string_copy("");
    return string_format("    --nodes %d --index \"$JOB_COMPLETION_INDEX\" --leader "
                         "%s-" GKE_JOB_ROLE "-0-0.%s \\\n",
                         launch->nodes, launch->name, launch->name);
}

// The status for bad input is the one that ends a JobSet.
static char *attempt_lines(const GkeJob *job) {
    if (!gke_job_resumes(job))
        return string_copy("");
    const Recipe *recipe = job->launch->recipe;
    char *out = shell_word(recipe->out);
    char *lines = string_format("%s"
                                "if [ \"$JOB_COMPLETION_INDEX\" = 0 ]; then\n"
                                "    record_attempt %s \"$JOBSET_UID\" \"$POD_NAME\" "
                                "%lld || exit %d\n"
                                "fi\n",
                                script_part("attempts.sh"), out, (long long)recipe->launch.restarts,
                                EXIT_BAD_INPUT);
    free(out);
    return lines;
}

static char *pod_script(const GkeJob *job) {
    const Launch *launch = job->launch;
    char *folder = string_format("%s/logs", launch->recipe->out), *logs = shell_word(folder),
         *program = shell_word(launch->program), *plugin = plugin_lines(job->fabric),
         *meeting = meeting_lines(launch), *attempts = attempt_lines(job);
    char *script =
        string_format("#!/bin/bash\n"
                      "%s%s"
                      "# The attempt's random id keeps out the ranks of an earlier one.\n"
                      "export MOXIE_JOB_SECRET=\"${MOXIE_JOB_SECRET:-}${MOXIE_ATTEMPT:-}\"\n"
                      "exec -- %s node " GKE_JOB_FOLDER "/recipe.yaml --ranks %d \\\n"
                      "%s"
                      "    --log-folder %s --log-name \"$POD_NAME\"\n",
                      attempts, plugin, program, launch->node_ranks, meeting, logs);
    free(attempts);
    free(meeting);
    free(plugin);
    free(program);
    free(logs);
    free(folder);
    return script;
}

static char *documents_of(const json_t *objects) {
    StringList documents = {0};
    for (size_t i = 0; i < json_array_size(objects); i++)
        string_list_take(&documents, json_to_yaml(json_array_get(objects, i)));
    char *text = string_list_join(&documents, "---\n");
    string_list_free(&documents);
    return text;
}

static char *manifest_of(const GkeJob *job, Error *error) {
    char *recipe = recipe_to_carried_yaml(job->launch->recipe), *script = pod_script(job);
    char *text = NULL;
    const size_t bytes = strlen(recipe) + strlen(script);
    if (bytes > MAX_CONFIG_MAP_BYTES) {
        error_set(error, ERROR_INPUT,
                  "the resolved recipe has %s, and a ConfigMap holds 1 MiB; give data.path folders "
                  "or patterns",
                  format_bytes((double)bytes).text);
    } else {
        json_t *objects = gke_objects(job, recipe, script);
        text = documents_of(objects);
        json_decref(objects);
    }
    free(script);
    free(recipe);
    return text;
}

static char *write_manifest(Launch *launch, const Notes *notes, Error *error) {
    GkeJob job;
    char *text = gke_job_open(&job, launch, notes, error) &&
                         gke_place_files(&job, launch->recipe, notes, error)
                     ? manifest_of(&job, error)
                     : NULL;
    gke_job_free(&job);
    return text;
}

static char *submit(const Launch *launch, const char *text, const Notes *notes, Error *error) {
    GkeJob job;
    char *answer =
        gke_job_open(&job, launch, NULL, error) ? gke_submit(&job, text, notes, error) : NULL;
    gke_job_free(&job);
    return answer;
}

const Launcher GKE_LAUNCHER = {write_manifest, submit};
