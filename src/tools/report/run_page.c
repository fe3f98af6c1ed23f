#include <stdlib.h>

#include "tools/report/numbers.h"
#include "tools/report/recipe_view.h"
#include "tools/report/report.h"
#include "tools/report/run_sections.h"

enum { LOSS, THROUGHPUT, EXPERTS, NUMERICS, OPS, MEMORY, RECIPE, SECTION_COUNT };

static const Section SECTIONS[SECTION_COUNT] = {
    {"loss", "Loss"},           {"throughput", "Throughput"},
    {"experts", "Expert load"}, {"mxfp8", "MXFP8 numerics"},
    {"ops", "Time per op"},     {"memory", "Memory"},
    {"settings", "Settings"}};

static void draw_op_times(Html *page, const Runs *runs) {
    const OpTimes *all[MAX_RUNS];
    bool any = false;
    for (int i = 0; i < runs->count; i++) {
        all[i] = &runs->items[i].op_times;
        any |= all[i]->count > 0;
    }
    if (any) {
        op_times_draw(page, "One profiled step", "rank 0's time, and its share of the step", all,
                      runs->count);
        html(page, "<ul class=legend>");
        for (int i = 0; i < runs->count; i++) {
            if (!all[i]->count)
                continue;
            html(page, "<li>");
            page_legend_key(page, i, KEY_BLOCK);
            html(page, "%s%sstep %s took %s</li>", run_label(runs, i), runs->count > 1 ? ": " : "",
                 format_grouped(all[i]->step).text, format_seconds(all[i]->seconds).text);
        }
        html(page, "</ul>\n");
    }
    for (int i = 0; i < runs->count; i++) {
        if (!all[i]->count && (any || i == 0))
            page_missing_data(page, any ? run_label(runs, i) : "",
                              "There is no profile. A job writes one as it ends, with",
                              "train.profile=true");
    }
}

static char *title_of(const Runs *runs) {
    if (runs->count > 2)
        return string_format("%s and %d others", runs->items[0].name, runs->count - 1);
    return runs->count == 2 ? string_format("%s and %s", runs->items[0].name, runs->items[1].name)
                            : string_copy(runs->items[0].name);
}

char *report_runs(const Runs *runs, const Hardware *hardware) {
    Html page;
    char *title = title_of(runs);
    const size_t first = runs->last_step ? LOSS : RECIPE;
    page_begin(&page, runs->count > 1 ? "runs side by side" : "run", title, SECTIONS + first,
               SECTION_COUNT - first);
    free(title);
    draw_run_summary(&page, runs);
    if (runs->last_step) {
        page_section(&page, SECTIONS[LOSS]);
        draw_losses(&page, runs);
        page_section(&page, SECTIONS[THROUGHPUT]);
        draw_throughput(&page, runs);
        page_section(&page, SECTIONS[EXPERTS]);
        draw_expert_loads(&page, runs);
        page_section(&page, SECTIONS[NUMERICS]);
        draw_numerics(&page, runs);
        page_section(&page, SECTIONS[OPS]);
        draw_op_times(&page, runs);
        page_section(&page, SECTIONS[MEMORY]);
        draw_run_memory(&page, runs, hardware);
    }
    page_section(&page, SECTIONS[RECIPE]);
    for (int i = 0; i < runs->count; i++)
        draw_whole_recipe(&page, run_label(runs, i), &runs->items[i].recipe);
    return page_end(&page);
}
