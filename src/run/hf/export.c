#include "run/hf/export.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "base/bucket.h"
#include "config/stored_run.h"
#include "engine/comm/collectives.h"
#include "run/hf/companions.h"
#include "run/hf/config_file.h"
#include "run/hf/export_plan.h"
#include "run/hf/export_record.h"
#include "run/hf/peft.h"

static bool is_model_file(const char *file) {
    return fnmatch("model-*-of-*.safetensors", file, 0) == 0 || strcmp(file, MODEL_FILE) == 0 ||
           strcmp(file, MODEL_INDEX) == 0 || strcmp(file, MODEL_CONFIG) == 0 ||
           strcmp(file, PEFT_CONFIG) == 0 || strcmp(file, PEFT_WEIGHTS) == 0 ||
           strcmp(file, EXPORT_RECORD) == 0 || is_companion(file);
}

static bool is_base(const char *folder) {
    char *record = string_format("%s/%s", folder, BASE_RECORD);
    const bool found = path_exists(record);
    free(record);
    return found;
}

static bool check_folder(const ExportRequest *request, Error *error) {
    const char *folder = request->folder;
    if (strcmp(folder, request->recipe->model_weights) == 0)
        return fail_input(error, "%s is the source itself; export to another folder", folder);
    if (folder_is_run(folder) || is_base(folder))
        return fail_input(error, "%s belongs to a run; export to another folder", folder);
    StringList files;
    const bool ok = folder_list(folder, &files, error) &&
                    (!files.count || request->overwrites ||
                     fail_input(error,
                                "%s is not empty; choose another folder, or add --overwrite to "
                                "replace an earlier export in it",
                                folder));
    string_list_free(&files);
    return ok;
}

static bool write_shards(const ExportPlan *plan, const Staging *staging, const Notes *notes,
                         Error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < plan->shard_count; i++) {
        const PlannedShard *shard = &plan->shards[i];
        if (!shard->is_own)
            continue;
        if (plan->shard_count > 1)
            note(notes, "writing %s (%s)", shard->file, format_bytes((double)shard->bytes).text);
        char *path = staging_path(staging, shard->file);
        ok = pack_write(shard->items, shard->count, path, staging->on_bucket, error);
        free(path);
    }
    return ok;
}

static bool write_index(const ExportPlan *plan, const Staging *staging, Error *error) {
    json_t *files = json_object();
    for (const PlannedShard *s = plan->shards; s < plan->shards + plan->shard_count; s++)
        pack_list(s->items, s->count, s->file, files);
    json_t *index = json_pack("{s:{s:I}, s:o}", "metadata", "total_size", (json_int_t)plan->bytes,
                              "weight_map", files);
    const bool ok = staging_write_json(staging, MODEL_INDEX, index, error);
    json_decref(index);
    return ok;
}

static bool write_companions(const Recipe *recipe, WeightSource *source, const Staging *staging,
                             const Notes *notes, Error *error) {
    const bool has_chat = recipe_gives(recipe, "data.chat");
    // With no tokenizer to open, the source's files are copied as they are.
    const char *name = recipe->data.tokenizer ? recipe->data.tokenizer
                       : has_chat             ? source->name
                                              : NULL;
    Tokenizer *tokenizer = NULL;
    const ChatFormat *chat = NULL;
    const bool ok =
        (!name || (tokenizer = tokenizer_open(name, notes, error))) &&
        (!recipe->data.tokenizer || tokenizer_size(tokenizer) <= recipe->model.vocab_size ||
         fail_input(error, "data.tokenizer has %lld tokens, but model.vocab_size is %lld",
                    (long long)tokenizer_size(tokenizer), (long long)recipe->model.vocab_size)) &&
        (!has_chat || (chat = chat_format_find(recipe->data.chat, tokenizer, error))) &&
        companions_write(staging, source, &recipe->model, tokenizer, chat, error);
    if (tokenizer)
        tokenizer_close(tokenizer);
    if (ok)
        companions_note_stop_string(staging, notes);
    return ok;
}

static bool write_config(const ExportPlan *plan, const Staging *staging, const Notes *notes,
                         Error *error) {
    const Import *import = &plan->import;
    Recipe described = plan->recipe;
    if (described.model.num_nextn_predict_layers && !import->has_mtp) {
        note(notes, "there are no weights for multi-token prediction, so the config has no such "
                    "layer");
        described.model.num_nextn_predict_layers = 0;
    }
    json_t *config = config_file_of(&described, import->source, &plan->pack);
    if (!json_object_size(json_object_get(config, "auto_map")) ||
        !companions_have_code(staging, config))
        config_file_drop_code(config);
    const bool ok = staging_write_json(staging, MODEL_CONFIG, config, error);
    json_decref(config);
    return ok;
}

// These are quick, and so come before the shards.
static bool write_descriptions(const ExportPlan *plan, const Staging *staging, const Notes *notes,
                               Error *error) {
    if (!write_companions(&plan->recipe, plan->import.source, staging, notes, error))
        return false;
    if (plan->request->adapters != ADAPTERS_PEFT)
        return write_index(plan, staging, error) && write_config(plan, staging, notes, error);
    json_t *config = peft_config(&plan->recipe, &plan->import, notes);
    const bool ok = staging_write_json(staging, PEFT_CONFIG, config, error);
    json_decref(config);
    return ok;
}

static bool check_shared(const Staging *staging, Error *error) {
    return path_appears(staging->draft) ||
           fail_input(error, "its %s is not rank 0's; export to a folder that all hosts share",
                      staging->folder);
}

// The folder was checked before the shards were written, but that may have taken hours.
static bool commit(Staging *staging, const char *key, StringList *left, Error *error) {
    bool ok = export_record_write(staging, error) &&
              export_record_check(staging, is_model_file, left, error) &&
              staging_commit(staging, is_model_file, key, false, error);
    for (size_t i = 0; ok && i < left->count; i++)
        ok = file_remove(staging->folder, left->items[i], error);
    return ok;
}

bool export_write(const ExportRequest *request, Comm *comm, ExportResult *result,
                  const Notes *notes, Error *error) {
    const bool leads = comm->rank == 0;
    const char *key = request->adapters == ADAPTERS_PEFT ? PEFT_CONFIG : MODEL_CONFIG;
    Staging staging = staging_at(request->folder);
    ExportPlan plan = {0};
    StringList left = {0}; // of an earlier export
    const bool ok =
        comm_all_ok(comm,
                    !leads ||
                        (staging_begin(&staging, request->recipe->lease.seconds, notes, error) &&
                         check_folder(request, error)),
                    error) &&
        comm_all_ok(comm, check_shared(&staging, error), error) &&
        export_plan(&plan, request, comm, notes, error) &&
        comm_all_ok(comm,
                    !leads || (write_descriptions(&plan, &staging, notes, error) &&
                               export_record_check(&staging, is_model_file, &left, error)),
                    error) &&
        comm_all_ok(comm, write_shards(&plan, &staging, notes, error), error) &&
        comm_all_ok(comm, !leads || commit(&staging, key, &left, error), error);
    *result = (ExportResult){plan.source.step, (int64_t)plan.pack.count, (int64_t)plan.shard_count,
                             plan.bytes};
    string_list_free(&left);
    export_plan_free(&plan);
    staging_close(&staging);
    return ok;
}
