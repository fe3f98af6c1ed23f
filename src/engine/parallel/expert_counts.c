#include "engine/parallel/expert_counts.h"

#include <math.h>

#include "engine/comm/collectives.h"

// The chance that `drawn` of `total` items are all outside a set of `count`.
static double chance_to_miss(int64_t count, int64_t drawn, int64_t total) {
    double chance = 1;
    for (int64_t i = 0; i < drawn; i++)
        chance *= (double)max_i64(total - count - i, 0) / (double)(total - i);
    return chance;
}

static double log_choices(int64_t n, int64_t k) {
    int sign;
    return lgamma_r((double)n + 1, &sign) - lgamma_r((double)k + 1, &sign) -
           lgamma_r((double)(n - k) + 1, &sign);
}

// As if a token kept its groups at random, and then chose at random within them.
double even_share(const ModelConfig *c, int64_t count) {
    const int64_t groups = c->n_group, kept = c->topk_group, size = c->n_routed_experts / groups;
    const int64_t spanned = ceil_div(count, size);
    double share = 0;
    for (int64_t met = max_i64(1, spanned + kept - groups); met <= min_i64(spanned, kept); met++)
        share += exp(log_choices(spanned, met) + log_choices(groups - spanned, kept - met) -
                     log_choices(groups, kept)) *
                 (1 - chance_to_miss(count * met / spanned, c->num_experts_per_tok, kept * size));
    return share;
}

// A rank's counts: its rows for each domain, its rows for each rank, and its slots on each rank.
typedef enum { DOMAIN_ROWS, RANK_ROWS, RANK_SLOTS } Count;

static int domains_of(const Dispatcher *d) {
    return d->ranks.size / d->domain;
}

static int64_t counts_each(const Dispatcher *d) {
    return domains_of(d) + 2 * (int64_t)d->ranks.size;
}

int64_t traffic_table_size(const Dispatcher *d) {
    return d->ranks.size * counts_each(d);
}

static int32_t *counts_of(const Dispatcher *d, int source, Count count) {
    return d->counts + source * counts_each(d) +
           (count == DOMAIN_ROWS ? 0 : domains_of(d) + (count == RANK_SLOTS) * d->ranks.size);
}

static void count_own(Dispatcher *d, Tensor experts, Count count) {
    const int64_t total = d->config->n_routed_experts,
                  places = count == DOMAIN_ROWS ? domains_of(d) : d->ranks.size;
    const int64_t buckets = count == RANK_SLOTS ? total : places, step = buckets / places;
    const ArenaMark mark = scratch_mark(d->device);
    const Tensor offsets = scratch_tensor(d->device, "dispatch counts", DTYPE_I32, 1, buckets + 1);
    op_sort_choices(d->device, &(SortChoicesArgs){.offsets = offsets,
                                                  .experts = experts,
                                                  .experts_each = total / buckets});
    device_read(d->device, d->offsets, offsets);
    device_release(d->device, mark);
    for (int64_t i = 0; i < places; i++)
        counts_of(d, d->ranks.index, count)[i] = d->offsets[(i + 1) * step] - d->offsets[i * step];
}

// A dry pass is told only zeros, so it takes the routing to be even.
static void assume_even(Dispatcher *d, int64_t tokens) {
    const int64_t each = d->config->n_routed_experts / d->ranks.size;
    if (d->assumed.tokens == tokens)
        return;
    d->assumed.tokens = tokens;
    d->assumed.domain_rows = lround((double)tokens * even_share(d->config, each * d->domain));
    d->assumed.rank_rows = lround((double)tokens * even_share(d->config, each));
}

// Both are places among all the expert ranks.
static int64_t rows_between(const Dispatcher *d, const Hop *hop, int from, int to) {
    if (d->device->arena.dry)
        return hop->between_domains ? d->assumed.domain_rows : domains_of(d) * d->assumed.rank_rows;
    if (hop->between_domains)
        return counts_of(d, from, DOMAIN_ROWS)[to / d->domain];
    int64_t rows = 0;
    for (int source = from % d->domain; source < d->ranks.size; source += d->domain)
        rows += counts_of(d, source, RANK_ROWS)[to];
    return rows;
}

static int place_of(const Dispatcher *d, const Hop *hop, int rank, int member) {
    return hop->between_domains ? member * d->domain + rank % d->domain
                                : rank - rank % d->domain + member;
}

static int64_t slots_on(const Dispatcher *d, int rank) {
    if (d->device->arena.dry)
        return d->assumed.tokens * d->config->num_experts_per_tok;
    int64_t slots = 0;
    for (int source = 0; source < d->ranks.size; source++)
        slots += counts_of(d, source, RANK_SLOTS)[rank];
    return slots;
}

// The greatest share of its capacity that any buffer of any rank would need.
static double fullness(const Dispatcher *d) {
    const int distinct = d->device->arena.dry ? 1 : d->ranks.size;
    double most = 0;
    for (int rank = 0; rank < distinct; rank++) {
        most = fmax(most, (double)slots_on(d, rank) / (double)d->slot_capacity);
        for (const Hop *hop = d->hops; hop < d->hops + d->hop_count; hop++) {
            int64_t sent = 0, received = 0;
            for (int member = 0; member < hop->group.size; member++) {
                sent += rows_between(d, hop, rank, place_of(d, hop, rank, member));
                received += rows_between(d, hop, place_of(d, hop, rank, member), rank);
            }
            most = fmax(most, (double)max_i64(sent, received) / (double)hop->capacity);
        }
    }
    return most;
}

Range traffic_agree(Dispatcher *d, Tensor experts, int64_t first) {
    static const double MARGIN = 0.97; // so that a second try nearly always fits
    Range tokens = {first, experts.rows - first};
    if (d->dry_overflow && first == 0)
        tokens.count = ceil_div(tokens.count, 2);
    for (;;) {
        for (Count count = DOMAIN_ROWS; count <= RANK_SLOTS; count++)
            count_own(d, tensor_rows(experts, tokens.first, tokens.count), count);
        if (!d->comm->uncounted)
            comm_all_gather(d->comm, d->ranks, d->counts,
                            counts_each(d) * (int64_t)sizeof *d->counts);
        if (d->device->arena.dry)
            assume_even(d, tokens.count);
        const double full = fullness(d);
        if (full <= 1)
            return tokens;
        REQUIRE(tokens.count > 1);
        tokens.count = max_i64(1, (int64_t)(MARGIN * (double)tokens.count / full));
    }
}

int64_t traffic_to(const Dispatcher *d, const Hop *hop, int member) {
    return rows_between(d, hop, d->ranks.index, place_of(d, hop, d->ranks.index, member));
}

int64_t traffic_from(const Dispatcher *d, const Hop *hop, int member) {
    return rows_between(d, hop, place_of(d, hop, d->ranks.index, member), d->ranks.index);
}

int64_t traffic_slots(const Dispatcher *d) {
    return slots_on(d, d->ranks.index);
}
