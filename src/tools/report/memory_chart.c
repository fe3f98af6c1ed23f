#include "tools/report/memory_chart.h"

#include <math.h>
#include <stdlib.h>

#include "tools/report/bar_chart.h"
#include "tools/report/numbers.h"

_Static_assert((int)MEMORY_USES <= (int)COLORS, "each use needs a colour");

// Beyond this ratio of capacity to need, the parts would be too thin to see.
enum { MAX_CAPACITY_RATIO = 8 };

static double total(const MemoryRow *row) {
    double sum = 0;
    for (int use = 0; use < MEMORY_USES; use++)
        sum += row->bytes[use];
    return sum;
}

static void draw_table(Html *page, const MemoryRow *rows, size_t count, const char *const *names) {
    html(page,
         "<details><summary>In figures</summary><div class=scroll><table><thead><tr><th></th>");
    for (int use = 0; use < MEMORY_USES; use++) {
        if (names[use])
            html(page, "<th>%s</th>", names[use]);
    }
    html(page, "<th>in all</th></tr></thead><tbody>\n");
    for (const MemoryRow *row = rows; row < rows + count; row++) {
        html(page, "<tr><th>%s</th>", row->label);
        for (int use = 0; use < MEMORY_USES; use++) {
            if (names[use])
                html(page, "<td>%s</td>",
                     row->bytes[use] > 0 ? format_bytes(row->bytes[use]).text : "–");
        }
        html(page, "<td>%s</td></tr>\n", format_bytes(total(row)).text);
    }
    html(page, "</tbody></table></div></details>\n");
}

void memory_chart_draw(Html *page, MemoryRow *rows, size_t count, const char *other) {
    const char *names[MEMORY_USES] = {0};
    double peak_rank = 0, capacity = 0;
    for (const MemoryRow *row = rows; row < rows + count; row++) {
        for (int use = 0; use < MEMORY_USES; use++) {
            if (row->bytes[use] > 0)
                names[use] = use == USE_OTHER     ? other
                             : use == USE_STAGING ? "staging"
                                                  : memory_kind_name((MemoryKind)use);
        }
        peak_rank = fmax(peak_rank, total(row));
        capacity = fmax(capacity, row->capacity);
    }
    const bool shows_capacity = capacity > 0 && capacity <= MAX_CAPACITY_RATIO * peak_rank;
    const BarChart chart = {page,
                            "Memory of a device",
                            shows_capacity || capacity == 0
                                ? "at its peak"
                                : "at its peak; the capacity is far beyond the scale",
                            shows_capacity ? fmax(peak_rank, capacity) : peak_rank,
                            names,
                            MEMORY_USES,
                            format_bytes,
                            shows_capacity ? "capacity" : NULL};
    bar_chart_begin(&chart);
    for (const MemoryRow *row = rows; row < rows + count; row++) {
        char share[96] = "";
        if (row->capacity > 0)
            snprintf(share, sizeof share, "%s of %s",
                     format_percent(total(row) / row->capacity).text,
                     format_bytes(row->capacity).text);
        bar_chart_add(&chart, (Bar){row->label, row->bytes, 0, shows_capacity ? row->capacity : 0,
                                    format_bytes(total(row)).text, share});
    }
    bar_chart_end(&chart);
    draw_table(page, rows, count, names);
    for (size_t i = 0; i < count; i++)
        free(rows[i].label);
}
