#include "io/data/layouts.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/json.h"
#include "base/text.h"
#include "io/chat/keys.h"
#include "io/chat/messages.h"
#include "io/data/columns.h"
#include "io/data/turns.h"

typedef struct {
    json_t *row;
    const StringList *ignored; // data.ignore_keys
    StringList named;          // the parts that data.columns gave this row
    bool is_prompt, is_sharegpt;
    Error *error;
} Conversion;

static bool is_ignored(const Conversion *c, const char *key) {
    return key_is_ignored(c->ignored, key) && !string_list_has(&c->named, key);
}

// Returns NULL for a column that is absent, null, or in data.ignore_keys.
static json_t *column(const Conversion *c, const char *key) {
    json_t *value = json_object_get(c->row, key);
    return json_is_null(value) || is_ignored(c, key) ? NULL : value;
}

// Returns the first of `keys` whose column is neither empty nor ignored, or NULL.
static const char *first_filled(const Conversion *c, const char *const *keys) {
    while (*keys && value_is_empty(column(c, *keys)))
        keys++;
    return *keys;
}

// Sets `count` to how many of `keys` the row has. Returns the key if there is exactly one, and
// otherwise NULL.
static const char *only_present(const Conversion *c, const char *const *keys, size_t *count) {
    const char *found = NULL;
    for (*count = 0; *keys; keys++) {
        if (column(c, *keys) && !(*count)++)
            found = *keys;
    }
    return *count == 1 ? found : NULL;
}

// Every CSV cell is a string. This turns "true" and "false" into booleans, and "" into null.
static void text_to_boolean(json_t *row, const char *key) {
    const char *text = json_get_string(row, key);
    if (text && text_is_among_any_case(text, (const char *const[]){"true", "false", "", NULL}))
        json_object_set_new(row, key, !*text ? json_null() : json_boolean(strchr("tT", *text)));
}

// `chosen` and `rejected` are the names of the two columns of a preference pair.
static bool refuse_pair(const Conversion *c, const char *chosen, const char *rejected) {
    const json_t *value = column(c, chosen), *first = json_array_get(value, 0);
    // The chosen column holds either the whole conversation or only the reply.
    const bool is_whole = json_array_size(value) > 1 && !json_string_is(first, "role", "assistant");
    char *advice = string_format(
        "is half of a preference pair. This is preference data, and Moxie does only supervised "
        "tuning; to train on the preferred replies alone, data.columns=%s:%s names them",
        is_whole ? "messages" : "completion", chosen);
    const bool can_name = json_is_string(value) || json_is_array(value);
    const bool ok = refuse_key(rejected,
                               can_name && !chat_is_example(c->row)
                                   ? advice
                                   : "is half of a preference pair. This is preference data, and "
                                     "Moxie does only supervised tuning",
                               c->ignored, c->error);
    free(advice);
    return ok;
}

static const char *const PAIRS[][2] = {{"chosen", "rejected"},
                                       {"chosen_response", "rejected_response"},
                                       {"response_chosen", "response_rejected"},
                                       {"response_j", "response_k"},
                                       {"preferred_output", "non_preferred_output"}};

static bool check_not_preference(const Conversion *c) {
    static const char *const LABELS[] = {"label", "kto_tag"};
    for (size_t i = 0; i < COUNT_OF(PAIRS); i++)
        if (!value_is_empty(column(c, PAIRS[i][1])))
            return refuse_pair(c, PAIRS[i][0], PAIRS[i][1]);
    const bool has_reply = first_filled(c, COMPLETION_COLUMNS) || first_filled(c, MESSAGES_COLUMNS);
    for (size_t i = 0; has_reply && i < COUNT_OF(LABELS); i++) {
        text_to_boolean(c->row, LABELS[i]);
        if (json_is_boolean(column(c, LABELS[i])))
            return refuse_key(LABELS[i],
                              "may mark a bad example, which would be trained on like a good one. "
                              "This is preference data, as for KTO, and Moxie does only supervised "
                              "tuning",
                              c->ignored, c->error);
    }
    return true;
}

static json_t *new_message(const char *role, const json_t *content) {
    return json_pack("{s:s, s:O}", "role", role, "content", content);
}

// Returns the list of messages in `row[key]`. If the value there is not a list, it is first
// replaced by a list of one message, with that value as its content.
static json_t *as_list(json_t *row, const char *key, const char *role) {
    const json_t *value = json_object_get(row, key);
    if (!json_is_array(value))
        json_object_set_new(row, key, json_pack("[o]", new_message(role, value)));
    return json_object_get(row, key);
}

// Whether `text` starts as a list of messages does when Python prints it. Dataset.to_csv() and
// pandas write a list in that form.
static bool is_python_messages(const char *text) {
    return (starts_with(text, "[{'role': ") || starts_with(text, "[{'content': ") ||
            starts_with(text, "[{'from': ")) &&
           (strstr(text, "'role': ") || strstr(text, "'value': ")) && ends_with(text, "}]");
}

// Replaces the string `row[key]` with the list of messages that it holds as JSON. Any other string
// stays text, because a prompt or a reply may itself be JSON.
static bool decode_if_messages(json_t *row, const char *key, Error *error) {
    const char *text = json_get_string(row, key);
    if (!text || *text != '[')
        return true;
    if (is_python_messages(text))
        return decode_json_string(row, key, error); // this fails, with advice about Python
    json_t *holder = json_pack("{s:O}", key, json_object_get(row, key));
    decode_json_string(holder, key, &(Error){0});
    const json_t *first = json_array_get(json_object_get(holder, key), 0);
    if (json_get_string(first, "role") ||
        (json_get_string(first, "from") && json_get_string(first, "value")))
        json_object_update(row, holder);
    json_decref(holder);
    return true;
}

// `completion` is decoded only if the prompt is a list of messages too.
static bool decode_pair(const Conversion *c) {
    return decode_if_messages(c->row, "prompt", c->error) &&
           (!json_is_array(json_object_get(c->row, "prompt")) ||
            decode_if_messages(c->row, "completion", c->error));
}

// Finds the columns that hold the prompt and the completion, and renames them to `prompt` and
// `completion`. Returns false if either is missing, or if several columns could hold it. A row for
// `moxie generate` needs only the prompt.
static bool find_pair(Conversion *c) {
    json_t *row = c->row;
    size_t prompts, completions;
    const char *prompt = only_present(c, PROMPT_COLUMNS, &prompts),
               *completion = only_present(c, COMPLETION_COLUMNS, &completions);
    if (json_object_get(row, "completion"))
        completion = "completion";
    if (json_object_get(row, "prompt") && (json_object_get(row, "completion") || c->is_prompt ||
                                           string_list_has(&c->named, "prompt")))
        prompt = "prompt";
    else if (!prompts && column(c, "input"))
        prompt = "input";
    if (!prompt || !(completion || c->is_prompt))
        return false;
    rename_key(row, prompt, "prompt");
    if (completion)
        rename_key(row, completion, "completion");
    column_number_to_text(row, "prompt");
    column_number_to_text(row, "completion");
    return c->is_prompt ? !json_is_null(json_object_get(row, "prompt")) : chat_is_example(row);
}

// `task` is metadata if it holds a name, such as "summarization". In a row that has no column for
// an instruction, a sentence in `task` is probably the instruction, and must not be dropped.
static bool check_task_is_metadata(const Conversion *c) {
    const char *task = json_get_string(c->row, "task");
    const char *space = task ? strchr(task, ' ') : NULL;
    const bool has_three_words = space && strchr(space + 1, ' ');
    return !has_three_words || !column(c, "input") || first_filled(c, PROMPT_COLUMNS) ||
           first_filled(c, MESSAGES_COLUMNS) ||
           refuse_key("task", "may be the instruction; if it is, set data.columns=prompt:task",
                      c->ignored, c->error);
}

// Appends Alpaca's `input` to the prompt, on a new line, as LLaMA-Factory does.
static void add_input(const Conversion *c) {
    const char *key = first_filled(c, INPUT_COLUMNS);
    const json_t *prompt = json_object_get(c->row, "prompt");
    if (!key || !json_is_string(prompt))
        return;
    column_number_to_text(c->row, key);
    if (!json_is_string(column(c, key)))
        return;
    json_object_set_new(c->row, "prompt", join_texts(prompt, "\n", column(c, key)));
    json_object_del(c->row, key);
}

// Moves the column that data.columns names as `reasoning` into the reply's message.
static void add_reasoning(const Conversion *c) {
    json_t *reasoning = column(c, "reasoning");
    if (!string_list_has(&c->named, "reasoning") || !json_string_length(reasoning) ||
        !json_get_string(c->row, "completion"))
        return;
    json_object_set(json_array_get(as_list(c->row, "completion", "assistant"), 0),
                    "reasoning_content", reasoning);
    json_object_del(c->row, "reasoning");
}

// Appends the turns of `history`, which holds [prompt, reply] pairs or messages.
static bool append_history(json_t *messages, const json_t *history, Error *error) {
    bool ok = json_is_array(history);
    for (size_t i = 0; ok && i < json_array_size(history); i++) {
        json_t *turn = json_array_get(history, i);
        if (json_is_object(turn)) {
            json_array_append(messages, turn);
        } else if ((ok = json_array_size(turn) == 2)) {
            json_array_append_new(messages, new_message("user", json_array_get(turn, 0)));
            json_array_append_new(messages, new_message("assistant", json_array_get(turn, 1)));
        }
    }
    return ok ||
           fail_input(error, "`history` must be a list of [prompt, reply] pairs, or of messages");
}

// Puts the turns of `history` before the prompt. Their replies should carry loss, as in
// LLaMA-Factory, and replies within a `prompt` never do, so the row is rewritten as `messages`. If
// the prompt is already a list of messages, the history joins that list and carries no loss.
static bool add_history(const Conversion *c) {
    json_t *row = c->row;
    if (column(c, "history") && !decode_json_string(row, "history", c->error))
        return false;
    if (value_is_empty(column(c, "history")))
        return true;
    const bool stays_pair = json_is_array(json_object_get(row, "prompt"));
    json_t *messages = json_array();
    const bool ok = append_history(messages, column(c, "history"), c->error);
    json_array_extend(messages, as_list(row, "prompt", "user"));
    if (!stays_pair && column(c, "completion"))
        json_array_extend(messages, as_list(row, "completion", "assistant"));
    if (!stays_pair) {
        json_object_del(row, "prompt");
        json_object_del(row, "completion");
    }
    json_object_set_new(row, stays_pair ? "prompt" : "messages", messages);
    json_object_del(row, "history");
    return ok;
}

static bool add_system(const Conversion *c) {
    const char *key = first_filled(c, SYSTEM_COLUMNS);
    if (!key)
        return true;
    json_t *messages = json_object_get(c->row, "messages");
    if (!json_is_array(messages))
        messages = as_list(c->row, "prompt", "user");
    const json_t *first = json_array_get(messages, 0);
    if (!json_string_is(first, "role", "system") && !json_string_is(first, "role", "developer"))
        json_array_insert_new(messages, 0, new_message("system", column(c, key)));
    else if (!json_equal(json_object_get(first, "content"), column(c, key)))
        return refuse_key(key, "differs from the conversation's own system message", c->ignored,
                          c->error);
    json_object_del(c->row, key);
    return true;
}

// Many datasets repeat the question and the answer in columns beside the conversation.
static void drop_repeated_columns(json_t *row, const char *const *keys) {
    for (; *keys; keys++)
        if (text_is_a_message(json_object_get(row, *keys), json_object_get(row, "messages")))
            json_object_del(row, *keys);
}

static bool contains(StringView text, const json_t *string) {
    const StringView part = view_trimmed(view_of(string));
    return !part.size || memmem(text.bytes, text.size, part.bytes, part.size);
}

// Whether `text` contains a string, or the content of each message in a list.
static bool contains_all(StringView text, const json_t *value) {
    for (size_t i = 0; i < json_array_size(value); i++) {
        const json_t *content = json_object_get(json_array_get(value, i), "content");
        if (!json_is_string(content) || !contains(text, content))
            return false;
    }
    return contains(text, value);
}

// Whether the row's `text` is only its conversation written out, as in Stanford's Alpaca.
static bool text_repeats_conversation(const json_t *row) {
    const StringView text = view_of(json_object_get(row, "text"));
    return text.size && contains_all(text, json_object_get(row, "messages")) &&
           contains_all(text, json_object_get(row, "prompt")) &&
           contains_all(text, json_object_get(row, "completion"));
}

// An empty completion is a missing value, which is all that a blank cell of a CSV file can mean.
// Training on it would teach the model to stop without answering, so it carries no loss.
static void mask_empty_completion(const Conversion *c) {
    if (json_string_is(c->row, "completion", ""))
        json_object_set_new(json_array_get(as_list(c->row, "completion", "assistant"), 0), "weight",
                            json_integer(0));
}

static bool convert_turns(Conversion *c) {
    static const char *const LISTS[] = {"messages", "prompt", "completion"};
    for (size_t i = 0; i < COUNT_OF(LISTS); i++)
        if (!turns_convert(json_object_get(c->row, LISTS[i]), &c->is_sharegpt, c->error))
            return false;
    return true;
}

// Converts the columns that are passed to the chat template beside the messages.
static bool convert_options(const Conversion *c) {
    const bool has_functions = !value_is_empty(column(c, "functions"));
    if (has_functions)
        rename_key(c->row, "functions", "tools");
    text_to_boolean(c->row, "enable_thinking");
    if (json_string_is(c->row, "reasoning_effort", ""))
        json_object_del(c->row, "reasoning_effort");
    return tools_convert(c->row, has_functions || c->is_sharegpt, c->error) &&
           decode_json_string(c->row, "chat_template_kwargs", c->error);
}

// Some datasets hold each example twice, such as in `messages` and also in `problem` and
// `solution`. This removes the columns that data.columns or data.ignore_keys has decided against.
// An ignored column stays if the row has nothing in its place, since the setting may be meant for
// another file.
static void drop_unchosen_columns(const Conversion *c) {
    const bool names_pair = string_list_has(&c->named, "prompt") &&
                            string_list_has(&c->named, "completion") &&
                            !string_list_has(&c->named, "messages");
    for (const char *const *key = MESSAGES_COLUMNS; names_pair && *key; key++)
        json_object_del(c->row, *key);
    if (is_ignored(c, "messages") &&
        (first_filled(c, MESSAGES_COLUMNS) || first_filled(c, COMPLETION_COLUMNS)))
        json_object_del(c->row, "messages");
    if (is_ignored(c, "prompt") && first_filled(c, PROMPT_COLUMNS))
        json_object_del(c->row, "prompt");
    if (is_ignored(c, "completion") &&
        (first_filled(c, MESSAGES_COLUMNS) || first_filled(c, COMPLETION_COLUMNS)))
        json_object_del(c->row, "completion");
    if (is_ignored(c, "tools"))
        json_object_del(c->row, "tools");
}

static bool convert_conversation(Conversion *c) {
    json_t *row = c->row;
    drop_unchosen_columns(c);
    if ((!c->is_prompt && !check_not_preference(c)) || !check_task_is_metadata(c))
        return false;
    const char *list = first_filled(c, MESSAGES_COLUMNS);
    if (list && !decode_json_string(row, list, c->error))
        return false;
    if (list)
        rename_key(row, list, "messages");
    else if (json_string_is(row, "messages", ""))
        json_object_del(row, "messages");
    const json_t *messages = json_object_get(row, "messages");
    const bool is_pair = !messages || json_is_null(messages);
    if (is_pair ? !find_pair(c) : !json_is_array(messages))
        return true;
    if ((is_pair && !decode_pair(c)) || !convert_turns(c))
        return false;
    if (text_repeats_conversation(row))
        json_object_del(row, "text");
    if (is_pair) {
        add_input(c);
        add_reasoning(c);
        mask_empty_completion(c);
        if (!add_history(c) || !convert_turns(c))
            return false;
    } else {
        // The + 1 skips `prompt` and `completion` themselves, which later steps check.
        drop_repeated_columns(row, PROMPT_COLUMNS + 1);
        drop_repeated_columns(row, COMPLETION_COLUMNS + 1);
    }
    return add_system(c) && convert_options(c);
}

// A row with `text` is a document, unless its other columns form a conversation and either `text`
// only repeats that conversation or data.columns names those columns. To find out, this converts a
// copy of the row.
static bool is_document(const Conversion *c, RowUse use) {
    if (use == ROW_CONVERSATION || !json_object_get(c->row, "text") || chat_is_example(c->row) ||
        (use == ROW_PROMPT && json_object_get(c->row, "prompt")))
        return false;
    if (use == ROW_DOCUMENT)
        return true;
    Conversion trial = {json_deep_copy(c->row), c->ignored, c->named, .error = &(Error){0}};
    const bool is_conversation = convert_conversation(&trial) && chat_is_example(trial.row) &&
                                 (c->named.count || value_is_empty(column(&trial, "text")));
    json_decref(trial.row);
    return !is_conversation;
}

// Returns the row's own spelling of `name` if that column is neither empty nor ignored, or NULL.
static const char *filled_in_any_case(const Conversion *c, const char *name) {
    const char *key;
    const json_t *value;
    json_object_foreach (c->row, key, value)
        if (strcasecmp(key, name) == 0 && !value_is_empty(value) && !is_ignored(c, key))
            return key;
    return NULL;
}

// Refuses a document whose other columns hold replies, which would be dropped: a preference pair,
// or a reply that data.columns names.
static bool check_document(const Conversion *c, RowUse use) {
    for (size_t i = 0; i < COUNT_OF(PAIRS); i++) {
        const char *rejected = filled_in_any_case(c, PAIRS[i][1]),
                   *chosen = rejected ? filled_in_any_case(c, PAIRS[i][0]) : NULL;
        if (!chosen)
            continue;
        char *advice = string_format(
            "is half of a preference pair. This is preference data, and Moxie does only supervised "
            "tuning; to train on the preferred replies, also name them, as in "
            "data.columns=prompt:text,completion:%s. data.field=text trains on `text` alone",
            chosen);
        const bool ok = refuse_key(rejected, advice, c->ignored, c->error);
        free(advice);
        return ok;
    }
    if (use != ROW_FIRST ||
        !(string_list_has(&c->named, "completion") || string_list_has(&c->named, "messages")))
        return true;
    // Converting the row finds the cause, if there is one besides a missing prompt.
    Conversion trial = *c;
    return convert_conversation(&trial) && columns_check_not_null(c->row, c->error) &&
           fail_input(c->error,
                      "data.columns names this row's reply, but the row has no prompt; name its "
                      "column too, as in prompt:text, or set data.field=text to read a document");
}

bool row_convert(const DataSettings *data, json_t *row, RowUse use, bool *is_text_named,
                 Error *error) {
    *is_text_named = use != ROW_PROMPT && data->field && json_object_get(row, data->field);
    if (*is_text_named)
        return true;
    Conversion c = {row, &data->ignore_keys, .is_prompt = use == ROW_PROMPT, .error = error};
    bool ok = columns_apply(data, row, &c.named, error);
    *is_text_named = string_list_has(&c.named, "text");
    if (*is_text_named) {
        json_object_del(row, "messages");
        json_object_del(row, "prompt");
    } else if (ok) {
        if (!json_object_get(row, "text"))
            columns_lower_case(row);
        if (is_document(&c, use))
            ok = c.is_prompt || check_document(&c, use);
        else
            ok = convert_conversation(&c) && (use != ROW_CONVERSATION || chat_is_example(row) ||
                                              columns_check_not_null(row, error));
    }
    string_list_free(&c.named);
    return ok;
}
