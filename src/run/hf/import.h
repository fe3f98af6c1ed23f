// A source's weights as those of a model that may have only its first layers and experts.
#pragma once

#include "run/hf/inventory.h"
#include "run/hf/weight.h"

typedef struct {
    WeightSource *source;
    const ModelConfig *model;
    int64_t source_layers, source_experts; // its MTP layers follow those layers
    bool takes_adapters;                   // the run's; otherwise any that it has are merged in
    bool has_mtp;                          // the source has the config's MTP layers
    Inventory inventory;                   // of the model, with those layers if so
    StringList extras; // what no model computes with, such as an MTP layer's copy of the head
} Import;

// Checks from the names alone that the source has the recipe's tensors, and no others but what is
// cut. MTP layers that it does not train are checked only if it `keeps_mtp` and there are any. Free
// the import whether or not this succeeds.
bool import_match(Import *import, WeightSource *source, const Recipe *recipe, bool keeps_mtp,
                  Error *error);
void import_free(Import *import);

bool import_truncates(const Import *import);
bool import_is_mtp(const Import *import, const char *name);

// Says what is cut or merged.
void import_note(const Import *import, const Notes *notes);

// The one setting on which readers disagree whatever the config says.
void note_latent_epsilon(const ModelConfig *model, const Notes *notes);

// What the source calls one of the model's tensors.
TensorName import_name(const Import *import, const char *name);

// Checks its shape, unless that is NULL. A box of the model's tensor is the same box of the weight.
bool import_find(const Import *import, const char *name, const Shape *shape, SourceWeight *weight,
                 Error *error);

// The tensor of which an MTP layer's is a copy, or NULL.
const char *tied_tensor_name(const char *name);
