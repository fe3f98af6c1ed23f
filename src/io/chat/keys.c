#include "io/chat/keys.h"

#include <stdlib.h>
#include <strings.h>

#include "base/json.h"
#include "base/text.h"
#include "io/chat/messages.h"

// clang-format off
// The keys that chat_read() uses at each level.
static const char *const LINE_KEYS[] = {
    "messages", "prompt", "completion", "tools", "enable_thinking", "reasoning_effort",
    "chat_template_kwargs", NULL};
static const char *const MESSAGE_KEYS[] = {
    "role", "content", "reasoning_content", "reasoning", "thinking", "tool_calls", NULL};
static const char *const PART_KEYS[] = {"type", "text", NULL};
static const char *const CALL_KEYS[] = {"type", "function", "name", "arguments", NULL};

// Dataset and server-log metadata to ignore, in any letter case. Keys named *_id are ignored too.
static const char *const METADATA_KEYS[] = {
    "id", "idx", "index", "uid", "uuid", "hash", "name", "__index_level_0__", "metadata", "meta",
    "source", "data_source", "dataset", "dataset_name", "subset", "split", "origin", "url",
    "license", "author", "model", "generator", "created", "created_at", "date", "timestamp",
    "category", "domain", "topic", "task", "tags", "lang", "language", "difficulty", "quality",
    "score", "length", "num_tokens", "num_turns", "turn", "usage", "cache_control",
    "parallel_tool_calls", "Unnamed: 0", NULL};

// Other trainers use these to turn a reply's loss on (true, 1) or off. `masked` is the opposite.
static const char *const LOSS_FLAGS[] = {
    "weight", "loss", "loss_mask", "loss_scale", "loss_weight", "step_loss_mask", "train",
    "trainable", "training", "masked", NULL};

#define NO_PLACE "is not supported by any chat format"
#define IN_PROMPT "belongs in the user's message"
#define BY_MESSAGE "must be 0 or 1, and apply to a whole reply"
#define BY_ROW "would mask or weight a whole row, but only a reply's own message can be masked"
#define PREFERENCE "is half of a preference pair, and Moxie does only supervised tuning"

// Advice for the user about an unsupported key. `is_in_prompt` marks a key whose content belongs in
// the prompt, so that it is refused in inputs for generation as well as in training data.
typedef struct {
    const char *key, *advice;
    bool is_in_prompt;
} Advice;

static const Advice ADVICE[] = {
    {"system", "belongs in a message with the role system", true},
    {"history", "belongs in `messages`", true},
    {"instruction", IN_PROMPT, true}, {"input", IN_PROMPT, true}, {"context", IN_PROMPT, true},
    {"functions", "belongs in `tools`", true},
    {"function_call", "belongs in `tool_calls`", true},
    {"function_calls", "belongs in `tool_calls`", true},
    {"tools", "belongs beside `messages`, or in an initial system message", true},
    {"refusal", NO_PLACE, true}, {"audio", NO_PLACE, true}, {"audios", NO_PLACE, true},
    {"image", NO_PLACE, true}, {"images", NO_PLACE, true}, {"videos", NO_PLACE, true},
    {"prompt", "is not among the `messages`"},
    {"label", "may mark a bad example, which would be trained on like a good one"},
    {"rejected", PREFERENCE},
    {"train_detail", "masks character ranges, but only a whole reply can be masked from the loss"},
};
// clang-format on

typedef struct {
    const StringList *ignored;
    bool is_prompt;
    json_t *refused; // maps each refused key to its error message
} KeyCheck;

// An item of data.ignore_keys may list several keys, separated by commas.
bool key_is_ignored(const StringList *ignored, const char *key) {
    const size_t length = strlen(key);
    for (size_t i = 0; i < ignored->count; i++) {
        for (const char *at = ignored->items[i];; at += strspn(at, ", ")) {
            if (strncmp(at, key, length) == 0 && (!at[length] || at[length] == ','))
                return true;
            if (!(at = strchr(at, ',')))
                break;
        }
    }
    return false;
}

bool value_is_empty(const json_t *value) {
    return !value || json_is_null(value) || (json_is_string(value) && !json_string_length(value)) ||
           (json_is_array(value) && !json_array_size(value)) ||
           (json_is_object(value) && !json_object_size(value));
}

bool key_is_metadata(const char *key) {
    return text_is_among_any_case(key, METADATA_KEYS) || ends_with(key, "_id");
}

static const Advice *advice_for(const char *key) {
    for (size_t i = 0; i < COUNT_OF(ADVICE); i++)
        if (strcmp(key, ADVICE[i].key) == 0)
            return &ADVICE[i];
    return NULL;
}

typedef enum { FLAG_NONE, FLAG_NO_LOSS, FLAG_LOSS } LossFlag;

// Every CSV cell is a string, so a flag may be spelled as text, such as "False" or "0.0". These two
// functions give such text the meaning that the value has in JSON.
static bool is_boolean(const json_t *value, bool truth) {
    const char *text = json_string_value(value);
    return text ? strcasecmp(text, truth ? "true" : "false") == 0
                : json_is_boolean(value) && json_is_true(value) == truth;
}

static bool is_number(const json_t *value, double expected) {
    double number = json_number_value(value);
    const char *text = json_string_value(value);
    return (text ? text_to_real(text, &number) : json_is_number(value)) && number == expected;
}

// Returns FLAG_NONE unless the key is a loss flag and its value is true, false, 0 or 1.
static LossFlag flag_of(const char *key, const json_t *value) {
    if (!text_is_among(key, LOSS_FLAGS))
        return FLAG_NONE;
    const bool on = is_boolean(value, true) || is_number(value, 1);
    if (!on && !is_boolean(value, false) && !is_number(value, 0))
        return FLAG_NONE;
    return on != (strcmp(key, "masked") == 0) ? FLAG_LOSS : FLAG_NO_LOSS;
}

// A key's location: the top level if `message` is 0, or else that message (counted from 1). `piece`
// names a content part or tool call within the message, or is NULL.
typedef struct {
    size_t message;
    const char *piece;
} KeyLocation;

static void refuse(KeyCheck *check, const char *key, KeyLocation location, const char *advice) {
    if (key_is_ignored(check->ignored, key) || json_object_get(check->refused, key))
        return;
    char *where = location.message
                      ? string_format(" in %smessage %zu", location.piece ? location.piece : "",
                                      location.message)
                      : string_copy("");
    json_object_set_new(check->refused, key, json_sprintf("`%s`%s %s", key, where, advice));
    free(where);
}

// Removes an unsupported key and records it as refused. There are two exceptions to refusing: keys
// in data.ignore_keys and, when only a prompt is being read, keys that do not affect a prompt.
static void reject(KeyCheck *check, json_t *object, const char *key, KeyLocation location,
                   const char *advice) {
    const Advice *known = advice_for(key);
    if (!check->is_prompt || (known && known->is_in_prompt))
        refuse(check, key, location, advice ? advice : known ? known->advice : "is unknown");
    json_object_del(object, key);
}

// Rejects all keys except the `used` ones, metadata, and the loss flags within a message. A row's
// own flag is accepted if it turns the loss on, which changes nothing.
static void check_keys(KeyCheck *check, json_t *object, const char *const *used,
                       KeyLocation location) {
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(object, next, key, value) {
        if (text_is_among(key, used) || key_is_metadata(key) ||
            (location.message && flag_of(key, value)))
            continue;
        const bool is_empty_cell =
            json_string_is(object, key, "[]") || json_string_is(object, key, "{}");
        if (value_is_empty(value) || is_empty_cell || flag_of(key, value) == FLAG_LOSS)
            json_object_del(object, key);
        else
            reject(check, object, key, location,
                   !text_is_among(key, LOSS_FLAGS) ? NULL
                   : location.message              ? BY_MESSAGE
                                                   : BY_ROW);
    }
}

// Removes the object's loss flags. Returns `flag`, or the first flag found if `flag` is FLAG_NONE.
// Flags that contradict the result are refused.
static LossFlag take_flags(KeyCheck *check, json_t *object, LossFlag flag, KeyLocation location,
                           const char *advice) {
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(object, next, key, value) {
        const LossFlag own = flag_of(key, value);
        flag = flag ? flag : own;
        if (own && own != flag)
            reject(check, object, key, location, advice);
        else if (own)
            json_object_del(object, key);
    }
    return flag;
}

static bool is_flagged_no_loss(const json_t *object) {
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)object, key, value)
        if (flag_of(key, value) == FLAG_NO_LOSS)
            return true;
    return false;
}

// Whether a reply consists only of parts and tool calls that are all flagged as having no loss.
static bool is_all_no_loss(const json_t *message) {
    size_t pieces = 0;
    for (const char *const *key = MESSAGE_KEYS + 1; *key; key++) {
        const json_t *list = json_object_get(message, *key);
        if (!value_is_empty(list) && !json_is_array(list))
            return false;
        for (size_t i = 0; i < json_array_size(list); i++, pieces++)
            if (!is_flagged_no_loss(json_array_get(list, i)))
                return false;
    }
    return pieces;
}

static void check_piece(KeyCheck *check, json_t *piece, const char *const *used, LossFlag flag,
                        KeyLocation location) {
    check_keys(check, piece, used, location);
    take_flags(check, piece, flag, location,
               "differs from the rest of the message, but only a whole message can be masked");
}

static bool has_role(const json_t *message, const char *role) {
    const char *own = json_get_string(message, "role");
    return own && strcasecmp(own, role) == 0;
}

// Malformed messages are left for chat_read() to report.
static void check_one_message(KeyCheck *check, json_t *message, bool may_have_loss, size_t number) {
    if (!json_object_get(message, "role"))
        return;
    const KeyLocation location = {number};
    may_have_loss &= has_role(message, "assistant");
    check_keys(check, message, MESSAGE_KEYS, location);
    LossFlag flag = take_flags(
        check, message, may_have_loss ? FLAG_NONE : FLAG_NO_LOSS, location,
        may_have_loss ? "contradicts the message's other loss flag"
                      : "turns the loss on, but only replies outside a `prompt` have loss");
    flag = flag ? flag : is_all_no_loss(message) ? FLAG_NO_LOSS : FLAG_LOSS;
    if (may_have_loss && flag == FLAG_NO_LOSS)
        json_put_integer(message, "weight", 0);
    size_t i;
    json_t *piece;
    json_array_foreach (json_object_get(message, "content"), i, piece)
        if (json_is_string(json_object_get(piece, "text")))
            check_piece(check, piece, PART_KEYS, flag, (KeyLocation){number, "a part of "});
    json_array_foreach (json_object_get(message, "tool_calls"), i, piece) {
        const KeyLocation call = {number, "a tool call of "};
        check_piece(check, piece, CALL_KEYS, flag, call);
        check_piece(check, json_object_get(piece, "function"), CALL_KEYS, flag, call);
    }
}

// Datasets for GLM-4 and DeepSeek-V3.2 list the tools in the system message. This moves them to the
// row's own `tools` key.
static void move_tools_to_line(json_t *line, json_t *messages) {
    for (size_t i = 0; has_role(json_array_get(messages, i), "system"); i++) {
        json_t *message = json_array_get(messages, i), *tools = json_object_get(message, "tools");
        const json_t *listed = json_object_get(line, "tools");
        if (value_is_empty(tools) || !(value_is_empty(listed) || json_equal(listed, tools)))
            continue;
        json_object_set(line, "tools", tools);
        json_object_del(message, "tools");
        if (value_is_empty(json_object_get(message, "content")))
            json_object_set_new(message, "content", json_string(""));
    }
}

bool text_is_a_message(const json_t *string, const json_t *messages) {
    const StringView text = view_trimmed(view_of(string));
    for (size_t i = 0; text.bytes && i < json_array_size(messages); i++) {
        const StringView content =
            view_trimmed(view_of(json_object_get(json_array_get(messages, i), "content")));
        if (content.bytes && content.size == text.size &&
            memcmp(content.bytes, text.bytes, text.size) == 0)
            return true;
    }
    return false;
}

// These JSON Schema keywords hold example values, in which a null is meaningful.
static const char *const INSTANCE_KEYWORDS[] = {"default", "const", "enum", "examples", NULL};

// Arrow pads each object in a column with null for the keys of the other objects. This removes such
// nulls from a tool's schema. `has_names` means that the keys are parameter names, not keywords.
// NOLINTNEXTLINE(misc-no-recursion): Jansson bounds the nesting
static void drop_from_schema(json_t *schema, bool has_names) {
    for (size_t i = 0; i < json_array_size(schema); i++)
        drop_from_schema(json_array_get(schema, i), false);
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(schema, next, key, value) {
        const bool may_be_null = strcmp(key, "default") == 0 || strcmp(key, "const") == 0;
        if (json_is_null(value) && (has_names || !may_be_null))
            json_object_del(schema, key);
        else if (has_names || !text_is_among(key, INSTANCE_KEYWORDS))
            drop_from_schema(value, !has_names && strcmp(key, "properties") == 0);
    }
}

// Removes the nulls that Arrow added to the row's tools. Tools in a JSON string are only parsed,
// since Arrow cannot have added to them. Returns the list of tools, which `line` owns, or NULL.
static const json_t *tools_drop_padding(json_t *line) {
    json_t *tools = json_object_get(line, "tools");
    if (!json_is_string(tools)) {
        drop_from_schema(tools, false);
        return tools;
    }
    json_t *list =
        json_loadb(json_string_value(tools), json_string_length(tools), JSON_ALLOW_NUL, NULL);
    if (list) // otherwise chat_read() reports the error
        json_object_set_new(line, "tools", list);
    return list;
}

static bool allows_null(const json_t *schema) {
    const json_t *type = json_object_get(schema, "type");
    bool allows = !type || json_string_is(schema, "type", "null") ||
                  json_is_true(json_object_get(schema, "nullable"));
    for (size_t i = 0; i < json_array_size(type); i++) {
        const char *name = json_string_value(json_array_get(type, i));
        allows |= name && strcmp(name, "null") == 0;
    }
    return allows;
}

// NOLINTNEXTLINE(misc-no-recursion): Jansson bounds the nesting
static void drop_from_arguments(json_t *arguments, const json_t *schema, bool drops_undeclared) {
    for (size_t i = 0; i < json_array_size(arguments); i++)
        drop_from_arguments(json_array_get(arguments, i), json_object_get(schema, "items"), false);
    const json_t *properties = json_object_get(schema, "properties");
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(arguments, next, key, value) {
        const json_t *declared = json_object_get(properties, key);
        if (json_is_null(value) &&
            (declared ? !allows_null(declared) : properties || drops_undeclared))
            json_object_del(arguments, key);
        else
            drop_from_arguments(value, declared, false);
    }
}

// Removes the nulls that Arrow added to the arguments of tool calls. A null stays if the tool is
// not in `tools`, or if the tool's schema allows null for that argument.
static void calls_drop_padding(json_t *calls, const json_t *tools) {
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *call = (json_t *)function_of(json_array_get(calls, i));
        if (json_string_is(call, "arguments", "")) // servers log this for a call without arguments
            json_object_set_new(call, "arguments", json_object());
        for (size_t t = 0; t < json_array_size(tools); t++) {
            const json_t *tool = function_of(json_array_get(tools, t));
            if (json_equal(json_object_get(tool, "name"), json_object_get(call, "name")))
                drop_from_arguments(json_object_get(call, "arguments"),
                                    json_object_get(tool, "parameters"), true);
        }
    }
}

// Returns the data.ignore_keys setting for these keys, quoted for a shell if necessary.
static char *setting_for(const StringList *keys) {
    char *plain = string_list_join(keys, ",");
    bool is_plain = true;
    for (size_t i = 0; i < keys->count; i++)
        is_plain &= *keys->items[i] && !strpbrk(keys->items[i], " \t\n'\"[]{}()<>#$&*?;|\\`!~");
    json_t *list = json_from_strings(keys);
    char *quoted = json_dumps(list, 0);
    char *setting = is_plain ? string_format("data.ignore_keys=%s", plain)
                             : string_format("'data.ignore_keys=%s'", quoted);
    free(quoted);
    json_decref(list);
    free(plain);
    return setting;
}

// Fails if any key was refused, and frees `check` in either case.
static bool finish_check(KeyCheck *check, Error *error) {
    const size_t count = json_object_size(check->refused);
    if (count) {
        StringList problems = {0}, keys = {0};
        string_list_extend(&keys, check->ignored);
        const char *key;
        const json_t *problem;
        json_object_foreach (check->refused, key, problem) {
            string_list_add(&keys, key);
            string_list_add(&problems, json_string_value(problem));
        }
        char *listed = string_list_join(&problems, "; "), *setting = setting_for(&keys);
        error_set(error, ERROR_INPUT, "%.1000s. Change the data or, if %s not matter, set %s",
                  listed, count > 1 ? "those keys do" : "that key does", setting);
        free(setting);
        free(listed);
        string_list_free(&problems);
        string_list_free(&keys);
    }
    json_decref(check->refused);
    return !count;
}

bool refuse_key(const char *key, const char *advice, const StringList *ignored, Error *error) {
    KeyCheck check = {ignored, .refused = json_object()};
    refuse(&check, key, (KeyLocation){0}, advice);
    return finish_check(&check, error);
}

bool chat_normalize(json_t *line, const StringList *ignored, bool is_prompt, Error *error) {
    KeyCheck check = {ignored, is_prompt, json_object()};
    json_t *messages = json_object_get(line, "messages"), *prompt = json_object_get(line, "prompt");
    const bool is_pair = !json_is_array(messages);
    if (!is_pair && !value_is_empty(prompt) && !text_is_a_message(prompt, messages))
        reject(&check, line, "prompt", (KeyLocation){0}, NULL);
    check_keys(&check, line, LINE_KEYS, (KeyLocation){0});

    json_t *lists[] = {is_pair ? prompt : messages, json_object_get(line, "completion")};
    move_tools_to_line(line, lists[0]);
    const json_t *tools = tools_drop_padding(line);
    for (size_t list = 0, number = 1; list < COUNT_OF(lists); list++) {
        number += json_is_string(lists[list]);
        for (size_t i = 0; i < json_array_size(lists[list]); i++, number++) {
            json_t *message = json_array_get(lists[list], i);
            check_one_message(&check, message, list || !is_pair, number);
            calls_drop_padding(json_object_get(message, "tool_calls"), tools);
        }
    }
    return finish_check(&check, error);
}

// Whether a key of a document asks for the loss to be turned off on some or all of its text. A
// `label` that holds a class name does not, and neither does a `loss` that holds a measured value.
static bool masks_text(const char *key, const json_t *value) {
    if (strcmp(key, "label") == 0 || strcmp(key, "kto_tag") == 0)
        return is_boolean(value, false);
    if (!ends_with(key, "loss_mask") && strcmp(key, "train_detail") != 0)
        return flag_of(key, value) == FLAG_NO_LOSS;
    // A CSV cell holds a list as JSON.
    json_t *list = json_is_string(value) ? json_loads(json_string_value(value), 0, NULL) : NULL;
    const json_t *mask = list ? list : value;
    bool masks = !value_is_empty(mask) && !json_is_array(mask) && flag_of(key, mask) != FLAG_LOSS;
    for (size_t i = 0; i < json_array_size(mask); i++)
        masks |= flag_of("loss_mask", json_array_get(mask, i)) != FLAG_LOSS;
    json_decref(list);
    return masks;
}

bool document_check_keys(const json_t *line, const StringList *ignored, Error *error) {
    KeyCheck check = {ignored};
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)line, key, value) {
        if (!masks_text(key, value))
            continue;
        check.refused = check.refused ? check.refused : json_object();
        refuse(&check, key, (KeyLocation){0},
               "masks text from the loss, but every token of a document has loss");
    }
    return finish_check(&check, error);
}
