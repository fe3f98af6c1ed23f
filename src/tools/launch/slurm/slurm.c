// The Slurm target: its script, and handing that to sbatch.
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/bucket.h"
#include "base/file.h"
#include "base/process.h"
#include "base/text.h"
#include "config/variables.h"
#include "io/data/sidecar.h"
#include "run/recipe/load.h"
#include "tools/launch/slurm/container.h"
#include "tools/launch/slurm/request.h"
#include "tools/launch/slurm/script.h"

static void note_idle_settings(const Launch *launch, const Notes *notes) {
    const Recipe *recipe = launch->recipe;
    const struct {
        const char *key, *need;
        bool is_met;
    } needs[] = {
        {"slurm.containers", "launch.image", recipe->launch.image},
        {"slurm.mounts", "launch.image", recipe->launch.image},
        {"slurm.mpi", "several ranks on CPUs", !launch->node_gpus && launch->plan.devices > 1},
        {"launch.port", "GPUs", launch->node_gpus},
        {"launch.numa", "GPUs", launch->node_gpus},
    };
    for (size_t i = 0; i < COUNT_OF(needs); i++) {
        if (!needs[i].is_met && recipe_gives(recipe, needs[i].key))
            note(notes, "%s has no effect without %s", needs[i].key, needs[i].need);
    }
}

// It may be a pattern, or the start of a Megatron dataset's names.
static void note_if_missing(const char *key, const char *path, const Notes *notes) {
    if (path && *path == '/' && !strpbrk(path, "*?[") && !path_exists(path) &&
        !dataset_file_exists(path, FILE_IDX))
        note(notes, "%s: this machine has no %s; the nodes must", key, path);
}

// A private variable reaches the job only with the environment of the sbatch that Moxie runs.
static bool check_variables(const Launch *launch, Error *error) {
    const char *name = variables_first_private(&launch->recipe->env);
    if (name && launch->only_writes)
        return fail_input(error,
                          "env.%s may be a secret, so it cannot go into a script; export it in the "
                          "shell that runs sbatch, or let `moxie launch` submit the job",
                          name);
    const char *given = request_given(launch->recipe, "--export");
    const char *exported = given ? given : getenv("SBATCH_EXPORT");
    return !name || !exported || starts_with_any_case(exported, "ALL") ||
           fail_input(error, "env.%s reaches the job only with slurm.options=--export=ALL", name);
}

static char *write_script(Launch *launch, const Notes *notes, Error *error) {
    Recipe *recipe = launch->recipe;
    if (!check_variables(launch, error))
        return NULL;
    if (!recipe_gives(recipe, "out")) {
        char *folder = string_format("runs/%s", launch->name);
        free(recipe->out);
        recipe->out = path_absolute(folder);
        free(folder);
    }
    char *script = slurm_script(launch, notes, error);
    if (!script)
        return NULL;
    note_idle_settings(launch, notes);
    note_if_missing("model.weights", recipe->model_weights, notes);
    note_if_missing("data.tokenizer", recipe->data.tokenizer, notes);
    for (size_t i = 0; !recipe->data.mock && i < recipe->data.path.count; i++)
        note_if_missing("data.path", recipe->data.path.items[i], notes);
    for (size_t i = 0; !recipe->data.mock && i < recipe->data.validation_path.count; i++)
        note_if_missing("data.validation_path", recipe->data.validation_path.items[i], notes);
    if (!recipe->checkpoint.every && recipe->launch.hours > 0)
        note(notes, "with checkpoint.every=0, a job that reaches launch.hours ends there");
    return script;
}

// Slurm's own output. It appends to that file, and fails the job without a word if it cannot.
typedef struct {
    char *folder; // of slurm-ID.out; NULL if slurm.options chooses the file
    char *option; // for sbatch, or NULL
} Output;

static char *output_option(const char *folder) {
    char *escaped = allocate(2 * strlen(folder) + 1, 1), *end = escaped;
    for (; *folder; folder++) {
        if (*folder == '%')
            *end++ = '%';
        *end++ = *folder;
    }
    char *option = string_format("--output=%s/slurm-%%j.out", escaped);
    free(escaped);
    return option;
}

static bool prepare_folder(const char *folder, Error *error) {
    if (path_is_on_bucket(folder))
        return fail_input(error,
                          "Slurm would append its output in %s, which is on a bucket; give "
                          "slurm.options=--output=FILE on a disk",
                          folder);
    return folder_create(folder, error) &&
           (access(folder, W_OK) == 0 ||
            fail_input(error, "Slurm's output cannot go in %s: %s", folder, strerror(errno)));
}

// The script itself leaves that in the working folder, the only one that is sure to exist.
static bool prepare_output(Output *output, const Recipe *recipe, Error *error) {
    const char *given = request_given(recipe, "--output");
    if (given) {
        char *folder = path_beside(given, ".");
        const bool ok =
            strpbrk(folder, "%\\") || starts_with(given, "/dev/") || prepare_folder(folder, error);
        free(folder);
        return ok;
    }
    // A backslash anywhere would keep Slurm from replacing %j.
    const bool beside_run = !recipe_on_bucket(recipe, recipe->out) && !strchr(recipe->out, '\\');
    output->folder = beside_run ? slurm_log_folder(recipe) : path_absolute(".");
    output->option = beside_run ? output_option(output->folder) : NULL;
    return prepare_folder(output->folder, error);
}

// sbatch hands its environment to the controller, which keeps it in a file.
static void withhold_tokens(const Recipe *recipe, const Notes *notes) {
    static const char *const NAMES[] = {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"};
    unsetenv("MOXIE_JOB_SECRET");
    for (size_t i = 0; !request_given(recipe, "--export") && i < COUNT_OF(NAMES); i++) {
        if (getenv(NAMES[i]) && job_uses_hub(recipe))
            note(notes,
                 "%s is kept from the job, as Slurm would store it; a gated model needs the "
                 "token in the file that `hf auth login` writes, or slurm.options=--export=ALL",
                 NAMES[i]);
        unsetenv(NAMES[i]);
    }
}

static bool carry_private_variables(const Draft *draft, Error *error) {
    StringList variables = {0};
    const bool ok =
        recipe_read_env(&variables, draft->name, &draft->overrides, draft->resumes, error);
    for (size_t i = 0; ok && i < variables.count; i++) {
        if (variable_is_shareable(variables.items[i]))
            continue;
        char *value = variables.items[i];
        char *name = string_format(CARRIED_PREFIX "%s", strsep(&value, "="));
        setenv(name, value, true);
        free(name);
    }
    string_list_free(&variables);
    return ok;
}

static char *without_last_break(char *text) {
    for (size_t end = strlen(text); end && text[end - 1] == '\n';)
        text[--end] = '\0';
    return text;
}

// With --parsable it prints ID or ID;CLUSTER, though a site's wrapper may print lines before that.
static bool read_job_id(Finished *sbatch, long long *id, const Notes *notes, Error *error) {
    const char *said = without_last_break(sbatch->errors),
               *printed = without_last_break(sbatch->output);
    if (sbatch->status)
        return fail_run(error, "sbatch failed with status %d: %s%s", sbatch->status, said,
                        strstr(said, "segment")
                            ? "\n--segment needs a recent Slurm with topology/block; "
                              "slurm.segment=0 leaves it out"
                            : "");
    if (*said)
        note(notes, "%s", said);
    *id = strtoll(strrchr(printed, '\n') ? strrchr(printed, '\n') : printed, NULL, 10);
    return *id > 0 || fail_run(error, "sbatch gave no job's id, but '%s'", printed);
}

static char *describe_job(long long id, const Output *output, const Recipe *recipe) {
    char *file = output->folder ? string_format("%s/slurm-%lld.out", output->folder, id)
                                : string_copy(request_given(recipe, "--output"));
    char *text = string_format("Submitted batch job %lld\n"
                               "output  %s\n"
                               "folder  %s\n"
                               "watch   squeue --jobs=%lld\n"
                               "stop    scancel %lld",
                               id, file, recipe->out, id, id);
    free(file);
    return text;
}

// The options go on the command line too, where they win over the shell's SBATCH_ variables.
static bool run_sbatch(const Launch *launch, const char *script, const Output *output,
                       Finished *sbatch, Error *error) {
    StringList words = {0};
    string_list_take(&words, string_copy("sbatch"));
    string_list_take(&words, string_copy("--parsable"));
    if (output->option)
        string_list_take(&words, string_copy(output->option));
    const bool ok = request_options(&words, launch, NULL, error) &&
                    process_run(&(ProcessSpec){&words, .input = script}, sbatch, error);
    string_list_free(&words);
    return ok;
}

static char *submit_script(const Launch *launch, const char *script, const Notes *notes,
                           Error *error) {
    Output output = {0};
    Finished sbatch = {0};
    long long id = 0;
    withhold_tokens(launch->recipe, notes);
    const bool ok = carry_private_variables(&launch->draft, error) &&
                    prepare_output(&output, launch->recipe, error) &&
                    run_sbatch(launch, script, &output, &sbatch, error) &&
                    read_job_id(&sbatch, &id, notes, error);
    char *answer = ok ? describe_job(id, &output, launch->recipe) : NULL;
    finished_free(&sbatch);
    free(output.option);
    free(output.folder);
    return answer;
}

const Launcher SLURM_LAUNCHER = {.write = write_script, .submit = submit_script};
