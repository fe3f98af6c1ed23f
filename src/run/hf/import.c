#include "run/hf/import.h"

#include <stdlib.h>

#include "base/json.h"
#include "config/model_source.h"
#include "run/hf/peft_training.h"

static TensorName layer_tensor(int64_t layer, const char *rest) {
    return tensor_name("model.layers.%lld%s", (long long)layer, rest);
}

static bool layer_has(const WeightSource *source, int64_t layer, const char *rest) {
    return source_has(source, layer_tensor(layer, rest).text);
}

// has_layer() and is_mtp_layer() each look for three tensors and accept any two, so that one
// missing or stray tensor is reported by name and does not change the layer count.
static bool has_layer(const WeightSource *source, int64_t layer) {
    return layer_has(source, layer, ".input_layernorm.weight") +
               layer_has(source, layer, ".post_attention_layernorm.weight") +
               layer_has(source, layer, ".self_attn.o_proj.weight") >=
           2;
}

static bool is_mtp_layer(const WeightSource *source, int64_t layer) {
    return layer_has(source, layer, ".eh_proj.weight") + layer_has(source, layer, ".enorm.weight") +
               layer_has(source, layer, ".hnorm.weight") >=
           2;
}

// Returns the number of the source's layers without MTP, but at least `wanted`. It counts by tensor
// names, since the folder's config may be missing or may list fewer layers.
static int64_t count_layers(const WeightSource *source, int64_t wanted) {
    int64_t layers = 0;
    while (!is_mtp_layer(source, layers) && (layers < wanted || has_layer(source, layers)))
        layers++;
    return max_i64(layers, wanted);
}

static int64_t count_experts(const WeightSource *source, ModelType type) {
    json_t *settings = config_settings(source->config, type);
    int64_t experts = source->step ? source->recipe.model.n_routed_experts
                                   : json_get_integer(settings, "n_routed_experts");
    json_decref(settings);
    const bool is_stated = experts;
    for (size_t i = 0; !is_stated && i < source->files.tensor_count; i++)
        experts = max_i64(experts, name_expert(source->files.tensors[i].name) + 1);
    return experts;
}

static bool same_adapters(const LoraSettings *a, const LoraSettings *b) {
    return a->rank && a->rank == b->rank && a->alpha == b->alpha &&
           a->targets.count == b->targets.count &&
           memcmp(a->targets.items, b->targets.items, a->targets.count * sizeof(int64_t)) == 0;
}

TensorName import_name(const Import *import, const char *name) {
    const char *rest;
    const int64_t depth = name_layer(name, &rest) - import->model->num_hidden_layers;
    return depth >= 0 ? layer_tensor(import->source_layers + depth, rest) : tensor_name("%s", name);
}

// The model's index for one of the source's layers, or -1 if the layer is dropped.
static int64_t kept_layer(const Import *import, int64_t layer) {
    const ModelConfig *model = import->model;
    const int64_t depth = layer - import->source_layers;
    if (layer < model->num_hidden_layers)
        return layer;
    return depth >= 0 && depth < model->num_nextn_predict_layers ? model->num_hidden_layers + depth
                                                                 : -1;
}

// Whether the tensor is a known one that training does not use. This includes empty tensors, which
// transformers saves for the shared experts of a model that has none.
static bool is_extra(Archive *archive, const char *stored, const char *name) {
    if (strstr(name, ".rotary_emb.inv_freq") || tied_tensor_name(name))
        return true;
    const ArchiveTensor *tensor = archive_find(archive, stored, &(Error){0});
    return tensor && shape_elements(tensor->shape) == 0;
}

// Handles a stored tensor that the model does not load. It is skipped if there is a known reason,
// such as a dropped layer, or is added to `extras` to be kept for export. Any other is an error.
static bool check_unwanted_tensor(Import *import, Archive *archive, const char *stored,
                                  Error *error) {
    const ModelConfig *model = import->model;
    const TensorName in_model = name_in_model(stored);
    const char *name = in_model.text, *rest;
    const int64_t layer = name_layer(name, &rest), kept = kept_layer(import, layer),
                  expert = name_expert(name);
    const bool layer_is_dropped =
        kept < 0 || (kept >= model->num_hidden_layers && !import->has_mtp);
    // recipe_adapt_to_weights() has checked that the output head of a tied model equals its
    // embedding.
    if (name_is_auxiliary(import->source, stored) || name_is_vision_tensor(stored) ||
        (model->tie_word_embeddings && strcmp(name, HEAD_NAME) == 0) ||
        (layer >= 0 && layer_is_dropped && has_layer(import->source, layer)) ||
        (expert >= model->n_routed_experts && expert < import->source_experts))
        return true;
    if (strlen(name) >= NAME_SIZE || !is_extra(archive, stored, name))
        return fail_input(error, "%s has a tensor that the model's config does not: %s",
                          import->source->name, stored);
    if (layer < 0 || !layer_is_dropped)
        string_list_add(&import->extras, layer < 0 ? name : layer_tensor(kept, rest).text);
    return true;
}

static bool check_names(Import *import, Error *error) {
    WeightSource *source = import->source;
    json_t *wanted = json_object();
    bool ok = true;
    for (size_t i = 0; ok && i < import->inventory.count; i++) {
        const TensorSpec *item = &import->inventory.items[i];
        const TensorName name = import_name(import, item->name);
        const char *stored = names_find(source->weights, name.text);
        json_object_set_new(wanted, stored ? stored : name.text, json_null());
        ok = item->role == ROLE_ADAPTER || source_has(source, name.text) ||
             fail_input(error, "%s has no tensor %s", source->name, name.text);
    }
    Archive *const archives[] = {&source->files, &source->trained};
    for (size_t a = 0; a < COUNT_OF(archives); a++) {
        for (size_t i = 0; ok && i < archives[a]->tensor_count; i++) {
            const char *name = archives[a]->tensors[i].name;
            ok = json_object_get(wanted, name) ||
                 check_unwanted_tensor(import, archives[a], name, error);
        }
    }
    const char *copy;
    json_t *original;
    json_object_foreach (source->copies, copy, original)
        ok = ok && check_unwanted_tensor(import, &source->files, copy, error);
    json_decref(wanted);
    return ok;
}

bool import_match(Import *import, WeightSource *source, const Recipe *recipe, bool keeps_mtp,
                  Error *error) {
    *import =
        (Import){source, &recipe->model, count_layers(source, recipe->model.num_hidden_layers),
                 count_experts(source, recipe->model.model_type),
                 same_adapters(&recipe->lora, &source->recipe.lora)};
    import->has_mtp =
        mtp_layer_count(&recipe->engine) || (keeps_mtp && recipe->model.num_nextn_predict_layers &&
                                             has_layer(source, import->source_layers));
    import->inventory = inventory_of(recipe, import->has_mtp);
    import->keeps_adapters |= adapter_is_continued(&source->adapter, recipe, &import->inventory);
    return check_names(import, error);
}

void import_free(Import *import) {
    free(import->inventory.items);
    string_list_free(&import->extras);
    *import = (Import){0};
}

bool import_truncates(const Import *import) {
    return import->model->num_hidden_layers < import->source_layers ||
           import->model->n_routed_experts < import->source_experts;
}

bool import_is_mtp(const Import *import, const char *name) {
    return name_layer(name, NULL) >= import->model->num_hidden_layers;
}

static void note_adapters(const Import *import, const Notes *notes) {
    const WeightSource *source = import->source;
    const PeftAdapter *adapter = &source->adapter;
    if (source->recipe.lora.rank && !import->keeps_adapters)
        note(notes, "merging the run's adapters into its weights");
    if (!adapter->config)
        return;
    const char *base = adapter->has_own_folder ? source->files.folder.name : "its folder";
    if (import->keeps_adapters)
        note(notes, "continuing the PEFT adapter in %s, on the weights in %s", source->name, base);
    else
        note(notes, "merging the PEFT adapter in %s into the weights in %s", source->name, base);
    if (import->keeps_adapters && json_get_number(adapter->config, "lora_dropout") > 0)
        note(notes, "the adapter's lora_dropout is not applied, since Moxie has no dropout");
}

static void note_format(const Import *import, const Notes *notes) {
    const WeightSource *source = import->source;
    long long vision = 0;
    for (size_t i = 0; i < source->files.tensor_count; i++)
        vision += name_is_vision_tensor(source->files.tensors[i].name);
    if (vision)
        note(notes, "reading only the text model, and leaving out the vision tower's %lld tensors",
             vision);
    char *method = quantization_describe(&source->quantization);
    if (source->quantization.is_decoded && !source->step)
        note(notes,
             "decoding the quantized weights (%s); activations are not quantized, and an "
             "export is BF16 by default",
             method);
    free(method);
    const long long before = source_vocab_size(source), size = import->model->vocab_size;
    if (before && size > before)
        note(notes,
             "growing the vocabulary from %lld to %lld tokens; each new row of the "
             "embedding and the output head starts as the mean of the others",
             before, size);
}

void import_note(const Import *import, const Notes *notes) {
    const WeightSource *source = import->source;
    const ModelConfig *model = import->model;
    const long long layers = model->num_hidden_layers, depths = model->num_nextn_predict_layers;
    if (layers < import->source_layers)
        note(notes, "leaving out %lld of the weights' %lld layers, from layer %lld on%s",
             import->source_layers - layers, (long long)import->source_layers, layers,
             import->has_mtp ? ", but keeping multi-token prediction" : "");
    if (has_layer(source, import->source_layers + depths))
        note(notes,
             "leaving out the weights' multi-token prediction from layer %lld on, since "
             "model.num_nextn_predict_layers is %lld",
             import->source_layers + depths, depths);
    if (model->n_routed_experts < import->source_experts)
        note(notes, "taking the first %lld of each layer's %lld experts",
             (long long)model->n_routed_experts, (long long)import->source_experts);
    if (source->best_step && source->best_step != source->step)
        note(notes, "step %lld had a lower validation loss; `moxie export --step %lld` exports it",
             (long long)source->best_step, (long long)source->best_step);
    if (source->step && model_has_indexer(model) &&
        dsa_phase_at(&source->recipe.engine, source->step) != PHASE_SPARSE)
        note(notes,
             "at step %lld the run still used dense attention, so its indexer may not be ready for "
             "sparse attention",
             (long long)source->step);
    note_adapters(import, notes);
    note_format(import, notes);
    if (!source->step)
        note_latent_epsilon(model, notes);
}

void note_latent_epsilon(const ModelConfig *model, const Notes *notes) {
    if (model->latent_norm_eps != TRANSFORMERS_LATENT_EPS)
        note(notes,
             "model.latent_norm_eps is %s; vLLM and SGLang use rms_norm_eps for the latent norms, "
             "but transformers always uses 1e-6, so its logits differ",
             format_real(model->latent_norm_eps).text);
}

// Resizes an embedding or output head to the model's vocabulary size, where that is allowed. A
// weight whose row count contradicts the source's own config is left alone, so that the caller
// reports its shape. A weight shrinks only if an adapter saved embeddings of the smaller size.
static void fit_vocabulary(const Import *import, SourceWeight *weight) {
    const WeightSource *source = import->source;
    const int64_t rows = weight->shape.sizes[0], size = import->model->vocab_size,
                  stated = source_stated_vocab_size(source), saved = source->adapter.vocab_size;
    if (weight->shape.rank == 2 && rows > 0 && (!stated || rows == stated || rows == saved) &&
        (rows < size || size == saved))
        weight_resize(weight, size);
}

bool import_find(const Import *import, const char *name, const Shape *shape, SourceWeight *weight,
                 Error *error) {
    if (!weight_find(weight, import->source, import_name(import, name).text,
                     !import->keeps_adapters, error))
        return false;
    if (name_spans_vocabulary(name))
        fit_vocabulary(import, weight);
    if (!shape || shape_equal(weight->shape, *shape))
        return true;
    Shape untruncated = *shape; // a router has one row and one bias per expert
    if (strstr(name, ".mlp.gate."))
        untruncated.sizes[0] = max_i64(untruncated.sizes[0], import->source_experts);
    const EncodedTensor *own = &weight->own;
    return shape_equal(weight->shape, untruncated) ||
           fail_input(error, "%s: %s%s has shape %s, but the model's config needs %s",
                      archive_path(own->archive, own->values),
                      encoded_is_part(own) ? "an expert's matrix in " : "", own->values->name,
                      format_shape(own->shape).text, format_shape(untruncated).text);
}
