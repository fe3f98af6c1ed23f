// Chooses and compiles the chat template that data.chat names.
#include "io/chat/format.h"

#include <stdlib.h>
#include <strings.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/json.h"
#include "base/text.h"
#include "io/tokenizer/internal.h"

#define OWN_NAME "the model's template"

static bool is_automatic(const char *name) {
    static const char *const NAMES[] = {"auto", "glm", "deepseek", NULL};
    return text_is_among_any_case(name, NAMES);
}

bool chat_name_is_shipped(const char *name) {
    return is_automatic(name) || shipped_template_named(name);
}

static const ShippedTemplate *first_releases_choice(const char *name, const Tokenizer *tokenizer) {
    const char *own = json_get_string(tokenizer->files.templates, "default");
    return shipped_template_guess(name, tokenizer, own ? own : "");
}

const char *chat_name_for_old_dataset(const char *name, const Tokenizer *tokenizer,
                                      const char *recorded) {
    const ShippedTemplate *guess =
        is_automatic(name) ? first_releases_choice(name, tokenizer) : NULL;
    return guess && strcmp(guess->name, recorded) == 0 ? recorded : name;
}

// Returns the shipped template to use for "auto", "glm" or "deepseek", or NULL to use the
// tokenizer's own templates.
static const ShippedTemplate *choose_automatically(const char *name, const Tokenizer *tokenizer) {
    const json_t *templates = tokenizer->files.templates;
    if (tokenizer->guesses_template || !json_object_size(templates))
        return first_releases_choice(name, tokenizer);
    const char *only =
        json_object_size(templates) == 1 ? json_get_string(templates, "default") : NULL;
    const ShippedTemplate *same = only ? shipped_template_with_text(only) : NULL;
    const bool suits =
        strcasecmp(name, "auto") == 0 ||
        (same ? strcasecmp(name, same->family) == 0 : tokenizer_is_of_family(tokenizer, name));
    return suits ? same : shipped_template_guess(name, tokenizer, "");
}

static bool refuse_name(const char *name, const Tokenizer *tokenizer, Error *error) {
    StringList names = {0};
    for (const ShippedTemplate *shipped = SHIPPED_TEMPLATES; shipped->name; shipped++)
        string_list_add(&names, shipped->name);
    const char *key;
    const json_t *text;
    json_object_foreach (tokenizer->files.templates, key, text)
        string_list_add(&names, key);
    char *choices = string_list_join(&names, ", ");
    error_set(error, ERROR_INPUT,
              "data.chat: '%s' is not one of auto, glm, deepseek, %s, nor a file", name, choices);
    free(choices);
    string_list_free(&names);
    return false;
}

static bool find_texts(ChatFormat *format, const char *name, const Tokenizer *tokenizer,
                       Error *error) {
    json_t *own = tokenizer->files.templates;
    format->shipped =
        is_automatic(name) ? choose_automatically(name, tokenizer) : shipped_template_named(name);
    if (!format->shipped && is_automatic(name)) {
        format->name = string_copy(OWN_NAME);
        format->texts = json_deep_copy(own);
        return json_object_get(own, "default") ||
               fail_input(error, "none of the tokenizer's chat templates is named default; set "
                                 "data.chat to the name of one");
    }
    const char *named = json_get_string(own, name);
    if (!format->shipped && !named && !path_is_file(name))
        return refuse_name(name, tokenizer, error);
    char *text = format->shipped ? shipped_template_text(format->shipped)
                 : named         ? string_copy(named)
                                 : text_read(name, MAX_CONFIG_BYTES, error);
    if (!text)
        return false;
    format->shipped = shipped_template_with_text(text);
    if (format->shipped) { // an earlier release's text is replaced by the current one
        free(text);
        text = shipped_template_text(format->shipped);
    }
    format->name = string_copy(format->shipped ? format->shipped->name : last_component(name));
    format->texts = json_pack("{s:s}", "default", text);
    free(text);
    return format->texts || fail_input(error, "%s is not UTF-8 text", name);
}

static bool compile(ChatTemplate *template, const char *text, Error *error) {
    template->text = text;
    template->has_developer_role = strstr(text, "'developer'") || strstr(text, "\"developer\"");
    template->has_think_tags = strstr(text, THINK_OPEN) || strstr(text, THINK_CLOSE);
    return (template->compiled = jinja_compile(text, error));
}

// A token in a config file is a string, or an object that has `content`.
static void add_special_tokens(json_t *tokens, json_t *config) {
    const char *key;
    json_t *value;
    json_object_foreach (config, key, value) {
        const char *text =
            json_is_string(value) ? json_string_value(value) : json_get_string(value, "content");
        if (text && ends_with(key, "_token"))
            json_object_set_new(tokens, key, json_string(text));
    }
}

static json_t *special_tokens_of(const ConfigFiles *files) {
    json_t *tokens = json_object();
    add_special_tokens(tokens, files->config);
    add_special_tokens(tokens, json_object_get(files->config, "extra_special_tokens"));
    add_special_tokens(tokens, json_object_get(files->config, "model_specific_special_tokens"));
    add_special_tokens(tokens, files->special_tokens);
    return tokens;
}

// Drops the special tokens that no template reads, so that they do not affect the fingerprint. This
// must follow format_probe(), which makes markers of some of them.
static void drop_unread_tokens(ChatFormat *format) {
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(format->special_tokens, next, key, value) {
        if (!jinja_reads(format->plain.compiled, key) &&
            !(format->for_tools.text && jinja_reads(format->for_tools.compiled, key)))
            json_object_del(format->special_tokens, key);
    }
}

ChatFormat *chat_format_open(const char *name, const Tokenizer *tokenizer, Error *error) {
    ChatFormat *format = allocate(1, sizeof *format);
    bool ok = find_texts(format, name, tokenizer, error);
    const char *for_tools = json_get_string(format->texts, "tool_use");
    format->is_version_1 = tokenizer->guesses_template && format->shipped;
    format->special_tokens = special_tokens_of(&tokenizer->files);
    ok = ok && ((compile(&format->plain, json_get_string(format->texts, "default"), error) &&
                 (!for_tools || compile(&format->for_tools, for_tools, error) ||
                  fail_with_context(error, "tool_use")) &&
                 format_probe(format, tokenizer, error)) ||
                fail_with_context(error, "the chat template%s%s", is_automatic(name) ? "" : " ",
                                  is_automatic(name) ? "" : name));
    if (!ok) {
        chat_format_close(format);
        return NULL;
    }
    drop_unread_tokens(format);
    return format;
}

void chat_format_close(ChatFormat *format) {
    if (!format)
        return;
    jinja_template_free(format->plain.compiled);
    jinja_template_free(format->for_tools.compiled);
    json_decref(format->texts);
    json_decref(format->special_tokens);
    string_list_free(&format->markers.texts);
    tokens_free(&format->markers.ids);
    string_list_free(&format->stops);
    free(format->name);
    free(format->ending);
    free(format->ending_before_tool);
    free(format);
}

const char *chat_format_name(const ChatFormat *format) {
    return format->name;
}

uint64_t chat_format_fingerprint(const ChatFormat *format) {
    char *tokens = json_dumps(format->special_tokens, JSON_SORT_KEYS | JSON_COMPACT),
         *all = string_format(
             "%s %s %s", template_digest(format->plain.text).text,
             format->for_tools.text ? template_digest(format->for_tools.text).text : "", tokens);
    const uint64_t hash = XXH3_64bits(all, strlen(all));
    free(all);
    free(tokens);
    return hash;
}

const char *const *chat_stops(const ChatFormat *format) {
    return (const char *const *)format->stops.items;
}

const char *chat_template(const ChatFormat *format) {
    return format->plain.text;
}
