// Profiles of devices. docs/hardware.md describes their files.
#pragma once

#include "config/recipe.h"
#include "engine/backend/backend.h"
#include "tools/plan/work.h"

enum { HARDWARE_VERSION = 1 };

typedef enum { HARDWARE_ACCELERATOR, HARDWARE_CPU } HardwareKind;
typedef enum { FAMILY_NONE, FAMILY_HOPPER, FAMILY_BLACKWELL } Family;

// What a well-tuned stack makes of the peaks. The first six are shares of them.
typedef struct {
    double products, fp8_products, softmax, sparse_attention, memory, links;
    double call_us, message_us;
    double hidden_tokens, hidden_replicas; // shares of traffic that compute can hide
} Achieved;

// An accelerator's profile is of one device. A CPU's is of one host, which its ranks divide.
typedef struct {
    char *name;
    bool is_local;
    int64_t version;
    HardwareKind kind;
    Family family;
    double memory_gib, runtime_gib, memory_gb_per_s;
    double bf16_tflops, fp8_tflops, fp32_tflops, tera_exps_per_s;
    int64_t domain, node; // devices; the second is 0 if left open
    double scale_up_gb_per_s, scale_out_gbit_per_s;
    Achieved achieved;
    struct {
        char *kernels;
        int64_t threads;
        double scaling; // speed goes as this power of the threads
    } cpu;
    OpTerms seconds; // as measured, or below 0
} Hardware;

extern const Setting HARDWARE_SETTINGS[]; // ends with a NULL key

// `name` is a file, a profile in hardware_folder(), or a shipped one. Free the hardware whether or
// not this succeeds.
bool hardware_read(Hardware *hardware, const char *name, const Notes *notes, Error *error);
void hardware_free(Hardware *hardware);

bool hardware_is_measured(const Hardware *hardware);

// A CPU's profile. The caller frees it.
char *hardware_to_yaml(const Hardware *hardware);

// Where the user's own profiles are, or NULL without a home. The caller frees it.
char *hardware_folder(void);

// The path of the user's own profile of that name, in any letter case, or NULL. The caller frees
// it.
char *hardware_own_file(const char *name);

#define LOCAL_HARDWARE "local"

// From its peaks alone, which give a rough forecast.
Hardware local_hardware(const Backend *backend, Roofline roofline);

// The recipe's cluster.hardware. This machine's has the memory that is available now, and is the
// stored profile if that still suits. Free the hardware whether or not this succeeds.
bool hardware_for(Hardware *hardware, const Recipe *recipe, const Notes *notes, Error *error);
