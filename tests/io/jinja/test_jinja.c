// Tests the Jinja interpreter. tests/oracle/chat_parity.py checks cases.json against transformers.
#include "base/json.h"
#include "io/jinja/jinja.h"
#include "support/check.h"

enum { FROM_DATA = 7 };

// Renders a template, or returns NULL on failure. If `shows_origins` is set, the bytes that came
// from the variables are enclosed in « and ».
static const char *render(const char *text, const json_t *variables, bool shows_origins,
                          Error *error) {
    JinjaTemplate *template = jinja_compile(text, error);
    Jinja *jinja = jinja_create();
    JinjaOutput output;
    const JinjaValue given =
        variables ? jinja_from_json(jinja, variables, FROM_DATA) : jinja_dict(NULL, 0);
    const char *shown = NULL;
    if (template && jinja_render(jinja, template, given, &output, error)) {
        shown = "";
        for (size_t first = 0, end = 0; first < output.size; first = end) {
            while (end < output.size && output.origins[end] == output.origins[first])
                end++;
            const bool is_marked = shows_origins && output.origins[first] == FROM_DATA;
            shown = text_of("%s%s%.*s%s", shown, is_marked ? "«" : "", (int)(end - first),
                            output.text + first, is_marked ? "»" : "");
        }
    }
    jinja_free(jinja);
    jinja_template_free(template);
    return shown;
}

// In cases.json, an expected text of null means that transformers fails, so Moxie must fail too.
static void templates_render_as_in_transformers(void **state) {
    json_t *table, *entry;
    assert_ok(table = json_object_read(ROOT "/tests/io/jinja/cases.json", 1 << 20, &error));
    assert_true(json_array_size(json_object_get(table, "cases")) > 60);
    size_t i;
    json_array_foreach (json_object_get(table, "cases"), i, entry) {
        const char *text = json_string_value(json_array_get(entry, 0)),
                   *expected = json_string_value(json_array_get(entry, 1));
        Error error = {0};
        const char *got = render(text, json_object_get(table, "variables"), false, &error);
        CHECK(expected ? got && strcmp(got, expected) == 0 : !got, "%s gives %s", text,
              got ? got : error.message);
    }
    json_decref(table);
}

static void every_byte_keeps_its_origin(void **state) {
    static const char *const CASES[][2] = {
        {"{{ '<' + s + '>' }}{{ '<' ~ s }}", "<« a,b»><« a,b»"},
        {"{% set t = '<' + s + '>' %}{{ t[2:] }}{{ t[::-1] }}", "«a,b»>>«b,a »<"},
        {"{{ ('x' + s).split(',') | join('-') }}", "x« a»-«b»"},
        {"{{ (s + 'c ').strip() | upper }}", "«A,B»C"},
        {"{{ s.replace(',', ';') }}{{ 'x.'.replace('x', s) }}", "« a»;«b a,b»."},
        {"{{ d | tojson }}{{ d }}", "{\"«k»\": [\"«\\n»\", 1]}{'«k»': ['«\\n»', 1]}"},
        {"{{ '(%s)' % s }}{{ '({})'.format(s) }}", "(« a,b»)(« a,b»)"},
        {"{% macro m(x) %}[{{ x }}]{% endmacro %}{{ m(s) | trim }}", "[« a,b»]"},
        {"{% set t %}.{% for c in s[1:3] %}{{ c }}.{% endfor %}{% endset %}{{ t }}", ".«a».«,»."},
        {"{{ d.k[0] | indent(1, blank=true) }}", "«\n» "},
        {"{{ ('x\\n' + s) | indent(1) | title }}", "X\n « A,b»"},
    };
    json_t *variables = json_pack("{s:s, s:{s:[s,i]}}", "s", " a,b", "d", "k", "\n", 1);
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const char *got;
        assert_ok(got = render(CASES[i][0], variables, true, &error));
        assert_string_equal(got, CASES[i][1]);
    }
    json_decref(variables);
}

static void other_constructs_are_refused_by_name_and_line(void **state) {
    static const char *const CASES[][2] = {
        {"{% include 'secret.txt' %}", "the tag 'include' is not supported"},
        {"{% import 'a' as b %}", "the tag 'import' is not supported"},
        {"{% extends 'a' %}", "the tag 'extends' is not supported"},
        {"{% call m() %}{% endcall %}", "the tag 'call' is not supported"},
        {"{% for x in y recursive %}{% endfor %}", "a recursive loop is not supported"},
        {"{% macro m() %}{{ varargs }}{% endmacro %}", "the variable 'varargs' is not supported"},
        {"{{ 'a' | wordwrap }}", "the filter 'wordwrap' is not supported"},
        {"{% if true %}{{ 1 is filter }}{% endif %}", "the test 'filter' is not supported"},
        {"{{ [1] | map('batch') | list }}", "the filter 'batch' is not supported"},
        {"{{ 'a'.zfill(3) }}", "the method 'zfill' is not supported"},
        {"{{ 'a' | int(base=16) }}", "int has an argument that is not supported"},
        {"{{ '%5d' % 1 }}", "the format '%5d' is not supported"},
        {"{{ {}.items() }}", "printing a dict view is not supported"},
        {"{{ 2 ** 64 }}", "integers of more than 64 bits are not supported"},
        {"{{ ('%s' | safe) % '<' }}", "formatting is not supported on the result of 'safe'"},
        {"{{ ('a' | safe).join('<>') }}", "join() is not supported on the result of 'safe'"},
        {"{% set g = [1, 2] | select %}{% for x in g %}{% break %}{% endfor %}{{ g | list }}",
         "sharing a generator"},
        {"{% set g = [1, 2] | select %}{{ g | map('abs') | first }}{{ g | list }}",
         "sharing a generator"},
        {"{{ 'nan' | float <= 1 }}", "comparing the order of NaN is not supported"},
        {"{{ (-8) ** 0.5 }}", "complex numbers are not supported"},
        {"{{ 5 / (2 ** 53 + 1) }}", "dividing integers of more than 53 bits"},
        {"{{ '٣' | int }}", "reading a number from digits other than 0 to 9"},
        {"{{ '²'.isdigit() }}", "isdigit() is not supported on the character U+00B2"},
        {"{{ 'a' is sameas 'a' }}", "the test 'sameas' is not supported on a string"},
        {"{{ range(3).stop }}", "the attribute 'stop' of a range is not supported"},
        {"{{ (1).real }}", "the attribute 'real' of an integer is not supported"},
        {"{{ self is defined }}", "the variable 'self' is not supported"},
        {"{{ range == range }}", "comparing functions is not supported"},
        {"{{ [].append(1) }}", "a template cannot change a list or a dict"},
        {"{{ ''.__class__.__mro__ }}", "cannot read an attribute of '__class__'"},
        {"{{ open('secret.txt') }}", "cannot call 'open', which is undefined"},
        {"{% break %}", "the tag 'break' is not directly inside a loop"},
        {"{% if true %}{% endfor %}", "expected 'endif', not 'endfor'"},
        {"{{ 1 +", "expected an expression, not the end of the template"},
        {"{{ 'a }}", "the string has no end"},
        {"{{ raise_exception('no ' ~ 1) }}", "no 1"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_refused(render(text_of("{{ 'a\nb' -}}\n%s", CASES[i][0]), NULL, false, &error),
                       text_of("line 3: %s", CASES[i][1]));
}

static const char *repeated(const char *text, int times) {
    char *all = keep(allocate(strlen(text) * (size_t)times + 1, 1));
    for (char *at = all; times--;)
        at = stpcpy(at, text);
    return all;
}

#define REPEAT(first, statement) \
    "{% set ns = namespace(x=" first ") %}{% for i in range(5000) %}" statement "{% endfor %}"

static void a_template_is_limited(void **state) {
    const char *const CASES[][2] = {
        {"{% set r = range(99999) %}{% for i in r %}{% for k in r %}{% endfor %}{% endfor %}",
         "too many steps"},
        {REPEAT("[1]", "{% set ns.x = [ns.x, ns.x] if i < 90 else ns.x %}") "{{ ns.x == ns.x }}",
         "too many steps"},
        {"{% set t = ('ab',) * 99999 %}{% for i in range(999) %}{{ 'a'.endswith(t) }}{% endfor %}",
         "too many steps"},
        {REPEAT("'a'", "{% set ns.x = ns.x + ns.x %}"), "too much memory"},
        {REPEAT("'a' * 99999", "{{ ns.x }}"), "too much memory"},
        {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "nested too deeply"},
        {REPEAT("[]", "{% set ns.x = [ns.x] %}") "{{ ns.x | tojson }}", "nested too deeply"},
        {text_of("{{ %s", repeated("(", 9999)), "nested too deeply"},
        {text_of("{{ 1%s }}", repeated("|abs", 9999)), "nested too deeply"},
        {repeated("{% if 1 %}", 9999), "nested too deeply"},
        {repeated("text ", 300000), "longer than 1 MiB"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_refused(render(CASES[i][0], NULL, false, &error), CASES[i][1]);
    assert_ok(render(REPEAT("''", "{% set ns.x = ns.x + 'a line of some forty bytes or more' %}"),
                     NULL, false, &error));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(templates_render_as_in_transformers),
        TEST(every_byte_keeps_its_origin),
        TEST(other_constructs_are_refused_by_name_and_line),
        TEST(a_template_is_limited),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
