#include "tools/verify/work_folder.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "tools/verify/files.h"
#include "tools/verify/portable.h"
#include "tools/verify/samples.h"

enum {
    // With any tokenizer, a twentieth of the text then holds a few of the longest sequences.
    TEXT_BYTES_A_TOKEN = 400,
    MIN_CHATS = 400,
    LONGEST_PROMPT = 4096,
};

char *bench_path(const WorkFolder *bench, const char *name) {
    return string_format("%s/%s", bench->folder, name);
}

bool bench_has(const WorkFolder *bench, InputRole role) {
    return role == IN_REFERENCE ||
           json_object_get(json_object_get(bench->card->setup, "inputs"), role_name(role));
}

bool bench_needs(WorkFolder *bench, InputRole role, Error *error) {
    if (bench->inputs->given[role] || !bench_has(bench, role))
        return true;
    bench->setback = SETBACK_LACKS_INPUT;
    return role == IN_REFERENCE
               ? fail_input(error, "no reference logits were given with --reference")
               : fail_input(error, "it needs the card's %s, given again with %s", role_name(role),
                            role_option(role));
}

const char *bench_input(const WorkFolder *bench, InputRole role) {
    return json_string_value(
        json_array_get(json_object_get(bench->inputs->given[role], "names"), 0));
}

static bool make_folder(WorkFolder *bench, const char *folder, Error *error) {
    const char *parent = getenv("TMPDIR");
    char *path = folder
                     ? string_copy(folder)
                     : string_format("%s/moxie-verify-XXXXXX", parent && *parent ? parent : "/tmp");
    StringList names = {0};
    const bool ok = folder
                        ? folder_create(path, error) && folder_list(path, &names, error) &&
                              (!names.count || fail_input(error, "%s is not empty", path))
                        : mkdtemp(path) || fail_input(error, "cannot create the work folder %s: %s",
                                                      path, strerror(errno));
    bench->folder = ok ? path_absolute(path) : NULL;
    string_list_free(&names);
    free(path);
    return ok;
}

static bool make_links(const WorkFolder *bench, Error *error) {
    const char *name;
    json_t *target;
    bool ok = true;
    json_object_foreach (bench->inputs->links, name, target) {
        char *path = bench_path(bench, name);
        ok = ok && (symlink(json_string_value(target), path) == 0 ||
                    fail_run(error, "cannot make the link %s: %s", path, strerror(errno)));
        free(path);
    }
    return ok;
}

static bool write_taken(const WorkFolder *bench, const char *name, char *text, Error *error) {
    const bool ok = card_file_write(bench->folder, name, text, error);
    free(text);
    return ok;
}

// Longer than top-k, so that decoding leaves keys out.
static char *prompt_line(const ModelConfig *model) {
    const int64_t bytes =
        min_i64(LONGEST_PROMPT, 32 + (model_has_indexer(model) ? model->index_topk : 0));
    char *text = sample_text(bytes);
    json_t *prompt = json_pack("{s:s#}", "text", text, (int)bytes);
    char *json = json_dumps(prompt, 0), *line = string_format("%s\n", json);
    free(json);
    json_decref(prompt);
    free(text);
    return line;
}

bool bench_open(WorkFolder *bench, const Card *card, const CardInputs *inputs, const char *folder,
                Error *error) {
    *bench = (WorkFolder){.card = card, .inputs = inputs, .keeps = folder, .ran = json_object()};
    signals_hold(&bench->signals);
    const Recipe *recipe = &card->recipe;
    return make_folder(bench, folder, error) && make_links(bench, error) &&
           card_file_write(bench->folder, "recipe.yaml", card->recipe_text, error) &&
           write_taken(bench, "prompt.jsonl", prompt_line(&recipe->model), error) &&
           (bench_has(bench, IN_TEXT) ||
            write_taken(bench, "text.txt",
                        sample_text(TEXT_BYTES_A_TOKEN * card_setup(card, "long_context")),
                        error)) &&
           (bench_has(bench, IN_CHATS) ||
            write_taken(bench, "chats.jsonl",
                        sample_chats(max_i64(MIN_CHATS, 2 * recipe->train.seq_len)), error));
}

void bench_close(WorkFolder *bench) {
    if (bench->folder && !bench->keeps)
        tree_remove(bench->folder, "");
    if (bench->ran)
        signals_release(&bench->signals);
    json_decref(bench->ran);
    free(bench->folder);
    *bench = (WorkFolder){0};
}

void bench_tidy(const WorkFolder *bench, const char *prefix) {
    StringList names = {0};
    const bool listed = !bench->keeps && folder_list(bench->folder, &names, &(Error){0});
    for (size_t i = 0; listed && i < names.count; i++) {
        if (starts_with(names.items[i], prefix))
            tree_remove(bench->folder, names.items[i]);
    }
    string_list_free(&names);
}

// What follows the first "moxie: ", with its indented lines. The caller frees it.
static char *last_words(const Finished *finished) {
    const char *log = finished->errors, *start = strstr(log, "moxie: ");
    if (!start)
        start = strstr(log, "moxie, rank");
    if (!start)
        return finished->status > 128 ? string_copy(strsignal(finished->status - 128))
                                      : string_copy("it gave no reason");
    start += strlen("moxie: ");
    size_t length = strcspn(start, "\n");
    while (start[length] && start[length + 1] == ' ')
        length += 1 + strcspn(start + length + 1, "\n");
    return string_format("%.*s", (int)min_i64((int64_t)length, 1000), start);
}

// The status of bad input covers these too.
static bool says_unfit(const char *message) {
    static const char *const PHRASES[] = {
        "is too large for this", "the job does not fit", "was built without ",
        "device=cuda: ",         "has no GPU: only",     "cannot run mpirun"};
    for (size_t i = 0; i < COUNT_OF(PHRASES); i++) {
        if (strstr(message, PHRASES[i]))
            return true;
    }
    return false;
}

static bool take_outcome(WorkFolder *bench, const char *name, const json_t *outcome, Error *error) {
    const int status = (int)json_integer_value(json_object_get(outcome, "status"));
    const char *message = text_in(outcome, "message");
    if (status == EXIT_BAD_INPUT) {
        bench->setback = says_unfit(message) ? SETBACK_UNFIT : SETBACK_REFUSED;
        return fail_input(error, "%s", message);
    }
    return !status || fail_run(error, "moxie %s ended with status %d: %s", name, status, message);
}

static bool run_anew(WorkFolder *bench, const StringList *words, const char *command, char **output,
                     Error *error) {
    char *program = own_program(), *log = string_format("%s/commands.log", bench->folder);
    const ProcessSpec spec = {words,
                              program,
                              .folder = bench->folder,
                              .parent_death_signal = SIGTERM,
                              .log = log,
                              .signals = &bench->signals};
    Finished finished = {0};
    const bool ran = !signals_caught(&bench->signals) && process_run(&spec, &finished, error);
    free(log);
    free(program);
    const bool ok = signals_caught(&bench->signals) ? fail_run(error, "stopped") : ran;
    if (ok) {
        json_t *outcome = json_pack("{s:i}", "status", finished.status);
        char *message = last_words(&finished);
        put_text(outcome, "message", message);
        json_object_set_new(bench->ran, command, outcome);
        free(message);
    } else {
        bench->setback = SETBACK_STOPPED;
    }
    if (ok && output)
        *output = string_copy(finished.output);
    finished_free(&finished);
    return ok;
}

bool bench_run(WorkFolder *bench, const Draft *words, char **output, Error *error) {
    Draft whole = {0};
    draft_set(&whole, "moxie");
    for (size_t i = 0; i < words->overrides.count; i++)
        draft_set(&whole, "%s", words->overrides.items[i]);
    char *command = shell_command(&whole.overrides);
    json_t *commands = json_object_get(bench->evidence, "commands"), *line = json_string(command);
    REQUIRE(line);
    if (output || !array_has(commands, line))
        json_array_append(commands, line);
    const bool ok =
        ((!output && json_object_get(bench->ran, command)) ||
         run_anew(bench, &whole.overrides, command, output, error)) &&
        take_outcome(bench, words->overrides.items[0], json_object_get(bench->ran, command), error);
    json_decref(line);
    free(command);
    draft_free(&whole);
    return ok;
}
