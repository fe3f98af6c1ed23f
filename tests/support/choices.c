#include "support/choices.h"

#include <float.h>
#include <pthread.h>

#include "engine/backend/cpu/scores.h"
#include "engine/backend/device.h"
#include "engine/backend/ref/internal.h"
#include "support/check.h"

typedef enum { KEYS, EXPERTS, TOPK_INDICES, RELU, KINDS } Kind;
static const char *const KIND_NAMES[KINDS] = {"keys", "experts", "top-k indices",
                                              "a side of the ReLU"};

typedef struct {
    float *inputs;
    int32_t *choice;
    int64_t input_count, choice_count;
} Record;

static struct {
    enum { IDLE, RECORDING, REPLAYING, WATCHING } mode;
    double drift;
    Record *records[KINDS]; // in the order of their first inputs, once they are replayed
    size_t counts[KINDS];
    _Atomic long found[KINDS], flips[KINDS], near_ties;
} recorder;

static pthread_mutex_t recorder_lock = PTHREAD_MUTEX_INITIALIZER;

// ---- The record

static int by_first_input(const void *a, const void *b) {
    const float x = ((const Record *)a)->inputs[0], y = ((const Record *)b)->inputs[0];
    return (x > y) - (x < y);
}

void forget_choices(void) {
    for (Kind kind = 0; kind < KINDS; kind++) {
        if (recorder.flips[kind])
            printf("%ld of %ld replayed choices of %s had flipped at near ties\n",
                   recorder.flips[kind], recorder.found[kind], KIND_NAMES[kind]);
        for (size_t i = 0; i < recorder.counts[kind]; i++) {
            free(recorder.records[kind][i].inputs);
            free(recorder.records[kind][i].choice);
        }
        free(recorder.records[kind]);
    }
    memset(&recorder, 0, sizeof recorder);
}

void record_choices(double drift) {
    forget_choices();
    recorder.mode = RECORDING;
    recorder.drift = drift;
}

void replay_choices(void) {
    CHECK(recorder.mode == RECORDING, "no choices are being recorded");
    for (Kind kind = 0; kind < KINDS; kind++) {
        if (recorder.counts[kind])
            qsort(recorder.records[kind], recorder.counts[kind], sizeof(Record), by_first_input);
    }
    recorder.mode = REPLAYING;
}

const char *seed_without_near_ties(void (*run)(const char *seed)) {
    for (long long seed = test_seed(); seed < test_seed() + 50; seed++) {
        const char *setting = text_of("train.seed=%lld", seed);
        forget_choices();
        recorder.mode = WATCHING;
        recorder.drift = FP32_DRIFT / 10; // a step or two drift little
        run(setting);
        recorder.mode = IDLE;
        if (!recorder.near_ties)
            return setting;
    }
    fail_test(__FILE__, __LINE__, "every seed meets a near tie, so the run must be shorter");
}

static void *copy_of(const void *values, int64_t count, size_t size) {
    return memcpy(allocate((size_t)count, size), values, (size_t)count * size);
}

static double length_of(const float *values, int64_t count) {
    double squares = 0;
    for (int64_t i = 0; i < count; i++)
        squares += (double)values[i] * values[i];
    return sqrt(squares);
}

static const Record *nearest_record(Kind kind, const Record *own) {
    const Record *records = recorder.records[kind], *nearest = NULL;
    const double reach = recorder.drift * length_of(own->inputs, own->input_count);
    size_t first = 0;
    for (size_t end = recorder.counts[kind]; first < end;) {
        const size_t middle = (first + end) / 2;
        if (records[middle].inputs[0] < own->inputs[0] - reach)
            first = middle + 1;
        else
            end = middle;
    }
    double least = reach * reach;
    for (size_t r = first;
         r < recorder.counts[kind] && records[r].inputs[0] <= own->inputs[0] + reach; r++) {
        if (records[r].input_count != own->input_count ||
            records[r].choice_count != own->choice_count)
            continue;
        double squares = 0;
        for (int64_t i = 0; i < own->input_count && squares <= least; i++)
            squares += pow((double)records[r].inputs[i] - own->inputs[i], 2);
        if (squares <= least) {
            least = squares;
            nearest = &records[r];
        }
    }
    return nearest;
}

static bool has(const int32_t *choice, int64_t count, int64_t item) {
    for (int64_t i = 0; i < count; i++) {
        if (choice[i] == item)
            return true;
    }
    return false;
}

static bool same_set(const int32_t *a, const int32_t *b, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        if (a[i] != b[i] && !(has(b, count, a[i]) && has(a, count, b[i])))
            return false;
    }
    return true;
}

// Records a choice, or looks it up. Returns the recorded choice if it differs, and otherwise NULL.
static const int32_t *other_choice(Kind kind, Record own) {
    if (recorder.mode == RECORDING) {
        own.inputs = copy_of(own.inputs, own.input_count, sizeof *own.inputs);
        own.choice = copy_of(own.choice, own.choice_count, sizeof *own.choice);
        pthread_mutex_lock(&recorder_lock);
        recorder.records[kind] = grow(recorder.records[kind], recorder.counts[kind], sizeof own);
        recorder.records[kind][recorder.counts[kind]++] = own;
        pthread_mutex_unlock(&recorder_lock);
        return NULL;
    }
    const Record *record = nearest_record(kind, &own);
    recorder.found[kind] += record != NULL;
    if (!record || same_set(own.choice, record->choice, own.choice_count))
        return NULL;
    recorder.flips[kind]++;
    return record->choice;
}

static bool takes_part(const Device *device) {
    return recorder.mode != IDLE && !device->arena.dry;
}

// A copy in host memory, with BF16 widened. The caller frees its data.
static Tensor fetch(Device *device, Tensor tensor) {
    if (!tensor_present(tensor))
        return tensor;
    Tensor copy = {allocate((size_t)tensor_elements(tensor), sizeof(float)), tensor.dtype,
                   tensor.rows, tensor.cols, tensor.cols};
    device_read(device, copy.data, tensor);
    if (tensor.dtype == DTYPE_BF16) {
        widen_to_f32((float *)copy.data, DTYPE_BF16, tensor_elements(tensor));
        copy.dtype = DTYPE_F32;
    }
    return copy;
}

// ---- The indexer

static IndexerTopkArgs fetch_index(Device *device, IndexerTopkArgs index) {
    index.selection = fetch(device, index.selection);
    index.queries = fetch(device, index.queries);
    index.keys = fetch(device, index.keys);
    index.weights = fetch(device, index.weights);
    index.causal_mask.starts = fetch(device, index.causal_mask.starts);
    return index;
}

static void free_index(const IndexerTopkArgs *index) {
    free(index->selection.data);
    free(index->queries.data);
    free(index->keys.data);
    free(index->weights.data);
    free(index->causal_mask.starts.data);
}

// One head of a query against one key.
typedef struct {
    float *query;
    const float *key;
    double dot, key_length;
    double most; // the largest possible dot product of vectors of these lengths
} DotProduct;

static DotProduct dot_product_of(const IndexerTopkArgs *index, int64_t t, int64_t head,
                                 int64_t key) {
    const int64_t width = index->keys.cols;
    DotProduct p = {tensor_at(index->queries, t, head * width), tensor_at(index->keys, key, 0)};
    double query_squares = 0, key_squares = 0;
    for (int64_t i = 0; i < width; i++) {
        p.dot += (double)p.query[i] * p.key[i];
        query_squares += (double)p.query[i] * p.query[i];
        key_squares += (double)p.key[i] * p.key[i];
    }
    p.key_length = sqrt(key_squares);
    p.most = sqrt(query_squares) * p.key_length;
    return p;
}

static bool is_near_zero(const DotProduct *p) {
    return fabs(p->dot) < recorder.drift * p->most;
}

// A key's score, and how far drift can move it: not at all if the ReLU firmly makes it 0.
typedef struct {
    double value, slack;
} Score;

static Score score_of_key(const IndexerTopkArgs *index, int64_t t, int64_t key) {
    Score score = {0};
    for (int64_t head = 0; head < index->weights.cols; head++) {
        const DotProduct p = dot_product_of(index, t, head, key);
        const double weight = get(index->weights, t, head);
        score.value += weight * fmax(0, p.dot);
        if (p.dot > 0 || is_near_zero(&p))
            score.slack += recorder.drift * p.most *
                           length_of(tensor_at(index->weights, t, 0), index->weights.cols);
    }
    return score;
}

// Whether drift could put query t's key `left_out` in the place of a key that it chose.
static bool could_replace_one(const IndexerTopkArgs *index, int64_t t, int64_t left_out) {
    const Score other = score_of_key(index, t, left_out);
    for (int64_t i = 0; i < index->selection.cols; i++) {
        const Score chosen = score_of_key(index, t, *index_at(index->selection, t, i));
        if (fabs(chosen.value - other.value) < chosen.slack + other.slack)
            return true;
    }
    return false;
}

// Keys count from the start of their document, which layouts put in different rows.
static void replay_keys(const IndexerTopkArgs *index, int64_t t, const int32_t *own,
                        const int32_t *recorded) {
    const int64_t start = causal_mask_start(&index->causal_mask, t), top_k = index->selection.cols;
    for (int64_t in = 0; in < top_k; in++) {
        if (has(own, top_k, recorded[in]))
            continue;
        const Score wanted = score_of_key(index, t, start + recorded[in]);
        bool tied = false;
        for (int64_t out = 0; out < top_k; out++) {
            const Score got = score_of_key(index, t, start + own[out]);
            tied |= !has(recorded, top_k, own[out]) &&
                    fabs(got.value - wanted.value) < got.slack + wanted.slack;
        }
        CHECK(tied, "query %lld did not select key %d as the recorded run did, at no near tie",
              (long long)t, recorded[in]);
    }
    for (int64_t i = 0; i < top_k; i++)
        *index_at(index->selection, t, i) = (int32_t)start + recorded[i];
}

// A selection is looked up by its query, its head weights, and the number and mean of its keys.
static void settle_selection(const IndexerTopkArgs *index, int64_t t, int64_t visible) {
    const int64_t start = causal_mask_start(&index->causal_mask, t), top_k = index->selection.cols,
                  width = index->keys.cols, heads = index->weights.cols;
    const int64_t count = heads * width + heads + width + 1;
    float *inputs = allocate((size_t)count, sizeof *inputs), *mean = inputs + heads * (width + 1);
    int32_t *own = allocate((size_t)top_k, sizeof *own);
    memcpy(inputs, tensor_at(index->queries, t, 0), (size_t)(heads * width) * sizeof *inputs);
    memcpy(inputs + heads * width, tensor_at(index->weights, t, 0), (size_t)heads * sizeof *inputs);
    for (int64_t s = start; s < start + visible; s++) {
        const float *key = tensor_at(index->keys, s, 0);
        for (int64_t i = 0; i < width; i++)
            mean[i] += key[i] / (float)visible;
    }
    inputs[count - 1] = logf((float)visible);
    for (int64_t i = 0; i < top_k; i++)
        own[i] = *index_at(index->selection, t, i) - (int32_t)start;
    const int32_t *recorded = other_choice(KEYS, (Record){inputs, own, count, top_k});
    if (recorded)
        replay_keys(index, t, own, recorded);
    free(own);
    free(inputs);
}

static void watch_selection(const IndexerTopkArgs *index, int64_t t, int64_t visible) {
    const int64_t start = causal_mask_start(&index->causal_mask, t);
    for (int64_t s = start; s < start + visible; s++)
        recorder.near_ties += !has(index_at(index->selection, t, 0), index->selection.cols, s) &&
                              could_replace_one(index, t, s);
}

void __real_op_indexer_topk(Device *device, const IndexerTopkArgs *args);
void __wrap_op_indexer_topk(Device *device, const IndexerTopkArgs *args) {
    __real_op_indexer_topk(device, args);
    if (!takes_part(device))
        return;
    const IndexerTopkArgs index = fetch_index(device, *args);
    for (int64_t t = 0; t < index.queries.rows; t++) {
        const int64_t visible = count_keys((Tensor){0}, &index.causal_mask, t);
        if (visible > index.selection.cols)
            (recorder.mode == WATCHING ? watch_selection : settle_selection)(&index, t, visible);
    }
    device_write(device, args->selection, index.selection.data);
    free_index(&index);
}

// The op does not report which side of the ReLU it takes. So this moves the query along the key,
// just until the dot product is on the recorded side in any order of summation.
static void settle_relu(const DotProduct *p, int64_t width) {
    float *inputs = allocate(2 * (size_t)width, sizeof *inputs);
    memcpy(inputs, p->query, (size_t)width * sizeof *inputs);
    memcpy(inputs + width, p->key, (size_t)width * sizeof *inputs);
    int32_t side = p->dot > 0 ? 1 : -1;
    if (other_choice(RELU, (Record){inputs, &side, 2 * width, 1}))
        side = -side;
    const double shortfall = fmax(0, 4 * FLT_EPSILON * p->most - side * p->dot);
    for (int64_t i = 0; i < width; i++)
        p->query[i] += (float)(side * shortfall * p->key[i] / (p->key_length * p->key_length));
    free(inputs);
}

void __real_op_index_loss(Device *device, const IndexLossArgs *args);
void __wrap_op_index_loss(Device *device, const IndexLossArgs *args) {
    if (takes_part(device) && args->index.queries.dtype == DTYPE_F32) {
        IndexerTopkArgs index = args->index;
        index.selection = args->attention.selection;
        index = fetch_index(device, index);
        const int64_t heads = index.weights.cols;
        for (int64_t t = 0; t < index.queries.rows; t++) {
            const int64_t keys = count_keys(index.selection, &index.causal_mask, t);
            for (int64_t i = 0; i < keys * heads; i++) {
                const DotProduct p =
                    dot_product_of(&index, t, i % heads,
                                   key_at(index.selection, &index.causal_mask, t, i / heads));
                if (is_near_zero(&p) && recorder.mode == WATCHING)
                    recorder.near_ties++;
                else if (is_near_zero(&p))
                    settle_relu(&p, index.keys.cols);
            }
        }
        device_write(device, args->index.queries, index.queries.data);
        free_index(&index);
    }
    __real_op_index_loss(device, args);
}

// ---- The router

void __real_op_route(Device *device, const RouteArgs *args);
void __real_op_topk_indices(Device *device, const TopkIndicesArgs *args);

static void choose_experts(Device *device, Kind kind, const RouteArgs *args) {
    if (kind == EXPERTS)
        __real_op_route(device, args);
    else
        __real_op_topk_indices(device, &(TopkIndicesArgs){args->experts, args->logits});
}

// The op also weights and sorts its choices, so it must make the recorded choice itself. This
// nudges token t's logits towards it, in steps that double from one last bit up to the drift.
static void replay_experts(Device *device, Kind kind, const RouteArgs *args, const RouteArgs *host,
                           int64_t t, const int32_t *recorded) {
    const int64_t experts = host->logits.cols, count = host->experts.cols;
    float *logits = tensor_at(host->logits, t, 0);
    int32_t *own = tensor_at(host->experts, t, 0);
    const double size = length_of(logits, experts);
    for (int doublings = 0; !same_set(own, recorded, count); doublings++) {
        const double step = ldexp(FLT_EPSILON / 4, doublings);
        CHECK(step < recorder.drift,
              "token %lld has other %s than in the recorded run, at no near tie", (long long)t,
              KIND_NAMES[kind]);
        for (int64_t e = 0; e < experts; e++)
            logits[e] += (float)(step * size * (has(recorded, count, e) - has(own, count, e)));
        device_write(device, tensor_rows(args->logits, t, 1), logits);
        choose_experts(device, kind, args);
        device_read(device, own, tensor_rows(args->experts, t, 1));
    }
}

static void watch_experts(const RouteArgs *host, int64_t t) {
    const Scores scores = scores_of(host, t);
    double worst_chosen = INFINITY, best_other = -INFINITY;
    for (int64_t e = 0; e < host->logits.cols; e++) {
        const double score = score_at(&scores, e) + get(host->bias, 0, e);
        if (has(index_at(host->experts, t, 0), host->experts.cols, e))
            worst_chosen = fmin(worst_chosen, score);
        else
            best_other = fmax(best_other, score);
    }
    recorder.near_ties += worst_chosen - best_other < recorder.drift;
}

// A token's choice is looked up by its logits and the bias.
static void settle_experts(Device *device, Kind kind, const RouteArgs *args) {
    choose_experts(device, kind, args);
    if (!takes_part(device))
        return;
    const RouteArgs host = {.experts = fetch(device, args->experts),
                            .logits = fetch(device, args->logits),
                            .bias = fetch(device, args->bias),
                            .rule = args->rule};
    const int64_t experts = host.logits.cols;
    float *inputs = allocate(2 * (size_t)experts, sizeof *inputs);
    for (int64_t t = 0; t < host.logits.rows; t++) {
        if (recorder.mode == WATCHING) {
            watch_experts(&host, t);
            continue;
        }
        for (int64_t e = 0; e < experts; e++) {
            inputs[e] = (float)get(host.logits, t, e);
            inputs[experts + e] = (float)get(host.bias, 0, e);
        }
        const int32_t *recorded = other_choice(
            kind, (Record){inputs, index_at(host.experts, t, 0), 2 * experts, host.experts.cols});
        if (recorded)
            replay_experts(device, kind, args, &host, t, recorded);
    }
    free(inputs);
    free(host.experts.data);
    free(host.logits.data);
    free(host.bias.data);
}

void __wrap_op_route(Device *device, const RouteArgs *args) {
    settle_experts(device, EXPERTS, args);
}

void __wrap_op_topk_indices(Device *device, const TopkIndicesArgs *args) {
    settle_experts(device, TOPK_INDICES,
                   &(RouteArgs){.experts = args->experts, .logits = args->logits});
}
