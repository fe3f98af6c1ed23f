// Every setting of a run, resolved. docs/settings.md describes each.
#pragma once

#include "config/engine_settings.h"

enum { RECIPE_VERSION = 2, MAX_SETTINGS = 256 };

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

typedef enum { TARGET_LOCAL, TARGET_SLURM, TARGET_GKE } Target;

typedef struct {
    Target target;
    char *name, *image, *program;
    int64_t devices_per_node; // 0 if left open
    int64_t restarts, grace, port;
    double hours; // below 0 for no limit
    bool numa;
    StringList command_line;
} LaunchSettings;

typedef enum { CONTAINERS_PYXIS, CONTAINERS_APPTAINER } Containers;

typedef struct {
    char *partition, *account, *qos, *mpi;
    int64_t segment; // below 0 if left open
    Containers containers;
    StringList mounts, options;
} SlurmSettings;

typedef enum { TOPOLOGY_AUTO, TOPOLOGY_REQUIRED, TOPOLOGY_PREFERRED, TOPOLOGY_NONE } Topology;

typedef struct {
    char *machine, *name_space, *queue, *priority_class, *node_pool;
    StringList node_labels, tolerations, requests;
    Topology topology;
    int64_t slice_nodes; // 0 if left open
    char *service_account, *secret, *pull_secret;
    char *bucket, *mount;
    StringList mount_options, volumes;
    bool host_network, privileged;
    StringList networks;
    char *tcpxo_image;
    int64_t shm_gib;
    double keep_hours; // below 0 for no limit
} GkeSettings;

typedef struct {
    union { // the same fields, as one value for the engine, and by their own names
        EngineSettings engine;
        struct {
            ENGINE_SETTINGS_FIELDS
        };
    };
    int64_t version;
    char *out;
    StringList superseded; // see resume.h
    Storage storage;
    char *model_config;
    DataSettings data;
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

// The recipe that those settings are the `engine` of.
static inline const Recipe *recipe_of(const EngineSettings *settings) {
    return (const Recipe *)settings;
}

// In the order of the resolved recipe. Ends with a NULL key.
extern const Setting SETTINGS[];

void recipe_free(Recipe *recipe);

// The value of an entry for a setting in one spelling, whichever it has, or "?" if it is invalid.
// The caller frees it.
char *recipe_normalize_value(const Entry *entry);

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
void recipe_resolve_epochs(Recipe *recipe, int64_t sequences, int64_t dp_size);

// Where this process is to stop.
int64_t recipe_last_step(const Recipe *recipe);

bool recipe_has_experts(const Recipe *recipe);

// Whether that path, `out` or another that the job writes, is to be treated as a bucket's.
bool recipe_on_bucket(const Recipe *recipe, const char *path);

// Refuses a path that is an address such as gs://, which only a launch on GKE mounts.
bool recipe_check_mounted(const Recipe *recipe, Error *error);

// cluster.devices, or else the fewest that the layout needs.
int64_t recipe_devices(const Recipe *recipe);

// Of those devices. It is at least 1, even if the layout does not divide them.
int64_t recipe_data_ranks(const Recipe *recipe);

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
