#include "tools/report/recipe_view.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "tools/plan/plan.h"
#include "tools/report/page.h"

static void draw_value(Html *page, const Recipe *recipe, const char *key) {
    char *value = setting_describe(setting_find(SETTINGS, key), recipe);
    html(page, "%s", value);
    free(value);
}

static void draw_model(Html *page, const Recipe *r) {
    const ModelConfig *m = &r->model;
    const Counts counts = count_parameters(r);
    html(page, "<dt>Model</dt><dd>");
    draw_value(page, r, "model.model_type");
    html(page, ", %s parameters, %s active; %lld layers of width %s",
         format_count((double)counts.parameters).text, format_count((double)counts.active).text,
         (long long)m->num_hidden_layers, format_grouped(m->hidden_size).text);
    if (recipe_has_experts(r))
        html(page, "; %lld of %lld experts a token", (long long)m->num_experts_per_tok,
             (long long)m->n_routed_experts);
    if (r->lora.rank)
        html(page, "; LoRA of rank %lld", (long long)r->lora.rank);
    html(page, "</dd>\n");
}

void draw_recipe_facts(Html *page, const Recipe *r) {
    const ParallelSettings *p = &r->parallel;
    draw_model(page, r);
    html(page, "<dt>Training</dt><dd>");
    draw_value(page, r, "precision");
    html(page, " with ");
    draw_value(page, r, "optimizer.name");
    html(page, "; %s × %s tokens a step, in micro-batches of %lld; recomputation: ",
         format_grouped(r->train.global_batch).text, format_grouped(r->train.seq_len).text,
         (long long)r->train.micro_batch);
    draw_value(page, r, "train.recompute");
    html(page, "</dd>\n");
    if (p->tp > 1 || p->cp > 1 || p->pp > 1 || p->ep > 1)
        html(page,
             "<dt>Layout</dt><dd>pipeline %lld, expert %lld, tensor %lld, context %lld</dd>\n",
             (long long)p->pp, (long long)p->ep, (long long)p->tp, (long long)p->cp);
}

// Returns whether it differs, and draws it only then, and if there is a page.
static bool draw_difference(Html *page, const Setting *s, const Recipe *const *recipes, int count) {
    if (s->flags & INPUT_ONLY || s->kind == SETTING_FIXED || strcmp(s->key, "out") == 0)
        return false;
    StringList values = {0};
    bool differs = false;
    for (int i = 0; i < count; i++) {
        string_list_take(&values, setting_describe(s, recipes[i]));
        differs |= strcmp(values.items[i], values.items[0]) != 0;
    }
    if (differs && page) {
        html(page, "<tr><th><code>%s</code></th>", s->key);
        for (int i = 0; i < count; i++)
            html(page, "<td>%s</td>", values.items[i]);
        html(page, "</tr>\n");
    }
    string_list_free(&values);
    return differs;
}

void draw_recipe_differences(Html *page, const Recipe *const *recipes, const char *const *names,
                             int count) {
    const Setting *s = SETTINGS;
    while (s->key && !draw_difference(NULL, s, recipes, count))
        s++;
    if (!s->key) {
        html(page, "<p>The runs have the same settings.</p>\n");
        return;
    }
    html(page, "<div class=scroll><table class=words><thead><tr><th>Settings that differ</th>");
    for (int i = 0; i < count; i++) {
        html(page, "<th>");
        page_legend_key(page, i, KEY_BLOCK);
        html(page, "%s</th>", names[i]);
    }
    html(page, "</tr></thead><tbody>\n");
    for (; s->key; s++)
        draw_difference(page, s, recipes, count);
    html(page, "</tbody></table></div>\n");
}

void draw_whole_recipe(Html *page, const char *name, const Recipe *recipe) {
    char *yaml = recipe_to_yaml(recipe);
    html(page, "<details><summary>Every setting%s%s</summary><pre>%s</pre></details>\n",
         *name ? " of " : "", name, yaml);
    free(yaml);
}
