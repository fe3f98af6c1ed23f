#include "engine/step/global_batch.h"

#include "engine/comm/collectives.h"

int64_t feed_micro_batches(const Feed *feed) {
    return ceil_div(feed->count, feed->micro->sequences * feed->model->layout->data.size);
}

int64_t feed_fetch(const Feed *feed, int64_t micro) {
    const Group data = feed->model->layout->data;
    const int64_t first = (micro * data.size + data.index) * feed->micro->sequences;
    for (int64_t i = 0; i < feed->micro->sequences; i++) {
        const Batch sequence = batch_sequence(feed->micro, i);
        const bool filler = first + i >= feed->count;
        feed->source.fetch(feed->source.context, feed->first + (filler ? 0 : first + i), &sequence);
        for (int64_t t = 0; filler && t < sequence.seq_len; t++) {
            sequence.targets[t] = NO_TARGET;
            sequence.positions[t] = PADDING;
        }
    }
    batch_find_documents(feed->micro);
    return first;
}

BatchCounts feed_counts(const Feed *feed) {
    const int64_t depth = feed->model->settings->mtp.depth;
    BatchCounts counts = {0};
    // A dry pass divides nothing by them, so one micro-batch's will do.
    const int64_t micro_batches = feed->model->device->arena.dry ? 1 : feed_micro_batches(feed);
    for (int64_t micro = 0; micro < micro_batches; micro++) {
        feed_fetch(feed, micro);
        batch_add_counts(feed->micro, depth, &counts);
    }
    double sums[3 + MAX_MTP_DEPTH] = {(double)counts.tokens, (double)counts.documents};
    for (int64_t j = 0; j <= depth; j++)
        sums[2 + j] = (double)counts.targets[j];
    comm_all_reduce(feed->model->comm, feed->model->layout->data, ALL_REDUCE_SUM, sums, 3 + depth);
    counts.tokens = (int64_t)sums[0];
    counts.documents = (int64_t)sums[1];
    for (int64_t j = 0; j <= depth; j++)
        counts.targets[j] = (int64_t)sums[2 + j];
    return counts;
}
