#include "run/hf/export_plan.h"

#include <stdio.h>
#include <stdlib.h>

#include "run/hf/config_file.h"
#include "run/hf/peft.h"

// FP8 is too coarse to keep the small changes that training makes, so a run or a model with an
// adapter gives it only if asked.
static Dtype usual_type(const Weight *weight) {
    const WeightSource *source = weight->source;
    if (!weight->former.is_known)
        return source->recipe.precision == PRECISION_FP32 ? DTYPE_F32 : DTYPE_BF16;
    return (source->step || source->adapter.config) && weight->former.dtype == DTYPE_E4M3
               ? DTYPE_BF16
               : weight->former.dtype;
}

static Dtype choose_type(ExportPrecision precision, bool was_fp8, const Weight *weight,
                         TensorRole role) {
    if (precision == EXPORT_FP32 || (precision == EXPORT_AUTO && role == ROLE_ADAPTER))
        return DTYPE_F32;
    if (precision == EXPORT_AUTO || role == ROLE_ROUTER_BIAS)
        return usual_type(weight);
    if (precision == EXPORT_FP8 && was_fp8 && weight->former.is_known)
        return weight->former.dtype;
    return precision == EXPORT_FP8 && role == ROLE_PROJECTION ? DTYPE_E4M3 : DTYPE_BF16;
}

// A router bias is large beside the differences that decide a choice, so it is never rounded.
static bool spare_bias(Packed *bias, Error *error) {
    const int64_t count = shape_elements(bias->shape);
    float *values = allocate((size_t)count, 2 * sizeof *values), *rounded = values + count;
    const bool ok = weight_read(&bias->weight, box_of_shape(bias->shape), values, error);
    memcpy(rounded, values, (size_t)count * sizeof *values);
    narrow_from_f32(rounded, bias->dtype, count);
    widen_to_f32(rounded, bias->dtype, count);
    bool is_exact = bias->weight.former.is_known;
    for (int64_t i = 0; i < count; i++)
        is_exact &= f32_bits(values[i]) == f32_bits(rounded[i]);
    bias->dtype = is_exact ? bias->dtype : DTYPE_F32;
    free(values);
    return ok;
}

static bool is_wanted(const ExportPlan *plan, const Listed *item) {
    if (plan->request->adapters != ADAPTERS_PEFT)
        return item->role != ROLE_ADAPTER;
    return item->role == ROLE_ADAPTER && !import_is_mtp(&plan->import, item->name);
}

// By the tensors, since a config may have kept a quantization_config that no longer holds.
static bool came_as_fp8(const ExportPlan *plan, bool *was_fp8, Error *error) {
    const Inventory *inventory = &plan->import.inventory;
    *was_fp8 = false;
    for (size_t i = 0; plan->request->precision == EXPORT_FP8 && i < inventory->count; i++) {
        const Listed *item = &inventory->items[i];
        Weight weight;
        if (item->role != ROLE_PROJECTION)
            continue;
        if (!import_find(&plan->import, item->name, &item->shape, &weight, error))
            return false;
        *was_fp8 |= weight.former.dtype == DTYPE_E4M3;
    }
    return true;
}

static bool list_tensors(ExportPlan *plan, Error *error) {
    const Import *import = &plan->import;
    const ExportPrecision precision = plan->request->precision;
    const bool is_peft = plan->request->adapters == ADAPTERS_PEFT;
    bool was_fp8;
    if (!came_as_fp8(plan, &was_fp8, error))
        return false;
    Weight weight;
    for (size_t i = 0; i < import->inventory.count; i++) {
        const Listed *item = &import->inventory.items[i];
        if (!is_wanted(plan, item))
            continue;
        if (!import_find(import, item->name, &item->shape, &weight, error))
            return false;
        pack_add(&plan->pack, string_format("%s%s", is_peft ? PEFT_PREFIX : "", item->name),
                 &weight, item->shape, choose_type(precision, was_fp8, &weight, item->role));
        Packed *packed = &plan->pack.items[plan->pack.count - 1];
        packed->order = rope_order_of(import->model, item->name);
        if (item->role == ROLE_ROUTER_BIAS && !spare_bias(packed, error))
            return false;
    }
    for (size_t i = 0; !is_peft && i < import->extras.count; i++) {
        const char *name = import->extras.items[i];
        if (!import_find(import, name, NULL, &weight, error))
            return false;
        pack_add(&plan->pack, string_copy(name), &weight, weight.own.values->shape,
                 name_of_original(name) ? choose_type(precision, was_fp8, &weight, ROLE_PLAIN)
                                        : weight.own.values->dtype);
    }
    return true;
}

// PEFT reads only one file.
static void divide_into_shards(ExportPlan *plan) {
    const bool is_peft = plan->request->adapters == ADAPTERS_PEFT;
    plan->shards = allocate(plan->pack.count, sizeof *plan->shards);
    PlannedShard *last = NULL;
    for (const Packed *item = plan->pack.items; item < plan->pack.items + plan->pack.count;
         item++) {
        const int64_t bytes = packed_bytes(item);
        if (!last || (!is_peft && last->bytes + bytes > plan->request->shard_bytes)) {
            last = &plan->shards[plan->shard_count++];
            last->items = item;
        }
        last->count++;
        last->bytes += bytes;
        plan->bytes += bytes;
    }
    for (size_t i = 0; i < plan->shard_count; i++) {
        PlannedShard *shard = &plan->shards[i];
        shard->is_own = i % (size_t)plan->comm->size == (size_t)plan->comm->rank;
        if (plan->shard_count == 1)
            snprintf(shard->file, sizeof shard->file, "%s", is_peft ? PEFT_WEIGHTS : MODEL_FILE);
        else
            snprintf(shard->file, sizeof shard->file, "model-%05zu-of-%05zu.safetensors", i + 1,
                     plan->shard_count);
    }
}

static bool verify_own_shards(const ExportPlan *plan, Error *error) {
    bool ok = true;
    for (const PlannedShard *s = plan->shards; s < plan->shards + plan->shard_count; s++) {
        for (size_t i = 0; ok && s->is_own && i < s->count; i++)
            ok = weight_verify(&s->items[i].weight, box_of_shape(s->items[i].shape), error);
    }
    return ok;
}

static void forget_tensors(ExportPlan *plan) {
    import_free(&plan->import);
    pack_free(&plan->pack);
    free(plan->shards);
    plan->shards = NULL;
    plan->shard_count = 0;
    plan->bytes = 0;
}

static bool plan_from(void *context, WeightSource *source, Error *error) {
    ExportPlan *plan = context;
    const AdapterForm adapters = plan->request->adapters;
    forget_tensors(plan);
    if (adapters != ADAPTERS_MERGED && !source->recipe.lora.rank)
        return fail_input(error, "--adapters needs a LoRA run, which %s is not", source->name);
    if (adapters == ADAPTERS_PEFT && peft_base(source) &&
        strcmp(peft_base(source), plan->request->folder) == 0)
        return fail_input(
            error, "%s has the model that these adapters need; export them to another folder",
            plan->request->folder);
    if (adapters == ADAPTERS_PEFT && !peft_check_targets(&source->recipe, error))
        return false;
    plan->recipe = *plan->request->recipe;
    plan->recipe.lora = adapters == ADAPTERS_MERGED ? (LoraSettings){0} : source->recipe.lora;
    if (!import_match(&plan->import, source, &plan->recipe, true, error) ||
        !list_tensors(plan, error))
        return false;
    if (!plan->pack.count)
        return fail_input(error, "none of the layers that are kept has an adapter");
    divide_into_shards(plan);
    return verify_own_shards(plan, error);
}

static void note_types(const ExportPlan *plan, const Notes *notes) {
    bool widened = false, rounded = false;
    for (const Packed *item = plan->pack.items; item < plan->pack.items + plan->pack.count;
         item++) {
        widened |= item->weight.former.dtype == DTYPE_E4M3 && item->dtype != DTYPE_E4M3;
        rounded |= !weight_is_original(&item->weight) && item->dtype != DTYPE_F32;
    }
    if (widened)
        note(notes, "weights that came as FP8 go out as BF16, which keeps more of what was "
                    "learned; --precision fp8 quantises them again");
    else if (rounded && plan->source.recipe.precision == PRECISION_FP32)
        note(notes, "the weights are rounded to the types that they came in; --precision fp32 "
                    "keeps them as they were trained");
}

bool export_plan(ExportPlan *plan, const ExportRequest *request, Comm *comm, const Notes *notes,
                 Error *error) {
    *plan = (ExportPlan){request, comm};
    if (request->adapters == ADAPTERS_PEFT && request->precision == EXPORT_FP8)
        return fail_input(error, "PEFT's adapters cannot be FP8; merge them, or choose bf16");
    const SourceRequest wanted = {request->recipe->model_weights, request->step, plan_from, plan};
    if (!config_file_check(&request->recipe->model, error) ||
        !source_open(&plan->source, wanted, comm, notes, error))
        return false;
    import_note(&plan->import, notes);
    if (plan->source.step)
        note_latent_epsilon(&request->recipe->model, notes);
    if (request->precision == EXPORT_AUTO)
        note_types(plan, notes);
    return true;
}

void export_plan_free(ExportPlan *plan) {
    forget_tensors(plan);
    source_close(&plan->source);
}
