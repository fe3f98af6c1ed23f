#include "io/data/packing.h"

#include <stdlib.h>

#include "base/random.h"
#include "base/text.h"
#include "io/data/cache.h"

// A pattern lists the conversation lengths that are packed into one sample. Each slot of a pattern
// stands for `count` conversations of `length` tokens.
typedef struct {
    int64_t length, count;
    Range same_length;   // the table entries of all conversations of this length
    int64_t used_before; // how many of them earlier patterns take
} PackSlot;

typedef struct {
    int64_t first_sequence;
    Range slots;
} PackPattern;

// The training conversations of one length.
typedef struct {
    Range same_length;
    int64_t left;    // conversations not yet assigned to a pattern
    int64_t shorter; // when `left` is 0: the next length to try
} LengthBucket;

static int64_t *table_of(const SequencePacking *packing) {
    return (void *)packing->table.bytes;
}

static bool has_target(const Corpus *corpus, int64_t document, int64_t length) {
    const unsigned char *mask = corpus_mask(corpus, document);
    for (int64_t i = length - 1; i > 0; i--) { // nothing predicts the first token
        if (mask[i])
            return true;
    }
    return false;
}

int64_t packing_length(const SequencePacking *packing, DataContext *context, int64_t document) {
    const Corpus *corpus = packing->corpus;
    if (document % 1024 == 0)
        data_report_progress(context, "packing", corpus->path, document, corpus->documents);
    corpus_release(corpus, context, document);
    const int64_t length = corpus_document(corpus, document).count, seq_len = packing->seq_len;
    if (packing->splits_long || length <= seq_len)
        return has_target(corpus, document, length) ? length : 0;
    return packing->truncates && has_target(corpus, document, seq_len + 1) ? seq_len : 0;
}

// Returns how many samples a conversation spans. Its last token is only a target, not an input.
static int64_t count_pieces(int64_t length, int64_t seq_len) {
    return length ? max_i64(ceil_div(length - 1, seq_len), 1) : 0;
}

static void count_conversation(ConversationCount *counted, int64_t document) {
    counted->first = counted->count++ ? counted->first : document;
}

// Length statistics for one input file. Conversations without a reply are not counted.
typedef struct {
    const char *path;
    int64_t count, too_long, longest;
} LengthStats;

// Counts the conversations that are usable, too long or without a reply. Returns the statistics of
// the first input file in which most conversations are too long, or zeros if there is none.
static LengthStats count_lengths(SequencePacking *packing, DataContext *context) {
    const Corpus *corpus = packing->corpus;
    LengthStats worst = {0};
    for (const CorpusInput *in = corpus->inputs; in < corpus->inputs + corpus->input_count; in++) {
        LengthStats stats = {in->path};
        for (int64_t d = in->documents.first; d < range_end(in->documents); d++) {
            packing->continuations += corpus_continues(corpus, d);
            const int64_t length = corpus_document(corpus, d).count;
            packing->usable += packing_length(packing, context, d) > 0;
            if (!has_target(corpus, d, length)) {
                count_conversation(&packing->without_reply, d);
                continue;
            }
            stats.count++;
            stats.longest = max_i64(stats.longest, length);
            if (length > packing->seq_len) {
                count_conversation(&packing->too_long, d);
                stats.too_long++;
            }
        }
        packing->longest = max_i64(packing->longest, stats.longest);
        worst = !worst.path && 2 * stats.too_long > stats.count ? stats : worst;
    }
    return worst;
}

// Returns the longest length up to `length` that has unassigned conversations, or 0.
static int64_t longest_unassigned(LengthBucket *buckets, int64_t length) {
    int64_t found = length;
    while (found > 0 && !buckets[found].left)
        found = buckets[found].shorter;
    while (length > found) { // path compression, for the next search
        const int64_t next = buckets[length].shorter;
        buckets[length].shorter = found;
        length = next;
    }
    return found;
}

// Fills one sample greedily, starting with the conversations of length `longest`, and records the
// result as a pattern. The pattern is used for as many samples as the remaining conversations
// allow.
static void add_pattern(SequencePacking *packing, LengthBucket *buckets, int64_t longest) {
    PackPattern pattern = {packing->training.sequences,
                           {(int64_t)(packing->slots.size / sizeof(PackSlot))}};
    int64_t repeats = INT64_MAX, space_left = packing->seq_len;
    for (int64_t length = longest; length;
         length = longest_unassigned(buckets, min_i64(space_left, length - 1))) {
        const LengthBucket *bucket = &buckets[length];
        const PackSlot slot = {length, min_i64(bucket->left, space_left / length),
                               bucket->same_length, bucket->same_length.count - bucket->left};
        bytes_append(&packing->slots, &slot, sizeof slot);
        pattern.slots.count++;
        REQUIRE(slot.count > 0);
        repeats = min_i64(repeats, bucket->left / slot.count);
        space_left -= slot.count * length;
    }
    const PackSlot *slots = (const void *)packing->slots.data;
    for (int64_t i = pattern.slots.first; i < range_end(pattern.slots); i++)
        buckets[slots[i].length].left -= repeats * slots[i].count;
    bytes_append(&packing->patterns, &pattern, sizeof pattern);
    packing->training.sequences += repeats;
}

// Returns the next document in `ranges`, or -1. Start with `document` at -1 and `*range` at 0.
static int64_t next_document(const Ranges *ranges, size_t *range, int64_t document) {
    if (*range < ranges->count && document + 1 == range_end(ranges->items[*range].numbers))
        ++*range;
    return *range < ranges->count ? max_i64(document + 1, ranges->items[*range].numbers.first) : -1;
}

static int64_t count_conversations(const SequencePacking *packing, DataContext *context,
                                   const Ranges *split) {
    int64_t count = 0;
    size_t range = 0;
    bool is_counted = false;
    for (int64_t d = -1; (d = next_document(split, &range, d)) >= 0;) {
        is_counted &= corpus_continues(packing->corpus, d);
        if (!is_counted && packing_length(packing, context, d)) {
            is_counted = true;
            count++;
        }
    }
    return count;
}

// Returns a bucket for each length up to `limit`. Bucket 0 counts the unusable conversations.
static LengthBucket *count_training(SequencePacking *packing, DataContext *context,
                                    const Ranges *training, int64_t limit) {
    LengthBucket *buckets = allocate((size_t)limit + 1, sizeof *buckets);
    size_t range = 0;
    for (int64_t d = -1; (d = next_document(training, &range, d)) >= 0;)
        buckets[packing_length(packing, context, d)].same_length.count++;
    packing->training.documents = training->total - buckets[0].same_length.count;
    for (int64_t length = 1, first = 0; length <= limit;
         first += buckets[length++].same_length.count) {
        buckets[length].same_length.first = first;
        buckets[length].shorter = length - 1;
        packing->training.tokens += length * buckets[length].same_length.count;
    }
    return buckets;
}

static void plan_training(SequencePacking *packing, DataContext *context, const Ranges *training,
                          LengthBucket *buckets, int64_t limit) {
    size_t range = 0;
    for (int64_t d = -1; (d = next_document(training, &range, d)) >= 0;) {
        LengthBucket *bucket = &buckets[packing_length(packing, context, d)];
        if (bucket != buckets)
            table_of(packing)[bucket->same_length.first + bucket->left++] = d;
    }
    for (int64_t longest; (longest = longest_unassigned(buckets, limit));)
        add_pattern(packing, buckets, longest);
}

static void count_held_out(SequencePacking *packing, DataContext *context, const Ranges *held_out) {
    size_t range = 0;
    for (int64_t d = -1; (d = next_document(held_out, &range, d)) >= 0;) {
        const int64_t length = packing_length(packing, context, d);
        packing->held_out.documents += length > 0;
        packing->held_out.tokens += length;
        packing->held_out_pieces += count_pieces(length, packing->seq_len);
    }
}

static void plan_held_out(SequencePacking *packing, DataContext *context, const Ranges *held_out) {
    PackedCounts *held = &packing->held_out;
    int64_t *documents = table_of(packing) + packing->training.documents,
            *starts = documents + packing->held_out_pieces;
    size_t range = 0;
    for (int64_t d = -1, count = 0, space_left = 0;
         (d = next_document(held_out, &range, d)) >= 0;) {
        const int64_t length = packing_length(packing, context, d);
        for (int64_t left = count_pieces(length, packing->seq_len); left > 0; left--) {
            if (length > space_left) {
                starts[held->sequences++] = count;
                space_left = packing->seq_len;
            }
            documents[count++] = d;
            space_left -= length;
        }
    }
    starts[held->sequences] = packing->held_out_pieces;
}

void packing_plan(SequencePacking *packing, DataContext *context, const Ranges *training,
                  const Ranges *held_out) {
    packing_close(packing);
    packing->training = packing->held_out = (PackedCounts){0};
    packing->held_out_pieces = 0;
    const int64_t limit = min_i64(packing->longest, packing->seq_len);
    LengthBucket *buckets = count_training(packing, context, training, limit);
    count_held_out(packing, context, held_out);
    const bool has_several = packing->continuations > 0;
    packing->training.conversations =
        has_several ? count_conversations(packing, context, training) : packing->training.documents;
    packing->held_out.conversations =
        has_several ? count_conversations(packing, context, held_out) : packing->held_out.documents;
    const int64_t entries = packing->training.documents + 2 * packing->held_out_pieces + 1;
    packing->table = cache_scratch(context, entries * (int64_t)sizeof(int64_t));
    plan_training(packing, context, training, buckets, limit);
    plan_held_out(packing, context, held_out);
    free(buckets);
}

// Returns the word for the documents in a message. If a conversation may be several documents, then
// users know those as samples.
static const char *unit_of(const SequencePacking *packing) {
    return packing->continuations ? "samples" : "conversations";
}

// Fails if too many conversations would be dropped as too long, overall or in the file `worst`.
static bool check_dropped(const SequencePacking *packing, const DataContext *context,
                          LengthStats worst, Error *error) {
    const LengthStats all = {packing->corpus->path,
                             packing->corpus->documents - packing->without_reply.count,
                             packing->too_long.count, packing->longest},
                      named = all.too_long > max_dropped(all.count) ? all : worst;
    return !named.path || packing->splits_long || context->recipe->data.too_long != TOO_LONG_AUTO ||
           fail_input(error,
                      "%s: %s of %s %s are longer than train.seq_len (%lld); with "
                      "train.seq_len=%lld all fit, or set data.too_long=drop or truncate",
                      named.path, format_grouped(named.too_long).text,
                      format_grouped(named.count).text, unit_of(packing),
                      (long long)packing->seq_len, (long long)named.longest);
}

static bool report_unusable(const SequencePacking *packing, const DataContext *context,
                            LengthStats worst, Error *error) {
    const Corpus *corpus = packing->corpus;
    const char *path = corpus->path;
    const ConversationCount too_long = packing->too_long, without_reply = packing->without_reply;
    const ShortText all = format_grouped(corpus->documents);
    const long long longest = packing->longest, seq_len = packing->seq_len;
    if (without_reply.count == corpus->documents)
        return fail_input(error, "%s: no conversation has a reply to train on", path);
    if (!packing->usable)
        return fail_input(error,
                          "%s: no conversation fits train.seq_len (%lld); with train.seq_len=%lld "
                          "all do%s",
                          path, seq_len, longest,
                          packing->truncates ? "" : ", or set data.too_long=truncate");
    if (!check_dropped(packing, context, worst, error))
        return false;
    const int64_t cut_off =
        packing->truncates ? corpus->documents - without_reply.count - packing->usable : 0;
    if (without_reply.count)
        note(context->notes,
             "%s: left out %s of %s %s for having no reply to train on; the first is "
             "number %lld",
             path, format_grouped(without_reply.count).text, all.text, unit_of(packing),
             (long long)without_reply.first + 1);
    if (too_long.count)
        note(context->notes,
             "%s: %s %s of %s %s for being longer than train.seq_len (%lld); the "
             "first is number %lld, and with train.seq_len=%lld all fit",
             path,
             packing->splits_long ? "divided"
             : packing->truncates ? "truncated"
                                  : "left out",
             format_grouped(too_long.count).text, all.text, unit_of(packing), seq_len,
             (long long)too_long.first + 1, longest);
    if (cut_off)
        note(context->notes,
             "%s: left out %s of the long %s, whose reply would be cut off entirely", path,
             format_grouped(cut_off).text, unit_of(packing));
    return true;
}

bool packing_open(SequencePacking *packing, const Corpus *corpus, DataContext *context,
                  bool splits_long, Error *error) {
    *packing = (SequencePacking){corpus, context->recipe->train.seq_len, .splits_long = splits_long,
                                 .truncates = !splits_long &&
                                              context->recipe->data.too_long == TOO_LONG_TRUNCATE};
    const LengthStats worst = count_lengths(packing, context);
    return report_unusable(packing, context, worst, error);
}

void packing_close(SequencePacking *packing) {
    bytes_free(&packing->patterns);
    bytes_free(&packing->slots);
    mapping_close(&packing->table);
}

void pad_sequence(const Batch *out, int64_t first) {
    for (int64_t t = first; t < out->seq_len; t++) {
        out->ids[t] = 0;
        out->targets[t] = NO_TARGET;
        out->positions[t] = PADDING;
    }
}

// Copies a conversation, or one piece of it, to position `at`. Returns the position after it.
static int64_t copy_conversation(const Corpus *corpus, int64_t document, int64_t piece,
                                 const Batch *out, int64_t at) {
    const Range all = corpus_document(corpus, document);
    const int64_t skipped = piece * out->seq_len, first = all.first + skipped,
                  count = min_i64(all.count - skipped, out->seq_len),
                  predicted = min_i64(all.count - skipped - 1, out->seq_len);
    const unsigned char *mask = corpus_mask(corpus, document) + skipped;
    REQUIRE(at + count <= out->seq_len);
    corpus_read(corpus, first, count, out->ids + at);
    corpus_read(corpus, first + 1, predicted, out->targets + at);
    for (int64_t i = 0; i < count; i++) {
        if (i == predicted || !mask[i + 1])
            out->targets[at + i] = NO_TARGET;
        out->positions[at + i] = (int32_t)i;
    }
    return at + count;
}

static const PackPattern *pattern_of(const SequencePacking *packing, int64_t sequence) {
    const PackPattern *patterns = (const void *)packing->patterns.data;
    const size_t count = packing->patterns.size / sizeof *patterns;
    return &patterns[find_last_at_most(&patterns->first_sequence, sizeof *patterns, count,
                                       sequence)];
}

static int64_t shuffled(uint64_t key, int64_t index, int64_t count) {
    return (int64_t)random_permute(key, (uint64_t)index, (uint64_t)count);
}

void packing_fetch_training(const SequencePacking *packing, uint64_t epoch_key, int64_t index,
                            const Batch *out) {
    const int64_t sequence = shuffled(epoch_key, index, packing->training.sequences);
    const PackPattern *pattern = pattern_of(packing, sequence);
    const PackSlot *slots = (const void *)packing->slots.data;
    int64_t at = 0;
    for (int64_t s = pattern->slots.first; s < range_end(pattern->slots); s++) {
        const PackSlot *slot = &slots[s];
        const uint64_t key = random_bits(random_mix(epoch_key), (uint64_t)slot->length);
        const int64_t first =
            slot->used_before + (sequence - pattern->first_sequence) * slot->count;
        for (int64_t i = first; i < first + slot->count; i++) {
            const int64_t entry =
                slot->same_length.first + shuffled(key, i, slot->same_length.count);
            at = copy_conversation(packing->corpus, table_of(packing)[entry], 0, out, at);
        }
    }
    pad_sequence(out, at);
}

void packing_fetch_held_out(const SequencePacking *packing, int64_t index, const Batch *out) {
    const int64_t *documents = table_of(packing) + packing->training.documents,
                  *starts = documents + packing->held_out_pieces;
    int64_t at = 0;
    for (int64_t i = starts[index]; i < starts[index + 1]; i++) {
        // A split conversation is listed once per piece, so the repeats before it give the piece's
        // index.
        int64_t piece = 0;
        while (piece < i && documents[i - piece - 1] == documents[i])
            piece++;
        at = copy_conversation(packing->corpus, documents[i], piece, out, at);
    }
    pad_sequence(out, at);
}
