#include "data/packing.h"

#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/text.h"
#include "data/cache.h"
#include "data/mapping.h"

// `count` conversations of one length, in each sequence of a pattern.
typedef struct {
    int64_t length, count;
    Stretch peers; // all those of that length, in the table
    int64_t dealt; // how many of those earlier patterns take
} Slot;

typedef struct {
    int64_t first_sequence;
    Stretch slots;
} Pattern;

// The training conversations of one length.
typedef struct {
    Stretch peers;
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

// Its length, or 0 if it cannot be used.
static int64_t usable_length(const Packing *packing, const Corpus *corpus, Intake *intake,
                             int64_t document) {
    if (document % 1024 == 0)
        intake_report(intake, "packing", corpus->files->tokens.path, document, corpus->documents);
    const int64_t length = corpus_document(corpus, document).count;
    const bool fits = packing->divides || length <= intake->recipe->train.seq_len;
    return fits && has_target(corpus, document, length) ? length : 0;
}

// The sequences that it spans. Its last token is only a target, so it needs no place.
static int64_t count_pieces(int64_t length, int64_t seq_len) {
    return ceil_div(length - 1, seq_len);
}

static void tally(Misfits *misfits, int64_t document) {
    misfits->first = misfits->count++ ? misfits->first : document;
}

// Returns how many conversations can be used.
static int64_t take_stock(Packing *packing, const Corpus *corpus, Intake *intake) {
    const int64_t seq_len = intake->recipe->train.seq_len;
    int64_t usable = 0;
    for (int64_t document = 0; document < corpus->documents; document++) {
        const int64_t length = corpus_document(corpus, document).count;
        usable += usable_length(packing, corpus, intake, document) > 0;
        if (!has_target(corpus, document, length)) {
            tally(&packing->unlearned, document);
            continue;
        }
        packing->longest = max_i64(packing->longest, length);
        if (length > seq_len)
            tally(&packing->too_long, document);
        if (packing->divides)
            packing->held_out_pieces += count_pieces(length, seq_len) - 1;
    }
    return usable;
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
    for (int64_t i = pattern.slots.first; i < stretch_end(pattern.slots); i++)
        piles[slots[i].length].left -= repeats * slots[i].count;
    bytes_append(&packing->patterns, &pattern, sizeof pattern);
    packing->training.sequences += repeats;
}

// Returns the document after the last one for training.
static int64_t plan_training(Packing *packing, const Corpus *corpus, Intake *intake) {
    const int64_t seq_len = intake->recipe->train.seq_len,
                  most = min_i64(packing->longest, seq_len);
    Pile *piles = allocate((size_t)most + 1, sizeof *piles); // the first is of those left out
    int64_t end = 0;
    while (end - piles[0].peers.count < packing->training.conversations)
        piles[usable_length(packing, corpus, intake, end++)].peers.count++;
    for (int64_t length = 1, first = 0; length <= most; first += piles[length++].peers.count) {
        piles[length].peers.first = first;
        piles[length].shorter = length - 1;
        packing->training.tokens += length * piles[length].peers.count;
    }
    for (int64_t document = 0; document < end; document++) {
        Pile *pile = &piles[usable_length(packing, corpus, intake, document)];
        if (pile != piles)
            table_of(packing)[pile->peers.first + pile->left++] = document;
    }
    for (int64_t longest; (longest = longest_left(piles, most));)
        add_pattern(packing, piles, longest, seq_len);
    free(piles);
    return end;
}

static void plan_held_out(Packing *packing, const Corpus *corpus, Intake *intake, int64_t first) {
    const int64_t seq_len = intake->recipe->train.seq_len;
    PackedCounts *held = &packing->held_out;
    int64_t *documents = table_of(packing) + packing->training.conversations,
            *starts = documents + packing->held_out_pieces;
    for (int64_t document = first, count = 0, room = 0; count < packing->held_out_pieces;
         document++) {
        const int64_t length = usable_length(packing, corpus, intake, document);
        for (int64_t left = length ? count_pieces(length, seq_len) : 0; left > 0; left--) {
            if (length > room) {
                starts[held->sequences++] = count;
                room = seq_len;
            }
            documents[count++] = document;
            room -= length;
        }
        held->tokens += length;
    }
    starts[held->sequences] = packing->held_out_pieces;
}

static bool report_misfits(const Packing *packing, const Corpus *corpus, const Intake *intake,
                           Error *error) {
    const char *path = corpus->files->tokens.path;
    const Misfits too_long = packing->too_long, unlearned = packing->unlearned;
    const ShortText all = format_grouped(corpus->documents);
    const long long longest = packing->longest, seq_len = intake->recipe->train.seq_len;
    if (unlearned.count == corpus->documents)
        return fail_input(error, "%s: no conversation has a reply to learn", path);
    if (!packing->divides && unlearned.count + too_long.count == corpus->documents)
        return fail_input(error,
                          "%s: no conversation fits train.seq_len (%lld); with train.seq_len=%lld "
                          "all do",
                          path, seq_len, longest);
    if (unlearned.count)
        note(intake->notes,
             "%s: left out %s of %s conversations for having no reply to learn; the first is "
             "number %lld",
             path, format_grouped(unlearned.count).text, all.text, (long long)unlearned.first + 1);
    if (too_long.count)
        note(intake->notes,
             "%s: %s %s of %s conversations for being longer than train.seq_len (%lld); the "
             "first is number %lld, and with train.seq_len=%lld all fit",
             path, packing->divides ? "divided" : "left out", format_grouped(too_long.count).text,
             all.text, seq_len, (long long)too_long.first + 1, longest);
    return true;
}

bool packing_open(Packing *packing, const Corpus *corpus, Intake *intake, double share,
                  Error *error) {
    *packing = (Packing){.divides = share == 1};
    const int64_t usable = take_stock(packing, corpus, intake);
    if (!report_misfits(packing, corpus, intake, error))
        return false;
    const int64_t held = share < 1 ? min_i64(llround(share * (double)usable), usable - 1) : usable;
    packing->training.conversations = usable - held;
    packing->held_out.conversations = held;
    packing->held_out_pieces += held;
    const int64_t entries = usable - held + 2 * packing->held_out_pieces + 1;
    packing->table = cache_scratch(intake, entries * (int64_t)sizeof(int64_t));
    plan_held_out(packing, corpus, intake, plan_training(packing, corpus, intake));
    return true;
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
    const Stretch all = corpus_document(corpus, document);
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
    size_t low = 0, high = packing->patterns.size / sizeof *patterns;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        *(patterns[middle].first_sequence <= sequence ? &low : &high) = middle;
    }
    return &patterns[low];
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
    for (int64_t s = pattern->slots.first; s < stretch_end(pattern->slots); s++) {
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
