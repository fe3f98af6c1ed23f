#include "engine/parallel/layout.h"

// Of `size` ranks that are `stride` apart, in a job that is cut into such groups.
static Group group_around(int rank, int64_t stride, int64_t size) {
    const int index = (int)(rank / stride % size);
    return (Group){rank - index * (int)stride, (int)stride, (int)size, index};
}

void layout_place(Layout *layout, const ParallelSettings *p, int rank, int ranks, int host_ranks) {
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
