// Every setting of a run, resolved. docs/settings.md describes each.
#pragma once

#include "config/launch_settings.h"
#include "config/lora.h"
#include "config/model_config.h"

enum {
    RECIPE_VERSION = 2,
    MAX_SETTINGS = 256,
    MAX_MTP_DEPTH = 16,
    MAX_LAYERS = 1024,
    MAX_RANKS = 1 << 20
};

typedef enum { PRECISION_FP32, PRECISION_BF16, PRECISION_MXFP8 } Precision;
typedef enum { DEVICE_CPU, DEVICE_CUDA } DeviceKind;
typedef enum { RECOMPUTE_NONE, RECOMPUTE_SELECTIVE, RECOMPUTE_FULL } Recompute;
typedef enum { ATTENTION_AUTO, ATTENTION_ABSORBED, ATTENTION_EXPANDED } AttentionForm;
typedef enum { SCHEDULE_COSINE, SCHEDULE_LINEAR, SCHEDULE_CONSTANT, SCHEDULE_WSD } LrSchedule;
typedef enum { OPTIMIZER_ADAMW, OPTIMIZER_MUON } OptimizerName;
typedef enum { STATE_FP32, STATE_BF16, STATE_LEAN } OptimizerState;
typedef enum { GRADIENTS_AUTO, GRADIENTS_FP32, GRADIENTS_BF16 } GradientType;
typedef enum { SHARD_OPTIMIZER, SHARD_PARAMETERS } Sharding;
typedef enum { DISPATCH_BF16, DISPATCH_MXFP8 } DispatchType;
typedef enum { BACKGROUND_AUTO, BACKGROUND_NEVER, BACKGROUND_ALWAYS } Background;
typedef enum { STORAGE_AUTO, STORAGE_DISK, STORAGE_BUCKET } Storage;
typedef enum { DATA_AUTO, DATA_TEXT, DATA_JSONL } DataFormat;
typedef enum { TOO_LONG_AUTO, TOO_LONG_DROP, TOO_LONG_TRUNCATE } TooLong;

typedef struct {
    StringList path, validation_path, ignore_keys;
    RealList weights; // one for each path, or none
    DataFormat format;
    char *field, *cache; // NULL for the defaults
    char *tokenizer;     // NULL until recipe_locate() has chosen
    char *chat;
    bool isolate_documents, mock;
    double validation, cache_gib;
    TooLong too_long;
    int64_t version;
} DataSettings;

typedef struct {
    int64_t steps, stop_after, seq_len, micro_batch, global_batch, seed, max_skipped, max_diverged;
    double epochs;   // not above 0 if train.steps gives the length
    int64_t threads; // 0 for all
    DeviceKind device;
    char *backend;
    Recompute recompute;
    AttentionForm attention;
    bool repeatable, force_balance, profile;
} TrainSettings;

typedef struct {
    OptimizerName name;
    OptimizerState state;
    GradientType gradients;
    double momentum, qk_clip;
    bool nesterov, split_heads;
    double lr, min_lr_ratio, warmup, decay;
    LrSchedule schedule;
    double beta1, beta2, eps, weight_decay, clip, router_bias_rate;
} OptimizerSettings;

typedef struct {
    int64_t tp, pp, ep, cp;
    int64_t vp, domain; // 0 if left open
    char *layout;
    Sharding shard;
    DispatchType dispatch;
    double capacity, timeout;
} ParallelSettings;

typedef struct {
    int64_t version;
    char *out;
    StringList superseded; // see resume.h
    Storage storage;
    Precision precision;
    char *model_config, *model_weights;
    ModelConfig model;
    DataSettings data;
    TrainSettings train;
    struct {
        double mtp, indexer, balance;
        int64_t chunk;
    } loss;
    struct {
        int64_t depth; // 0 if loss.mtp is
    } mtp;
    struct {
        int64_t dense_steps, warmup_steps;
        double warmup_lr;
    } indexer;
    struct {
        int64_t bf16_first_layers, bf16_last_layers, report_every;
        bool head;
    } mxfp8;
    LoraSettings lora;
    OptimizerSettings optimizer;
    ParallelSettings parallel;
    struct {
        char *hardware;
        int64_t devices; // 0 if left open
    } cluster;
    struct {
        StringList differences;
    } proxy;
    struct {
        int64_t every, sequences;
    } eval;
    struct {
        int64_t every, keep;
        Background background;
    } checkpoint;
    struct {
        int64_t every, expert_load_every;
        double flush_seconds;
        bool tensorboard;
    } log;
    struct {
        double seconds;
    } lease;
    StringList env; // NAME=VALUE, or NAME for a private one; see config/variables.h
    LaunchSettings launch;
    SlurmSettings slurm;
    GkeSettings gke;
    bool is_resumed; // it has the settings of the run in `out` that were not given again
    uint8_t sources[MAX_SETTINGS]; // see recipe_source()
    bool is_open[MAX_SETTINGS];    // see recipe_leaves_open()
} Recipe;

// In the order of the resolved recipe. Ends with a NULL key.
extern const Setting SETTINGS[];

// `name` is a YAML file, a shipped recipe, a preset, a config.json or NULL; `overrides` are
// key=value. Free the recipe whether or not this succeeds.
bool recipe_load(Recipe *recipe, const char *name, const char *const *overrides,
                 size_t override_count, const Notes *notes, Error *error);

// The same for a job that will train, on so many `ranks`, or at 0 on as many as its layout needs.
// If `out` holds a run, what is not given again keeps that run's value.
bool recipe_load_to_resume(Recipe *recipe, const char *name, const StringList *overrides, int ranks,
                           const Notes *notes, Error *error);

// A recipe's `env` alone, for which neither its model nor the network is needed.
bool recipe_read_env(StringList *variables, const char *name, const StringList *overrides,
                     bool resumes, Error *error);

// recipe_load() from the text of a resolved recipe.
bool recipe_parse(Recipe *recipe, const char *text, const char *name, Error *error);
void recipe_free(Recipe *recipe);

// Settles what may need the network, and so what a plan does without: the commits of models on the
// hub, and the default tokenizer.
bool recipe_locate(Recipe *recipe, const Notes *notes, Error *error);

// The same where text is read even without data.path.
bool recipe_locate_for_prompts(Recipe *recipe, const Notes *notes, Error *error);

// The value of an entry for a setting in one spelling, whichever it has, or "?" if it is invalid.
// The caller frees it.
char *recipe_spell(const Entry *entry);

// Where the key's value came from. A default counts as the model type's.
Source recipe_source(const Recipe *recipe, const char *key);

// By a recipe or on the command line. A pattern of indexers gives their list.
bool recipe_gives(const Recipe *recipe, const char *key);

// Nothing gave it a value, not even a run that is resumed, so the data or the weights may decide.
bool recipe_leaves_open(const Recipe *recipe, const char *key);

// What is given on the command line, a search or a proxy leaves alone.
static inline bool recipe_pins(const Recipe *recipe, const char *key) {
    return recipe_source(recipe, key) == SOURCE_COMMAND_LINE;
}

// What the setting needs in order to have an effect and lacks in this recipe, or NULL.
const char *recipe_unmet_need(const Recipe *recipe, const Setting *setting);

// Settles the values that depend on others, and checks that they go together.
bool recipe_resolve_training(Recipe *recipe, const Notes *notes, Error *error);

// The part of that for LoRA.
bool recipe_resolve_lora(Recipe *recipe, Error *error);

// For a command that trains nothing: the extra losses are off with model.weights, unless given.
void recipe_leave_out_default_losses(Recipe *recipe);

// Whether only a default has the MTP layers of model.weights trained, which may turn out to lack
// them.
bool recipe_tunes_mtp_by_default(const Recipe *recipe);

// Notes what train.steps is too short for. Loading does, unless train.epochs gives the length.
void recipe_note_length(const Recipe *recipe, const Notes *notes);

// For a plan, which reads no data.
void recipe_note_open_seq_len(const Recipe *recipe, const Notes *notes);

// Sets train.steps from train.epochs, if that gives the length. An epoch has so many sequences.
void recipe_resolve_epochs(Recipe *recipe, int64_t sequences, int64_t data_ranks);

// Dense attention with the indexer idle; dense attention with only the indexer learning; or sparse.
typedef enum { PHASE_DENSE, PHASE_INDEXER_WARMUP, PHASE_SPARSE, PHASE_COUNT } DsaPhase;

DsaPhase dsa_phase_at(const Recipe *recipe, int64_t step);
bool dsa_has_phase(const Recipe *recipe, DsaPhase stage);
int64_t dsa_first_step(const Recipe *recipe, DsaPhase stage); // if it has that stage

// Where this process is to stop.
int64_t recipe_last_step(const Recipe *recipe);

bool recipe_has_experts(const Recipe *recipe);

// Whether that path, `out` or another that the job writes, is to be treated as a bucket's.
bool recipe_on_bucket(const Recipe *recipe, const char *path);

// Refuses a path that is an address such as gs://, which only a launch on GKE mounts.
bool recipe_check_mounted(const Recipe *recipe, Error *error);

// Layers of multi-token prediction that have weights.
int64_t recipe_mtp_layers(const Recipe *recipe);

// cluster.devices, or else the fewest that the layout needs.
int64_t recipe_devices(const Recipe *recipe);

// Of those devices. It is at least 1, even if the layout does not divide them.
int64_t recipe_data_ranks(const Recipe *recipe);

// As given, or else its default.
int64_t recipe_global_batch(const Recipe *recipe, int64_t data_ranks);

// Chooses the batch sizes that were left open, and checks them.
bool recipe_resolve_batch(Recipe *recipe, int64_t data_ranks, Error *error);

// How a run folder's recipe.yaml begins, which tells it from a user's own file.
extern const char RUN_RECIPE_HEADING[];

// YAML that loads to the same recipe without the model's config file. The caller frees it.
char *recipe_to_yaml(const Recipe *recipe);

// The same for the nodes of a launched job, without the defaults that they settle themselves.
char *recipe_to_carried_yaml(const Recipe *recipe);

// The same with only the settings that a recipe or the command line gave.
char *recipe_to_short_yaml(const Recipe *recipe);

// Fails, naming each difference, unless `wanted` may continue a run begun with `stored`.
bool recipe_check_resume(const Recipe *stored, const Recipe *wanted, Error *error);
