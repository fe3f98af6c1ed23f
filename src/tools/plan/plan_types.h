// What a plan holds. plan.h creates it, and forecast.h computes its step time.
#pragma once

#include "run/recipe/draft.h"
#include "tools/plan/hardware.h"
#include "tools/plan/step_costs.h"

typedef struct {
    int64_t parameters, tensors; // with MTP's, if it is trained
    int64_t trained, active;     // of the parameters; the second are those that a token uses
    int64_t mtp_parameters, mtp_tensors, mtp_active;
} Counts;

// Of the stage's fullest device.
typedef struct {
    int rank;
    ArenaPeak arena;
    int64_t runtime_bytes;       // an allowance, which includes the next
    int64_t nccl_bytes;          // the buffers of NCCL's connections
    int64_t staging_bytes;       // for saves in the background, if they use the device's memory
    int64_t peak_bytes;          // the arena, the allowance and the staging
    Traffic sent[PAYLOAD_COUNT]; // in a step
    StepCosts step_costs;        // of the stage's slowest device, for the forecast
} StagePlan;

typedef struct {
    double step_seconds, tokens_per_s_per_device, tflops_per_device;
    double bubble; // share of the step that a mean stage waits for others
    double compute_seconds,
        traffic_seconds; // of a mean stage; the traffic that compute cannot hide
} Forecast;

typedef struct {
    Recipe recipe;
    const Hardware *hardware;
    Layout layout;
    int devices, domain; // the second share scale-up links
    int threads;         // of a rank on a CPU
    DsaPhase phase;      // of the run's last step
    Counts counts;
    StagePlan *stages;
    int peak_rank;          // of those
    int64_t capacity_bytes; // of a device
    bool fits;
    Forecast forecast;
} Plan;
