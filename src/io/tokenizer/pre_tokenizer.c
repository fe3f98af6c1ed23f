// The `pre_tokenizer` of a tokenizer.json.
#include "io/tokenizer/internal.h"

// The one that a ByteLevel step has built in.
static const char GPT2_PATTERN[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

static bool read_split(Splitter *splitter, const json_t *step, Error *error) {
    const char *behavior = json_string_value(json_object_get(step, "behavior"));
    const char *pattern =
        json_string_value(json_object_get(json_object_get(step, "pattern"), "Regex"));
    if (!json_says(step, "behavior", "Isolated")) // for which `invert` changes nothing
        return fail_input(error, "a Split with the behavior %s is not supported, only Isolated",
                          behavior ? behavior : "null");
    if (!pattern)
        return fail_input(error, "a Split by a String is not supported, only by a Regex");
    return splitter_add(splitter, pattern, error);
}

static bool read_byte_level(Splitter *splitter, const json_t *step, Error *error) {
    splitter->adds_space = json_is_true(json_object_get(step, "add_prefix_space"));
    splitter->space_follows = splitter->count;
    return json_is_false(json_object_get(step, "use_regex")) ||
           splitter_add(splitter, GPT2_PATTERN, error);
}

// NOLINTNEXTLINE(misc-no-recursion): Jansson bounds the depth
static bool read_step(Splitter *splitter, const json_t *step, bool *has_bytes, Error *error) {
    const char *type = json_string_value(json_object_get(step, "type"));
    if (!type)
        return fail_input(error, "a step has no type");
    if (strcmp(type, "Sequence") == 0) {
        const json_t *steps = json_object_get(step, "pretokenizers");
        for (size_t i = 0; i < json_array_size(steps); i++) {
            if (!read_step(splitter, json_array_get(steps, i), has_bytes, error))
                return false;
        }
        return true;
    }
    if (*has_bytes)
        return fail_input(error, "%s after ByteLevel is not supported", type);
    if (strcmp(type, "Split") == 0)
        return read_split(splitter, step, error);
    if (strcmp(type, "Digits") == 0) {
        const bool singly = json_is_true(json_object_get(step, "individual_digits"));
        return splitter_add(splitter, singly ? "\\p{Numeral}" : "\\p{Numeral}+", error);
    }
    *has_bytes = strcmp(type, "ByteLevel") == 0;
    if (*has_bytes)
        return read_byte_level(splitter, step, error);
    return fail_input(error, "%s is not supported, only Split, Digits and ByteLevel", type);
}

bool splitter_read_json(Splitter *splitter, const json_t *pre_tokenizer, Error *error) {
    bool has_bytes = false;
    if (json_is_object(pre_tokenizer) && !read_step(splitter, pre_tokenizer, &has_bytes, error))
        return false;
    return has_bytes || fail_input(error, "it has no ByteLevel step; Moxie reads byte-level BPE");
}
