#include "tools/launch/slurm/script.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/process.h"
#include "config/variables.h"
#include "engine/comm/bootstrap/launcher_env.h"
#include "tools/launch/command.h"
#include "tools/launch/slurm/container.h"
#include "tools/launch/slurm/request.h"

char *slurm_log_folder(const Recipe *recipe) {
    return string_format("%s/logs", recipe->out);
}

// On one line, since sbatch refuses a script with CRLF and searches its lines for directives.
static void put_word(FILE *script, const char *text) {
    char *word = shell_word(text);
    // In an array, these look like mistakes to people and linters.
    const bool is_ambiguous = *word != '\'' && strpbrk(word, *word == '-' ? "," : ",=");
    fputs(is_ambiguous ? "'" : "", script);
    for (const char *c = word; *c; c++) {
        if (*c == '\n' || *c == '\r')
            fprintf(script, "'$'\\%c''", *c == '\n' ? 'n' : 'r');
        else
            fputc(*c, script);
    }
    fputs(is_ambiguous ? "'" : "", script);
    free(word);
}

static void put_line(FILE *script, const char *start, const char *text) {
    fputs(start, script);
    put_word(script, text);
    fputc('\n', script);
}

static void put_items(FILE *script, const StringList *items) {
    for (size_t i = 0; i < items->count; i++)
        put_line(script, "    ", items->items[i]);
}

static void put_heading(FILE *script, const StringList *options) {
    fputs("#!/bin/bash\n"
          "# From `moxie launch`. Submit it with sbatch; it needs no other file but the run's "
          "inputs.\n"
          "# shellcheck disable=SC1003,SC1112,SC2016,SC2088 # what is in single quotes is text\n",
          script);
    for (size_t i = 0; i < options->count; i++) {
        char *line = request_line(options->items[i]);
        fprintf(script, "%s\n", line);
        free(line);
    }
    fputs("set -u +x -o pipefail\n\n", script);
}

// Enroot gives a container the InfiniBand devices that this variable names. Where there is no such
// card, setting it would hide any other RDMA device, or keep the container from starting.
static void put_network_cards(FILE *script, const Recipe *recipe) {
    const char *given = variables_find(&recipe->env, "MELLANOX_VISIBLE_DEVICES");
    if (given)
        put_line(script, "export MELLANOX_VISIBLE_DEVICES=", given);
    else
        fputs("if compgen -G '/sys/bus/pci/drivers/mlx?_core/*/infiniband_verbs' >/dev/null; then\n"
              "    export MELLANOX_VISIBLE_DEVICES=${MELLANOX_VISIBLE_DEVICES:-all}\n"
              "fi\n",
              script);
}

static void put_settings(FILE *script, const Launch *launch, const Container *container) {
    const Recipe *recipe = launch->recipe;
    const bool is_path = !recipe->launch.image && strchr(launch->program, '/');
    char *program = is_path ? path_absolute(launch->program) : string_copy(launch->program);
    char *logs = slurm_log_folder(recipe);
    put_line(script, "program=", program);
    put_line(script, "logs=", logs);
    fputs("folders=(\n    \"$logs\"\n", script);
    put_items(script, &container->folders);
    fprintf(script, ")\nrestarts=%lld\n", (long long)recipe->launch.restarts);
    if (launch->node_gpus) {
        fprintf(script, "nodes=%d node_ranks=%d\n", launch->nodes, launch->node_ranks);
        if (request_is_exclusive(launch) || recipe_gives(recipe, "launch.port"))
            fprintf(script, "port=%lld\n", (long long)recipe->launch.port);
        else
            fputs("port=$((20000 + ${SLURM_JOB_ID:-0} % 10000)) # other jobs may share the node\n",
                  script);
    }
    if (container->variable)
        put_line(script, "export ", container->variable);
    if (container->uses_pyxis)
        put_network_cards(script, recipe);
    free(logs);
    free(program);
}

static void put_step(FILE *script, const Launch *launch, const Container *container) {
    const Recipe *recipe = launch->recipe;
    const bool on_gpus = launch->node_gpus;
    const int tasks = on_gpus ? 1 : launch->node_ranks;
    const int64_t patience = max_i64(START_UP_SECONDS, recipe->launch.grace) + 60;
    fprintf(script,
            "\n# Ranks that lose a peer end by themselves. Were srun to kill them, it might cut a "
            "save short,\n# and would report its own signal in place of their status.\n"
            "step=(\n    srun --export=ALL --kill-on-bad-exit=0 --wait=%lld\n"
            "    --nodes=%d --ntasks=%d --ntasks-per-node=%d%s\n",
            (long long)patience, launch->nodes, launch->nodes * tasks, tasks,
            on_gpus || request_is_exclusive(launch) ? " --cpu-bind=none" : "");
    const bool has_mpi = !on_gpus && launch->plan.devices > 1;
    if (!has_mpi || recipe->slurm.mpi)
        put_line(script, "    --mpi=", has_mpi ? recipe->slurm.mpi : "none");
    put_items(script, &container->words);
    fputs(")\n", script);
}

static void put_recipe(FILE *script, const Recipe *recipe) {
    char *yaml = recipe_to_carried_yaml(recipe), *end = string_copy("END_OF_RECIPE");
    for (int number = 2; strstr(yaml, end); number++) {
        free(end);
        end = string_format("END_OF_RECIPE_%d", number);
    }
    fprintf(script, "\nprint_recipe() {\n    cat <<'%s'\n%s%s\n}\n", end, yaml, end);
    free(end);
    free(yaml);
}

static bool check_program(const Launch *launch, Error *error) {
    return *launch->program != '-' ||
           fail_input(error, "launch.program: '%s' would be taken for an option", launch->program);
}

char *slurm_script(Launch *launch, const Notes *notes, Error *error) {
    StringList options = {0};
    Container container = {0};
    char *text = NULL;
    if (check_program(launch, error) && request_options(&options, launch, notes, error) &&
        container_open(&container, launch->recipe, error)) {
        size_t size;
        FILE *script = open_memstream(&text, &size);
        REQUIRE(script);
        put_heading(script, &options);
        put_settings(script, launch, &container);
        put_step(script, launch, &container);
        put_recipe(script, launch->recipe);
        fputs(script_part("attempts.sh"), script);
        fputs(script_part(launch->node_gpus ? "slurm_gpus.sh" : "slurm_cpus.sh"), script);
        fputs(script_part("slurm_job.sh"), script);
        REQUIRE(fclose(script) == 0);
    }
    container_free(&container);
    string_list_free(&options);
    return text;
}
