#include "io/data/packing.h"

#include <stdlib.h>

#include "base/random.h"
#include "base/text.h"
#include "io/data/cache.h"

// `count` conversations of one length, in each sequence of a pattern.
typedef struct {
    int64_t length, count;
    Range peers;   // all those of that length, in the table
    int64_t dealt; // how many of those earlier patterns take
} Slot;

typedef struct {
    int64_t first_sequence;
    Range slots;
} Pattern;

// The training conversations of one length.
typedef struct {
    Range peers;
    int64_t left;    // to be given a place
    int64_t shorter; // once there are none: a length to try instead
} Pile;

static int64_t *table_of(const Packing *packing) {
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

int64_t packing_length(const Packing *packing, const Corpus *corpus, DataContext *data_context,
                       int64_t document) {
    if (document % 1024 == 0)
        data_report_progress(data_context, "packing", corpus->files->tokens.path, document,
                             corpus->documents);
    const int64_t length = corpus_document(corpus, document).count,
                  seq_len = data_context->recipe->train.seq_len;
    if (packing->divides || length <= seq_len)
        return has_target(corpus, document, length) ? length : 0;
    return packing->truncates && has_target(corpus, document, seq_len + 1) ? seq_len : 0;
}

// The sequences that it spans. Its last token is only a target, so it needs no place.
static int64_t count_pieces(int64_t length, int64_t seq_len) {
    return max_i64(ceil_div(length - 1, seq_len), 1);
}

static void statistics(Misfits *misfits, int64_t document) {
    misfits->first = misfits->count++ ? misfits->first : document;
}

// Of one input's conversations that have a reply.
typedef struct {
    const char *path;
    int64_t count, too_long, longest;
} Stock;

// Returns the first input of which most are too long, or else all zeros.
static Stock take_stock(Packing *packing, const Corpus *corpus, DataContext *data_context) {
    Stock worst = {0};
    for (const CorpusInput *in = corpus->inputs; in < corpus->inputs + corpus->input_count; in++) {
        Stock stock = {in->path};
        for (int64_t d = in->documents.first; d < range_end(in->documents); d++) {
            const int64_t length = corpus_document(corpus, d).count;
            packing->usable += packing_length(packing, corpus, data_context, d) > 0;
            if (!has_target(corpus, d, length)) {
                statistics(&packing->unlearned, d);
                continue;
            }
            stock.count++;
            stock.longest = max_i64(stock.longest, length);
            if (length > data_context->recipe->train.seq_len) {
                statistics(&packing->too_long, d);
                stock.too_long++;
            }
        }
        packing->longest = max_i64(packing->longest, stock.longest);
        worst = !worst.path && 2 * stock.too_long > stock.count ? stock : worst;
    }
    return worst;
}

// The longest length up to `length` that has conversations left, or 0.
static int64_t longest_left(Pile *piles, int64_t length) {
    int64_t found = length;
    while (found > 0 && !piles[found].left)
        found = piles[found].shorter;
    while (length > found) { // the next search goes straight there
        const int64_t next = piles[length].shorter;
        piles[length].shorter = found;
        length = next;
    }
    return found;
}

static void add_pattern(Packing *packing, Pile *piles, int64_t longest, int64_t seq_len) {
    Pattern pattern = {packing->training.sequences,
                       {(int64_t)(packing->slots.size / sizeof(Slot))}};
    int64_t repeats = INT64_MAX, room = seq_len;
    for (int64_t length = longest; length;
         length = longest_left(piles, min_i64(room, length - 1))) {
        const Pile *pile = &piles[length];
        const Slot slot = {length, min_i64(pile->left, room / length), pile->peers,
                           pile->peers.count - pile->left};
        bytes_append(&packing->slots, &slot, sizeof slot);
        pattern.slots.count++;
        REQUIRE(slot.count > 0);
        repeats = min_i64(repeats, pile->left / slot.count);
        room -= slot.count * length;
    }
    const Slot *slots = (const void *)packing->slots.data;
    for (int64_t i = pattern.slots.first; i < range_end(pattern.slots); i++)
        piles[slots[i].length].left -= repeats * slots[i].count;
    bytes_append(&packing->patterns, &pattern, sizeof pattern);
    packing->training.sequences += repeats;
}

// The document after `document` among the ranges, or -1. It starts from -1, with `*range` at 0.
static int64_t next_document(const Ranges *ranges, size_t *range, int64_t document) {
    if (*range < ranges->count && document + 1 == range_end(ranges->items[*range].numbers))
        ++*range;
    return *range < ranges->count ? max_i64(document + 1, ranges->items[*range].numbers.first) : -1;
}

// The first pile is of those that cannot be used.
static Pile *count_training(Packing *packing, const Corpus *corpus, DataContext *data_context,
                            const Ranges *training, int64_t most) {
    Pile *piles = allocate((size_t)most + 1, sizeof *piles);
    size_t range = 0;
    for (int64_t d = -1; (d = next_document(training, &range, d)) >= 0;)
        piles[packing_length(packing, corpus, data_context, d)].peers.count++;
    packing->training.conversations = training->total - piles[0].peers.count;
    for (int64_t length = 1, first = 0; length <= most; first += piles[length++].peers.count) {
        piles[length].peers.first = first;
        piles[length].shorter = length - 1;
        packing->training.tokens += length * piles[length].peers.count;
    }
    return piles;
}

static void plan_training(Packing *packing, const Corpus *corpus, DataContext *data_context,
                          const Ranges *training, Pile *piles, int64_t most) {
    size_t range = 0;
    for (int64_t d = -1; (d = next_document(training, &range, d)) >= 0;) {
        Pile *pile = &piles[packing_length(packing, corpus, data_context, d)];
        if (pile != piles)
            table_of(packing)[pile->peers.first + pile->left++] = d;
    }
    for (int64_t longest; (longest = longest_left(piles, most));)
        add_pattern(packing, piles, longest, data_context->recipe->train.seq_len);
}

static void count_held_out(Packing *packing, const Corpus *corpus, DataContext *data_context,
                           const Ranges *held_out) {
    size_t range = 0;
    for (int64_t d = -1; (d = next_document(held_out, &range, d)) >= 0;) {
        const int64_t length = packing_length(packing, corpus, data_context, d);
        packing->held_out.conversations += length > 0;
        packing->held_out.tokens += length;
        packing->held_out_pieces +=
            length ? count_pieces(length, data_context->recipe->train.seq_len) : 0;
    }
}

static void plan_held_out(Packing *packing, const Corpus *corpus, DataContext *data_context,
                          const Ranges *held_out) {
    const int64_t seq_len = data_context->recipe->train.seq_len;
    PackedCounts *held = &packing->held_out;
    int64_t *documents = table_of(packing) + packing->training.conversations,
            *starts = documents + packing->held_out_pieces;
    size_t range = 0;
    for (int64_t d = -1, count = 0, room = 0; (d = next_document(held_out, &range, d)) >= 0;) {
        const int64_t length = packing_length(packing, corpus, data_context, d);
        for (int64_t left = length ? count_pieces(length, seq_len) : 0; left > 0; left--) {
            if (length > room) {
                starts[held->sequences++] = count;
                room = seq_len;
            }
            documents[count++] = d;
            room -= length;
        }
    }
    starts[held->sequences] = packing->held_out_pieces;
}

void packing_plan(Packing *packing, const Corpus *corpus, DataContext *data_context,
                  const Ranges *training, const Ranges *held_out) {
    packing_close(packing);
    packing->training = packing->held_out = (PackedCounts){0};
    packing->held_out_pieces = 0;
    const int64_t most = min_i64(packing->longest, data_context->recipe->train.seq_len);
    Pile *piles = count_training(packing, corpus, data_context, training, most);
    count_held_out(packing, corpus, data_context, held_out);
    const int64_t entries = packing->training.conversations + 2 * packing->held_out_pieces + 1;
    packing->table = cache_scratch(data_context, entries * (int64_t)sizeof(int64_t));
    plan_training(packing, corpus, data_context, training, piles, most);
    plan_held_out(packing, corpus, data_context, held_out);
    free(piles);
}

// `worst` is as take_stock() returns it.
static bool check_losses(const Packing *packing, const Corpus *corpus,
                         const DataContext *data_context, Stock worst, Error *error) {
    const Stock all = {corpus->files->tokens.path, corpus->documents - packing->unlearned.count,
                       packing->too_long.count, packing->longest},
                named = all.too_long > most_dropped(all.count) ? all : worst;
    return !named.path || packing->divides ||
           data_context->recipe->data.too_long != TOO_LONG_AUTO ||
           fail_input(error,
                      "%s: %s of %s conversations are longer than train.seq_len (%lld); with "
                      "train.seq_len=%lld all fit, or set data.too_long=drop or truncate",
                      named.path, format_grouped(named.too_long).text,
                      format_grouped(named.count).text,
                      (long long)data_context->recipe->train.seq_len, (long long)named.longest);
}

static bool report_misfits(const Packing *packing, const Corpus *corpus,
                           const DataContext *data_context, Stock worst, Error *error) {
    const char *path = corpus->files->tokens.path;
    const Misfits too_long = packing->too_long, unlearned = packing->unlearned;
    const ShortText all = format_grouped(corpus->documents);
    const long long longest = packing->longest, seq_len = data_context->recipe->train.seq_len;
    if (unlearned.count == corpus->documents)
        return fail_input(error, "%s: no conversation has a reply to learn", path);
    if (!packing->usable)
        return fail_input(error,
                          "%s: no conversation fits train.seq_len (%lld); with train.seq_len=%lld "
                          "all do%s",
                          path, seq_len, longest,
                          packing->truncates ? "" : ", or set data.too_long=truncate");
    if (!check_losses(packing, corpus, data_context, worst, error))
        return false;
    const int64_t cut_off =
        packing->truncates ? corpus->documents - unlearned.count - packing->usable : 0;
    if (unlearned.count)
        note(data_context->notes,
             "%s: left out %s of %s conversations for having no reply to learn; the first is "
             "number %lld",
             path, format_grouped(unlearned.count).text, all.text, (long long)unlearned.first + 1);
    if (too_long.count)
        note(data_context->notes,
             "%s: %s %s of %s conversations for being longer than train.seq_len (%lld); the "
             "first is number %lld, and with train.seq_len=%lld all fit",
             path,
             packing->divides     ? "divided"
             : packing->truncates ? "truncated"
                                  : "left out",
             format_grouped(too_long.count).text, all.text, seq_len, (long long)too_long.first + 1,
             longest);
    if (cut_off)
        note(data_context->notes, "%s: left out %s of those, whose reply begins past the cut", path,
             format_grouped(cut_off).text);
    return true;
}

bool packing_open(Packing *packing, const Corpus *corpus, DataContext *data_context, bool divides,
                  Error *error) {
    *packing = (Packing){.divides = divides,
                         .truncates =
                             !divides && data_context->recipe->data.too_long == TOO_LONG_TRUNCATE};
    const Stock worst = take_stock(packing, corpus, data_context);
    return report_misfits(packing, corpus, data_context, worst, error);
}

void packing_close(Packing *packing) {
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

// Puts a conversation, or that piece of a long one, at token `at`, and returns where it ends.
static int64_t place(const Corpus *corpus, int64_t document, int64_t piece, const Batch *out,
                     int64_t at) {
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

static const Pattern *pattern_of(const Packing *packing, int64_t sequence) {
    const Pattern *patterns = (const void *)packing->patterns.data;
    const size_t count = packing->patterns.size / sizeof *patterns;
    return &patterns[find_last_at_most(&patterns->first_sequence, sizeof *patterns, count,
                                       sequence)];
}

static int64_t permuted(uint64_t key, int64_t index, int64_t count) {
    return (int64_t)random_permute(key, (uint64_t)index, (uint64_t)count);
}

void packing_fetch_training(const Packing *packing, const Corpus *corpus, uint64_t epoch_key,
                            int64_t index, const Batch *out) {
    const int64_t sequence = permuted(epoch_key, index, packing->training.sequences);
    const Pattern *pattern = pattern_of(packing, sequence);
    const Slot *slots = (const void *)packing->slots.data;
    int64_t at = 0;
    for (int64_t s = pattern->slots.first; s < range_end(pattern->slots); s++) {
        const Slot *slot = &slots[s];
        const uint64_t key = random_bits(random_mix(epoch_key), (uint64_t)slot->length);
        const int64_t first = slot->dealt + (sequence - pattern->first_sequence) * slot->count;
        for (int64_t i = first; i < first + slot->count; i++) {
            const int64_t peer = slot->peers.first + permuted(key, i, slot->peers.count);
            at = place(corpus, table_of(packing)[peer], 0, out, at);
        }
    }
    pad_sequence(out, at);
}

void packing_fetch_held_out(const Packing *packing, const Corpus *corpus, int64_t index,
                            const Batch *out) {
    const int64_t *documents = table_of(packing) + packing->training.conversations,
                  *starts = documents + packing->held_out_pieces;
    int64_t at = 0;
    for (int64_t i = starts[index]; i < starts[index + 1]; i++) {
        int64_t piece = 0;
        while (piece < i && documents[i - piece - 1] == documents[i])
            piece++;
        at = place(corpus, documents[i], piece, out, at);
    }
    pad_sequence(out, at);
}
