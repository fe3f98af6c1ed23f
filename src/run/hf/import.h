// Hugging Face import: maps a source's tensors onto the recipe's model, which may be truncated to
// the source's first layers and experts.
#pragma once

#include "run/hf/inventory.h"
#include "run/hf/weight.h"

typedef struct {
    WeightSource *source;
    const ModelConfig *model;
    int64_t source_layers, source_experts; // the source's MTP layers are not counted
    bool keeps_adapters;                   // the source's adapters stay unmerged
    bool has_mtp;                          // the config's MTP layers are imported
    Inventory inventory;                   // the model's tensors, with MTP if `has_mtp`
    StringList extras; // tensors unused in training, such as an MTP layer's copy of the head
} Import;

// Checks by name that the source has all the tensors of the recipe's model, and no unknown ones
// outside the dropped layers and experts. MTP layers that the recipe does not train are imported
// only if `keeps_mtp` is true. Free the import whether or not this succeeds.
bool import_match(Import *import, WeightSource *source, const Recipe *recipe, bool keeps_mtp,
                  Error *error);
void import_free(Import *import);

bool import_truncates(const Import *import);
bool import_is_mtp(const Import *import, const char *name);

// Tells the user which layers and experts are dropped, and which adapters are merged.
void import_note(const Import *import, const Notes *notes);

// Warns that transformers ignores latent_norm_eps, if that changes its logits.
void note_latent_epsilon(const ModelConfig *model, const Notes *notes);

// The source's name for one of the model's tensors. Truncation renumbers the MTP layers.
TensorName import_name(const Import *import, const char *name);

// Finds a tensor by the model's name for it, and checks its shape unless `shape` is NULL. A
// router's stored weight may have extra rows for dropped experts; the model uses the first rows.
// The embedding and the output head get new rows if the model's vocabulary is larger.
bool import_find(const Import *import, const char *name, const Shape *shape, SourceWeight *weight,
                 Error *error);
