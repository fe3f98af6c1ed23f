#include "run/train/start.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "engine/backend/choose.h"
#include "engine/comm/nccl/transport.h"
#include "engine/parallel/process_groups.h"
#include "run/recipe/load.h"
#include "run/train/footprint.h"

// A line for each thing that the ranks must agree on.
static char *describe_job(const Recipe *recipe, bool trains) {
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    REQUIRE(stream);
    fprintf(stream, "a command that %s\n", trains ? "trains" : "does not train");
    for (const Setting *s = SETTINGS; s->key; s++) {
        char *value = setting_describe(s, recipe);
        if (!(s->flags & PER_RANK))
            fprintf(stream, "%s=%s\n", s->key, value);
        free(value);
    }
    fclose(stream);
    return text;
}

static bool check_same_recipe(Job *job, const Recipe *recipe, bool trains, Error *error) {
    char *own = describe_job(recipe, trains), *leaders = comm_broadcast_text(&job->comm, 0, own);
    size_t line = 0, i = 0;
    for (; own[i] && own[i] == leaders[i]; i++)
        line = own[i] == '\n' ? i + 1 : line;
    const bool same =
        own[i] == leaders[i] ||
        fail_input(error,
                   "the ranks disagree on the recipe: this one has %.*s, but rank 0 has %.*s",
                   (int)strcspn(own + line, "\n"), own + line, (int)strcspn(leaders + line, "\n"),
                   leaders + line);
    free(own);
    free(leaders);
    return comm_all_ok(&job->comm, same, error);
}

bool check_same_input(Job *job, const char *what, uint64_t fingerprint, Error *error) {
    uint64_t leaders = fingerprint;
    comm_broadcast(&job->comm, 0, &leaders, sizeof leaders);
    return comm_all_ok(&job->comm,
                       leaders == fingerprint ||
                           fail_input(error, "%s is not the same as on rank 0", what),
                       error);
}

static void note_surprises(const Recipe *recipe, const Job *job, bool trains, const Notes *notes) {
    const bool lean = trains && recipe->optimizer.state == STATE_LEAN;
    if (lean && job->comm.size > 1)
        note(notes, "optimizer.state=lean keeps whole gradients, and clips by this step's norm, "
                    "since there are several ranks");
    else if (lean && recipe->train.micro_batch != recipe->train.global_batch)
        note(notes,
             "optimizer.state=lean keeps whole gradients, since a step has several micro-batches; "
             "with train.global_batch equal to train.micro_batch it needs none");
    if (recipe->cluster.devices && recipe->cluster.devices != job->comm.size)
        note(notes, "cluster.devices is %lld, but the job has %d rank%s",
             (long long)recipe->cluster.devices, job->comm.size, job->comm.size > 1 ? "s" : "");
    if (trains && recipe->lora.rank && recipe->loss.indexer > 0)
        note(notes,
             "with lora.rank the indexer is frozen, so its loss is measured but trains nothing");
    if (trains && recipe->lora.rank && !recipe->model_weights && !recipe->data.mock)
        note(notes, "without model.weights, the weights that lora.rank freezes are random");
    const ModelConfig *model = &recipe->model;
    if (recipe->train.seq_len > model->max_position_embeddings)
        note(notes, "train.seq_len (%lld) is beyond model.max_position_embeddings (%lld)",
             (long long)recipe->train.seq_len, (long long)model->max_position_embeddings);
    if (recipe->parallel.shard == SHARD_PARAMETERS && job->comm.size == recipe->parallel.pp)
        note(notes,
             "parallel.shard=parameters has no effect, since no two ranks have the same weights");
    const TrainSettings *t = &recipe->train;
    if (t->device == DEVICE_CUDA && (t->threads || strcasecmp(t->backend, "auto") != 0))
        note(notes, "train.threads and train.backend have no effect with device=cuda");
    if (t->device == DEVICE_CPU && !t->repeatable)
        note(notes, "train.repeatable=false has no effect on a CPU, whose sums always repeat");
    if (t->device == DEVICE_CPU && job->comm.size > 1 && t->threads > host_cores())
        note(notes,
             "train.threads is above the %d core%s that rank 0 is bound to; see mpirun's --bind-to "
             "and --map-by",
             host_cores(), host_cores() > 1 ? "s" : "");
}

// MPI is joined before any recipe is read, so only now can NCCL be added to it.
static bool match_transport(Job *job, const Recipe *recipe, Error *error) {
    const Transport *transport = job->comm.transport;
    const bool on_gpus = recipe->train.device == DEVICE_CUDA;
    if (!transport || on_gpus == (transport->gpus != NULL))
        return true;
    if (on_gpus)
        return nccl_attach(job, error) || fail_within(error, "device=cuda");
    return fail_input(error, "ranks that meet through RANK and WORLD_SIZE need device=cuda; start "
                             "those that compute on CPUs with mpirun or srun");
}

static bool lay_out(Layout *layout, Recipe *recipe, Job *job, Error *error) {
    return layout_create(layout, &recipe->engine, job->comm.rank, job->comm.size,
                         job_host_block(job), error);
}

bool job_prepare(Backend *backend, Recipe *recipe, Job *job, bool trains, const Notes *notes,
                 Error *error) {
    Comm *comm = &job->comm;
    Layout layout;
    if (!comm_all_ok(comm, recipe_locate(recipe, notes, error), error) ||
        !check_same_recipe(job, recipe, trains, error) || !match_transport(job, recipe, error))
        return false;
    const int64_t micro_batch = recipe->train.micro_batch; // its default depends on the length
    const bool ok = lay_out(&layout, recipe, job, error) &&
                    backend_choose(backend, &recipe->train, job_core_sharers(job), error);
    if (!comm_all_ok(comm, ok, error))
        return false;
    recipe->train.micro_batch = micro_batch;
    groups_connect(&layout, comm);
    if (comm->transport)
        comm->transport->health.timeout = recipe->parallel.timeout;
    return true;
}

bool job_plan_prepared(Engine *engine, Backend backend, Recipe *recipe, Job *job, bool trains,
                       const Notes *notes, Error *error) {
    Layout layout;
    if (!comm_all_ok(&job->comm, lay_out(&layout, recipe, job, error), error))
        return false;
    note_surprises(recipe, job, trains, notes);
    engine_plan(engine, &recipe->engine, &layout, backend, trains);
    return true;
}

bool job_plan_engine(Engine *engine, Recipe *recipe, Job *job, bool trains, const Notes *notes,
                     Error *error) {
    Backend backend;
    return job_prepare(&backend, recipe, job, trains, notes, error) &&
           job_plan_prepared(engine, backend, recipe, job, trains, notes, error);
}

static bool on_gpu(const Engine *engine) {
    return engine->settings->train.device == DEVICE_CUDA;
}

int64_t memory_left(const Engine *engine, Job *job, int64_t bytes) {
    const double available = (double)host_available_memory(),
                 arena = on_gpu(engine) ? 0 : (double)engine->plan.bytes;
    return (int64_t)fmax(
        available - job_host_total(job, arena + (double)(bytes + runtime_allowance(engine))),
        -0x1p62);
}

static bool refuse_size(const Engine *engine, int64_t left, int ranks, Error *error) {
    const ArenaPeak *plan = &engine->plan;
    char parts[256] = "";
    for (int kind = 0; kind < MEMORY_KINDS; kind++) {
        if (plan->by_kind[kind] > plan->bytes / 200)
            snprintf(parts + strlen(parts), sizeof parts - strlen(parts), "%s%s %s",
                     *parts ? ", " : "", memory_kind_name((MemoryKind)kind),
                     format_bytes((double)plan->by_kind[kind]).text);
    }
    const int64_t passing = plan->by_kind[MEMORY_SAVED] + plan->by_kind[MEMORY_SCRATCH];
    const bool state_fits = left + passing >= 0;
    const char *advice =
        state_fits  ? "set train.recompute=full, or lower train.seq_len or the batch sizes"
        : ranks > 1 ? "spread it further (parallel.pp, .ep, .tp, .shard), use a smaller "
                      "optimizer.state, or cut it down"
                    : "cut it down (model.num_hidden_layers, model.n_routed_experts, "
                      "model.hidden_size), or use optimizer.state=lean with one micro-batch";
    const ShortText needed = format_bytes((double)plan->bytes);
    if (on_gpu(engine))
        return fail_input(
            error,
            "the model is too large for this GPU: it needs %s of memory (%s) and %s for "
            "NVIDIA's libraries, and %s is free; %s; `moxie plan` finds what fits",
            needed.text, parts, format_bytes((double)gpu_allowance(ranks)).text,
            format_bytes((double)engine->device.backend.memory->available()).text, advice);
    if (ranks > 1)
        return fail_input(
            error,
            "the model is too large for this machine: this rank needs %s of memory "
            "(%s), and the host's ranks together are %s short; %s; `moxie plan` finds what fits",
            needed.text, parts, format_bytes((double)-left).text, advice);
    return fail_input(error,
                      "the model is too large for this machine: it needs %s of memory (%s), and %s "
                      "is available; %s; `moxie plan` and `moxie proxy` find what fits",
                      needed.text, parts, format_bytes((double)max_i64(plan->bytes + left, 0)).text,
                      advice);
}

static bool check_fits(const Engine *engine, Job *job, Error *error) {
    const int ranks = job->comm.size;
    const int64_t left = on_gpu(engine) ? engine->device.backend.memory->available() -
                                              gpu_allowance(ranks) - engine->plan.bytes
                                        : memory_left(engine, job, 0);
    return comm_all_ok(&job->comm, left >= 0 || refuse_size(engine, left, ranks, error), error);
}

bool job_allocate_engine(Engine *engine, Job *job, Error *error) {
    return check_fits(engine, job, error) &&
           comm_all_ok(&job->comm, engine_allocate(engine, job->comm.transport, error), error);
}

// Nothing is downloaded for a model that would not fit.
bool job_start_engine_from(Engine *engine, Job *job, const char *name, Origin *origin,
                           const Notes *notes, Error *error) {
    *origin = (Origin){0};
    if (name && !check_fits(engine, job, error))
        return false;
    if (name && !origin_open(origin, name, engine, &job->comm, notes, error))
        return fail_within(error, "model.weights");
    if (!job_allocate_engine(engine, job, error) ||
        !comm_all_ok(&job->comm, weights_start(engine, origin, error), error))
        return false;
    data_parallel_all_gather_weights(&engine->replicas, true);
    return true;
}

bool job_start_engine(Engine *engine, Job *job, const Notes *notes, Error *error) {
    Origin origin;
    const bool ok = job_start_engine_from(engine, job, recipe_of(engine->settings)->model_weights,
                                          &origin, notes, error);
    origin_close(&origin);
    return ok;
}
