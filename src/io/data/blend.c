#include "io/data/blend.h"

#include <math.h>
#include <stdlib.h>

static double weight_of(const RealList *weights, size_t component) {
    return weights->count ? weights->items[component] : 1;
}

Blend blend_create(const RealList *weights) {
    const size_t components = weights->count ? weights->count : 1;
    const Blend blend = {allocate(components + 1, sizeof(int64_t)), components};
    double largest = 0;
    for (size_t i = 0; i < components; i++)
        largest = fmax(largest, weight_of(weights, i));
    double scale = 1; // a power of ten, so that decimal weights become exact integers
    while (largest * scale < 1e12)
        scale *= 10;
    for (size_t i = 0; i < components; i++)
        blend.bounds[i + 1] = blend.bounds[i] + max_i64(1, llround(weight_of(weights, i) * scale));
    return blend;
}

void blend_free(Blend *blend) {
    free(blend->bounds);
    *blend = (Blend){0};
}

double blend_share(const Blend *blend, size_t component) {
    return (double)(blend->bounds[component + 1] - blend->bounds[component]) /
           (double)blend->bounds[blend->components];
}

static int64_t rounded_share(int64_t count, int64_t weight, int64_t total) {
    return (int64_t)(((__int128)count * weight + total / 2) / total);
}

size_t blend_find(const Blend *blend, int64_t *index) {
    size_t low = 0, high = blend->components;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        const int64_t weight = blend->bounds[middle] - blend->bounds[low],
                      total = blend->bounds[high] - blend->bounds[low],
                      before = rounded_share(*index, weight, total);
        // The sample belongs to the first half if it raises that half's rounded share of the
        // samples.
        const bool in_first_half = rounded_share(*index + 1, weight, total) > before;
        *index = in_first_half ? before : *index - before;
        *(in_first_half ? &high : &low) = middle;
    }
    return low;
}
