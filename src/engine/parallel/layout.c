#include "engine/parallel/layout.h"

#include "engine/parallel/divisibility.h"

// Of `size` ranks that are `stride` apart, in a job that is cut into such groups.
static Group group_around(int rank, int64_t stride, int64_t size) {
    const int index = (int)(rank / stride % size);
    return (Group){rank - index * (int)stride, (int)stride, (int)size, index};
}

static bool create(Layout *layout, EngineSettings *settings, int rank, int ranks, int host_ranks,
                   bool suggests, Error *error) {
    const ParallelSettings *p = &settings->parallel;
    layout->chunks_given = p->layout && p->pp > 1;
    if (layout->chunks_given && !chunks_parse(&layout->chunks, p->layout, settings, error))
        return false;
    const int64_t given = layout->chunks_given ? layout->chunks.count : 0;
    const Sizes sizes = {{p->tp, p->cp, p->pp, p->ep, p->vp ? p->vp : max_i64(given / p->pp, 1)}};
    if (!check_divisible(settings, sizes, ranks, given, error)) {
        if (suggests)
            suggest_layouts(settings, sizes, ranks, given, error);
        return false;
    }
    const int64_t stage = ranks / p->pp, sequence = p->tp * p->cp;
    layout->world = group_around(rank, 1, ranks);
    layout->stage = group_around(rank, 1, stage);
    layout->pipeline = group_around(rank, stage, p->pp);
    layout->tensor = group_around(rank, 1, p->tp);
    layout->sequence = group_around(rank, 1, sequence);
    layout->data = group_around(rank, sequence, stage / sequence);
    layout->experts = group_around(rank, 1, p->ep);
    layout->tensor_replicas = group_around(rank, p->tp, stage / p->tp);
    layout->expert_replicas = group_around(rank, p->ep, stage / p->ep);
    const int64_t domain = p->domain ? p->domain : host_ranks;
    layout->domain =
        (int)(domain >= ranks || (p->domain && domain >= p->ep) ? p->ep
                                                                : common_divisor(domain, p->ep));
    layout->chunks.count = (int)(p->pp * sizes.n[VP]);
    return resolve_batch_sizes(settings, layout->data.size, error);
}

bool layout_create(Layout *layout, EngineSettings *settings, int rank, int ranks, int host_ranks,
                   Error *error) {
    return create(layout, settings, rank, ranks, host_ranks, true, error);
}

bool layout_try(Layout *layout, EngineSettings *settings, int rank, int ranks, int host_ranks,
                Error *error) {
    return create(layout, settings, rank, ranks, host_ranks, false, error);
}

bool layout_has_block(const Layout *layout, int64_t block) {
    for (int chunk = layout->pipeline.index; chunk < layout->chunks.count;
         chunk += layout->pipeline.size) {
        if (range_has(chunk_blocks(&layout->chunks, chunk), block))
            return true;
    }
    return false;
}

char *layout_describe(const Layout *l) {
    return string_format("%d: tensor %d x context %d x data %d x pipeline %d; experts over %d, in "
                         "domains of %d",
                         l->world.size, l->tensor.size, l->sequence.size / l->tensor.size,
                         l->data.size, l->pipeline.size, l->experts.size, l->domain);
}
