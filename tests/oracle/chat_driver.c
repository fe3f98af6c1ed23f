// Gives chat_parity.py access to io/jinja and io/chat. It answers each line of JSON with one:
//   {"template": TEXT}                  compiles a template
//   {"variables": {...}}                renders it, and answers {"text": TEXT}
//   {"tokenizer": PATH, "chat": NAME}   opens a chat format, and answers {"stops": [...]}
//   {"line": {...}, "is_prompt": BOOL}  answers {"ids": [...], "mask": [...], "ends": [...]}
// A failure is answered with {"error": MESSAGE}.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "io/chat/chat.h"
#include "io/jinja/jinja.h"

typedef struct {
    Jinja *jinja;
    JinjaTemplate *template;
    Tokenizer *tokenizer;
    Encoder *encoder;
    ChatFormat *format;
    Conversation conversation;
} Driver;

static json_t *render(Driver *d, const json_t *variables, Error *error) {
    JinjaOutput output;
    jinja_release(d->jinja, (JinjaMark){0});
    return jinja_render(d->jinja, d->template, jinja_from_json(d->jinja, variables, 1), &output,
                        error)
               ? json_pack("{s:s%}", "text", output.text, output.size)
               : NULL;
}

static json_t *open_format(Driver *d, const json_t *request, Error *error) {
    chat_format_close(d->format);
    encoder_free(d->encoder);
    tokenizer_close(d->tokenizer);
    d->tokenizer = tokenizer_open(json_get_string(request, "tokenizer"), NULL, error);
    REQUIRE(d->tokenizer);
    d->encoder = encoder_create(d->tokenizer);
    if (!(d->format = chat_format_open(json_get_string(request, "chat"), d->tokenizer, error)))
        return NULL;
    json_t *stops = json_array();
    for (const char *const *stop = chat_stops(d->format); *stop; stop++)
        json_array_append_new(stops, json_string(*stop));
    return json_pack("{s:o, s:s}", "stops", stops, "template", chat_template(d->format));
}

static json_t *encode(Driver *d, const json_t *request, Error *error) {
    Conversation *c = &d->conversation;
    if (!chat_encode(d->format, d->encoder, json_object_get(request, "line"),
                     json_is_true(json_object_get(request, "is_prompt")), c, error))
        return NULL;
    json_t *ids = json_array(), *mask = json_array(), *ends = json_array();
    for (size_t i = 0; i < c->tokens.count; i++) {
        json_array_append_new(ids, json_integer(c->tokens.ids[i]));
        json_array_append_new(mask, json_integer(c->loss_mask[i]));
    }
    for (size_t i = 0; i < c->samples; i++)
        json_array_append_new(ends, json_integer((json_int_t)c->ends[i]));
    return json_pack("{s:o, s:o, s:o}", "ids", ids, "mask", mask, "ends", ends);
}

static json_t *answer(Driver *d, const json_t *request, Error *error) {
    if (json_object_get(request, "variables"))
        return render(d, json_object_get(request, "variables"), error);
    if (json_object_get(request, "tokenizer"))
        return open_format(d, request, error);
    if (json_object_get(request, "line"))
        return encode(d, request, error);
    jinja_template_free(d->template);
    d->template = jinja_compile(json_get_string(request, "template"), error);
    return d->template ? json_object() : NULL;
}

int main(void) {
    static Driver driver;
    driver.jinja = jinja_create();
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, stdin) > 0;) {
        Error error;
        json_t *request = json_loads(line, JSON_ALLOW_NUL, NULL);
        REQUIRE(request);
        json_t *result = answer(&driver, request, &error);
        result = result ? result
                        : json_pack("{s:o}", "error",
                                    json_from_bytes(error.message, strlen(error.message)));
        json_dumpf(result, stdout, 0);
        putchar('\n');
        fflush(stdout);
        json_decref(result);
        json_decref(request);
    }
    free(line);
    return 0;
}
