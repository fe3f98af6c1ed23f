#include "plan/cuts.h"

#include <math.h>
#include <stdlib.h>

#include "backend/ops.h"
#include "plan/plan.h"

enum {
    WIDTH_RUNGS = 18, // two for each halving
    CUT_VOCABULARY = 32768,
    BYTE_VOCABULARY = 256,
    SHORT_SEQUENCE = 1024,
    SHORTEST_SEQUENCE = 128,
};

static const char *const AXIS_KEYS[AXES] = {"parallel.tp", "parallel.cp", "parallel.pp",
                                            "parallel.ep", "parallel.vp"};

static Sizes sizes_of(const Recipe *r) {
    const ParallelSettings *p = &r->parallel;
    Chunks chunks;
    const bool given = p->layout && chunks_parse(&chunks, p->layout, r, &(Error){0});
    return (Sizes){{p->tp, p->cp, p->pp, p->ep,
                    p->vp   ? p->vp
                    : given ? max_i64(chunks.count / p->pp, 1)
                            : 1}};
}

static int64_t data_ranks(Sizes s, int64_t devices) {
    return max_i64(devices / (s.n[TP] * s.n[CP] * s.n[PP]), 1);
}

// First by the kinds of parallelism that it keeps, then by its expert ranks, which cut the most.
static double likeness(const Cuts *c, Sizes s, Sizes wanted) {
    double score = (double)s.n[EP] / (double)wanted.n[EP] / 2 + (data_ranks(s, c->devices) > 1);
    for (Axis axis = 0; axis < VP; axis++) {
        const bool allowed = recipe_pins(c->original, AXIS_KEYS[axis]) ? s.n[axis] == wanted.n[axis]
                             : axis == PP                              ? s.n[axis] <= wanted.n[axis]
                                          : wanted.n[axis] % s.n[axis] == 0;
        score += allowed ? 2.0 * (s.n[axis] > 1) : -HUGE_VAL;
    }
    return score;
}

static Sizes likest_sizes(const Cuts *c, Sizes wanted) {
    Sizes best = wanted;
    double best_score = -INFINITY;
    for (int64_t pp = 1; pp; pp = next_divisor(c->devices, pp)) {
        const int64_t stage = c->devices / pp;
        for (int64_t tp = 1; tp; tp = next_divisor(common_divisor(stage, wanted.n[TP]), tp)) {
            for (int64_t cp = 1; cp;
                 cp = next_divisor(common_divisor(stage / tp, wanted.n[CP]), cp)) {
                const Sizes s = {{tp, cp, pp, common_divisor(stage, wanted.n[EP]),
                                  pp > 1 ? min_i64(wanted.n[VP], 2) : 1}};
                if (likeness(c, s, wanted) > best_score) {
                    best_score = likeness(c, s, wanted);
                    best = s;
                }
            }
        }
    }
    return best;
}

static int64_t pinned_devices(const Recipe *r) {
    Recipe pinned = *r;
    int64_t *axes[] = {&pinned.parallel.tp, &pinned.parallel.cp, &pinned.parallel.pp,
                       &pinned.parallel.ep};
    pinned.cluster.devices = 0;
    for (Axis axis = 0; axis < VP; axis++)
        *axes[axis] = recipe_pins(r, AXIS_KEYS[axis]) ? *axes[axis] : 1;
    return recipe_devices(&pinned);
}

// Unless the command line gives the key, or it has that value anyway.
static void change(const Cuts *c, Draft *draft, const char *key, int64_t from, int64_t to) {
    if (from != to && !recipe_pins(c->original, key))
        draft_set_integer(draft, key, to);
}

static void drop_layers(const Cuts *c, Draft *draft, int64_t count) {
    const ModelConfig *m = &c->original->model;
    change(c, draft, "model.first_k_dense_replace", count + 1, 1);
    if (model_has_indexer(m) && m->index_topk_freq > 1)
        change(c, draft, "model.index_skip_topk_offset", m->index_skip_topk_offset,
               max_i64(m->index_skip_topk_offset - count, 0));
}

static int kind_of_layer(const ModelConfig *m, int64_t layer) {
    return 2 * (int)m->mlp_layer_types.items[layer] + layer_has_indexer(m, layer);
}

// It is tried, since the config's lists may follow no rule.
static int64_t droppable_layers(const Cuts *c) {
    const ModelConfig *m = &c->original->model;
    int64_t count = 0;
    while (count + 1 < m->num_hidden_layers && m->mlp_layer_types.items[count + 1] == MLP_DENSE)
        count++;
    Draft trial = draft_copy(c->draft);
    Recipe cut;
    drop_layers(c, &trial, count);
    bool same = draft_load(&trial, &cut, NULL, &(Error){0});
    for (int64_t layer = count; same && layer < m->num_hidden_layers; layer++)
        same = kind_of_layer(&cut.model, layer - count) == kind_of_layer(m, layer);
    recipe_free(&cut);
    draft_free(&trial);
    return same ? count : 0;
}

static int64_t experts_at(const Cuts *c, int rung) {
    const ModelConfig *m = &c->original->model;
    return min_i64(m->n_routed_experts,
                   round_up(max_i64(m->n_routed_experts >> rung, c->least_experts),
                            common_multiple(m->n_group, c->sizes.n[EP])));
}

Cuts cuts_prepare(const Draft *draft, const Recipe *original, const char *hardware,
                  int64_t devices) {
    const ModelConfig *m = &original->model;
    Cuts c = {draft, original, hardware, devices ? devices : pinned_devices(original),
              sizes_of(original)};
    if (c.devices != recipe_devices(original))
        c.sizes = likest_sizes(&c, c.sizes);
    // A token leaves out at least half of the experts that it may use.
    c.least_experts = m->n_group * ceil_div(2 * m->num_experts_per_tok, m->topk_group);
    c.dropped_layers = droppable_layers(&c);
    for (c.expert_rungs = 1; experts_at(&c, c.expert_rungs) < experts_at(&c, c.expert_rungs - 1);)
        c.expert_rungs++;
    c.rungs = c.expert_rungs + 2 + WIDTH_RUNGS;
    return c;
}

// 1, and then 3/4, 1/2, 3/8, 1/4...
static double width_scale(const Cuts *c, Cut cut) {
    const int steps = (int)max_i64(cut.rung - c->expert_rungs - 1, 0);
    return ldexp(steps % 2 ? 0.75 : 1, -(steps / 2));
}

static int64_t scaled(int64_t size, double scale, int64_t multiple) {
    const int64_t nearest = max_i64(llround((double)size * scale / (double)multiple), 1) * multiple;
    return scale < 1 ? min_i64(size, nearest) : size;
}

// A head's widths, which kernels care most about, start to shrink only at a quarter of the others.
static void cut_widths(const Cuts *c, Draft *draft, double scale) {
    const ModelConfig *m = &c->original->model;
    const int64_t tp = c->sizes.n[TP];
    const double later = 4 * scale;
#define SCALE(field, by, multiple) \
    change(c, draft, "model." #field, m->field, scaled(m->field, by, multiple))
    SCALE(hidden_size, scale, MX_BLOCK);
    SCALE(intermediate_size, scale, MX_BLOCK * tp);
    SCALE(moe_intermediate_size, scale, MX_BLOCK);
    SCALE(num_attention_heads, scale, common_multiple(2, tp));
    SCALE(q_lora_rank, scale, MX_BLOCK);
    SCALE(kv_lora_rank, later, MX_BLOCK);
    SCALE(qk_nope_head_dim, later, 16);
    SCALE(qk_rope_head_dim, later, 16);
    SCALE(v_head_dim, later, 16);
    if (model_has_indexer(m)) {
        SCALE(index_n_heads, scale, 2);
        SCALE(index_head_dim, later,
              recipe_pins(c->original, "model.qk_rope_head_dim") ? m->index_head_dim : MX_BLOCK);
    }
#undef SCALE
}

static void cut_model(const Cuts *c, Draft *draft, Cut cut) {
    const Recipe *r = c->original;
    const ModelConfig *m = &r->model;
    const double scale = width_scale(c, cut);
    if (r->model_weights) { // they would not suit it
        if (!r->model_config)
            draft_set(draft, "model.config=%s", r->model_weights);
        draft_set(draft, "model.weights=null");
        draft_set(draft, "loss.mtp=%.17g", r->loss.mtp); // their defaults follow the weights
        draft_set(draft, "loss.indexer=%.17g", r->loss.indexer);
        draft_set(draft, "loss.balance=%.17g", r->loss.balance);
    }
    change(c, draft, "model.n_routed_experts", m->n_routed_experts,
           experts_at(c, (int)min_i64(cut.rung, c->expert_rungs)));
    if (cut.rung >= c->expert_rungs && c->dropped_layers)
        drop_layers(c, draft, c->dropped_layers);
    if (cut.rung > c->expert_rungs && !recipe_pins(r, "model.vocab_size")) {
        const int64_t size =
            min_i64(m->vocab_size, scaled(CUT_VOCABULARY, 2 * scale, BYTE_VOCABULARY));
        change(c, draft, "model.vocab_size", m->vocab_size, size);
        if (m->pad_token_id >= size)
            draft_set(draft, "model.pad_token_id=null");
    }
    cut_widths(c, draft, scale);
}

static void cut_sequences(const Cuts *c, Draft *draft, Cut cut) {
    const Recipe *r = c->original;
    const int64_t multiple =
        common_multiple(SHORTEST_SEQUENCE, 2 * c->sizes.n[TP] * c->sizes.n[CP]);
    int64_t length =
        min_i64(r->train.seq_len, max_i64(scaled(r->train.seq_len, width_scale(c, cut), multiple),
                                          round_up(256, multiple)));
    if (cut.thrift >= THRIFT_SHORT_SEQUENCES)
        length = min_i64(length, round_up(SHORT_SEQUENCE, multiple));
    if (recipe_pins(r, "train.seq_len"))
        length = r->train.seq_len;
    change(c, draft, "train.seq_len", r->train.seq_len, length);
    if (model_has_indexer(&r->model) &&
        (r->model.index_topk >= length || length < r->train.seq_len))
        change(c, draft, "model.index_topk", r->model.index_topk,
               min_i64(r->model.index_topk, max_i64(length / 4, 1)));
}

// On other devices a data rank keeps only enough micro-batches to accumulate and fill a pipeline.
static void move_to_devices(const Cuts *c, Draft *draft, Cut cut) {
    const Recipe *r = c->original;
    const Sizes before = sizes_of(r);
    const bool moves = c->devices != recipe_devices(r);
    const bool rechunks =
        r->parallel.layout && (moves || cut.reshapes) && !recipe_pins(r, "parallel.layout");
    if (c->hardware || r->cluster.hardware)
        draft_set(draft, "cluster.hardware=%s", c->hardware ? c->hardware : "null");
    if (c->devices > 1 || r->cluster.devices)
        draft_set_integer(draft, "cluster.devices", c->devices);
    if (rechunks)
        draft_set(draft, "parallel.layout=null");
    for (Axis axis = 0; axis < AXES; axis++)
        change(c, draft, AXIS_KEYS[axis],
               axis == VP && rechunks && c->sizes.n[VP] > 1 ? 0 : before.n[axis], c->sizes.n[axis]);
    if (moves && r->train.global_batch) {
        const int64_t micro = max_i64(r->train.micro_batch, 1),
                      each = r->train.global_batch / data_ranks(before, recipe_devices(r)) / micro;
        change(c, draft, "train.global_batch", r->train.global_batch,
               data_ranks(c->sizes, c->devices) * micro *
                   max_i64(1, min_i64(each, 2 * c->sizes.n[PP])));
    }
}

Draft cuts_draft(const Cuts *c, Cut cut) {
    const Recipe *r = c->original;
    Draft draft = draft_copy(c->draft);
    move_to_devices(c, &draft, cut);
    if (cut.reshapes)
        cut_model(c, &draft, cut);
    cut_sequences(c, &draft, cut);
    if (cut.thrift >= THRIFT_RECOMPUTE && !recipe_pins(r, "train.recompute"))
        draft_set(&draft, "train.recompute=full");
    if (cut.thrift >= THRIFT_RECOMPUTE)
        change(c, &draft, "train.micro_batch", r->train.micro_batch, 1);
    if (!r->data.mock && !r->data.path.count && !recipe_pins(r, "data.mock"))
        draft_set(&draft, "data.mock=true");
    if (recipe_gives(r, "out") &&
        !recipe_pins(r, "out")) // the real run's folder is not the proxy's
        draft_set(&draft, "out=%s-proxy", r->out);
    return draft;
}

Stretch cuts_layers(const Cuts *c, Cut cut) {
    const ModelConfig *m = &c->original->model;
    const int64_t dropped = cut.rung >= c->expert_rungs ? c->dropped_layers : 0;
    if (recipe_pins(c->original, "model.num_hidden_layers"))
        return (Stretch){m->num_hidden_layers, 1};
    int64_t least = 1;
    unsigned seen = 0;
    for (int64_t layer = dropped; layer < m->num_hidden_layers; layer++) {
        if (!(seen & 1U << kind_of_layer(m, layer)))
            least = layer - dropped + 1;
        seen |= 1U << kind_of_layer(m, layer);
    }
    return (Stretch){least, m->num_hidden_layers - dropped - least + 1};
}
