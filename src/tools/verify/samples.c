#include "tools/verify/samples.h"

#include <stdio.h>

#include "base/random.h"
#include "base/util.h"

static const struct {
    const char *name, *place, *food;
} ANIMALS[] = {
    {"otter", "river", "fish"},    {"heron", "marsh", "frogs"},  {"badger", "wood", "worms"},
    {"hare", "meadow", "clover"},  {"goat", "hills", "leaves"},  {"owl", "barn", "mice"},
    {"camel", "desert", "thorns"}, {"squirrel", "park", "nuts"}, {"seal", "bay", "squid"},
    {"finch", "hedge", "seeds"},   {"bat", "cave", "moths"},     {"wasp", "orchard", "plums"},
};
static const char *const KINDS[] = {"old", "young", "quick", "brown", "shy", "hungry", "quiet"};
static const char *const TIMES[] = {"At dawn", "At noon", "By night", "In spring", "After rain"};

static void print_sentence(FILE *out, uint64_t bits) {
    const size_t animal = bits % COUNT_OF(ANIMALS);
    fprintf(out, "%s the %s %s looks for %s in the %s.%c", TIMES[(bits >> 16) % COUNT_OF(TIMES)],
            KINDS[(bits >> 32) % COUNT_OF(KINDS)], ANIMALS[animal].name, ANIMALS[animal].food,
            ANIMALS[animal].place, (bits >> 48) % 4 ? ' ' : '\n');
}

static void print_chat(FILE *out, uint64_t bits) {
    const size_t animal = bits % COUNT_OF(ANIMALS);
    const bool of_food = bits >> 48 & 1;
    fprintf(out, "{\"prompt\": \"%s does the %s %s %s?\", \"completion\": \"It %s %s.\"}\n",
            of_food ? "What" : "Where", KINDS[(bits >> 32) % COUNT_OF(KINDS)], ANIMALS[animal].name,
            of_food ? "eat" : "live", of_food ? "eats" : "lives in the",
            of_food ? ANIMALS[animal].food : ANIMALS[animal].place);
}

static char *generate(void (*print)(FILE *, uint64_t), int64_t min_count, int64_t min_bytes) {
    const uint64_t key = random_key(0, "samples");
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    REQUIRE(out);
    for (int64_t i = 0; i < min_count || ftell(out) < min_bytes; i++)
        print(out, random_bits(key, (uint64_t)i));
    fclose(out);
    return text;
}

char *sample_text(int64_t bytes) {
    return generate(print_sentence, 1, bytes);
}

char *sample_chats(int64_t count) {
    return generate(print_chat, count, 0);
}
