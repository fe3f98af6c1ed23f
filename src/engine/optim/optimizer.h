// Keeps the weights and their history, and turns gradients into updates by AdamW or Muon. A rank
// does that for its own rows of each parameter.
#pragma once

#include "engine/model/model.h"
#include "engine/model/slices.h"

// A checkpoint names the optimizer's state by these prefixes and the weight's name.
#define REMAINDER_PREFIX "remainder."
#define ADAM_M_PREFIX "adam_m."
#define ADAM_V_PREFIX "adam_v."
#define MOMENTUM_PREFIX "momentum."

typedef struct {
    Tensor master, remainder; // as in StoredWeights
    Tensor m, v;              // Muon has only m; a frozen parameter has neither
} ParamState;

typedef struct {
    const EngineSettings *settings;
    Comm *comm;
    ParamTable *params;
    ParamState *states;             // one for each parameter
    Tensor squares;                 // F64 [1, 1]
    int64_t updates[GROUP_COUNT];   // applied so far; skipped steps do not count
    double last_norms[GROUP_COUNT]; // of the latest finite gradient with that group leading, or 0

    // Of the step under way.
    ParamGroup trained_group;
    double rate, streamed_squares;
    bool updated[GROUP_COUNT];
    const Param *first_bad; // the first streamed gradient that was not finite
} Optimizer;

// For model_create(). If the recipe streams gradients, each tensor is updated as soon as its own is
// whole: it is clipped by the last step's norm, and skipped on its own if it is not finite.
GradientStream optimizer_stream(Optimizer *optimizer, const EngineSettings *settings, int ranks);

// The run's base then has the frozen weights. Random ones come from no file, and so are saved.
static inline bool saves_only_adapters(const EngineSettings *settings) {
    return settings->lora.rank && settings->model_weights;
}

void optimizer_create(Optimizer *optimizer, Model *model);
void optimizer_free(Optimizer *optimizer);

// Of state, for an element of the parameter that a rank owns.
int64_t optimizer_bytes_per_element(const Optimizer *optimizer, const Param *param);

// Starts rows of a parameter from the F32 `weights`, with no history.
void optimizer_start_rows(Optimizer *optimizer, const Param *param, int64_t first_row,
                          Tensor weights);

// The indexer leads when it learns alone; its norm is then no guide to the whole model's.
void optimizer_start_step(Optimizer *optimizer, double rate, ParamGroup trained_group);

// Collective. Updates what got a gradient, unless that or the loss is not finite. Returns the
// gradient's norm.
double optimizer_finish_step(Optimizer *optimizer, bool loss_is_finite);

// QK-clip: rescales each head whose maximum attention logit in this step exceeded the limit.
void optimizer_qk_clip(Optimizer *optimizer, const Model *model);

// rows = keep * rows + factor * x, in whatever form the weights are kept. x is optional. Rows
// that this rank does not own are left alone.
void optimizer_change_rows(Optimizer *optimizer, const Param *param, int64_t first_row,
                           int64_t rows, double keep, double factor, Tensor x);

double optimizer_sum_squares(Optimizer *optimizer, Tensor tensor);

// Every tensor that a checkpoint must hold. After loading them, call optimizer_restore().
SliceList optimizer_state(const Optimizer *optimizer);
void optimizer_restore(Optimizer *optimizer);
